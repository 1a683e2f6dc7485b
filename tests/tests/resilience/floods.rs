//! Ten times as many flows as the tables hold.

use std::net::{IpAddr, SocketAddr};

use etherparse::PacketBuilder;
use lb_tests::network::OUTSIDE;
use lb_tests::{Family, Protocol, SETTLE, Service, eventually};
use socket2::{Domain, Type};

use crate::world::{PORT, TARGET, World, from_files};

const TABLES: [&str; 2] = ["--max-flows=512", "--max-recent-flows=512"];
const FLOOD: u16 = 10 * 512;
/// What the agent may grow by for reasons of its own, such as its first scrape.
const SLACK_KIBIBYTES: u64 = 2048;
const SELECTED: &str = r#"holdfast_flows_total{decision="selected"}"#;

/// Has `flood` open its flows, in each family, to a Service beside `web`.
fn assert_survives(flood: impl Fn(&World, &Service, Family)) {
    let w = World::start(from_files(), &TABLES);
    let victim = w
        .lab
        .service("victim")
        .tcp_and_udp(PORT, TARGET + 1)
        .with_node_ports();
    w.backends[1].serve(TARGET + 1);
    w.lab.apply(&victim.slices([&w.backends[1]]));
    w.lab.apply(&victim);
    for (host, to) in w.paths(&victim) {
        eventually("the victim answers", SETTLE, || host.ask(Protocol::Udp, to));
    }
    let traffic = w.traffic();
    let (selected, memory) = (w.here().metric(SELECTED), w.agent_resident_kibibytes());

    for family in Family::BOTH {
        flood(&w, &victim, family);
    }
    assert!(
        w.here().metric(SELECTED) - selected >= 2.0 * f64::from(FLOOD),
        "the flood did not arrive"
    );
    eventually("the flood has left no established flow", SETTLE, || {
        let maps = ["lb_flows4", "lb_flows6"];
        let mut left = maps.map(|map| w.here().agent().dump(map)).concat();
        left.retain(|entry| entry["value"]["to"]["ports"]["destination"] == TARGET + 1);
        if left.is_empty() { Ok(()) } else { Err(left) }
    });
    traffic.finish();
    assert!(w.agent_resident_kibibytes() < memory + SLACK_KIBIBYTES);
}

/// Each flow is one packet, from an address of the outside network that nobody has.
fn flood(w: &World, victim: &Service, family: Family, protocol: Protocol) {
    let to = node_port(w, victim, family);
    let raw = Some(libc::IPPROTO_RAW.into());
    let socket = w
        .lab
        .outside()
        .socket(Domain::for_address(to), Type::RAW, raw)
        .unwrap();
    for number in 0..FLOOD {
        let ip = match (OUTSIDE.host(100 + number % 16).of(family), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                PacketBuilder::ipv4(from.octets(), to.octets(), 64)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                PacketBuilder::ipv6(from.octets(), to.octets(), 64)
            }
            mixed => panic!("{mixed:?} are of two families"),
        };
        let (port, mut packet) = (20_000 + number, Vec::new());
        match protocol {
            Protocol::Tcp | Protocol::Sctp => ip
                .tcp(port, to.port(), number.into(), u16::MAX)
                .syn()
                .write(&mut packet, &[]),
            Protocol::Udp => ip.udp(port, to.port()).write(&mut packet, b"flood"),
        }
        .unwrap();
        socket
            .send_to(&packet, &SocketAddr::new(to.ip(), 0).into())
            .unwrap();
        // A new flow is at risk only for a moment, so it takes many to find one that is lost.
        if number % 4 == 0 {
            let outcome = w
                .lab
                .outside()
                .ask(Protocol::Tcp, node_port(w, &w.web, family));
            assert!(outcome.is_ok(), "after {number} of the flood: {outcome:?}");
        }
    }
}

fn node_port(w: &World, service: &Service, family: Family) -> SocketAddr {
    w.here().port(family, service.node_port(PORT))
}

#[test]
fn a_syn_flood_breaks_no_connection() {
    assert_survives(|w, victim, family| flood(w, victim, family, Protocol::Tcp));
}

#[test]
fn a_udp_flood_breaks_no_connection() {
    assert_survives(|w, victim, family| flood(w, victim, family, Protocol::Udp));
}

#[test]
fn churn_breaks_no_connection() {
    assert_survives(|w, victim, family| {
        let paths = [
            (&*w.client, victim.cluster_ip(family, PORT)),
            (w.lab.outside(), node_port(w, victim, family)),
        ];
        for (host, to) in paths.into_iter().cycle().take(FLOOD.into()) {
            let outcome = host.ask(Protocol::Tcp, to);
            assert!(outcome.is_ok(), "{} to {to}: {outcome:?}", host.name());
        }
    });
}
