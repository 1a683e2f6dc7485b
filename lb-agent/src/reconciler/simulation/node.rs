//! A node: its kernel, its disk, and an agent whose shell does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use super::{
    apiserver::{ControlPlane, Exchange, SERVERS, WatchFault},
    history::{HERE, pod_address},
};
use crate::{
    datapath::{SimulatedKernel, SimulatedMaps},
    health::{
        Mode, Moment, Outcome, Probe,
        tests::world::{Notes, default_settings},
    },
    model::{Name, Service, Slice, fixtures::ip},
    reconciler::{Config, Effect, Pinned, Reconciler, SaveCost},
    routing::HealthCheck,
    source::{
        apiserver::follower::{Follower, Output, Request, Ticket, Topic},
        snapshot::Snapshot,
    },
};

pub struct SimulatedNode {
    pub kernel: SimulatedKernel,
    pub health_checks: BTreeMap<Name, HealthCheck>,
    /// `lb_state`. Its frontends are not used.
    state: Pinned,
    disk: Option<Snapshot>,
    agent: Option<Agent>,
    dead_pods: BTreeSet<IpAddr>,
    /// Whether health has had any reason to change the maps.
    has_had_dead_pods: bool,
    capacity: usize,
    seed: u64,
}

/// All that a crash loses.
struct Agent {
    follower: Follower,
    reconciler: Reconciler,
    maps: SimulatedMaps,
    exchanges: BTreeMap<Ticket, Exchange>,
    probes: Vec<Probe>,
    saving: Option<Box<Snapshot>>,
}

impl SimulatedNode {
    pub fn new(capacity: usize, seed: u64) -> Self {
        Self {
            kernel: SimulatedKernel::new(capacity),
            health_checks: BTreeMap::new(),
            state: Pinned::default(),
            disk: None,
            agent: None,
            dead_pods: BTreeSet::new(),
            has_had_dead_pods: false,
            capacity,
            seed,
        }
    }

    pub fn reboot(&mut self, now: Moment) {
        self.kernel.watch(None);
        (self.kernel, self.state) = (SimulatedKernel::new(self.capacity), Pinned::default());
        self.start_agent(now);
    }

    fn start_agent(&mut self, now: Moment) {
        self.kernel.crash_after(None);
        self.health_checks.clear();
        let (maps, before) = (self.kernel.adopt(), self.kernel.reachable());
        let is_behind = self
            .disk
            .as_ref()
            .is_none_or(|saved| saved.revision < self.state.revision);
        let config = Config {
            node_name: HERE.into(),
            health_mode: Mode::Enforce,
            health: default_settings(),
            announce: crate::announce::Scope::default(),
            fetches_nodes: true,
            direct_return: Default::default(),
        };
        let pinned = Pinned {
            frontends: maps.frontends(),
            ..self.state
        };
        self.agent = Some(Agent {
            follower: Follower::new(vec![url(SERVERS[0])], self.seed, now),
            reconciler: Reconciler::resume(config, self.disk.clone(), pinned, now),
            maps,
            exchanges: BTreeMap::new(),
            probes: Vec::new(),
            saving: None,
        });
        self.settle(now);
        if is_behind && !self.has_had_dead_pods {
            assert_eq!(
                self.kernel.reachable(),
                before,
                "an older snapshot has changed the maps"
            );
        }
    }

    fn agent(&mut self) -> &mut Agent {
        self.agent.as_mut().unwrap()
    }

    pub fn set_pod(&mut self, pod: u8, is_dead: bool) {
        self.dead_pods.remove(&ip(&pod_address(pod)));
        self.dead_pods
            .extend(is_dead.then(|| ip(&pod_address(pod))));
        self.has_had_dead_pods |= is_dead;
    }

    pub fn switch_mode(&mut self, mode: Option<Mode>, now: Moment) {
        self.agent().reconciler.switch_mode(mode, now);
        self.settle(now);
    }

    pub fn break_watch(&mut self, broken: Topic, fault: WatchFault) {
        for exchange in self.agent().exchanges.values_mut() {
            if matches!(exchange.request, Request::Watch { topic, .. } if topic == broken) {
                exchange.fault = Some(fault);
            }
        }
    }

    /// It does not undo a crash that has happened.
    pub fn crash_after(&self, writes: Option<u32>) {
        if !self.kernel.has_crashed() {
            self.kernel.crash_after(writes);
        }
    }

    pub fn heal(&mut self) {
        self.dead_pods.clear();
        self.crash_after(None);
    }

    /// Whatever was asked for in the last tick is answered in this one.
    pub fn tick(&mut self, control_plane: &ControlPlane, now: Moment) {
        if self.kernel.has_crashed() {
            self.start_agent(now);
        }
        let (agent, traffic) = (self.agent.as_mut().unwrap(), &Notes::default());
        if let Some(snapshot) = agent.saving.take() {
            self.disk = Some(*snapshot);
            // It is as large as a real cluster's, so that crashes often find it out of date.
            agent.reconciler.on_saved(Ok(SaveCost {
                cpu_time: Duration::from_millis(3),
                bytes: 1 << 20,
            }));
        }
        for probe in std::mem::take(&mut agent.probes) {
            let is_dead = self.dead_pods.contains(&probe.target.address);
            let outcome = if is_dead {
                Outcome::Refused
            } else {
                Outcome::Passed
            };
            agent
                .reconciler
                .on_outcome(&probe, outcome(Duration::from_millis(1)), now, traffic);
        }
        for (ticket, exchange) in &mut agent.exchanges {
            for reply in control_plane.replies(exchange, now) {
                agent.follower.on_reply(*ticket, reply, now);
            }
        }
        while let Some(output) = agent.follower.poll(now) {
            match output {
                Output::Start(ticket, request) => {
                    agent
                        .exchanges
                        .insert(ticket, Exchange::new(request, agent.follower.server(), now));
                }
                Output::Cancel(ticket) => _ = agent.exchanges.remove(&ticket),
                Output::Change(change) => _ = agent.reconciler.on_change(change, now, traffic),
            }
        }
        agent.reconciler.retry_overflows();
        self.settle(now);
    }

    fn settle(&mut self, now: Moment) {
        let (agent, state, kernel) = (self.agent.as_mut().unwrap(), &mut self.state, &self.kernel);
        while let Some(effect) = agent.reconciler.poll(now, &Notes::default()) {
            match effect {
                Effect::SetRevision(revision) => kernel.write(|| state.revision = revision),
                Effect::SetVerdicts(verdicts) => kernel.write(|| state.verdicts = verdicts),
                Effect::SetSynced => kernel.write(|| state.is_synced = true),
                Effect::Program(service, frontend, replaces) => {
                    let (_, overflow) = agent.maps.program(&frontend, &replaces);
                    agent
                        .reconciler
                        .on_programmed(service, frontend.address, overflow);
                }
                Effect::Withdraw(address) => agent.maps.withdraw(&address),
                Effect::HealthCheck(service, Some(check)) => {
                    _ = self.health_checks.insert(service, check)
                }
                Effect::HealthCheck(service, None) => _ = self.health_checks.remove(&service),
                Effect::Probe(probe) => agent.probes.push(probe),
                Effect::FetchNode(name) => agent.follower.want_node(name, now),
                Effect::LearnApiservers(servers) => agent
                    .follower
                    .learn(servers.iter().map(|server| url(server.ip())).collect()),
                Effect::Survey(_) => {
                    (agent.reconciler).on_survey(Some(Default::default()), now, &Notes::default());
                }
                Effect::Save(snapshot) => agent.saving = Some(snapshot),
                _ => {}
            }
        }
    }

    pub fn assert_current(&mut self, now: Moment) {
        assert!(self.state.is_synced, "the maps have never been synced");
        let agent = self.agent();
        assert!(agent.reconciler.is_listed(), "the agent has not listed");
        let staleness = agent.follower.current_at().map(|moment| now.since(moment));
        assert!(
            staleness.is_some_and(|time| time.as_secs() < 10),
            "staleness is {staleness:?}"
        );
        assert_eq!(agent.follower.error(), None);
        assert_eq!(
            agent.maps.audit().unwrap(),
            0,
            "the maps differ from the agent's copy"
        );
    }

    pub fn overflows(&mut self) -> bool {
        self.agent().reconciler.overflowing_frontends() > 0
    }

    pub fn saved_objects(&self) -> (Vec<&Service>, &[Slice]) {
        let saved = self.disk.as_ref().expect("a snapshot has been saved");
        assert_eq!(
            (saved.revision, saved.partial),
            (self.state.revision, false)
        );
        (
            saved.services.iter().map(|service| &**service).collect(),
            &saved.slices,
        )
    }
}

fn url(host: impl std::fmt::Display) -> hyper::Uri {
    format!("https://{host}").parse().unwrap()
}
