//! Two nodes that scenes rebuild under one running agent, since starting one is slow in emulation.

use lb_tests::harness::{Group, Test};
use lb_tests::{
    Family, Host, Lab, Node, Pod, Protocol, Proxy, SETTLE, Service, Shape, Source, eventually,
};

pub type Scene = (&'static str, fn(&Stage));

/// A table of scenes, each named after its function.
macro_rules! scenes {
    ($($scene:ident),+ $(,)?) => {
        &[$((stringify!($scene), $scene)),+]
    };
}
pub(crate) use scenes;

/// Leaves room for any tunnel's headers.
pub const POD_MTU: u16 = 1380;
/// Enough for segmentation offload and for several windows.
const BULK: usize = 300_000;

pub struct Stage {
    pub client: Pod,
    /// Services with one backend each, on this node and on the other.
    pub near: Service,
    pub far: Service,
    pub lab: Lab,
}

/// A test for every scene. They run in this order, on one stage.
pub fn group(scenes: &[Scene]) -> Group {
    let tests = scenes.iter().map(|&(name, scene)| Test::new(name, scene));
    Group::sharing(Stage::new, tests)
}

impl Stage {
    fn new() -> Self {
        let builder = Lab::builder()
            .nodes(2)
            .shape(Shape::Routed)
            .source(Source::Files);
        let lab = builder.proxy(Proxy::None).start();
        let pod = |node: &Node, name| {
            let pod = node.pod(name);
            pod.ip(&format!("link set eth0 mtu {POD_MTU}"));
            pod
        };
        let [far, near] = [(0, "far"), (1, "near")].map(|(node, name)| {
            let backend = pod(lab.node(node), name);
            backend.serve(8080);
            let service = lab.service(name).tcp_and_udp(80, 8080).with_node_ports();
            lab.apply(&service);
            lab.apply(&service.slices([&backend]));
            service
        });
        let stage = Self {
            client: pod(lab.node(1), "client"),
            near,
            far,
            lab,
        };
        stage.start_agent(&[]);
        stage
    }

    /// Emulation is too slow for the probes' time-outs, so health is off.
    pub fn start_agent(&self, args: &[&str]) {
        self.here()
            .start_proxy(Proxy::holdfast_with(&[&["--health=off"], args].concat()));
        self.here().wait_for_proxy();
    }

    /// Emulation makes the agent's looks at the firewall so costly that it takes them minutes apart.
    /// A new agent looks at once.
    pub fn expect_problem(&self, words: &[&str]) {
        self.here().proxy().stop();
        self.start_agent(&[]);
        self.here().agent().wait_for_problem(words);
    }

    /// The node with the agent.
    pub fn here(&self) -> &Node {
        self.lab.node(1)
    }

    pub fn there(&self) -> &Node {
        self.lab.node(0)
    }

    /// A pod, the node and the outside reach both backends.
    #[track_caller]
    pub fn expect_service(&self) {
        for service in [&self.near, &self.far] {
            self.expect_from(&self.client, service);
            self.expect_from(self.here(), service);
            self.expect_from_outside(service);
        }
    }

    #[track_caller]
    pub fn expect_from(&self, client: &Host, service: &Service) {
        for family in Family::BOTH {
            expect(client, service.cluster_ip(family, 80), service.name());
        }
    }

    #[track_caller]
    pub fn expect_from_outside(&self, service: &Service) {
        for family in Family::BOTH {
            let node_port = self.here().port(family, service.node_port(80));
            expect(self.lab.outside(), node_port, service.name());
        }
    }
}

/// Once the path answers at all, it carries a datagram and a stream whole.
#[track_caller]
pub fn expect(client: &Host, to: std::net::SocketAddr, server: &str) {
    let path = format!("{} reaches {to}", client.name());
    let answer = eventually(&path, SETTLE / 4, || {
        client.dial(Protocol::Tcp, to).timeout(SETTLE / 100).ask()
    });
    assert_eq!(answer.server, server, "{path}");
    for (protocol, length) in [(Protocol::Udp, 1200), (Protocol::Tcp, BULK)] {
        let echo = client
            .dial(protocol, to)
            .connect()
            .and_then(|open| open.echo(length));
        assert_eq!(echo, Ok(()), "{path} over {protocol:?}");
    }
}
