//! The same random changes in two clusters, one for each proxy, must lead to the same traffic.
//!
//! The seed chooses the objects, the shape of the nodes, what is added to the node under test and
//! when, and how each client sets up its socket.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use fastrand::Rng;
use lb_tests::{
    Addresses, Endpoint, Failure, Family, Host, Lab, Object, Protocol, Proxy, Service, Shape, Xdp,
};
use serde_json::json;

use crate::call::{Call, Path, cluster_ip, node_port, virtual_ip};
use crate::habits::Habit;
use crate::quirks::Quirk;
use crate::world::World;

lb_tests::tests![both_proxies_reach_the_same_backends_after_random_changes];

const SERVICES: usize = 6;
const CHANGES_PER_ROUND: usize = 24;
/// A fair choice among four backends misses one about once in 25 million times.
const REQUESTS: usize = 64;

/// What each path led to after one round, and the objects that were in force.
struct Round {
    outcomes: BTreeMap<String, Outcomes>,
    objects: String,
}

type Outcomes = BTreeSet<Result<String, Failure>>;

fn both_proxies_reach_the_same_backends_after_random_changes() {
    let seed = crate::seed();
    let [expected, found] = thread::scope(|scope| {
        [Proxy::Nftables, Proxy::holdfast()]
            .map(|proxy| scope.spawn(move || play(proxy, Rng::with_seed(seed))))
            .map(|run| run.join().expect("the run ends"))
    });

    for (number, (expected, found)) in expected.iter().zip(&found).enumerate() {
        let mut differences = String::new();
        for (path, theirs) in &expected.outcomes {
            let ours = &found.outcomes[path];
            if ours != theirs {
                differences += &format!("{path}: kube-proxy {theirs:?}, Holdfast {ours:?}\n");
            }
        }
        assert!(
            differences.is_empty(),
            "round {number}:\n{differences}\n{}",
            expected.objects
        );
    }

    let outcomes = || expected.iter().flat_map(|round| round.outcomes.values());
    assert!(
        outcomes().any(|reached| reached.len() > 1),
        "nothing was ever balanced"
    );
    assert!(
        outcomes().flatten().any(Result::is_err),
        "nothing was ever refused or dropped"
    );
}

fn play(proxy: Proxy, mut random: Rng) -> Vec<Round> {
    let shape = [Shape::Bridge, Shape::Routed, Shape::Vxlan, Shape::Tunnel][random.usize(..4)];
    let xdp = [Xdp::Off, Xdp::Native, Xdp::Generic][random.usize(..3)];
    let (offload, mut quirks) = (random.bool(), Quirk::ALL);
    random.shuffle(&mut quirks);
    println!("{shape:?}, XDP {xdp:?}, offload {offload}, {quirks:?}");
    let w = &World::start(
        Lab::builder()
            .proxy(proxy)
            .shape(shape)
            .xdp(xdp)
            .offload(offload),
    );
    let mut pod = w.client.clone();
    let mut subjects: Vec<_> = (0..SERVICES)
        .map(|_| Subject::new(w, &mut random))
        .collect();
    let round = |quirk: Quirk| {
        let moment = random.usize(..CHANGES_PER_ROUND);
        for change in 0..CHANGES_PER_ROUND {
            if change == moment {
                quirk.apply(w, &mut pod);
            }
            subjects[random.usize(..SERVICES)].change(w, &mut random);
        }
        w.settle();
        if !w.is_holdfast() {
            forget_unanswered_connections(w);
        }
        let paths: Vec<_> = subjects
            .iter()
            .flat_map(|subject| subject.paths(w, &pod, &mut random))
            .collect();
        let outcomes = thread::scope(|scope| {
            let probes: Vec<_> = paths
                .iter()
                .map(|&(path, habit)| {
                    (
                        format!("{path}, {habit:?}"),
                        scope.spawn(move || observe(w, path, habit)),
                    )
                })
                .collect();
            probes
                .into_iter()
                .map(|(path, probe)| (path, probe.join().unwrap()))
                .collect()
        });
        Round {
            outcomes,
            objects: subjects
                .iter()
                .flat_map(|subject| subject.written.values().cloned())
                .collect(),
        }
    };
    quirks.map(round).into()
}

/// Under kube-proxy, a SYN to an address that was not served leaves a conntrack entry without NAT.
/// A connection of a later round would follow that, if its client chose the same port.
fn forget_unanswered_connections(w: &World) {
    for family in ["ipv4", "ipv6"] {
        let which = format!("-f {family} -p tcp --state SYN_SENT");
        // Deleting fails if there are none, so it is the listing that checks.
        w.here().run(&format!(
            "conntrack -D {which}; ! conntrack -L {which} | grep ."
        ));
    }
}

fn observe(w: &World, path: Path, habit: Habit) -> Outcomes {
    let mut outcomes = Outcomes::new();
    for _ in 0..REQUESTS {
        outcomes.insert(match habit.dial(w, path).ask() {
            Ok(answer) => Ok(answer.server),
            // A marked difference: how the node itself learns of a drop.
            Err(failure) => Err(match path.blur(failure) {
                Failure::Denied => Failure::TimedOut,
                failure => failure,
            }),
        });
        if outcomes.iter().any(Result::is_err) {
            break;
        }
    }
    outcomes
}

/// A Service and two pairs of slices, each of which may or may not exist.
struct Subject {
    base: Service,
    virtual_ips: Addresses,
    /// The manifests that exist, as text, by the part of the subject that they are.
    written: BTreeMap<usize, String>,
}

const THE_SERVICE: usize = 0;
const PARTS: usize = 3;

impl Subject {
    fn new(w: &World, random: &mut Rng) -> Self {
        let mut subject = Self {
            base: w.service("random"),
            virtual_ips: w.here().virtual_ips(),
            written: BTreeMap::new(),
        };
        subject.write(w, THE_SERVICE, &subject.service(random), false);
        subject
    }

    fn change(&mut self, w: &World, random: &mut Rng) {
        let (part, delete) = (random.usize(..PARTS), random.u8(..6) == 0);
        if part == THE_SERVICE {
            return self.write(w, part, &self.service(random), delete);
        }
        // The pairs share no pod: proxies need not agree when slices contradict each other.
        let pods = [[&w.local, &w.remote], [&w.local2, &w.far]][part - 1];
        let endpoints: Vec<_> = pods
            .iter()
            .filter_map(|pod| endpoint(w, pod.endpoint(), random))
            .collect();
        self.write(
            w,
            part,
            &self.base.slices(endpoints).suffix(&part.to_string()),
            delete,
        );
    }

    fn write(&mut self, w: &World, part: usize, object: &impl Object, delete: bool) {
        if delete && self.written.remove(&part).is_some() {
            return w.lab.delete(object);
        }
        w.lab.apply(object);
        self.written
            .insert(part, format!("{}\n", object.manifests()[0]));
    }

    fn service(&self, random: &mut Rng) -> Service {
        let mut policy = || {
            if random.u8(..3) == 0 {
                "Local"
            } else {
                "Cluster"
            }
        };
        let service = self
            .base
            .clone()
            .spec(json!({ "internalTrafficPolicy": policy() }));
        let exposed = service
            .clone()
            .spec(json!({ "externalTrafficPolicy": policy() }));
        match random.u8(..5) {
            0 => service,
            1 => exposed.with_node_ports(),
            2 => exposed.with_node_ports().external_ips(self.virtual_ips),
            _ => exposed.load_balancer(self.virtual_ips),
        }
    }

    /// Each kind of client to each kind of frontend, in a random protocol, family and habit.
    fn paths<'a>(&self, w: &'a World, pod: &'a Host, random: &mut Rng) -> Vec<(Path<'a>, Habit)> {
        let targets = [
            cluster_ip(&self.base),
            node_port(w.here(), &self.base),
            virtual_ip(self.virtual_ips),
        ];
        let calls = [pod, w.here(), w.outside()]
            .into_iter()
            .flat_map(|client| targets.map(|target| w.call(client, target)));
        let choose = |call: Call<'a>| {
            let call = call.over(Protocol::BOTH[random.usize(..2)]);
            let path = call.only(Family::BOTH[random.usize(..2)]).paths()[0];
            (path, Habit::ALL[random.usize(..Habit::ALL.len())])
        };
        calls.map(choose).collect()
    }
}

fn endpoint(w: &World, ready: Endpoint, random: &mut Rng) -> Option<Endpoint> {
    let endpoint = match random.u8(..8) {
        0 | 1 => return None,
        2 => ready.not_ready(),
        3 => ready.draining(),
        _ => ready,
    };
    let nodes = [w.here(), w.there()];
    let zoned = endpoint.clone().for_zone_of(nodes[random.usize(..2)]);
    Some(match random.u8(..6) {
        0 => endpoint,
        1 | 2 => zoned,
        _ => zoned.for_node(nodes[random.usize(..2)]),
    })
}
