//! Keeps the evidence on every backend and node, schedules their probes and calls on the judge.

mod checks;
mod evidence;
mod grade;
mod nodes;
mod outliers;
mod pace;
mod report;
mod suspects;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

pub use self::suspects::{Errand, Found, Survey};
use self::{checks::Checks, nodes::NodeRecord, outliers::Outliers, suspects::Suspects};
use super::{
    Cause, Complaint, Life, Moment, Outcome, Probe, SavedHealth, Settings, State, Traffic,
    probe::{Subject, can_probe},
    schedule::Schedule,
    series::{Failure, Series},
    verdict::{self, Standing},
};
use crate::{
    model::{Backend, Name, NodeName, Placement},
    routing::Eviction,
};

/// Reads what the datapath has noted.
pub trait Observer {
    fn traffic(&self, backend: &Backend, now: Moment) -> Traffic;
}

#[derive(Debug, PartialEq)]
pub enum Event {
    Verdict {
        backend: Backend,
        from: State,
        to: State,
        evidence: String,
    },
    /// What routing is to make of the backend has changed.
    Regraded(Backend),
    /// Its every packet is to be noted.
    Suspect(Backend, Life),
    /// It is no suspect any more.
    Cleared(Backend),
    /// A survey has done [`Errand::Wake`] on so many of its connections.
    Woke(Backend, usize),
    /// Answer with [`Monitor::set_siblings`].
    NeedSiblings(Backend),
    /// With no complaint, the target passes the Service's application probe again.
    CheckVerdict {
        service: Name,
        target: Backend,
        complaint: Option<Complaint>,
    },
    /// An application probe that was failing fails in another way, or has been changed or removed.
    CheckRegraded(Name),
    NodeVerdict {
        node: NodeName,
        is_silent: bool,
    },
    /// This Node's address is wanted, for the first time or because it may have changed.
    NeedNode(NodeName),
    /// None of this Node's backends is left.
    DoneWithNode(NodeName),
}

pub struct Monitor {
    settings: Settings,
    own_node: NodeName,
    node_count: u32,
    /// Boxed, as a B-tree's nodes are often half empty.
    backends: BTreeMap<Backend, Box<Record>>,
    /// Those of `backends` that are out. Routing asks about every backend, and few are.
    evicted: BTreeMap<Backend, Eviction>,
    nodes: BTreeMap<NodeName, NodeRecord>,
    suspects: Suspects,
    outliers: Outliers,
    checks: Checks,
    schedule: Schedule,
    reviews: BTreeSet<(Moment, Backend)>,
    events: VecDeque<Event>,
    /// Applied to backends and nodes as they are first tracked.
    remembered: SavedHealth,
    /// Grows whenever [`Monitor::saved`] would change.
    saved_version: u64,
}

#[derive(Default)]
struct Record {
    placement: Placement,
    probes: Series,
    standing: Standing,
    used_at: Moment,
    listing: Listing,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Listing {
    #[default]
    Listed,
    /// No Service has it. It is neither probed nor judged until a survey finds connections to it.
    Removed,
    Lingering,
}

impl Monitor {
    pub fn new(settings: Settings, own_node: NodeName) -> Self {
        Self {
            schedule: Schedule::new(&settings),
            settings,
            own_node,
            node_count: 1,
            backends: BTreeMap::new(),
            evicted: BTreeMap::new(),
            nodes: BTreeMap::new(),
            suspects: Suspects::default(),
            outliers: Outliers::default(),
            checks: Checks::new(),
            reviews: BTreeSet::new(),
            events: VecDeque::new(),
            remembered: SavedHealth::default(),
            saved_version: 0,
        }
    }

    pub fn track(&mut self, backend: Backend, placement: Placement, now: Moment) {
        match self.backends.get(&backend) {
            Some(record) if record.listing != Listing::Listed => self.forget(&backend),
            Some(record) if record.placement == placement => return,
            _ => {}
        }
        let mut record = Record {
            placement,
            ..self.recall(&backend, now)
        };
        // The same address on another node is another pod, which starts with a clean record.
        if let Some(from) = self
            .backends
            .get(&backend)
            .filter(|old| old.standing.is_evicted())
            .map(|old| old.standing.state)
        {
            let evidence = "the address now belongs to another pod".to_owned();
            self.events.push_back(Event::Verdict {
                backend,
                from,
                to: record.standing.state,
                evidence,
            });
        }
        self.forget(&backend);
        if let Some(node) = record.placement.node.take() {
            record.placement.node = Some(self.join_node(node, backend, now));
        }
        if record.standing.review_at != Moment::LONG_AGO {
            self.reviews.insert((record.standing.review_at, backend));
        }
        let is_evicted = record.standing.is_evicted();
        self.backends.insert(backend, Box::new(record));
        if is_evicted {
            self.review_suspect(&backend, &Traffic::default(), now);
            self.regrade(&backend);
        }
        self.book_backend(&backend, now);
        if !can_probe(&backend) {
            self.review(&backend, Traffic::default(), now);
        }
    }

    fn recall(&self, backend: &Backend, now: Moment) -> Record {
        let saved = self.remembered.saved_eviction(backend);
        let failure = saved.map(|saved| match saved.cause {
            Cause::Refused => Failure::Refused,
            Cause::Unreachable => Failure::Unreachable,
            _ => Failure::TimedOut,
        });
        let standing = saved.map(|saved| Standing {
            state: State::Evicted(saved.cause),
            since: now,
            review_at: if saved.readmit_in_seconds == 0 {
                Moment::LONG_AGO
            } else {
                now + Duration::from_secs(saved.readmit_in_seconds.into())
            },
            is_confirmed: saved.confirmed,
            strikes: 1,
        });
        Record {
            probes: Series::restored(
                self.remembered.proven.contains(backend),
                failure,
                now,
                &self.settings,
            ),
            standing: standing.unwrap_or(Standing {
                since: now,
                ..Standing::default()
            }),
            ..Record::default()
        }
    }

    /// Sets what is remembered of the backends and nodes that are tracked from now on.
    pub fn recall_from(&mut self, memory: SavedHealth) {
        self.remembered = memory;
    }

    pub fn forget(&mut self, backend: &Backend) {
        let Some(mut record) = self.backends.remove(backend) else {
            return;
        };
        if self.evicted.remove(backend).is_some() {
            self.events.push_back(Event::Regraded(*backend));
        }
        self.forget_suspect(backend);
        self.outliers.forget(backend);
        self.schedule
            .book(&Subject::Backend(*backend), &mut record.probes.ticket, None);
        self.reviews.remove(&(record.standing.review_at, *backend));
        if let Some(node) = &record.placement.node {
            self.leave_node(node, backend);
        }
    }

    pub fn set_node_count(&mut self, count: usize) {
        self.node_count = count.try_into().unwrap_or(u32::MAX);
    }

    /// The datapath has asked us to look at a backend.
    pub fn on_signal(&mut self, backend: &Backend, now: Moment, observer: &impl Observer) {
        let Some(record) = self.backends.get_mut(backend) else {
            return;
        };
        let traffic = observer.traffic(backend, now);
        record.used_at = now;
        // Plain UDP that never answers, such as syslog, always looks stalled.
        let is_troubled = traffic.is_troubled(now)
            && (can_probe(backend) || traffic.answered_at != Moment::LONG_AGO);
        if is_troubled {
            record.probes.alarm(now);
        }
        if let Some(node) = record.placement.node.clone() {
            self.on_node_used(&node, is_troubled, now);
        }
        self.weigh(backend, traffic, now, observer);
        self.look_for_outlier(backend, &traffic, now, observer);
    }

    pub fn on_outcome(
        &mut self,
        probe: &Probe,
        outcome: Outcome,
        now: Moment,
        observer: &impl Observer,
    ) {
        let backend = match &probe.subject {
            Subject::Node(node) => {
                return self.on_node_outcome(node, probe, outcome, now, observer);
            }
            Subject::Check(check) => {
                return self.on_check_outcome(&check.0, probe, outcome, now);
            }
            Subject::Backend(backend) => backend,
        };
        let Some(record) = self.backends.get_mut(backend) else {
            return;
        };
        // An endpoint with no node, such as an apiserver's, may be this very host.
        let node = record.placement.node.as_ref();
        if matches!(outcome, Outcome::Passed(_)) && node.is_some_and(|node| *node != self.own_node)
        {
            self.suspects.contact_at = self.suspects.contact_at.max(probe.sent_at);
        }
        let was_proven = record.probes.proven;
        record.probes.on_outcome(probe.sent_at, outcome);
        self.saved_version += u64::from(was_proven != record.probes.proven);
        let traffic = if record.probes.passes > 0 {
            Traffic::default()
        } else {
            observer.traffic(backend, now)
        };
        self.weigh(backend, traffic, now, observer);
    }

    /// This node's own link is back. What failed meanwhile was not the backends' fault.
    pub fn on_link_restored(&mut self, now: Moment) {
        let mut evicted = Vec::new();
        for (backend, record) in self
            .backends
            .iter_mut()
            .filter(|(_, record)| record.standing.is_evicted())
        {
            record.standing.strikes = 0;
            record.probes.press(now);
            evicted.push(*backend);
        }
        evicted
            .iter()
            .for_each(|backend| self.book_backend(backend, now));
        self.recheck_silent_nodes(now);
    }

    /// The next probe to send. Call it until `None`, and again at [`Monitor::next_due`].
    pub fn poll_probe(&mut self, now: Moment, observer: &impl Observer) -> Option<Probe> {
        while let Some(&(due, backend)) = self.reviews.first()
            && due <= now
        {
            self.reviews.pop_first();
            self.weigh(&backend, observer.traffic(&backend, now), now, observer);
        }
        self.review_outliers(now, observer);
        let subject = self.schedule.poll(now)?;
        let (target, timeout) = match &subject {
            Subject::Check(check) => return self.send_check(&check.0, check.1, now),
            Subject::Node(node) => self.send_to_node(node, now)?,
            Subject::Backend(backend) => {
                let record = self.backends.get_mut(backend)?;
                let node = record
                    .placement
                    .node
                    .as_ref()
                    .and_then(|node| self.nodes.get(node));
                let timeout = record.probes.on_sent(
                    now,
                    node.and_then(|node| node.probes.round_trip()),
                    &self.settings,
                );
                self.book_backend(backend, now);
                (*backend, timeout)
            }
        };
        Some(Probe {
            subject,
            target,
            check: None,
            sent_at: now,
            timeout,
        })
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn next_due(&self) -> Option<Moment> {
        let review = self.reviews.first().map(|(due, _)| *due);
        let times = [
            self.schedule.next_due(),
            review,
            self.suspects.next_due(),
            self.outliers.next_due(),
        ];
        times.into_iter().flatten().min()
    }

    /// Judges a backend, and then whatever its fate bears on.
    fn weigh(
        &mut self,
        backend: &Backend,
        traffic: Traffic,
        now: Moment,
        observer: &impl Observer,
    ) {
        let Some(record) = self.backends.get(backend) else {
            return;
        };
        let before = record.standing;
        if let Some(node) = record.placement.node.clone() {
            self.vouch_for_node(&node, record.probes.passed_at, &traffic, now, observer);
        }
        self.review(backend, traffic, now);
        self.book_backend(backend, now);
        if can_probe(backend)
            && self
                .backends
                .get(backend)
                .is_some_and(|record| record.standing.state != before.state)
        {
            let plain: Vec<_> = self
                .ports_of_pod(backend)
                .map(|(port, _)| *port)
                .filter(|port| !can_probe(port))
                .collect();
            for port in plain {
                self.review(&port, observer.traffic(&port, now), now);
            }
        }
    }

    fn review(&mut self, backend: &Backend, traffic: Traffic, now: Moment) {
        let Some(record) = self
            .backends
            .get(backend)
            .filter(|record| record.listing != Listing::Removed)
        else {
            return;
        };
        let evidence = self.evidence(backend, record, traffic);
        let old = record.standing;
        let new = verdict::judge(old, &evidence, now, &self.settings);
        // A first, good verdict is no news, and a large cluster has many.
        if new.state != old.state && (old.state != State::Unknown || new.is_evicted()) {
            let evidence = self.describe(backend, record, traffic, now);
            self.events.push_back(Event::Verdict {
                backend: *backend,
                from: old.state,
                to: new.state,
                evidence,
            });
            self.saved_version += 1;
        }
        self.reviews.remove(&(old.review_at, *backend));
        if new.review_at > now {
            self.reviews.insert((new.review_at, *backend));
        }
        let Some(record) = self.backends.get_mut(backend) else {
            return;
        };
        record.standing = new;
        // Its probes have turned out to fail while it lives.
        if new.state == State::Unprobeable {
            record.probes.proven = false;
        }
        let shows_node_alive = old.state == State::Evicted(Cause::NodeSilent)
            && (new.state != old.state || record.probes.passes > 0);
        if let Some(node) = record.placement.node.clone().filter(|_| shows_node_alive) {
            self.doubt_deaths_on(&node, now);
        }
        if new.is_evicted() {
            self.outliers.forget(backend);
        }
        self.review_suspect(backend, &traffic, now);
        self.regrade(backend);
    }
}
