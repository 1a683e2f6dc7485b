//! The cluster that the rows share.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use lb_tests::Protocol::Tcp;
use lb_tests::network::OUTSIDE;
use lb_tests::{
    Addresses, Builder, Endpoint, Family, Host, Lab, Node, Pod, SETTLE, Service, eventually,
};

/// The node under test: clients in pods are on it, and those outside call it.
pub const HERE: usize = 2;
/// The port of every Service, unless a row says otherwise.
pub const PORT: u16 = 80;
/// Every shared pod, every node and the outside host serve TCP and UDP on this port.
pub const TARGET_PORT: u16 = 8080;

pub struct World {
    pub client: Pod,
    /// Backends on [`here`](Self::here).
    pub local: Pod,
    pub local2: Pod,
    /// Backends on [`there`](Self::there).
    pub remote: Pod,
    pub remote2: Pod,
    /// A backend on the master.
    pub far: Pod,
    marker: Service,
    rounds: Mutex<Rounds>,
    round_ended: Condvar,
    names: AtomicU16,
    ports: AtomicU16,
    outside_addresses: AtomicU16,
    pub lab: Lab,
}

/// Of [`World::settle`].
#[derive(Default)]
struct Rounds {
    started: u16,
    ended: u16,
    broken: bool,
}

impl World {
    pub fn start(builder: Builder) -> Self {
        let lab = builder.nodes(3).start();
        lab.outside().serve(TARGET_PORT);
        for node in lab.nodes() {
            node.serve(TARGET_PORT);
            // kube-proxy 1.34 sometimes misses the zone that its Node had when it started.
            let mut elsewhere = node.manifest();
            elsewhere["metadata"]["labels"]["topology.kubernetes.io/zone"] = "elsewhere".into();
            lab.apply(&elsewhere);
            lab.apply(&node.manifest());
        }
        let pod = |node, name| {
            let pod = lab.node(node).pod(name);
            pod.serve(TARGET_PORT);
            pod
        };
        Self {
            client: pod(HERE, "client"),
            local: pod(HERE, "local"),
            local2: pod(HERE, "local2"),
            remote: pod(1, "remote"),
            remote2: pod(1, "remote2"),
            far: pod(0, "far"),
            marker: lab.service("marker"),
            rounds: Mutex::default(),
            round_ended: Condvar::new(),
            names: AtomicU16::new(0),
            ports: AtomicU16::new(0),
            outside_addresses: AtomicU16::new(100),
            lab,
        }
    }

    pub fn here(&self) -> &Node {
        self.lab.node(HERE)
    }

    pub fn there(&self) -> &Node {
        self.lab.node(1)
    }

    pub fn outside(&self) -> &Host {
        self.lab.outside()
    }

    /// One client of each kind: a pod, the node itself and the outside.
    pub fn clients(&self) -> [&Host; 3] {
        [&self.client, self.here(), self.outside()]
    }

    /// For the rows that are marked as differing.
    pub fn is_holdfast(&self) -> bool {
        self.here().runs_holdfast()
    }

    /// A new Service that takes TCP and UDP from [`PORT`] to [`TARGET_PORT`].
    pub fn service(&self, name: &str) -> Service {
        self.portless_service(name).tcp_and_udp(PORT, TARGET_PORT)
    }

    pub fn portless_service(&self, name: &str) -> Service {
        self.lab.service(&self.unique(name))
    }

    /// A new LoadBalancer Service and its addresses, which the router delivers to `here`.
    pub fn load_balancer(&self, name: &str) -> (Service, Addresses) {
        let addresses = self.here().virtual_ips();
        (self.service(name).load_balancer(addresses), addresses)
    }

    /// A new pod that serves [`TARGET_PORT`], for a row that changes it.
    pub fn pod(&self, node: &Node, name: &str) -> Pod {
        let pod = node.pod(&self.unique(name));
        pod.serve(TARGET_PORT);
        pod
    }

    /// Gives the outside host another pair of addresses, which it uses only when told to.
    pub fn outside_alias(&self) -> Addresses {
        let alias = OUTSIDE.host(self.outside_addresses.fetch_add(1, Relaxed));
        for family in Family::BOTH {
            self.outside().add_alias(OUTSIDE.on_link(alias, family));
        }
        alias
    }

    /// A port that nothing has used lately. A UDP client that reuses one continues an old flow.
    pub fn fresh_port(&self) -> u16 {
        // Between the proxies' own ports and the node ports.
        11_000 + self.ports.fetch_add(1, Relaxed) % 19_000
    }

    fn unique(&self, name: &str) -> String {
        format!("{name}-{}", self.names.fetch_add(1, Relaxed))
    }

    /// Applies a Service with these endpoints.
    pub fn apply(
        &self,
        service: &Service,
        endpoints: impl IntoIterator<Item = impl Into<Endpoint>>,
    ) {
        self.lab.apply(service);
        self.lab.apply(&service.slices(endpoints));
    }

    /// Applies a Service with these endpoints, and waits until it is in force.
    pub fn publish(
        &self,
        service: &Service,
        endpoints: impl IntoIterator<Item = impl Into<Endpoint>>,
    ) {
        self.apply(service, endpoints);
        self.settle();
    }

    /// Like [`publish`](Self::publish), and waits until Holdfast translates each of the node's own
    /// packets for it. Until then its socket hooks serve.
    pub fn publish_for_node(
        &self,
        service: &Service,
        endpoints: impl IntoIterator<Item = impl Into<Endpoint>>,
    ) {
        self.publish(service, endpoints);
        if self.is_holdfast() {
            self.here().agent().wait_for_routes(service.cluster_ips());
        }
    }

    /// Waits until every proxy has acted on all the Services and slices written so far.
    ///
    /// This is what lets a row check once instead of retrying, and check that something does *not*
    /// happen. Watches are ordered, so a proxy that serves a later change to a marker Service and
    /// its slices has seen all earlier ones. One that serves a second has also finished with them.
    /// Rows that wait at the same time share their rounds.
    pub fn settle(&self) {
        let mut rounds = self.rounds.lock().unwrap();
        let needed = rounds.started + 2;
        while rounds.ended < needed && !rounds.broken {
            if rounds.started > rounds.ended {
                rounds = self.round_ended.wait(rounds).unwrap();
                continue;
            }
            rounds.started += 1;
            let round = rounds.started;
            drop(rounds);
            let result = std::thread::scope(|scope| scope.spawn(|| self.move_marker(round)).join());
            rounds = self.rounds.lock().unwrap();
            rounds.ended = round;
            rounds.broken = result.is_err();
            self.round_ended.notify_all();
        }
        let broken = rounds.broken;
        drop(rounds);
        assert!(!broken, "a proxy has stopped following changes");
    }

    fn move_marker(&self, port: u16) {
        let marker = self.marker.clone().port(Tcp, port, TARGET_PORT);
        self.apply(&marker, [&self.far]);
        for node in self.lab.nodes() {
            for family in Family::BOTH {
                let dial = node.dial(Tcp, marker.cluster_ip(family, port));
                eventually(
                    &format!("{} serves the marker over {family:?}", node.name()),
                    SETTLE,
                    || dial.timeout(Duration::from_millis(50)).ask(),
                );
            }
        }
    }
}
