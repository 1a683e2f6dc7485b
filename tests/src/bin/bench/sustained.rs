//! A minute of short flows from sixteen outside addresses, through a NodePort to one backend on
//! another node. Holdfast and kube-proxy each have a node and a backend, and run at the same time.
//!
//! - *UDP*: 10,000 questions a second, each from a new port and with one answer.
//! - *TCP*: 1,000 connections a second, which the server closes. One is *late* if it has waited for
//!   a SYN's time-out.

use std::thread;
use std::time::Duration;

use lb_tests::Family::V4;
use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Lab, Proxy, Rate, SETTLE, Tally, eventually};

use crate::Options;
use crate::figure::Bound::{AtLeast, AtMost};
use crate::figure::Figure;
use crate::packet::TARGET_PORT;

pub fn run(options: &Options) -> Vec<Figure> {
    let builder = Lab::builder().proxy_on(0, Proxy::None);
    let lab = &builder.proxy_on(2, Proxy::Nftables).start();
    let sources = lab.outside_crowd(V4);
    let lanes = [1, 2].map(|node| {
        let backend = lab.node(0).pod(&format!("backend-{node}"));
        let service = lab
            .service(&format!("busy-{node}"))
            .tcp_and_udp(80, TARGET_PORT);
        let service = service.with_node_ports();
        lab.apply(&service.slices([&backend]));
        lab.apply(&service);
        let frontend = lab.node(node).port(V4, service.node_port(80));
        let server = backend.serve_as("backend", &[Udp], TARGET_PORT);
        let dial = lab.outside().dial(Udp, frontend);
        eventually("the NodePort answers", SETTLE, || dial.ask());
        server.stop();
        (backend, frontend)
    });
    let run_both = |protocol, per_second| {
        thread::scope(|scope| {
            let runs = lanes.each_ref().map(|(backend, frontend)| {
                let rate = Rate {
                    protocol,
                    client: lab.outside(),
                    sources: &sources,
                    frontend: *frontend,
                    server: backend,
                    server_port: TARGET_PORT,
                    delay: Duration::ZERO,
                    per_second,
                    seconds: options.size(60, 2),
                };
                scope.spawn(move || rate.run())
            });
            runs.map(|run| run.join().expect("a tally"))
        })
    };
    // TCP comes first: what kube-proxy keeps of the UDP flows would crowd its table.
    let (tcp, udp) = (run_both(Tcp, 1000), run_both(Udp, 10_000));
    let figure = |name: &str, unit, [ours, theirs]: [Tally; 2], pick: fn(Tally) -> f64| {
        Figure::new(format!("Sustained {name}"), unit, pick(ours))
            .beside("kube-proxy", pick(theirs))
    };
    let rate = |tally: Tally| (f64::from(tally.started) / tally.seconds / 10.0).round() * 10.0;
    let late = |tally: Tally| 100.0 * f64::from(tally.late) / f64::from(tally.started);
    vec![
        figure("UDP, queries a second", "/s", udp, rate).must(AtLeast(10_000.0)),
        figure("UDP, lost", "queries", udp, |tally| tally.failed.into()).must(AtMost(0.0)),
        figure("TCP, connections a second", "/s", tcp, rate).must(AtLeast(1000.0)),
        figure("TCP, failed", "connections", tcp, |tally| {
            tally.failed.into()
        })
        .must(AtMost(0.0)),
        figure("TCP, late", "%", tcp, late).must(AtMost(0.1)),
    ]
}
