//! Small packets a second that one core forwards from a NodePort to a backend on another node.
//!
//! Each proxy has a node of its own, with the lab's firewall, and a [`Lane`] that carries one answered
//! UDP flow at 64 bytes a frame (80 for IPv6). The figure is the packets that leave for the backend's
//! address and port, over the node's CPU time. The proxies take turns.

use std::time::Duration;
use std::{iter, thread};

use lb_tests::Protocol::Udp;
use lb_tests::{Connection, Family, Lab, Node, Proxy, SETTLE, eventually};

use crate::Options;
use crate::figure::Bound::AtLeast;
use crate::figure::Figure;
use crate::frames::Ends;
use crate::lane::{BURST, Lane};
use crate::measure::{interleave, pin_to_core};
use crate::packet::TARGET_PORT;
use crate::programs::Hook;

/// By then netfilter and Holdfast both take an answered UDP flow for a stream.
const STREAM_AGE: Duration = Duration::from_millis(2200);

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
    let mut lanes = lanes.map(|(node, sink)| {
        let node = lab.node(node);
        let lane = Lane::open(&lab, node, &[sink], options);
        let flows = Family::BOTH.map(|family| open_flow(&lab, node, family, service.node_port(80)));
        (lane, flows)
    });
    thread::sleep(STREAM_AGE);
    for flow in lanes.iter().flat_map(|(_, flows)| flows) {
        flow.ask().expect("the flow is still answered");
    }

    let bursts = options.size(200, 20);
    let [xdp, tc, nftables, iptables, xdp6, tc6, nftables6, _] = lab.router().enter(|| {
        pin_to_core(0);
        interleave(options.runs(), |contender| {
            let ((lane, flows), family) = (&mut lanes[contender % 4], contender / 4);
            lane.expect(backend.port(Family::BOTH[family], TARGET_PORT));
            millions_a_second(lane, &flows[family], bursts)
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

fn open_flow(lab: &Lab, node: &Node, family: Family, node_port: u16) -> Connection {
    let dial = lab.outside().dial(Udp, node.port(family, node_port));
    eventually("the NodePort answers", SETTLE, || {
        let flow = dial.timeout(Duration::from_millis(500)).connect()?;
        flow.ask().map(|_| flow)
    })
}

fn millions_a_second(lane: &mut Lane, flow: &Connection, bursts: usize) -> f64 {
    let (from, to) = (flow.local_address(), flow.peer_address());
    let (frame, before) = (lane.uplink.udp(Ends { from, to }), lane.cpu_time());
    for _ in 0..bursts {
        lane.relay(iter::repeat_n(&frame, BURST));
    }
    (bursts * BURST) as f64 / (lane.cpu_time() - before) / 1e6
}
