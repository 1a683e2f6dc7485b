//! The source ports that masquerading hands out.
//!
//! Clients with privileged ports are given privileged ports, of which there are few enough to run
//! out of.

use std::collections::BTreeSet;

use lb_tests::{Family, Protocol, SETTLE, eventually};
use serde_json::Value;

use super::hook::Verdict;
use super::rig::{Hooks, Rig};
use super::wire::{ACK, Packet, RST};
use super::{Case, cases};

pub const CASES: &[Case] = cases![
    ports_come_from_the_whole_range_in_no_visible_order_and_none_comes_again_soon,
    an_answered_question_or_a_closed_connection_gives_up_its_port,
    running_out_of_ports_fails_only_new_flows_and_is_reported,
];

const PRIVILEGED_PORTS: usize = 1024 - 600;

fn from_port(packet: &Packet, port: u16) -> Packet {
    packet.edit(|packet| packet.from.set_port(port))
}

/// Opens a direct flow and has the backend answer. Returns the packet as the backend got it, unless
/// it was dropped.
#[track_caller]
fn open_and_answer(rig: &Rig, at: &Hooks, sent: &Packet) -> Option<Packet> {
    let left = Some(at.uplink_in.run(sent)).filter(|left| left.verdict != Verdict::Drop)?;
    let (source, backend) = left.addresses();
    let arrived = sent.with_source(source).with_destination(backend);
    answer(rig, at, sent, &arrived);
    Some(arrived)
}

#[track_caller]
fn answer(rig: &Rig, at: &Hooks, sent: &Packet, arrived: &Packet) {
    at.uplink_in
        .run(&arrived.answer().on(rig.from_worker))
        .expect(
            Verdict::Redirect,
            &sent.answer().routed(rig.from_router.reversed()),
        );
}

fn ports_come_from_the_whole_range_in_no_visible_order_and_none_comes_again_soon(
    rig: &Rig,
    at: &Hooks,
    family: Family,
) {
    const FLOWS: usize = 3000;
    let first = rig.outsider_calls(&rig.crowded, Protocol::Udp, family);
    let open = |port| open_and_answer(rig, at, &from_port(&first, port)).unwrap();
    let ports: Vec<_> = (2000..)
        .take(FLOWS)
        .map(|port| open(port).from.port())
        .collect();

    // The table holds a third of these flows, so random ports would repeat some thirty times.
    let distinct = BTreeSet::from_iter(&ports);
    assert_eq!(distinct.len(), FLOWS);
    assert!((1024..2000).contains(*distinct.first().unwrap()) && distinct.last() > Some(&&64_500));
    let steps = ports.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
    assert!(BTreeSet::from_iter(steps).len() > FLOWS / 2);
}

fn an_answered_question_or_a_closed_connection_gives_up_its_port(
    rig: &Rig,
    at: &Hooks,
    family: Family,
) {
    for protocol in Protocol::BOTH {
        let first = rig.outsider_calls(&rig.web, protocol, family);
        for port in 1..1024 {
            let sent = from_port(&first, port);
            assert!(open_and_answer(rig, at, &sent).unwrap().from.port() < 1024);
            if protocol == Protocol::Tcp {
                at.uplink_in
                    .run(&sent.answer().answer().with_flags(RST | ACK));
            }
        }
    }
}

fn running_out_of_ports_fails_only_new_flows_and_is_reported(
    rig: &Rig,
    at: &Hooks,
    family: Family,
) {
    const EXHAUSTED: &str = r#"holdfast_drops_total{reason="ports_exhausted"}"#;
    let counted_before = rig.node().metric(EXHAUSTED);
    let first = rig.outsider_calls(&rig.crowded, Protocol::Tcp, family);
    let attempts = (1..600).map(|port| {
        let syn = from_port(&first, port);
        let arrived = open_and_answer(rig, at, &syn)?;
        let ack = syn.answer().answer();
        at.uplink_in.run(&ack);
        Some((ack, arrived.answer().answer()))
    });
    let flows: Vec<_> = attempts.flatten().collect();

    let ports: BTreeSet<_> = flows.iter().map(|(_, ack)| ack.from.port()).collect();
    assert!(ports.len() == flows.len() && ports.last() < Some(&1024));
    assert!(flows.len() > PRIVILEGED_PORTS * 95 / 100, "{}", flows.len());
    let counted = rig.node().metric(EXHAUSTED) - counted_before;
    assert_eq!(counted, (599 - flows.len()) as f64);
    for (sent, arrived) in flows {
        answer(rig, at, &sent, &arrived);
    }
    eventually("status says so", SETTLE, || {
        let status: Value = rig.node().agent().json("status");
        status["problems"].to_string().contains("no source port")
    });
}
