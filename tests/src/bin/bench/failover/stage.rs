//! The cluster that the runs of one lane share.

use std::io::Write;
use std::process::{Child, Stdio};
use std::thread;
use std::time::Instant;

use lb_tests::{Lab, Node, Pod, Proxy};

use crate::farm::{Farm, Greeter};

pub const WEB_PORT: u16 = 8080;
/// The TCP ports that the crowded node's backends answer on.
pub const FARM_PORTS: [u16; 2] = [8081, 8082];

/// The nodes after the master. Those from `Tcp` on have a proxy.
#[derive(Clone, Copy)]
pub enum Role {
    /// It holds the backends that survive, and those whose processes die.
    Living = 1,
    Dying,
    Crowded,
    Tcp,
    Dns,
    Patient,
    Killed,
    Idle,
    OwnSockets,
    KubeProxy,
}

const CLIENTS: [Role; 7] = [
    Role::Tcp,
    Role::Dns,
    Role::Patient,
    Role::Killed,
    Role::Idle,
    Role::OwnSockets,
    Role::KubeProxy,
];

pub struct Stage {
    pub survivor: Pod,
    _greeters: Vec<Greeter>,
    pub farm: Farm,
    clients: [Pod; 7],
    pub lab: Lab,
}

/// A node's place on the switch, with `ip` standing by to take it away: the time that a program
/// takes to start would be counted as part of the outage.
pub struct Plug {
    ip: Child,
    command: String,
}

impl Stage {
    pub fn new() -> Self {
        let builder = Lab::builder().nodes(Role::KubeProxy as u8 + 1);
        let builder =
            (0..Role::Tcp as usize).fold(builder, |builder, n| builder.proxy_on(n, Proxy::None));
        let lab = builder
            .proxy_on(Role::KubeProxy as usize, Proxy::Nftables)
            .start();

        let survivor = lab.node(Role::Living as usize).pod("survivor");
        let ports = FARM_PORTS.into_iter().chain([WEB_PORT]);
        let greeters = ports.map(|port| Greeter::start(&survivor, port)).collect();
        survivor.serve_dns();
        let client = |role| {
            lab.node(role as usize)
                .pod(&format!("client-{}", role as usize))
        };
        Self {
            survivor,
            _greeters: greeters,
            farm: Farm::start(&lab, lab.node(Role::Crowded as usize), FARM_PORTS),
            clients: CLIENTS.map(client),
            lab,
        }
    }

    pub fn node(&self, role: Role) -> &Node {
        self.lab.node(role as usize)
    }

    pub fn client(&self, role: Role) -> &Pod {
        &self.clients[role as usize - Role::Tcp as usize]
    }

    pub fn plug(&self, role: Role) -> Plug {
        let mut ip = self.lab.router().command("ip");
        let ip = ip.args(["-batch", "-"]).stdin(Stdio::piped()).spawn();
        Plug {
            ip: ip.expect("run ip"),
            command: format!("link set dev {} nomaster\n", self.node(role).name()),
        }
    }

    /// The nodes that run Holdfast.
    pub fn agents(&self) -> impl Iterator<Item = &Node> {
        self.lab.nodes().iter().filter(|node| node.runs_holdfast())
    }
}

impl Plug {
    /// Silences the node until it is restored. Returns a moment just before that.
    pub fn pull(&mut self) -> Instant {
        let (mut input, moment) = (self.ip.stdin.take().expect("one pull"), Instant::now());
        input.write_all(self.command.as_bytes()).expect("tell ip");
        moment
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        let is_done = self.ip.wait().is_ok_and(|status| status.success());
        assert!(
            is_done || thread::panicking(),
            "ip failed: {}",
            self.command
        );
    }
}
