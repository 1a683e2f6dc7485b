//! The second story that the demo tells: the node that holds a load-balancer address loses power.
//!
//! The address is in the nodes' own subnet, and one of two workers holds it. The backends are on the
//! other two nodes, and the clients are outside.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::Protocol::Tcp;
use crate::network::NODES;
use crate::{
    Addresses, Builder, Connection, Family, Lab, Load, Node, Pod, Proxy, SETTLE, eventually, tool,
    write_file,
};

const ADDRESSES: Addresses = NODES.host(100);
const PORT: u16 = 80;
const TARGET: u16 = 8080;
/// Between the attempts that find out when new connections work again.
const ATTEMPT_GAP: Duration = Duration::from_millis(10);
/// Between the requests on a busy connection.
const REQUEST_GAP: Duration = Duration::from_millis(100);
/// A connection that has no answer for this long is broken.
const PATIENCE: Duration = Duration::from_secs(15);

/// What moves the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mover {
    /// Holdfast's `--announce`.
    Holdfast,
    /// keepalived at its defaults, for IPv4.
    Keepalived,
    /// The same with VRRP 3, and an advertisement every 50 ms.
    TunedKeepalived,
}

pub struct Takeover {
    /// The index of the node that holds the address while all is well.
    holder: usize,
    pub lab: Lab,
}

/// Open connections, of which every other one is in constant use.
pub struct Connections {
    idle: Vec<Connection>,
    busy: Vec<JoinHandle<bool>>,
    is_over: Arc<AtomicBool>,
}

impl Takeover {
    /// The Service asks for direct return, which kube-proxy ignores.
    pub fn stage(builder: Builder, proxy: Proxy, mover: Mover) -> Self {
        let proxy = match (proxy, mover) {
            (Proxy::Holdfast(mut flags), Mover::Holdfast) => {
                flags.push(format!("--announce={}", NODES.flag()));
                Proxy::Holdfast(flags)
            }
            (proxy, _) => proxy,
        };
        let lab = builder.nodes(3).proxy(proxy).start();
        let mut master = lab.node(0).manifest();
        master["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"] =
            "".into();
        lab.apply(&master);
        if mover != Mover::Holdfast {
            start_keepalived(lab.node(1), 150, mover);
            start_keepalived(lab.node(2), 100, mover);
        }

        let pods = [0, 1, 2].map(|node| lab.node(node).pod(&format!("web-{node}")));
        pods.iter().for_each(|pod| _ = pod.serve(TARGET));
        let direct = serde_json::json!({ "annotations": { "holdfast.lb/direct-return": "on" } });
        let web = lab
            .service("web")
            .port(Tcp, PORT, TARGET)
            .load_balancer(ADDRESSES);
        let web = web.patch(serde_json::json!({ "metadata": direct }));
        lab.apply(&web.slices(&pods[..1]));
        lab.apply(&web);
        let mut story = Self { holder: 1, lab };
        if mover == Mover::Holdfast {
            story.holder = story.settled_holder();
        }
        let backends: [&Pod; 2] = [&pods[0], &pods[3 - story.holder]];
        story.lab.apply(&web.slices(backends));
        story.wait_for_holder();
        for pod in backends {
            eventually(&format!("{} serves", pod.name()), SETTLE, || {
                story.ask().is_ok_and(|server| server == pod.name())
            });
        }
        story
    }

    /// The worker that both workers' agents name, once each hands flows to both other nodes. Until
    /// then some connections would be masqueraded, and would die with the holder.
    fn settled_holder(&self) -> usize {
        for node in [1, 2] {
            self.lab.node(node).agent().wait_for_owners(2);
        }
        eventually("the agents agree on a holder", SETTLE, || {
            let named = [1, 2].map(|node| {
                let status: Value = self.lab.node(node).agent().json("status");
                let addresses = status["announcement"]["addresses"].as_array().cloned();
                let mut addresses = addresses.into_iter().flatten();
                let entry = addresses.find(|it| it["address"] == ADDRESSES.v4.to_string())?;
                (1..3).find(|&node| entry["holder"] == self.lab.node(node).name())
            });
            named[0].filter(|_| named[0] == named[1])
        })
    }

    pub fn frontend(&self) -> SocketAddr {
        (ADDRESSES.v4, PORT).into()
    }

    pub fn holder(&self) -> &Node {
        self.lab.node(self.holder)
    }

    /// The worker that takes over.
    pub fn stand_by(&self) -> &Node {
        self.lab.node(3 - self.holder)
    }

    fn ask(&self) -> Result<String, crate::Failure> {
        let dial = self.lab.outside().dial(Tcp, self.frontend());
        Ok(dial.timeout(Duration::from_millis(300)).ask()?.server)
    }

    /// Waits until the router sends the address's traffic to its usual holder.
    #[track_caller]
    pub fn wait_for_holder(&self) {
        let mac = self.holder().link("eth0").address;
        eventually("the usual holder serves", SETTLE, || {
            let is_served = self.ask().is_ok();
            let entry = (self.lab.router()).run(&format!("ip neighbour show {}", ADDRESSES.v4));
            (is_served && entry.contains(&mac))
                .then_some(())
                .ok_or(entry)
        });
    }

    /// Overrides the announcement with a route, or with `None` removes that.
    pub fn route_by(&self, node: Option<&Node>) {
        let address = IpAddr::from(ADDRESSES.v4);
        self.lab.router().ip(&match node {
            Some(node) => format!("route replace {address} via {}", node.address(Family::V4)),
            None => format!("route delete {address}"),
        });
    }

    pub fn open(&self, count: usize) -> Connections {
        let connect = |_| {
            let dial = self.lab.outside().dial(Tcp, self.frontend());
            let connection = dial.timeout(PATIENCE).connect().expect("connect");
            connection.ask().map(|_| connection).expect("an answer")
        };
        let is_over = Arc::new(AtomicBool::new(false));
        let keep_busy = |connection: Connection| {
            let is_over = Arc::clone(&is_over);
            thread::spawn(move || {
                while !is_over.load(Relaxed) {
                    thread::sleep(REQUEST_GAP.mul_f64(0.5 + fastrand::f64()));
                    if connection.ask().is_err() {
                        return false;
                    }
                }
                true
            })
        };
        Connections {
            idle: (0..count / 2).map(connect).collect(),
            busy: (count / 2..count).map(connect).map(keep_busy).collect(),
            is_over,
        }
    }

    /// Cuts the holder's power, and returns how long it took until a new connection was answered.
    pub fn cut_power(&self) -> Duration {
        let (client, frontend) = (self.lab.outside().clone(), self.frontend());
        let attempts = Load::start(ATTEMPT_GAP, move |_| {
            let dial = client
                .dial(Tcp, frontend)
                .timeout(Duration::from_millis(500));
            Ok(dial.ask()?.server)
        });
        // Otherwise the loss would keep step with the holder's last return.
        thread::sleep(Duration::from_millis(fastrand::u64(100..1100)));
        self.holder().cut_off();
        let cut = Instant::now();
        self.holder().cut();
        eventually("new connections work again", SETTLE, || {
            let timeline = attempts.timeline().during(cut..);
            let answered = timeline.attempts().iter().filter(|it| it.outcome.is_ok());
            answered
                .map(|attempt| attempt.started + attempt.took - cut)
                .min()
        })
    }
}

impl Connections {
    /// Uses each once more, closes all, and returns how many have failed.
    pub fn broken(mut self) -> usize {
        self.is_over.store(true, Relaxed);
        let idle = self
            .idle
            .drain(..)
            .map(|it| thread::spawn(move || it.ask().is_ok()));
        let all = Vec::from_iter(idle.chain(self.busy.drain(..)));
        let outcomes = all
            .into_iter()
            .map(|thread| thread.join().expect("no panic"));
        outcomes.filter(|has_lasted| !has_lasted).count()
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
    }
}

fn start_keepalived(node: &Node, priority: u8, mover: Mover) {
    let tuning = match mover {
        Mover::TunedKeepalived => "version 3\n advert_int 0.05",
        _ => "",
    };
    let settings = format!(
        "vrrp_instance web {{
            interface eth0
            virtual_router_id 50
            priority {priority}
            {tuning}
            virtual_ipaddress {{
                {}
            }}
        }}\n",
        ADDRESSES.v4
    );
    let file = write_file(format!("{}/keepalived.conf", node.name()), settings);
    // It is unpacked rather than installed, so it runs under the loader that came with it.
    let root = tool("debian-keepalived");
    let loader = root.join("lib/x86_64-linux-gnu/ld-linux-x86-64.so.2");
    let (root, file) = (root.display(), file.display());
    let arguments = [
        "--library-path".to_owned(),
        format!("{root}/usr/lib/x86_64-linux-gnu:{root}/lib/x86_64-linux-gnu"),
        format!("{root}/usr/sbin/keepalived"),
        "--dont-fork".to_owned(),
        "--log-console".to_owned(),
        "--no-syslog".to_owned(),
        "--vrrp".to_owned(),
        format!("--use-file={file}"),
        format!("--pid={file}.pid"),
        format!("--vrrp_pid={file}.vrrp.pid"),
    ];
    node.spawn(&loader, arguments.into());
}
