//! Nanoseconds a packet in XDP, against the floor: the least that a stateful balancer can do.
//!
//! The program is the one that a running agent with default settings has attached, with its maps.
//! `BPF_PROG_TEST_RUN` repeats a wrapper that restores a TCP packet of 64 bytes (80 for IPv6), gives
//! it a pseudo-random flow and tail-calls the floor or that program. The packet comes from outside,
//! for a NodePort with 64 backends on another node. A sample is the median of blocks of 1,024
//! packets, wrapper included, and a figure is the median of interleaved samples.
//!
//! - *Established*: a bare ACK of one flow, or of any of 100,000, each opened by a full handshake.
//! - *New flow*: a SYN never seen before, while the table of young flows is full.
//! - *Two cores*: both run a flow of their own at once. The figure is the slower core's time over
//!   that of one core alone; the floor's shows what the hardware itself shares.
//!
//! Holdfast's counters must account for every packet, and the last packet of every sample must
//! leave for a backend with right checksums.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Barrier;
use std::{fs, thread};

use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{ProgramFd, loaded_programs};
use lb_tests::Family::{V4, V6};
use lb_tests::Protocol::Tcp;
use lb_tests::{Addresses, Family, Lab, Node, Proxy, SETTLE, Source, Xdp, eventually};

use crate::Options;
use crate::farm::Farm;
use crate::figure::Bound::AtMost;
use crate::figure::Figure;
use crate::frames::{Device, Ends, Segment};
use crate::maps::count_entries;
use crate::measure::{interleave, pin_to_core};
use crate::programs::{Flows, Programs};
use crate::shared::{BLOCK, BLOCKS, source_of};

pub const TARGET_PORT: u16 = 8080;
/// Enough that a quarter of a million flows do not crowd the node's source ports.
pub const BACKENDS: usize = 64;
const ONE_FLOW: Flows = Flows::Among { first: 0, count: 1 };
pub const FIRST_NEW_FLOW: u32 = 1 << 20;
const XDP_PACKETS: &str = r#"holdfast_packets_total{path="xdp"}"#;
const NEW_FLOWS: &str = r#"holdfast_flows_total{decision="selected"}"#;

/// A NodePort behind the XDP program of a running agent, and a way to hand that program packets.
pub struct Rig<'a> {
    node: &'a Node,
    node_port: u16,
    uplink: Device,
    shipped: ProgramFd,
    programs: Programs,
}

pub fn run(options: &Options) -> Vec<Figure> {
    let builder = Lab::builder().nodes(2).source(Source::Files);
    let builder = builder.xdp(Xdp::Native).offload(false);
    let lab = builder.proxy_on(0, Proxy::None).start();
    let farm = Farm::start(&lab, lab.node(0), [TARGET_PORT]);
    let mut rig = Rig::new(&lab, lab.node(1), &farm, options);
    let (many, blocks) = options.size((100_000, 128), (2_000, 16));
    for family in Family::BOTH {
        rig.establish(family, many);
    }
    for flow in 0..many {
        rig.programs
            .teach_floor(rig.ends(V4, flow), floor_backend());
    }
    let mut figures = lab.node(1).enter(|| {
        pin_to_core(0);
        one_core(&mut rig, many, blocks, options.runs())
    });
    figures.push(two_cores(&rig, options));
    figures
}

fn one_core(rig: &mut Rig, many: u32, blocks: u32, rounds: usize) -> Vec<Figure> {
    let all = Flows::Among {
        first: 0,
        count: many,
    };
    let mut next_flow = FIRST_NEW_FLOW;
    let mut new_flows = || {
        next_flow += blocks * BLOCK + 1;
        Flows::NewFrom(next_flow)
    };
    let [
        floor_one,
        floor_many,
        one,
        several,
        new,
        one6,
        several6,
        new6,
    ] = interleave(rounds, |contender| match contender {
        0 => rig.time_floor(ONE_FLOW, blocks),
        1 => rig.time_floor(all, blocks),
        2 => rig.time(V4, ONE_FLOW, blocks),
        3 => rig.time(V4, all, blocks),
        4 => rig.time(V4, new_flows(), blocks),
        5 => rig.time(V6, ONE_FLOW, blocks),
        6 => rig.time(V6, all, blocks),
        _ => rig.time(V6, new_flows(), blocks),
    });

    let of_many = format!("established, {many} flows");
    let rows = [
        ("established, 1 flow", one, one6, floor_one, 1.5, 1.1),
        (&of_many, several, several6, floor_many, 1.35, 1.15),
        ("new flow", new, new6, floor_one, 14.0, 10.0),
    ];
    let figures = rows.map(|(name, v4, v6, floor, must, aim)| {
        [
            Figure::new(format!("XDP, {name}"), "ns", v4)
                .beside("floor", floor)
                .charted(name == of_many),
            Figure::new(format!("XDP, {name}, over the floor"), "x", v4 / floor)
                .must(AtMost(must))
                .aim(AtMost(aim)),
            Figure::new(format!("XDP, {name}, IPv6"), "ns", v6).beside("IPv4", v4),
        ]
    });
    figures.into_iter().flatten().collect()
}

fn two_cores(rig: &Rig, options: &Options) -> Figure {
    let (node, frame) = (rig.node, rig.template(V4, Segment::Ack));
    let mut cores = [0, 1].map(|flow| {
        let mut programs = Programs::load(&options.floor, rig.uplink);
        programs.teach_floor(rig.ends(V4, flow), floor_backend());
        programs
    });
    let mut slowest = |is_floor: bool, count: usize| {
        let start = Barrier::new(count);
        let time = |core: usize, programs: &mut Programs| {
            pin_to_core(core);
            let floor = programs.floor();
            programs.aim_at(if is_floor { &floor } else { &rig.shipped });
            let first = core as u32;
            start.wait();
            // The kernel starts test runs one at a time, so only long ones overlap.
            programs
                .time(&frame, Flows::Among { first, count: 1 }, BLOCKS)
                .0
        };
        thread::scope(|scope| {
            let cores = cores.iter_mut().take(count).enumerate();
            let threads: Vec<_> = cores
                .map(|(core, programs)| scope.spawn(move || node.enter(|| time(core, programs))))
                .collect();
            let times = threads
                .into_iter()
                .map(|thread| thread.join().expect("a sample"));
            times.fold(0.0, f64::max)
        })
    };
    let [floor_one, floor_two, one, two] = interleave(options.runs().div_ceil(2), |contender| {
        slowest(contender < 2, 1 + contender % 2)
    });
    Figure::new("XDP, time a packet on two cores over one", "x", two / one)
        .beside("floor", floor_two / floor_one)
}

impl<'a> Rig<'a> {
    pub fn new(lab: &Lab, node: &'a Node, farm: &Farm, options: &Options) -> Self {
        let service = lab.service(&format!("packets-{}", node.name()));
        let service = service.port(Tcp, 80, TARGET_PORT).with_node_ports();
        lab.apply(&service.slices((0..BACKENDS).map(|number| farm.endpoint(number))));
        lab.apply(&service);
        // Real connections also tell the node its neighbours' MAC addresses.
        let node_port = service.node_port(80);
        for family in Family::BOTH {
            eventually("the NodePort answers", SETTLE, || {
                lab.outside().ask(Tcp, node.port(family, node_port))
            });
        }
        // Packets that are only pretended keep no neighbour alive.
        for neighbour in [lab.router().addresses(), farm.node_addresses] {
            for address in neighbour.both() {
                node.ip(&format!(
                    "neighbour change {address} dev eth0 nud permanent"
                ));
            }
        }
        let uplink = Device::find(node, "eth0");
        Self {
            node,
            node_port,
            uplink,
            shipped: attached_program(node),
            programs: Programs::load(&options.floor, uplink),
        }
    }

    /// Takes the first `count` flows through their handshakes, and waits until they are no longer
    /// young.
    pub fn establish(&mut self, family: Family, count: u32) {
        self.shake_hands(family, count);
        let bpffs = self.node.agent().bpffs();
        let map = if family == V4 {
            "lb_flows4"
        } else {
            "lb_flows6"
        };
        eventually("the flows are in the hash map", SETTLE, || {
            !bpffs.join(format!("{map}_old")).exists()
                && count_entries(self.node, map) >= 2 * count as usize
        });
    }

    pub fn shake_hands(&mut self, family: Family, count: u32) {
        self.programs.aim_at(&self.shipped);
        // One checksum in 65,536 looks unfinished, and XDP leaves such packets to TC. With another
        // window the checksum is another.
        let relay = |ends, segment| {
            let mut frames = (0..2).map(|window| self.uplink.tcp(ends, segment, window));
            let sent = frames.find_map(|frame| self.programs.relay(&frame));
            sent.expect("XDP forwards the handshake")
        };
        self.node.enter(|| {
            for ends in (0..count).map(|flow| self.ends(family, flow)) {
                let inside = relay(ends, Segment::Syn);
                assert_eq!(relay(inside.reversed(), Segment::SynAck), ends.reversed());
                assert_eq!(relay(ends, Segment::Ack), inside);
            }
        });
    }

    fn time_floor(&mut self, flows: Flows, blocks: u32) -> f64 {
        self.programs.aim_at(&self.programs.floor());
        let frame = self.template(V4, Segment::Ack);
        let (time, last) = self.programs.time(&frame, flows, blocks);
        assert_eq!(last.to, floor_backend());
        time
    }

    pub fn time(&mut self, family: Family, flows: Flows, blocks: u32) -> f64 {
        let (segment, counter) = match flows {
            Flows::Among { .. } => (Segment::Ack, XDP_PACKETS),
            Flows::NewFrom(_) => (Segment::Syn, NEW_FLOWS),
        };
        self.programs.aim_at(&self.shipped);
        let (frame, before) = (self.template(family, segment), self.node.metric(counter));
        let (time, last) = self.programs.time(&frame, flows, blocks);

        let counted = self.node.metric(counter) - before;
        assert_eq!(counted, f64::from(blocks * BLOCK + 1), "{counter}");
        assert_eq!(last.from.ip(), self.node.address(family));
        let mut backends = (0..BACKENDS).map(|number| Farm::addresses(number).of(family));
        assert!(backends.any(|ip| last.to == (ip, TARGET_PORT).into()));
        time
    }

    fn ends(&self, family: Family, flow: u32) -> Ends {
        let from = nth_client(family, flow);
        let to = self.node.port(family, self.node_port);
        Ends { from, to }
    }

    fn template(&self, family: Family, segment: Segment) -> Vec<u8> {
        let from = (client(family, 0), 0).into();
        let to = self.node.port(family, self.node_port);
        self.uplink.tcp(Ends { from, to }, segment, 0)
    }
}

pub fn nth_client(family: Family, flow: u32) -> SocketAddr {
    let (host, port) = source_of(flow);
    (client(family, host), port).into()
}

/// An address behind the node's default route.
fn client(family: Family, host: u16) -> IpAddr {
    let [high, low] = host.to_be_bytes();
    let v4 = Ipv4Addr::new(198, 19, high, low);
    let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, host);
    Addresses { v4, v6 }.of(family)
}

fn floor_backend() -> SocketAddr {
    (Farm::addresses(0).v4, TARGET_PORT).into()
}

/// The program behind the agent's pinned XDP link.
fn attached_program(node: &Node) -> ProgramFd {
    let pin = eventually("XDP is attached", SETTLE, || {
        let mut pins = fs::read_dir(node.agent().bpffs()).ok()?.flatten();
        pins.find(|pin| pin.file_name().to_string_lossy().starts_with("link_xdp"))
    });
    let link = FdLink::from(PinnedLink::from_pin(pin.path()).expect("open the link"));
    let id = link.info().expect("describe the link").program_id();
    let program = loaded_programs().flatten().find(|info| info.id() == id);
    program.expect("a loaded program").fd().expect("open it")
}
