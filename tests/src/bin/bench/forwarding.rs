//! Small packets a second that one core forwards from a NodePort to a backend on another node.
//!
//! The switch puts one answered UDP flow, 64 bytes a frame (80 for IPv6), into a node's receive ring
//! in bursts, as raw frames like a network card's. A kernel thread of its own serves that ring, and
//! so does all the node's work on them. A program on the switch counts and drops what the node sends
//! on to the backend's address and port. The figure is the packets counted over the CPU time of that
//! thread. Each proxy has a node of its own, with the lab's firewall, and they take turns.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{fs, thread};

use lb_tests::Protocol::Udp;
use lb_tests::{Connection, Family, Lab, Node, Pod, Proxy, SETTLE, eventually};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::bind;
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};

use crate::Options;
use crate::figure::Bound::AtLeast;
use crate::figure::Figure;
use crate::frames::{Device, Ends};
use crate::measure::{interleave, pin_task_to_core, pin_to_core, task_cpu_time};
use crate::packet::TARGET_PORT;
use crate::programs::{Hook, Programs};

/// By then netfilter and Holdfast both take an answered UDP flow for a stream.
const STREAM_AGE: Duration = Duration::from_millis(2200);
/// Three full polls, which a veth's ring has room for.
const BURST: u64 = 192;

/// One proxy's node, seen from its port on the switch.
struct Lane {
    programs: Programs,
    sender: Socket,
    receiver: Pid,
    /// The flow of each family, and its frame.
    flows: [(Connection, Vec<u8>); 2],
}

pub fn run(options: &Options) -> Vec<Figure> {
    let lab = Lab::builder()
        .nodes(5)
        .offload(false)
        .proxy_on(0, Proxy::None)
        .proxy_on(1, Proxy::holdfast_with(&["--xdp=native"]))
        .proxy_on(3, Proxy::Nftables)
        .proxy_on(4, Proxy::Iptables)
        .start();
    let backend = lab.node(0).pod("backend");
    backend.serve(TARGET_PORT);
    let service = lab.service("small").port(Udp, 80, TARGET_PORT);
    let service = service.with_node_ports();
    lab.apply(&service.slices([&backend]));
    lab.apply(&service);

    let lanes = [(1, Hook::Xdp), (2, Hook::Tc), (3, Hook::Tc), (4, Hook::Tc)];
    let mut lanes = lanes
        .map(|(node, sink)| Lane::open(&lab, lab.node(node), service.node_port(80), sink, options));
    thread::sleep(STREAM_AGE);
    for (flow, _) in lanes.iter().flat_map(|lane| &lane.flows) {
        flow.ask().expect("the flow is still answered");
    }

    let bursts = options.size(200, 20);
    let [xdp, tc, nftables, iptables, xdp6, tc6, nftables6, _] = lab.router().enter(|| {
        pin_to_core(0);
        interleave(options.runs(), |contender| {
            lanes[contender % 4].rate(Family::BOTH[contender / 4], &backend, bursts)
        })
    });
    for (node, path) in [(1, "xdp"), (2, "tc_direct")] {
        let series = format!("holdfast_packets_total{{path=\"{path}\"}}");
        let sent = (2 * options.runs()) as f64 * (bursts * BURST) as f64;
        let carried = lab.node(node).metric(&series);
        assert!(carried >= sent, "{series} is {carried}");
    }

    let paths = [("XDP", xdp, xdp6, 3.0, 5.0), ("TC", tc, tc6, 1.3, 2.0)];
    let figures = paths.map(|(path, v4, v6, must, aim)| {
        let name = format!("NodePort in {path}, packets a second per core");
        [
            Figure::new(&name, "Mpps", v4)
                .beside("kube-proxy", nftables)
                .charted(true),
            Figure::new(format!("{name}, over kube-proxy"), "x", v4 / nftables)
                .must(AtLeast(must))
                .aim(AtLeast(aim)),
            Figure::new(
                format!("{name}, over its iptables mode"),
                "x",
                v4 / iptables,
            ),
            Figure::new(format!("{name}, IPv6"), "Mpps", v6).beside("kube-proxy", nftables6),
        ]
    });
    figures.into_iter().flatten().collect()
}

impl Lane {
    /// The sink sits where the node's packets arrive with no conversion between frames and skbs.
    fn open(lab: &Lab, node: &Node, node_port: u16, sink: Hook, options: &Options) -> Self {
        // A veth has a receive ring only with GRO or XDP.
        node.run("ethtool -K eth0 gro on");
        let port = Device::find(lab.router(), node.name());
        let mut programs = Programs::load(&options.floor, port);
        let [near, far] = ["near", "far"].map(|end| format!("{end}-{}", node.name()));
        // With no link-local addresses the pair carries nothing of its own.
        lab.router().ip(&format!(
            "link add {near} type veth peer name {far}
             link set {near} addrgenmode none
             link set {far} addrgenmode none
             link set {near} up
             link set {far} up"
        ));
        let sender = lab.router().enter(|| {
            programs.attach_sink(node.name(), sink);
            programs.attach_feed(&far);
            packet_socket(&near)
        });

        let uplink = Device::find(node, "eth0");
        let flows = Family::BOTH.map(|family| {
            let to = node.port(family, node_port);
            let dial = lab.outside().dial(Udp, to);
            let flow = eventually("the NodePort answers", SETTLE, || {
                let flow = dial.timeout(Duration::from_millis(500)).connect()?;
                flow.ask().map(|_| flow)
            });
            let from = flow.local_address();
            (flow, uplink.udp(Ends { from, to }))
        });
        Self {
            programs,
            sender,
            receiver: receive_on_own_thread(node),
            flows,
        }
    }

    /// In millions a second.
    fn rate(&mut self, family: Family, backend: &Pod, bursts: u64) -> f64 {
        let (_, frame) = &self.flows[family as usize];
        self.programs.expect(backend.port(family, TARGET_PORT));
        let (start, before) = (Instant::now(), task_cpu_time(self.receiver));
        for burst in 1..=bursts {
            for _ in 0..BURST {
                self.sender.send(frame).expect("send a frame");
            }
            while self.programs.delivered() < burst * BURST {
                assert!(
                    start.elapsed() < SETTLE,
                    "{} packets left for the backend",
                    self.programs.delivered()
                );
                thread::sleep(Duration::from_micros(500));
            }
        }
        (bursts * BURST) as f64 / (task_cpu_time(self.receiver) - before) / 1e6
    }
}

fn packet_socket(device: &str) -> Socket {
    let addresses = getifaddrs().expect("list the devices");
    let mut addresses = addresses.filter(|entry| entry.interface_name == device);
    let address = addresses.find_map(|entry| entry.address?.as_link_addr().copied());
    let socket = Socket::new(Domain::PACKET, Type::RAW, None).expect("make a packet socket");
    bind(socket.as_raw_fd(), &address.expect("a link address")).expect("bind to a device");
    socket
}

/// Gives the uplink's ring a kernel thread. It shares the sender's core and does not interrupt the
/// sender, so it finds whole bursts, as it would under load.
fn receive_on_own_thread(node: &Node) -> Pid {
    let threads = || -> BTreeSet<i32> {
        let processes = fs::read_dir("/proc").expect("list the processes").flatten();
        let pollers = processes.filter(|process| {
            fs::read(process.path().join("comm")).is_ok_and(|name| name.starts_with(b"napi/eth0-"))
        });
        pollers
            .filter_map(|process| process.file_name().to_str()?.parse().ok())
            .collect()
    };
    let others = threads();
    // Only a sysfs that is mounted inside the node shows its devices.
    node.run("unshare --mount sh -c 'mount -t sysfs sysfs /sys && echo 1 > /sys/class/net/eth0/threaded'");
    let [pid] = Vec::from_iter(&threads() - &others)[..] else {
        panic!("{} did not get exactly one new receive thread", node.name());
    };
    node.run(&format!("chrt --batch --pid 0 {pid}"));
    pin_task_to_core(Pid::from_raw(pid), 0);
    Pid::from_raw(pid)
}
