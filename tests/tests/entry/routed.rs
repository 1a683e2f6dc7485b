//! A cluster whose router decides which node a load-balancer address enters by.

use std::net::SocketAddr;

use lb_tests::Protocol::{self, Tcp};
use lb_tests::{
    Addresses, Answer, Builder, Connection, Dial, Endpoint, Family, Lab, Pod, SETTLE, Server,
    Service, Source, eventually,
};
use serde_json::{Value, json};

pub const PORT: u16 = 80;
pub const TARGET: u16 = 8080;

/// Traffic first enters by the master, which has no backend.
pub struct Routed {
    pub addresses: Addresses,
    pub web: Service,
    /// One on each worker.
    pub pods: [Pod; 2],
    pub servers: [Server; 2],
    pub lab: Lab,
}

/// An open flow, and its first answer.
pub struct Open(pub Connection, Answer);

pub fn from_files() -> Builder {
    Lab::builder().source(Source::Files)
}

pub fn annotated(service: Service, value: &str) -> Service {
    service.patch(json!({ "metadata": { "annotations": { "holdfast.lb/direct-return": value } } }))
}

impl Routed {
    /// Waits until all nodes hand flows to each other.
    pub fn start(builder: Builder) -> Self {
        let world = Self::unsettled(builder);
        for node in world.lab.nodes() {
            node.agent().wait_for_owners(world.lab.nodes().len() - 1);
        }
        world.publish(&world.web, &world.pods);
        world
    }

    pub fn unsettled(builder: Builder) -> Self {
        let lab = builder.start();
        let pods = [1, 2].map(|node| lab.node(node).pod(&format!("web-{node}")));
        let addresses = lab.node(0).virtual_ips();
        let web = lab.service("web").tcp_and_udp(PORT, TARGET);
        let web = annotated(web.load_balancer(addresses), "on");
        lab.apply(&web);
        lab.apply(&web.slices(&pods));
        Self {
            addresses,
            web,
            servers: pods.each_ref().map(|pod| pod.serve(TARGET)),
            pods,
            lab,
        }
    }

    /// Applies a Service with these endpoints, and waits until every agent has them.
    pub fn publish(&self, service: &Service, endpoints: impl IntoIterator<Item: Into<Endpoint>>) {
        self.lab.apply(service);
        self.lab.apply(&service.slices(endpoints));
        // Changes come in order, so an agent that has a later Service has the earlier ones.
        let marker = self.lab.service(&format!("marker-{}", fastrand::u32(..)));
        let marker = marker.port(Tcp, PORT, TARGET);
        self.lab.apply(&marker);
        self.lab.apply(&marker.slices(&self.pods));
        let nodes = self.lab.nodes().iter();
        for node in nodes.filter(|node| node.runs_holdfast() && node.proxy().is_running()) {
            eventually(&format!("{} has the change", node.name()), SETTLE, || {
                let frontend = marker.cluster_ip(Family::V6, PORT);
                !node.agent().programmed_backends(frontend).is_empty()
            });
            // Changes that come together are written in any order, but all before the next answer.
            node.agent().json::<Value>("status");
        }
    }

    /// With several nodes, the router spreads flows over them.
    pub fn enter_by(&self, nodes: &[usize]) {
        for family in Family::BOTH {
            let hop = |&node| format!(" nexthop via {}", self.lab.node(node).address(family));
            let hops: String = nodes.iter().map(hop).collect();
            (self.lab.router()).ip(&format!(
                "route replace {}{hops}",
                self.addresses.of(family)
            ));
        }
    }

    pub fn frontend(&self, family: Family) -> SocketAddr {
        (self.addresses.of(family), PORT).into()
    }

    pub fn dial(&self, protocol: Protocol, family: Family) -> Dial<'_> {
        let dial = self.lab.outside().dial(protocol, self.frontend(family));
        dial.timeout(SETTLE)
    }

    /// Opens flows of both families until each of `servers` has two in each.
    pub fn open(&self, protocol: Protocol, servers: usize) -> Vec<Open> {
        let mut all = Vec::new();
        for family in Family::BOTH {
            let mut counts = std::collections::BTreeMap::new();
            eventually("every backend has flows", SETTLE, || {
                let open = Open::new(self.dial(protocol, family));
                let count = counts.entry(open.server().to_owned()).or_insert(0);
                *count += 1;
                all.extend((*count <= 2).then_some(open));
                counts.values().filter(|count| **count >= 2).count() == servers
            });
        }
        all
    }

    /// Whether the backend saw the client's own address.
    pub fn is_client(&self, answer: &Answer) -> bool {
        self.lab
            .outside()
            .addresses()
            .both()
            .contains(&answer.peer.ip())
    }
}

impl Open {
    #[track_caller]
    pub fn new(dial: Dial) -> Self {
        let connection = dial.connect().unwrap();
        let answer = connection.ask().unwrap();
        Self(connection, answer)
    }

    pub fn server(&self) -> &str {
        &self.1.server
    }

    pub fn first_answer(&self) -> &Answer {
        &self.1
    }

    #[track_caller]
    pub fn is_unchanged(&self) {
        assert_eq!(self.0.ask().as_ref(), Ok(&self.1));
    }
}
