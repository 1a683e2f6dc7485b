//! A node with a real agent, whose programs the cases run.
//!
//! ```text
//!                    eth0 ── router ── outside; worker-1 and its pods
//! client ── master ─ wide ── a network with the same MTU
//!                    narrow ── one with a smaller MTU
//! ```

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering};

use lb_tests::{
    Addresses, Endpoint, Family, Host, Lab, Node, Pod, Protocol, Proxy, Service, Source,
};
use serde_json::{Value, json};

use super::hook::Hook;
use super::wire::{Link, Mac, Packet};

pub const PORT: u16 = 80;
pub const TARGET: u16 = 8080;
pub const YOUNG_FLOWS: usize = 1024;
/// Retry needs health on, but no case wants an eviction, however slow the machine.
const FLAGS: [&str; 6] = [
    "--probe-fall=100",
    "--xdp=generic",
    "--uplink",
    "eth0",
    "wide",
    "narrow",
];
const SIDE_NEIGHBOUR: Mac = [2, 0, 0, 0, 9, 9];

pub struct Rig {
    pub client: Pod,
    /// The backend of `web`, `twin` and `crowded`, on the other node.
    pub remote: Pod,
    pub web: Service,
    pub twin: Service,
    /// Its target port is its own, so that it can run out of source ports.
    pub crowded: Service,
    /// Its backend is `client`.
    pub own: Service,
    pub empty: Service,
    /// Its traffic policies are `Local`, and its only backend is `remote`.
    pub elsewhere: Service,
    /// The only Service with health on. It has two live backends.
    pub pair: Service,
    pub wide: Side,
    pub narrow: Side,
    pub from_pod: Link,
    pub from_router: Link,
    pub from_worker: Link,
    next_port: AtomicU16,
    lab: Lab,
}

/// A further uplink, with the one backend of a Service behind it.
pub struct Side {
    pub service: Service,
    pub node: Addresses,
    pub backend: Addresses,
    pub from_backend: Link,
}

/// The programs at their devices.
pub struct Hooks {
    pub pod_in: Hook,
    pub pod_out: Hook,
    pub uplink_in: Hook,
    pub uplink_out: Hook,
    pub xdp: Hook,
    pub wide_in: Hook,
    pub wide_xdp: Hook,
}

impl Rig {
    pub fn start() -> Self {
        let lab = Lab::builder()
            .nodes(2)
            .source(Source::Files)
            .proxy(Proxy::None)
            .start();
        let (node, worker) = (lab.node(0), lab.node(1));
        let (client, remote) = (node.pod("client"), worker.pod("remote"));

        let pair = lab
            .service("pair")
            .port(Protocol::Tcp, PORT, 9000)
            .with_node_ports();
        worker.serve(9000);
        remote.serve(9000);
        lab.apply(&pair);
        lab.apply(&pair.slices([worker.endpoint(), remote.endpoint()]));

        let local = json!({ "internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local" });
        let elsewhere = unjudged(&lab, "elsewhere", TARGET, Some(remote.endpoint())).spec(local);
        lab.apply(&elsewhere);

        let link_from = |peer: &Host, device| {
            let source = peer.link(device).mac();
            add_neighbour(node, "eth0", peer.addresses(), source);
            Link {
                source,
                destination: node.link("eth0").mac(),
            }
        };
        let rig = Self {
            web: unjudged(&lab, "web", TARGET, Some(remote.endpoint())),
            twin: unjudged(&lab, "twin", TARGET, Some(remote.endpoint())),
            crowded: unjudged(&lab, "crowded", TARGET + 1, Some(remote.endpoint())),
            own: unjudged(&lab, "own", TARGET, Some(client.endpoint())),
            empty: unjudged(&lab, "empty", TARGET, None),
            elsewhere,
            pair,
            wide: Side::create(&lab, "wide", 1, 1500),
            narrow: Side::create(&lab, "narrow", 2, 1400),
            from_pod: Link {
                source: client.link("eth0").mac(),
                destination: node.link("cni0").mac(),
            },
            from_router: link_from(lab.router(), "switch"),
            from_worker: link_from(worker, "eth0"),
            next_port: AtomicU16::new(32_768),
            client,
            remote,
            lab,
        };
        rig.start_agent(&[&format!("--max-recent-flows={YOUNG_FLOWS}")]);
        rig
    }

    pub fn start_agent(&self, flags: &[&str]) {
        self.node()
            .start_proxy(Proxy::holdfast_with(&[&FLAGS, flags].concat()));
        self.node().wait_for_proxy();
    }

    pub fn node(&self) -> &Node {
        self.lab.node(0)
    }

    pub fn hooks(&self) -> Hooks {
        let (bpffs, pod) = (self.node().agent().bpffs(), self.client.device());
        let hook = |program, device| Hook::new(&bpffs, program, device);
        Hooks {
            pod_in: hook("lb_ingress", &pod),
            pod_out: hook("lb_egress", &pod),
            uplink_in: hook("lb_ingress", "eth0"),
            uplink_out: hook("lb_egress", "eth0"),
            xdp: hook("lb_xdp", "eth0"),
            wide_in: hook("lb_ingress", "wide"),
            wide_xdp: hook("lb_xdp", "wide"),
        }
    }

    /// A source port that no case has used.
    pub fn fresh_port(&self) -> u16 {
        self.next_port.fetch_add(1, Ordering::Relaxed)
    }

    pub fn backend(&self, family: Family) -> SocketAddr {
        self.remote.port(family, TARGET)
    }

    /// A new flow from the client pod to a ClusterIP.
    pub fn pod_calls(&self, service: &Service, protocol: Protocol, family: Family) -> Packet {
        let client = self.client.port(family, self.fresh_port());
        Packet::first(protocol, client, service.cluster_ip(family, PORT)).on(self.from_pod)
    }

    /// A new flow from outside to a NodePort.
    pub fn outsider_calls(&self, service: &Service, protocol: Protocol, family: Family) -> Packet {
        let client = self.lab.outside().port(family, self.fresh_port());
        let node_port = self.node().port(family, service.node_port(PORT));
        Packet::first(protocol, client, node_port).on(self.from_router)
    }

    /// How many halves of the flow that `first` opened are among the established ones.
    pub fn established_halves(&self, first: &Packet) -> usize {
        let map = if first.from.is_ipv4() {
            "lb_flows4"
        } else {
            "lb_flows6"
        };
        let is_half = |entry: &&Value| {
            let port = first.from.port();
            let (key, to) = (
                &entry["key"]["tuple"]["ports"],
                &entry["value"]["to"]["ports"],
            );
            (key["source"] == port && key["destination"] == first.to.port())
                || (to["destination"] == port && to["source"] == first.to.port())
        };
        self.node().agent().dump(map).iter().filter(is_half).count()
    }
}

impl Side {
    fn create(lab: &Lab, name: &str, number: u8, mtu: u16) -> Self {
        let host = |host: u8| Addresses {
            v4: [172, 16, number, host].into(),
            v6: [0xfd00, 0x172, number.into(), 0, 0, 0, 0, host.into()].into(),
        };
        let (node, backend) = (host(1), host(2));
        lab.node(0).ip(&format!(
            "link add {name} mtu {mtu} up type veth peer name {name} netns router
             address add {}/24 dev {name}
             address add {}/64 dev {name}",
            node.v4, node.v6
        ));
        lab.router().ip(&format!("link set {name} up"));
        add_neighbour(lab.node(0), name, backend, SIDE_NEIGHBOUR);
        Self {
            service: unjudged(lab, name, TARGET, Some(Endpoint::at(backend))),
            node,
            backend,
            from_backend: Link {
                source: SIDE_NEIGHBOUR,
                destination: lab.node(0).link(name).mac(),
            },
        }
    }
}

/// Applies a NodePort Service that is exempt from health, so that nothing need listen behind it.
fn unjudged(lab: &Lab, name: &str, target: u16, endpoint: Option<Endpoint>) -> Service {
    let exempt = json!({ "metadata": { "annotations": { "holdfast.lb/health": "off" } } });
    let service = lab
        .service(name)
        .tcp_and_udp(PORT, target)
        .with_node_ports()
        .patch(exempt);
    lab.apply(&service);
    lab.apply(&service.slices(endpoint));
    service
}

/// A test run sends nothing, so the node would never learn it.
fn add_neighbour(node: &Node, device: &str, addresses: Addresses, mac: Mac) {
    let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
    let add =
        |address| format!("neighbour replace {address} lladdr {mac} dev {device} nud permanent\n");
    node.ip(&addresses.both().map(add).concat());
}
