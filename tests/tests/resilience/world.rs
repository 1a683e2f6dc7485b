//! The cluster of these tests. Only its last node, `here`, runs an agent.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;

use lb_tests::{
    Builder, Family, Host, Lab, Node, Pod, Proxy, Response, SETTLE, Server, Service, Source,
    eventually,
};

pub const PORT: u16 = 80;
pub const TARGET: u16 = 8080;
pub const HEALTH_PORT: u16 = 10_256;

pub struct World {
    pub client: Pod,
    /// The first is here, and the others on the node before.
    pub backends: [Pod; 3],
    pub servers: [Server; 3],
    /// A NodePort Service, which starts with all the backends.
    pub web: Service,
    pub lab: Lab,
}

pub fn from_files() -> Builder {
    Lab::builder().nodes(2).source(Source::Files)
}

pub fn with_apiserver() -> Builder {
    Lab::builder().nodes(2)
}

impl World {
    pub fn start(builder: Builder, flags: &[&str]) -> Self {
        let world = Self::without_agent(builder);
        world.start_agent(flags);
        world
    }

    pub fn without_agent(builder: Builder) -> Self {
        let lab = builder.proxy(Proxy::None).start();
        let [.., there, here] = lab.nodes() else {
            panic!("a world has two nodes or more")
        };
        let backends = [here.pod("near"), there.pod("far-1"), there.pod("far-2")];
        let web = lab
            .service("web")
            .tcp_and_udp(PORT, TARGET)
            .with_node_ports();
        lab.apply(&web);
        lab.apply(&web.slices(&backends));
        Self {
            client: here.pod("client"),
            servers: backends.each_ref().map(|pod| pod.serve(TARGET)),
            backends,
            web,
            lab,
        }
    }

    pub fn here(&self) -> &Node {
        self.lab.nodes().last().unwrap()
    }

    /// Waits until it is ready. Its log starts afresh.
    pub fn start_agent(&self, flags: &[&str]) {
        self.here().start_proxy(Proxy::holdfast_with(flags));
        self.here().wait_for_proxy();
    }

    pub fn restart_agent(&self, flags: &[&str]) {
        self.here().proxy().stop();
        self.start_agent(flags);
    }

    /// Every kind of client, with the address at which it calls a Service.
    pub fn paths(&self, service: &Service) -> Vec<(Host, SocketAddr)> {
        let paths = |family| {
            [
                (Host::clone(&self.client), service.cluster_ip(family, PORT)),
                (Host::clone(self.here()), service.cluster_ip(family, PORT)),
                (
                    self.lab.outside().clone(),
                    self.here().port(family, service.node_port(PORT)),
                ),
            ]
        };
        Family::BOTH.into_iter().flat_map(paths).collect()
    }

    /// Gives `web` these backends, and waits until the kernel has them.
    #[track_caller]
    pub fn move_web_to(&self, pods: &[Pod]) {
        self.lab.apply(&self.web.slices(pods));
        self.wait_for_backends(&self.web, pods);
    }

    #[track_caller]
    pub fn wait_for_backends(&self, service: &Service, pods: &[Pod]) {
        eventually("the maps hold the right backends", SETTLE, || {
            self.has_backends(service, pods)
        });
    }

    /// Whether the kernel has just these backends for TCP and UDP together, or else what it has.
    pub fn has_backends(
        &self,
        service: &Service,
        pods: &[Pod],
    ) -> Result<(), BTreeSet<SocketAddr>> {
        Family::BOTH.into_iter().try_for_each(|family| {
            let found = self
                .here()
                .agent()
                .programmed_backends(service.cluster_ip(family, PORT));
            let wanted = pods.iter().map(|pod| pod.port(family, TARGET)).collect();
            if found == wanted { Ok(()) } else { Err(found) }
        })
    }

    /// Waits for a line of the agent's log that has all of `words`.
    #[track_caller]
    pub fn wait_for_log(&self, words: &[&str]) {
        eventually(&format!("the agent logs {words:?}"), SETTLE, || {
            let log = self.here().proxy().log();
            log.lines()
                .any(|line| words.iter().all(|word| line.contains(word)))
        });
    }

    pub fn healthz(&self) -> Response {
        let address = self.here().port(Family::V4, HEALTH_PORT);
        eventually("the health port answers", SETTLE, || {
            self.here().get(address, "/healthz")
        })
    }

    pub fn agent_resident_kibibytes(&self) -> u64 {
        let status = fs::read_to_string(format!(
            "/proc/{}/status",
            self.here().proxy().pid().unwrap()
        ))
        .unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:"))
            .unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    }
}
