//! The cluster of most tests: an agent and its client, and two backends on two other nodes.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{
    Builder, Connection, Daemon, Failure, Family, Host, Lab, Load, Node, Pod, Protocol, Proxy,
    SETTLE, Server, Service, Source, Timeline, eventually,
};

/// Too short for a retransmitted SYN: an attempt that meets a dead backend fails.
pub const HASTY: Duration = Duration::from_millis(900);
/// Long enough for every retry.
pub const PATIENT: Duration = Duration::from_secs(10);
pub const EVICTIONS: &str = "holdfast_evictions_total";
pub const RETRIES: &str = "holdfast_retries_total";
pub const RESETS: &str = "holdfast_resets_total";
pub const DEATHS: &str = "holdfast_deaths_total";
pub const PROBES: &str = "holdfast_probes_total";

const INTERVAL: Duration = Duration::from_millis(50);

/// What a Service speaks. Its port is its target port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Web = 8080,
    Dns = 53,
    PlainUdp = 9090,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Death {
    Node,
    Process,
}

/// A pod that serves the web and plain UDP.
pub struct Backend {
    pub pod: Pod,
    pub web: Server,
    pub udp: Server,
    coredns: Option<Arc<Daemon>>,
}

pub struct World {
    pub client: Pod,
    pub survivor: Backend,
    pub victim: Backend,
    pub lab: Lab,
}

/// A NodePort Service with one port.
#[derive(Clone)]
pub struct App {
    pub service: Service,
    pub kind: Kind,
}

impl Backend {
    pub fn new(node: &Node, name: &str) -> Self {
        Self::serve(node.pod(name), None)
    }

    fn serve(pod: Pod, coredns: Option<Arc<Daemon>>) -> Self {
        Self {
            web: pod.serve_as(pod.name(), &[Tcp], Kind::Web as u16),
            udp: pod.serve_as(pod.name(), &[Udp], Kind::PlainUdp as u16),
            coredns,
            pod,
        }
    }

    pub fn kill(&self) {
        self.web.stop();
        self.udp.stop();
        self.coredns.iter().for_each(|coredns| coredns.kill());
    }

    pub fn restart(&mut self) {
        self.coredns.iter().for_each(|coredns| coredns.start());
        *self = Self::serve(self.pod.clone(), self.coredns.take());
    }
}

impl World {
    pub fn new() -> Self {
        Self::with_flags(&[])
    }

    pub fn with_flags(flags: &[&str]) -> Self {
        Self::start(Lab::builder().source(Source::Files), flags)
    }

    pub fn start(builder: Builder, flags: &[&str]) -> Self {
        let lab = builder
            .proxy(Proxy::None)
            .proxy_on(2, Proxy::holdfast_with(flags))
            .start();
        Self {
            client: lab.node(2).pod("client"),
            survivor: Backend::new(lab.node(0), "survivor"),
            victim: Backend::new(lab.node(1), "victim"),
            lab,
        }
    }

    /// Both backends run CoreDNS too.
    pub fn with_dns() -> Self {
        let mut world = Self::new();
        for backend in [&mut world.survivor, &mut world.victim] {
            backend.coredns = Some(backend.pod.serve_dns());
        }
        world
    }

    /// The node of the agent and the client.
    pub fn here(&self) -> &Node {
        self.lab.node(2)
    }

    /// The victim's node.
    pub fn there(&self) -> &Node {
        self.lab.node(1)
    }

    pub fn both(&self) -> [&Pod; 2] {
        [&self.survivor.pod, &self.victim.pod]
    }

    /// A Service that is yet to be applied.
    pub fn draft(&self, name: &str, kind: Kind) -> App {
        let protocol = if kind == Kind::Web { Tcp } else { Udp };
        let service = self
            .lab
            .service(name)
            .port(protocol, kind as u16, kind as u16);
        let service = service.with_node_ports();
        App { service, kind }
    }

    /// Applies a Service and waits until the kernel has its backends.
    pub fn publish(&self, app: &App, pods: &[&Pod]) {
        self.lab.apply(&app.service.slices(pods.iter().copied()));
        self.lab.apply(&app.service);
        self.await_programmed(app, pods);
    }

    /// A Service of the survivor and the victim, which have passed their first probes, as have their
    /// nodes.
    pub fn expose(&self, kind: Kind) -> App {
        let app = self.draft(&format!("{kind:?}").to_lowercase(), kind);
        self.publish(&app, &self.both());
        if kind != Kind::PlainUdp {
            for pod in self.both() {
                self.await_state(pod, kind, "healthy");
            }
        }
        self.here().agent().wait_for_nodes(2);
        app
    }

    /// One from a pod, one from the node and one from outside, in each family.
    pub fn connections(&self, app: &App, server: &str) -> Vec<Connection> {
        self.here()
            .agent()
            .wait_for_routes(app.service.cluster_ips());
        let calls = |family| {
            [
                (&*self.client, app.cluster_ip(family)),
                (self.here(), app.cluster_ip(family)),
                (self.lab.outside(), app.node_port(self.here(), family)),
            ]
        };
        let calls = Family::BOTH.into_iter().flat_map(calls);
        calls
            .map(|(client, to)| reach(client, Tcp, to, server))
            .collect()
    }

    /// Calls until the victim has answered the client in each family.
    pub fn hear_from_victim(&self, app: &App) {
        for to in Family::BOTH.map(|family| app.cluster_ip(family)) {
            eventually("the victim answers", SETTLE, || {
                request(&self.client, app.kind, to, PATIENT).unwrap() == "victim"
            });
        }
    }

    pub fn kill_victim(&self, death: Death) {
        match death {
            Death::Node => self.there().cut(),
            Death::Process => self.victim.kill(),
        }
    }

    pub fn revive_victim(&mut self, death: Death) {
        match death {
            Death::Node => self.there().restore(),
            Death::Process => self.victim.restart(),
        }
    }

    /// Whether the kernel has exactly these backends for the ClusterIPs.
    pub fn programmed(&self, app: &App, pods: &[&Pod]) -> Result<(), BTreeSet<SocketAddr>> {
        Family::BOTH.into_iter().try_for_each(|family| {
            let found = self
                .here()
                .agent()
                .programmed_backends(app.cluster_ip(family));
            let wanted = pods.iter().map(|pod| pod.port(family, app.kind as u16));
            if found == wanted.collect() {
                Ok(())
            } else {
                Err(found)
            }
        })
    }

    #[track_caller]
    pub fn await_programmed(&self, app: &App, pods: &[&Pod]) {
        let names: Vec<_> = pods.iter().map(|pod| pod.name()).collect();
        let what = format!("{} has the backends {names:?}", app.service.name());
        eventually(&what, SETTLE, || self.programmed(app, pods));
    }

    /// Waits until health says so of a port, in both families.
    #[track_caller]
    pub fn await_state(&self, host: &Host, kind: Kind, state: &str) {
        let addresses = host.addresses().both();
        eventually(
            &format!("{kind:?} on {} is {state}", host.name()),
            SETTLE,
            || {
                let mut found = self.here().agent().backends();
                found.retain(|backend| {
                    addresses.contains(&backend.address) && backend.port == kind as u16
                });
                let holds = found.len() == 2 && found.iter().all(|backend| backend.state == state);
                if holds { Ok(()) } else { Err(found) }
            },
        );
    }

    #[track_caller]
    pub fn await_metric(&self, series: &str, least: f64) {
        eventually(&format!("{series} reaches {least}"), SETTLE, || {
            let value = self.here().metric(series);
            if value >= least { Ok(()) } else { Err(value) }
        });
    }
}

impl App {
    pub fn map(self, change: impl FnOnce(Service) -> Service) -> Self {
        let service = change(self.service);
        Self { service, ..self }
    }

    pub fn cluster_ip(&self, family: Family) -> SocketAddr {
        self.service.cluster_ip(family, self.kind as u16)
    }

    pub fn node_port(&self, node: &Node, family: Family) -> SocketAddr {
        node.port(family, self.service.node_port(self.kind as u16))
    }

    /// Requests to the ClusterIPs, over IPv4 and IPv6 in turn.
    pub fn load(&self, client: &Host, timeout: Duration) -> Load {
        self.load_at(
            client,
            Family::BOTH.map(|family| self.cluster_ip(family)),
            timeout,
        )
    }

    pub fn load_at(&self, client: &Host, to: [SocketAddr; 2], timeout: Duration) -> Load {
        let (client, kind) = (client.clone(), self.kind);
        Load::start(INTERVAL, move |n| {
            request(&client, kind, to[n % 2], timeout)
        })
    }
}

/// Calls until it has a flow to this server.
pub fn reach(client: &Host, protocol: Protocol, to: SocketAddr, server: &str) -> Connection {
    eventually(&format!("a flow reaches {server}"), SETTLE, || {
        let flow = client.dial(protocol, to).timeout(HASTY).connect().ok()?;
        (flow.ask().ok()?.server == server).then_some(flow)
    })
}

#[track_caller]
pub fn assert_unbroken(connections: &[Connection]) {
    for connection in connections {
        connection.socket().set_read_timeout(Some(SETTLE)).unwrap();
        assert_eq!(
            connection.echo(1000),
            Ok(()),
            "from {}",
            connection.local_address()
        );
    }
}

fn request(
    client: &Host,
    kind: Kind,
    to: SocketAddr,
    timeout: Duration,
) -> Result<String, Failure> {
    match kind {
        Kind::Web => Ok(client.dial(Tcp, to).timeout(timeout).ask()?.server),
        Kind::PlainUdp => Ok(client.dial(Udp, to).timeout(timeout).ask()?.server),
        Kind::Dns => client.dial(Udp, to).timeout(timeout).resolve(),
    }
}

/// Waits until `count` attempts that start from now on have ended, and returns them.
#[track_caller]
pub fn next(load: &Load, count: usize) -> Timeline {
    let start = Instant::now();
    eventually("the load goes on", SETTLE, || {
        Some(load.timeline().during(start..)).filter(|timeline| timeline.attempts().len() >= count)
    })
}

/// Stops a load after 30 more attempts, and returns all that started meanwhile.
#[track_caller]
pub fn finish(load: Load) -> Timeline {
    let start = Instant::now();
    next(&load, 30);
    load.stop().during(start..)
}

/// Every attempt was answered, and by exactly these servers.
#[track_caller]
pub fn assert_served_by(timeline: &Timeline, servers: &[&str]) {
    let failures = timeline.failures();
    assert!(
        failures.is_empty(),
        "of {}, these failed: {failures:?}",
        timeline.attempts().len()
    );
    assert_eq!(timeline.servers(), servers.iter().copied().collect());
}

/// Until [`lift`], a host applies `verdict` to each new TCP connection. Others are not touched.
pub fn bar_connections(host: &Host, verdict: &str) {
    filter(
        host,
        "input",
        &format!("tcp flags & (syn | ack) == syn {verdict}"),
    );
}

/// Until [`lift`], a host applies these rules at a netfilter hook.
pub fn filter(host: &Host, hook: &str, rules: &str) {
    host.nft(&format!(
        "table inet test {{
            counter seen {{}}
            chain rules {{
                type filter hook {hook} priority filter + 1
                {rules}
            }}
        }}"
    ));
}

/// How many packets a [`filter`] has put through `counter name seen`.
pub fn seen(host: &Host) -> u64 {
    let listing = host.run("nft list counter inet test seen");
    let mut words = listing
        .split_whitespace()
        .skip_while(|&word| word != "packets");
    words
        .nth(1)
        .and_then(|count| count.parse().ok())
        .expect("a packet count")
}

pub fn lift(host: &Host) {
    host.nft("delete table inet test");
}
