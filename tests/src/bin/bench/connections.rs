//! New connections a second that one core carries from a NodePort to backends on another node.
//!
//! Each proxy has a node of its own, with the lab's firewall, and a [`Lane`]. A connection is six
//! IPv4 packets: the handshake, a FIN from the server, one from the client and the last ACK. The
//! clients are at many addresses outside, and there are 64 backends. The switch plays both ends, and
//! learns each connection's backend and source port from its SYN. The figure is the connections whose
//! every packet was forwarded, over the node's CPU time. The proxies take turns, after 40,000
//! connections each that fill their tables.

use std::io::Read;
use std::thread;
use std::time::Duration;

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{Lab, Node, Proxy, SETTLE, eventually};
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::{SockFilter, Socket};

use crate::Options;
use crate::farm::Farm;
use crate::figure::Bound::AtLeast;
use crate::figure::Figure;
use crate::frames::{Ends, Segment};
use crate::lane::{BURST, Lane, packet_socket};
use crate::measure::{interleave, pin_to_core};
use crate::packet::{BACKENDS, TARGET_PORT, nth_client};
use crate::programs::Hook;
use crate::shared::{FORWARDED_TTL, FRAME_V4};

struct Contender<'a> {
    node: &'a Node,
    node_port: u16,
    lane: Lane,
    /// Receives the SYNs that the node sends on.
    tap: Socket,
    connections: u32,
}

pub fn run(options: &Options) -> Vec<Figure> {
    let lab = Lab::builder()
        .nodes(4)
        .offload(false)
        .proxy_on(0, Proxy::None)
        .proxy_on(1, Proxy::holdfast_with(&["--xdp=native"]))
        .proxy_on(3, Proxy::Nftables)
        .start();
    let farm = Farm::start(&lab, lab.node(0), [TARGET_PORT]);
    let service = lab
        .service("short")
        .port(Tcp, 80, TARGET_PORT)
        .with_node_ports();
    lab.apply(&service.slices((0..BACKENDS).map(|number| farm.endpoint(number))));
    lab.apply(&service);

    let sinks: [&[_]; 3] = [&[Hook::Xdp, Hook::Tc], &[Hook::Tc], &[Hook::Tc]];
    let mut contenders = [0, 1, 2].map(|n| {
        Contender::new(
            &lab,
            lab.node(1 + n),
            service.node_port(80),
            sinks[n],
            options,
        )
    });
    let (warm_up, bursts) = options.size((40_000 / BURST, 20), (2, 2));
    let [xdp, tc, kube_proxy] = lab.router().enter(|| {
        pin_to_core(0);
        for contender in &mut contenders {
            contender.thousands_a_second(warm_up);
        }
        interleave(options.runs(), |n| contenders[n].thousands_a_second(bursts))
    });

    let figures = [("XDP", xdp, 3.0, 8.0), ("TC", tc, 1.2, 2.0)].map(|(path, ours, must, aim)| {
        let name = format!("NodePort in {path}, new connections a second per core");
        [
            Figure::new(&name, "k/s", ours)
                .beside("kube-proxy", kube_proxy)
                .charted(true),
            Figure::new(format!("{name}, over kube-proxy"), "x", ours / kube_proxy)
                .must(AtLeast(must))
                .aim(AtLeast(aim)),
        ]
    });
    figures.into_iter().flatten().collect()
}

impl<'a> Contender<'a> {
    fn new(lab: &Lab, node: &'a Node, node_port: u16, sinks: &[Hook], options: &Options) -> Self {
        let mut lane = Lane::open(lab, node, sinks, options);
        // This also tells the node its neighbours' MAC addresses. A reset leaves nothing to follow.
        let dial = lab.outside().dial(Tcp, node.port(V4, node_port));
        eventually("the NodePort answers", SETTLE, || dial.connect()).reset();
        thread::sleep(Duration::from_millis(100));
        lane.expect(([0; 4], 0).into());
        Self {
            node,
            node_port,
            lane,
            tap: lab.router().enter(|| tap_forwarded_syns(node.name())),
            connections: 0,
        }
    }

    fn thousands_a_second(&mut self, bursts: usize) -> f64 {
        let before = self.lane.cpu_time();
        (0..bursts).for_each(|_| self.connect_and_close());
        (bursts * BURST) as f64 / (self.lane.cpu_time() - before) / 1e3
    }

    fn connect_and_close(&mut self) {
        let to = self.node.port(V4, self.node_port);
        let clients = (self.connections..).take(BURST).map(|n| nth_client(V4, n));
        let clients: Vec<_> = clients.map(|from| Ends { from, to }).collect();
        self.connections += BURST as u32;

        self.send(&clients, Segment::Syn);
        let read_syn = |_| {
            let mut frame = [0; FRAME_V4];
            let length = (&self.tap).read(&mut frame).expect("see a SYN");
            Ends::of(&frame[..length]).reversed()
        };
        let servers: Vec<_> = (0..BURST).map(read_syn).collect();
        self.send(&servers, Segment::SynAck);
        self.send(&clients, Segment::Ack);
        self.send(&servers, Segment::Fin);
        self.send(&clients, Segment::FinAck);
        self.send(&servers, Segment::LastAck);
    }

    fn send(&mut self, ends: &[Ends], segment: Segment) {
        let uplink = self.lane.uplink;
        let frames = ends.iter().map(|&ends| uplink.tcp(ends, segment, u16::MAX));
        self.lane.relay(Vec::from_iter(frames).into_iter());
    }
}

fn tap_forwarded_syns(device: &str) -> Socket {
    const LOAD_BYTE: u16 = (libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16;
    const IF_EQUAL: u16 = (libc::BPF_JMP | libc::BPF_JEQ) as u16;
    const RETURN: u16 = libc::BPF_RET as u16;
    let filter = [
        // The TTL, and then TCP's flags.
        SockFilter::new(LOAD_BYTE, 0, 0, 22),
        SockFilter::new(IF_EQUAL, 0, 3, FORWARDED_TTL.into()),
        SockFilter::new(LOAD_BYTE, 0, 0, 47),
        SockFilter::new(IF_EQUAL, 0, 1, 0x02),
        SockFilter::new(RETURN, 0, 0, FRAME_V4 as u32),
        SockFilter::new(RETURN, 0, 0, 0),
    ];
    let tap = packet_socket(device, libc::ETH_P_ALL);
    tap.attach_filter(&filter).expect("attach a filter");
    setsockopt(&tap, RcvBufForce, &(4 << 20)).expect("enlarge a buffer");
    // What came before the filter.
    tap.set_nonblocking(true).expect("set a mode");
    while (&tap).read(&mut [0]).is_ok() {}
    tap
}
