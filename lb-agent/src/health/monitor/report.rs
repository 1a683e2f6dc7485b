//! What the monitor knows, for people and for the snapshot.

use std::time::Duration;

use super::{Listing, Monitor, Observer, Record};
use crate::{
    health::{
        Cause, Exchanges, Life, Moment, SavedHealth, State, Traffic, saved::SavedEviction,
        series::Failure, verdict::Evidence,
    },
    model::{Backend, NodeName, Placement},
};

pub struct Report {
    pub state: State,
    pub is_dead: bool,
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
    pub const ALL: [Self; 8] = [
        Self::NodeSilent,
        Self::Refused,
        Self::Unreachable,
        Self::TimedOut,
        Self::PortClosed,
        Self::PodSilent,
        Self::Sick,
        Self::ClientsFail,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::NodeSilent => "node_silent",
            Self::Refused => "refused",
            Self::Unreachable => "unreachable",
            Self::TimedOut => "timed_out",
            Self::PortClosed => "port_closed",
            Self::PodSilent => "pod_silent",
            Self::Sick => "sick",
            Self::ClientsFail => "clients_fail",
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
        Some(Report {
            state: self.state_of(backend, record),
            is_dead: self
                .suspects
                .silence(backend)
                .is_some_and(|silence| silence.is_dead()),
            age: now.since(self.age_of(backend, record)),
            evidence: self.describe(backend, record, observer.traffic(backend, now), now),
        })
    }

    pub(super) fn describe(
        &self,
        backend: &Backend,
        record: &Record,
        traffic: Traffic,
        now: Moment,
    ) -> String {
        let mut parts = describe(&self.evidence(backend, record, traffic), now);
        if let Some(outlier) = self
            .outliers
            .get(backend)
            .filter(|outlier| outlier.state() == Some(State::Evicted(Cause::Sick)))
        {
            let Exchanges { asked, served } = outlier.record;
            parts.push(format!(
                "it answered {served} of {asked} connections while a sibling served"
            ));
        }
        if self
            .node_of(record)
            .is_some_and(|node| node.is_unprobeable(&self.settings))
        {
            parts.push(
                "its node cannot be probed, since nothing answers on the kubelet's port".to_owned(),
            );
        }
        if let Some(silence) = self.suspects.silence(backend) {
            let seconds = now.since(silence.since).as_secs_f64();
            parts.push(format!(
                "nothing has come from it on any flow for {seconds:.1} s"
            ));
            let is_in_doubt = silence.life == Life::Dead { may_reset: false };
            parts.extend(is_in_doubt.then(|| {
                "no other host answers, so this node may be the one that is cut off".to_owned()
            }));
        }
        parts.join("; ")
    }

    /// Those of the backends that are listed.
    pub fn states(&self) -> impl Iterator<Item = State> {
        let listed = self
            .backends
            .iter()
            .filter(|(_, record)| record.listing == Listing::Listed);
        listed.map(|(backend, record)| self.state_of(backend, record))
    }

    /// Backends that are no longer listed, and still have connections.
    pub fn lingering(&self) -> impl Iterator<Item = (&Backend, &Placement)> {
        let lingering = self
            .backends
            .iter()
            .filter(|(_, record)| record.listing == Listing::Lingering);
        lingering.map(|(backend, record)| (backend, &record.placement))
    }

    pub fn suspects(&self) -> impl Iterator<Item = &Backend> {
        self.suspects.watched()
    }

    pub fn dead_backends(&self) -> usize {
        self.suspects.dead()
    }

    pub fn answering_nodes(&self) -> usize {
        let nodes = self.nodes.values();
        nodes.filter(|node| node.probes.passes > 0).count()
    }

    pub fn silent_nodes(&self) -> impl Iterator<Item = &NodeName> {
        let silent = self.nodes.iter().filter(|(_, node)| node.is_silent);
        silent.map(|(name, _)| name)
    }

    pub fn saved_version(&self) -> u64 {
        self.saved_version
    }

    pub fn saved(&self, now: Moment) -> SavedHealth {
        let mut memory = SavedHealth {
            failed_checks: self.failed_checks().collect(),
            ..SavedHealth::default()
        };
        let listed = self
            .backends
            .iter()
            .filter(|(_, record)| record.listing == Listing::Listed);
        // A set is built from sorted items in one pass, with no search for each.
        let proven = listed.clone().filter(|(_, record)| record.probes.proven);
        memory.proven = proven.map(|(&backend, _)| backend).collect();
        for (&backend, record) in listed {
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

fn describe(evidence: &Evidence, now: Moment) -> Vec<String> {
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
    parts
}
