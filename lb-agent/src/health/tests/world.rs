//! A made-up cluster around a real [`Monitor`], with a clock that jumps from event to event.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use clap::Parser;

use crate::{
    health::{
        Errand, Event, Exchanges, Found, Life, Moment, Monitor, Observer, Outcome, Probe, Settings,
        State, Survey, Traffic, probe::Subject,
    },
    model::{Backend, Node, NodeName, Placement},
};

pub const HERE: &str = "n0";

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn default_settings() -> Settings {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        settings: Settings,
    }
    Flags::parse_from(["test"]).settings
}

/// What a backend does with a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reply {
    #[default]
    Answer,
    Refuse,
    Nothing,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    node: NodeName,
    pub process: Reply,
    /// What a NetworkPolicy does with our probes.
    pub policy: Option<Reply>,
    /// Open ones from this node. Its kernel answers keep-alives on them, whatever its process does.
    pub connections: usize,
    /// It has lost its network, on a node that lives.
    pub is_gone: bool,
}

#[derive(Default)]
pub struct Notes(BTreeMap<Backend, Traffic>);

impl Observer for Notes {
    fn traffic(&self, backend: &Backend, _: Moment) -> Traffic {
        self.0.get(backend).copied().unwrap_or_default()
    }
}

pub struct World {
    pub monitor: Monitor,
    pub now: Moment,
    pub pods: BTreeMap<Backend, Pod>,
    pub dead_nodes: BTreeSet<NodeName>,
    /// Nodes that drop probes of the kubelet's port.
    pub firewalled_nodes: BTreeSet<NodeName>,
    /// The chance that a probe or its answer is lost.
    pub loss: f64,
    pub round_trip: Duration,
    /// Probes lose their first SYN until then, and the kernel repeats it after a second.
    pub repeated_until: Moment,
    /// Whether a survey's segments have a route.
    pub can_send: bool,
    /// Those whose connections the programs would reset now.
    pub condemned: BTreeSet<Backend>,
    /// Every change into the evicted state.
    pub evictions: Vec<(Moment, Backend)>,
    pub deaths: Vec<(Moment, Backend, Life)>,
    /// When the clients of a dead backend were first made to speak.
    pub woken_at: Option<Moment>,
    pub probes_sent: BTreeMap<Subject, u32>,
    pub nodes_fetched: usize,
    notes: Notes,
    in_flight: BTreeMap<(Moment, u64), (Probe, Outcome)>,
    rng: fastrand::Rng,
}

impl World {
    pub fn new() -> Self {
        Self::on(HERE, 3)
    }

    pub fn on(node: &str, node_count: usize) -> Self {
        let mut monitor = Monitor::new(default_settings(), node.into());
        monitor.set_node_count(node_count);
        Self {
            monitor,
            now: Moment::START,
            pods: BTreeMap::new(),
            dead_nodes: BTreeSet::new(),
            firewalled_nodes: BTreeSet::new(),
            loss: 0.0,
            round_trip: ms(1),
            repeated_until: Moment::LONG_AGO,
            can_send: true,
            condemned: BTreeSet::new(),
            evictions: Vec::new(),
            deaths: Vec::new(),
            woken_at: None,
            probes_sent: BTreeMap::new(),
            nodes_fetched: 0,
            notes: Notes::default(),
            in_flight: BTreeMap::new(),
            rng: fastrand::Rng::with_seed(1),
        }
    }

    pub fn add(&mut self, backend: Backend, node: &str) -> Backend {
        self.pods.insert(
            backend,
            Pod {
                node: node.into(),
                ..Pod::default()
            },
        );
        self.monitor.track(
            backend,
            Placement {
                node: Some(node.into()),
                is_pod: true,
            },
            self.now,
        );
        backend
    }

    pub fn pod(&mut self, backend: Backend) -> &mut Pod {
        self.pods.get_mut(&backend).unwrap()
    }

    pub fn state(&self, backend: Backend) -> State {
        self.monitor
            .report(&backend, self.now, &self.notes)
            .unwrap()
            .state
    }

    pub fn is_evicted(&self, backend: Backend) -> bool {
        matches!(self.state(backend), State::Evicted(_))
    }

    /// A new agent, with what the old one saved.
    pub fn restart(&mut self) {
        let saved = serde_json::to_string(&self.monitor.saved(self.now)).unwrap();
        self.monitor = Monitor::new(default_settings(), HERE.into());
        self.monitor
            .recall_from(serde_json::from_str(&saved).unwrap());
        self.in_flight.clear();
        for (backend, pod) in &self.pods {
            self.monitor.track(
                *backend,
                Placement {
                    node: Some(pod.node.clone()),
                    is_pod: true,
                },
                self.now,
            );
        }
    }

    /// The agent does not run for a while. The prober finds its pending probes inconclusive.
    pub fn stall(&mut self, length: Duration) {
        self.now = self.now + length;
        for (probe, _) in std::mem::take(&mut self.in_flight).into_values() {
            self.monitor
                .on_outcome(&probe, Outcome::Inconclusive, self.now, &self.notes);
        }
    }

    fn reply(&self, backend: &Backend) -> Reply {
        let pod = &self.pods[backend];
        if pod.is_gone || self.dead_nodes.contains(&pod.node) {
            Reply::Nothing
        } else {
            pod.process
        }
    }

    /// A client's new flow, noted as the datapath would. If it fails and the client `has_sibling`
    /// that answers, that makes a witness.
    pub fn flow(&mut self, backend: Backend, has_sibling: bool) {
        if !self.is_evicted(backend) {
            self.note(backend, self.reply(&backend), has_sibling);
        }
    }

    /// A client that a policy denies here succeeds at a sibling, while another has been answered.
    pub fn stranger_fails(&mut self, backend: Backend) {
        let notes = self.notes.0.entry(backend).or_default();
        notes.vouched_at = notes.answered_at;
        self.note(backend, Reply::Refuse, true);
    }

    pub fn note(&mut self, backend: Backend, reply: Reply, has_sibling: bool) {
        let notes = self.notes.0.entry(backend).or_default();
        notes.used_at = self.now;
        match reply {
            Reply::Answer => (notes.answered_at, notes.witnesses) = (self.now, 0),
            Reply::Refuse => notes.refused_at = self.now,
            Reply::Nothing => notes.stalled_at = self.now,
        }
        if reply != Reply::Answer && has_sibling {
            (notes.witnessed_at, notes.witnesses) = (self.now, notes.witnesses + 1);
        }
        self.monitor.on_signal(&backend, self.now, &self.notes);
    }

    /// Sends a flow to the backend every `gap`.
    pub fn run_with_flows(&mut self, length: Duration, backend: Backend, gap: Duration) {
        for _ in 0..length.div_duration_f64(gap) as u32 {
            self.flow(backend, true);
            self.run(gap);
        }
    }

    /// How long it takes until `condition` holds. Panics after `limit`.
    #[track_caller]
    pub fn within(&mut self, limit: Duration, condition: impl Fn(&Self) -> bool) -> Duration {
        let start = self.now;
        while !condition(self) {
            assert!(self.now.since(start) < limit, "not within {limit:?}");
            self.run(ms(10));
        }
        self.now.since(start)
    }

    pub fn run(&mut self, length: Duration) {
        let end = self.now + length;
        loop {
            self.settle();
            let arrival = self.in_flight.first_key_value().map(|((at, _), _)| *at);
            let Some(next) = arrival
                .into_iter()
                .chain(self.monitor.next_due())
                .min()
                .filter(|next| *next <= end)
            else {
                break;
            };
            assert!(
                next > self.now || arrival == Some(next),
                "the monitor asks to be woken with nothing to do"
            );
            self.now = next;
            if arrival == Some(next) {
                let (_, (probe, outcome)) = self.in_flight.pop_first().unwrap();
                self.monitor
                    .on_outcome(&probe, outcome, self.now, &self.notes);
            }
        }
        self.now = end;
    }

    fn settle(&mut self) {
        loop {
            if let Some(probe) = self.monitor.poll_probe(self.now, &self.notes) {
                self.send(probe);
                continue;
            }
            if let Some(survey) = self.monitor.poll_survey(self.now) {
                self.survey(&survey);
                continue;
            }
            match self.monitor.poll_event() {
                None => return,
                Some(Event::Verdict {
                    backend,
                    from,
                    to: State::Evicted(_),
                    ..
                }) if !matches!(from, State::Evicted(_)) => {
                    self.evictions.push((self.now, backend));
                }
                Some(Event::Suspect(backend, life)) if life != Life::Possible => {
                    self.condemned.insert(backend);
                    self.deaths.push((self.now, backend, life))
                }
                Some(Event::Suspect(backend, _) | Event::Cleared(backend)) => {
                    self.condemned.remove(&backend);
                }
                Some(Event::Woke(..)) => _ = self.woken_at.get_or_insert(self.now),
                Some(Event::NeedSiblings(backend)) => {
                    let others = self.pods.keys().filter(|other| **other != backend);
                    self.monitor
                        .set_siblings(&backend, others.copied().collect());
                }
                Some(Event::NeedNode(name)) => {
                    self.nodes_fetched += 1;
                    let number: u32 = name[1..].parse().unwrap();
                    let addresses = [std::net::Ipv4Addr::from(0xac10_0000 + number).into()].into();
                    self.monitor.on_node(
                        &Node {
                            addresses,
                            kubelet_port: 10_250,
                            ..Node::named(&name)
                        },
                        self.now,
                        &self.notes,
                    );
                }
                Some(_) => {}
            }
        }
    }

    /// Keep-alives are answered only after the survey has ended.
    fn survey(&mut self, survey: &Survey) {
        let done = survey.keys().map(|backend| {
            let open = self.pods[backend].connections;
            let done = if self.can_send { open } else { 0 };
            (*backend, Found { open, done })
        });
        self.monitor
            .on_survey(&done.collect(), Duration::ZERO, self.now, &self.notes);
        for (backend, errand) in survey {
            let pod = &self.pods[backend];
            if *errand == Errand::Keepalive
                && pod.connections > 0
                && !pod.is_gone
                && !self.dead_nodes.contains(&pod.node)
                && self.rng.f64() >= self.loss
            {
                self.notes.0.entry(*backend).or_default().heard_at = self.now;
                self.monitor.on_signal(backend, self.now, &self.notes);
            }
        }
    }

    /// A connection's first data, or with `is_answer` the backend's.
    pub fn exchange(&mut self, backend: Backend, is_answer: bool) {
        let notes = self.notes.0.entry(backend).or_default();
        let Exchanges { asked, served } = &mut notes.exchanges;
        *(if is_answer { served } else { asked }) += 1;
        notes.unanswered = if is_answer { 0 } else { notes.unanswered + 1 };
        if notes.unanswered >= lb_common::Exchanges::SUSPICIOUS {
            self.monitor.on_signal(&backend, self.now, &self.notes);
        }
    }

    fn send(&mut self, probe: Probe) {
        *self.probes_sent.entry(probe.subject.clone()).or_default() += 1;
        let reply = match &probe.subject {
            _ if self.rng.f64() < self.loss => Reply::Nothing,
            Subject::Node(node)
                if self.dead_nodes.contains(node) || self.firewalled_nodes.contains(node) =>
            {
                Reply::Nothing
            }
            Subject::Node(_) => Reply::Refuse,
            Subject::Check(..) => Reply::Answer,
            Subject::Backend(backend) if self.dead_nodes.contains(&self.pods[backend].node) => {
                Reply::Nothing
            }
            Subject::Backend(backend) => self.pods[backend].policy.unwrap_or(self.reply(backend)),
        };
        let took = if self.now < self.repeated_until {
            secs(1)
        } else {
            self.round_trip
        };
        let (delay, outcome) = match reply {
            Reply::Answer if took <= probe.timeout => (took, Outcome::Passed(took)),
            Reply::Refuse if took <= probe.timeout => (took, Outcome::Refused(took)),
            _ => (probe.timeout, Outcome::TimedOut),
        };
        self.in_flight
            .insert((self.now + delay, self.rng.u64(..)), (probe, outcome));
    }
}
