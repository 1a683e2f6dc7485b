//! What the monitor knows, for people and for the snapshot.

use std::time::Duration;

use super::{Monitor, Observer};
use crate::{
    health::{
        Cause, Moment, SavedHealth, State, saved::SavedEviction, series::Failure, verdict::Evidence,
    },
    model::Backend,
};

pub struct Report {
    pub state: State,
    /// How long the backend has been in that state.
    pub age: Duration,
    pub evidence: String,
}

impl State {
    pub const NAMES: [&str; 5] = ["unknown", "healthy", "unprobeable", "on_trial", "evicted"];

    pub fn name(self) -> &'static str {
        Self::NAMES[match self {
            Self::Unknown => 0,
            Self::Healthy => 1,
            Self::Unprobeable => 2,
            Self::OnTrial => 3,
            Self::Evicted(_) => 4,
        }]
    }
}

impl Cause {
    pub const ALL: [Self; 6] = [
        Self::NodeSilent,
        Self::Refused,
        Self::Unreachable,
        Self::TimedOut,
        Self::PortClosed,
        Self::PodSilent,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::NodeSilent => "node_silent",
            Self::Refused => "refused",
            Self::Unreachable => "unreachable",
            Self::TimedOut => "timed_out",
            Self::PortClosed => "port_closed",
            Self::PodSilent => "pod_silent",
        }
    }
}

impl Monitor {
    pub fn report(
        &self,
        backend: &Backend,
        now: Moment,
        observer: &impl Observer,
    ) -> Option<Report> {
        let record = self.backends.get(backend)?;
        let evidence = describe(
            &self.evidence(backend, record, observer.traffic(backend, now)),
            now,
        );
        Some(Report {
            state: record.standing.state,
            age: now.since(record.standing.since),
            evidence,
        })
    }

    pub fn states(&self) -> impl Iterator<Item = State> {
        self.backends.values().map(|record| record.standing.state)
    }

    pub fn silent_nodes(&self) -> usize {
        self.nodes.values().filter(|node| node.is_silent).count()
    }

    pub fn saved_version(&self) -> u64 {
        self.saved_version
    }

    pub fn saved(&self, now: Moment) -> SavedHealth {
        let mut memory = SavedHealth::default();
        for (&backend, record) in &self.backends {
            if record.probes.proven {
                memory.proven.insert(backend);
            }
            let standing = record.standing;
            if let State::Evicted(cause) = standing.state {
                let expires = standing.review_at != Moment::LONG_AGO;
                let readmit_in_seconds = if expires {
                    standing.review_at.since(now).as_secs() as u32 + 1
                } else {
                    0
                };
                memory.evicted.push(SavedEviction {
                    backend,
                    cause,
                    confirmed: standing.is_confirmed,
                    readmit_in_seconds,
                });
            }
        }
        let proven = self.nodes.iter().filter(|(_, node)| node.probes.proven);
        memory.nodes = proven
            .map(|(name, node)| (name.clone(), node.is_silent))
            .collect();
        memory
    }
}

pub fn describe(evidence: &Evidence, now: Moment) -> String {
    let age = |moment| format!("{:.1} s", now.since(moment).as_secs_f64());
    let traffic = &evidence.traffic;
    let mut parts = vec![match evidence.probes {
        None => "plain UDP is not probed".to_owned(),
        Some(probes) if probes.passes > 0 => "probes pass".to_owned(),
        Some(probes) if probes.failures == 0 => "not probed yet".to_owned(),
        Some(probes) => {
            let how = match probes.last_failure {
                Failure::TimedOut => "timed out",
                Failure::Refused => "were refused",
                Failure::Unreachable => "found no route",
            };
            let history = if probes.proven {
                "used to pass"
            } else {
                "are not known to get through"
            };
            format!(
                "probes {how} for {} and {history}",
                age(probes.failing_since)
            )
        }
    }];
    if let Some(since) = evidence.node_silent_since {
        parts.push(format!("its node has been silent for {}", age(since)));
    }
    if evidence.is_pod_silent {
        parts.push("its pod's other ports are dead".to_owned());
    }
    if traffic.witnesses > 0 {
        parts.push(format!(
            "clients that failed here succeeded at a sibling ({})",
            traffic.witnesses
        ));
    }
    if traffic.refused_at > traffic.answered_at {
        parts.push(format!(
            "a flow was refused {} ago",
            age(traffic.refused_at)
        ));
    }
    if traffic.answered_at != Moment::LONG_AGO {
        parts.push(format!(
            "a flow was answered {} ago",
            age(traffic.answered_at)
        ));
    }
    parts.join("; ")
}
