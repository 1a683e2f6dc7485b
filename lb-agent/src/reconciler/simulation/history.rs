//! What can happen in a history, in terms that are short to print and that shrink well.

use proptest::{
    collection::{btree_set, vec},
    option,
    prelude::*,
    sample::select,
};

use super::apiserver::{Condition, SERVERS, WatchFault};
use crate::{
    health::Mode,
    model::{
        Change, Endpoint, Hints, Node, Protocol, Service, ServicePort, Slice, SlicePort,
        SocketAddress, fixtures::*,
    },
    source::apiserver::follower::Topic,
};

pub const SERVICES: u8 = 4;
pub const HERE: &str = "n0";
const PODS: u8 = 8;

#[derive(Clone, Debug)]
pub struct History {
    /// Of each map.
    pub capacity: usize,
    /// For the follower's jitter.
    pub seed: u64,
    pub steps: Vec<Step>,
}

impl std::fmt::Display for History {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(
            f,
            "The shrunk history, with maps of {} entries and jitter {}:",
            self.capacity, self.seed
        )?;
        self.steps
            .iter()
            .try_for_each(|step| writeln!(f, "  {step:?}"))
    }
}

#[derive(Clone, Debug)]
pub enum Step {
    Write(Write),
    Wait {
        ticks: u32,
    },
    SetServer(usize, Condition),
    SetAllServers(Condition),
    BreakWatch(Topic, WatchFault),
    Compact,
    Restore {
        lost_writes: usize,
    },
    /// The agent is killed after so many more writes to the maps, and a save under way is lost.
    CrashAfter {
        writes: u32,
    },
    Reboot,
    SetPod {
        pod: u8,
        is_dead: bool,
    },
    SwitchHealth(Option<Mode>),
}

#[derive(Clone, Debug)]
pub enum Write {
    Service(u8, Option<Spec>),
    /// Slice `n` belongs to Service `n % SERVICES`. Of its pods, those in the second list terminate.
    Slice(u8, Option<(Vec<u8>, Vec<u8>)>),
    Zone(u8),
}

#[derive(Clone, Debug, Default)]
pub struct Spec {
    has_udp: bool,
    has_affinity: bool,
    is_local: bool,
    /// Services may clash on it.
    external_ip: Option<u8>,
}

pub fn cluster_ip(service: u8) -> SocketAddress {
    tcp(&format!("10.96.0.{service}"), 80)
}

pub fn pod_address(pod: u8) -> String {
    format!("10.0.0.{pod}")
}

impl Write {
    pub fn change(&self) -> Change {
        match self {
            Self::Service(n, spec) => Change::Service(
                name(&format!("s{n}")),
                spec.as_ref().map(|spec| spec.service(*n)),
            ),
            Self::Slice(n, pods) => Change::Slice(
                name(&format!("e{n}")),
                pods.as_ref().map(|pods| slice_of(*n, pods)),
            ),
            Self::Zone(zone) => {
                let zone = Some(format!("z{zone}").into());
                Change::Node(HERE.into(), Some(Node { zone, ..node(HERE) }))
            }
        }
    }
}

pub fn node(name: &str) -> Node {
    Node {
        addresses: [ip(&format!("192.0.2.1{}", &name[1..]))].into(),
        kubelet_port: 10_250,
        ..Node::named(name)
    }
}

impl Spec {
    fn service(&self, n: u8) -> Service {
        let protocols = [Protocol::Tcp]
            .into_iter()
            .chain(self.has_udp.then_some(Protocol::Udp));
        let node_port = self.is_local.then_some(30_000 + u16::from(n));
        Service {
            ports: protocols
                .map(|protocol| ServicePort {
                    name: "".into(),
                    protocol,
                    port: 80,
                    node_port,
                })
                .collect(),
            external_ips: self
                .external_ip
                .map(|n| ip(&format!("203.0.113.{n}")))
                .into_iter()
                .collect(),
            external_local: self.is_local,
            health_check_node_port: node_port.map(|port| port + 100),
            affinity_seconds: self.has_affinity.then_some(60),
            ..service(&format!("s{n}"), &cluster_ip(n).address.to_string())
        }
    }
}

fn slice_of(n: u8, (pods, terminating): &(Vec<u8>, Vec<u8>)) -> Slice {
    let endpoints = pods.iter().map(|pod| Endpoint {
        ready: !terminating.contains(pod),
        terminating: terminating.contains(pod),
        hints: n.is_multiple_of(2).then(|| {
            let zones = [format!("z{}", pod % 2).into()].into();
            Box::new(Hints {
                zones,
                ..Hints::default()
            })
        }),
        ..endpoint(&pod_address(*pod), &format!("n{}", pod % 3))
    });
    let ports = [Protocol::Tcp, Protocol::Udp].map(|protocol| SlicePort {
        name: "".into(),
        protocol,
        port: 8080,
    });
    Slice {
        name: name(&format!("e{n}")),
        ports: ports.into(),
        ..slice(&format!("s{}", n % SERVICES), endpoints)
    }
}

/// What etcd holds at the start. No restore goes back further.
pub fn first_objects() -> Vec<Change> {
    let port = SlicePort {
        name: "https".into(),
        protocol: Protocol::Tcp,
        port: 443,
    };
    let apiservers = Slice {
        ports: [port].into(),
        ..slice("kubernetes", SERVERS.map(|address| endpoint(address, "n1")))
    };
    let serving = |n| {
        [
            Write::Service(n, Some(Spec::default())),
            Write::Slice(n, Some((vec![1, 2, 3], vec![]))),
        ]
    };
    let writes = [Write::Zone(0)]
        .into_iter()
        .chain(serving(0))
        .chain(serving(1));
    let apiservers = Change::Slice(apiservers.name.clone(), Some(apiservers));
    writes
        .map(|write| write.change())
        .chain([apiservers])
        .collect()
}

fn writes() -> impl Strategy<Value = Write> {
    let spec = (any::<[bool; 3]>(), option::of(0..2u8)).prop_map(
        |([has_udp, has_affinity, is_local], external_ip)| Spec {
            has_udp,
            has_affinity,
            is_local,
            external_ip,
        },
    );
    let pods = |count| btree_set(1..=PODS, count).prop_map(Vec::from_iter);
    prop_oneof![
        4 => (0..SERVICES, option::weighted(0.8, spec)).prop_map(|(n, spec)| Write::Service(n, spec)),
        8 => (0..SERVICES + 2, option::weighted(0.9, (pods(1..6), pods(0..3)))).prop_map(|(n, pods)| Write::Slice(n, pods)),
        1 => (0..2u8).prop_map(Write::Zone),
    ]
}

fn steps() -> impl Strategy<Value = Step> {
    use Condition::*;
    let condition = || {
        select(vec![
            Up,
            Up,
            Up,
            Down,
            Silent,
            Overloaded,
            Lagging,
            SlowToListSlices,
        ])
    };
    let topic = select(vec![Topic::Services, Topic::Slices, Topic::OwnNode]);
    let fault = select(vec![
        WatchFault::Cut,
        WatchFault::Expired,
        WatchFault::Frozen,
    ]);
    let mode = option::of(select(vec![Mode::Enforce, Mode::Observe, Mode::Off]));
    prop_oneof![
        24 => writes().prop_map(Step::Write),
        12 => (1..8u32).prop_map(|ticks| Step::Wait { ticks }),
        6 => (1..160u32).prop_map(|ticks| Step::Wait { ticks }),
        3 => (0..SERVERS.len(), condition()).prop_map(|(server, condition)| Step::SetServer(server, condition)),
        5 => condition().prop_map(Step::SetAllServers),
        3 => (topic, fault).prop_map(|(topic, fault)| Step::BreakWatch(topic, fault)),
        1 => Just(Step::Compact),
        1 => (1..20usize).prop_map(|lost_writes| Step::Restore { lost_writes }),
        5 => (0..16u32).prop_map(|writes| Step::CrashAfter { writes }),
        1 => Just(Step::Reboot),
        3 => (1..=PODS, prop::bool::weighted(0.7)).prop_map(|(pod, is_dead)| Step::SetPod { pod, is_dead }),
        1 => mode.prop_map(Step::SwitchHealth),
    ]
}

pub fn histories() -> impl Strategy<Value = History> {
    (
        select(vec![1000, 1000, 24, 8]),
        0..1000u64,
        vec(steps(), 0..80),
    )
        .prop_map(|(capacity, seed, steps)| History {
            capacity,
            seed,
            steps,
        })
}
