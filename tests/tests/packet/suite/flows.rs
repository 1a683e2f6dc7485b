//! How flows open, last and close, and that they never cross.

use std::collections::BTreeSet;

use lb_tests::{Family, Protocol};

use super::hook::Verdict;
use super::rig::{Hooks, PORT, RECENT_FLOWS, Rig, TARGET};
use super::wire::{ACK, FIN, PSH, Packet, RST, SERVER_ISN, SYN, Transport};
use super::{Case, cases};

pub const CASES: &[Case] = cases![
    only_a_bare_syn_opens_a_flow,
    only_the_clients_valid_ack_promotes_a_flow,
    both_fins_or_a_reset_demote_a_flow,
    a_half_open_flow_leaves_other_connections_alone,
    one_port_reaches_one_backend_by_three_ways,
    running_out_of_ports_fails_only_new_flows_and_is_counted,
    the_newest_flow_never_makes_way,
];

/// Plays a SYN and its SYN-ACK, and returns the client's ACK.
fn shake_hands(rig: &Rig, at: &Hooks, family: Family) -> Packet {
    let syn = rig.pod_calls(&rig.web, Protocol::Tcp, family);
    send(rig, at, &syn, family);
    receive(rig, at, &syn.answer(), family);
    syn.answer().answer()
}

#[track_caller]
fn send(rig: &Rig, at: &Hooks, sent: &Packet, family: Family) {
    at.pod_in
        .translates(sent, &sent.with_destination(rig.backend(family)));
}

#[track_caller]
fn receive(rig: &Rig, at: &Hooks, received: &Packet, family: Family) {
    at.pod_out
        .translates(&received.with_source(rig.backend(family)), received);
}

fn acknowledging(packet: &Packet, number: u32) -> Packet {
    packet.edit(|packet| {
        if let Transport::Tcp {
            acknowledgement, ..
        } = &mut packet.transport
        {
            *acknowledgement = number;
        }
    })
}

fn only_a_bare_syn_opens_a_flow(rig: &Rig, at: &Hooks, family: Family) {
    for flags in [
        0,
        ACK,
        ACK | PSH,
        FIN,
        FIN | ACK,
        RST,
        RST | ACK,
        SYN | ACK,
        SYN | FIN,
        SYN | RST,
    ] {
        at.pod_in.ignores(
            &rig.pod_calls(&rig.web, Protocol::Tcp, family)
                .with_flags(flags),
        );
        for hook in [&at.uplink_in, &at.xdp] {
            hook.ignores(
                &rig.outsider_calls(&rig.web, Protocol::Tcp, family)
                    .with_flags(flags),
            );
        }
    }
}

fn only_the_clients_valid_ack_promotes_a_flow(rig: &Rig, at: &Hooks, family: Family) {
    let ack = shake_hands(rig, at, family);
    // Whoever forges a source address has not seen the SYN-ACK.
    send(rig, at, &acknowledging(&ack, !SERVER_ISN), family);
    assert_eq!(rig.established_halves(&ack), 0);
    send(rig, at, &ack, family);
    assert_eq!(rig.established_halves(&ack), 2);
}

fn both_fins_or_a_reset_demote_a_flow(rig: &Rig, at: &Hooks, family: Family) {
    let ack = shake_hands(rig, at, family);
    send(rig, at, &ack, family);
    send(rig, at, &ack.with_flags(FIN | ACK), family);
    assert_eq!(
        rig.established_halves(&ack),
        2,
        "the server may go on sending"
    );
    receive(rig, at, &ack.answer().with_flags(FIN | ACK), family);
    send(rig, at, &ack, family);
    assert_eq!(rig.established_halves(&ack), 0);

    let ack = shake_hands(rig, at, family);
    send(rig, at, &ack, family);
    receive(rig, at, &ack.answer().with_flags(RST), family);
    assert_eq!(rig.established_halves(&ack), 0);
}

fn a_half_open_flow_leaves_other_connections_alone(rig: &Rig, at: &Hooks, family: Family) {
    let syn = rig.pod_calls(&rig.web, Protocol::Tcp, family);
    send(rig, at, &syn, family);
    let direct = syn.with_destination(rig.backend(family));
    at.pod_out
        .ignores(&acknowledging(&direct.answer().with_flags(ACK), 42));

    // The client's retransmission then takes a port of its own.
    let (source, backend) = at.pod_in.run(&syn).addresses();
    assert_eq!(backend, direct.to);
    assert_ne!(source.port(), syn.from.port());
}

fn one_port_reaches_one_backend_by_three_ways(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        let first = rig.pod_calls(&rig.web, protocol, family);
        let ways = [
            first.to,
            rig.twin.cluster_ip(family, PORT),
            rig.backend(family),
        ];
        let flows = ways.map(|way| {
            let sent = first.with_destination(way);
            let left = at.pod_in.run(&sent);
            let arrived = sent
                .with_source(rig.client.port(family, left.addresses().0.port()))
                .with_destination(rig.backend(family));
            left.expect(Verdict::Pass, &arrived);
            (sent, arrived)
        });
        assert_eq!(
            flows[0].1.from, first.from,
            "a port changes only on a clash"
        );
        for (sent, arrived) in flows {
            at.pod_out.translates(&arrived.answer(), &sent.answer());
        }
    }
}

/// Clients with privileged ports are given privileged ports, of which there are few.
fn running_out_of_ports_fails_only_new_flows_and_is_counted(rig: &Rig, at: &Hooks, family: Family) {
    const EXHAUSTED: &str = r#"holdfast_drops_total{reason="ports_exhausted"}"#;
    let counted_before = rig.node().metric(EXHAUSTED);
    let syn = rig.outsider_calls(&rig.crowded, Protocol::Tcp, family);
    let (mut flows, mut dropped) = (Vec::new(), 0.0);
    for port in 1..600 {
        let sent = syn.edit(|packet| packet.from.set_port(port));
        let left = at.uplink_in.run(&sent);
        match left.verdict {
            Verdict::Drop => dropped += 1.0,
            _ => flows.push((sent, left.addresses())),
        }
    }
    assert!(
        dropped > 0.0 && flows.len() > 400,
        "{} flows opened",
        flows.len()
    );
    assert_eq!(rig.node().metric(EXHAUSTED) - counted_before, dropped);

    let ports: BTreeSet<_> = flows.iter().map(|(_, (source, _))| source.port()).collect();
    assert!(
        ports.len() == flows.len() && ports.last() < Some(&1024),
        "{ports:?}"
    );
    for (sent, (source, backend)) in flows {
        let reply = sent
            .with_source(source)
            .with_destination(backend)
            .answer()
            .on(rig.from_worker);
        at.uplink_in.run(&reply).expect(
            Verdict::Redirect,
            &sent.answer().routed(rig.from_router.reversed()),
        );
    }
}

/// The kernel's LRU spares entries that were looked up, so among answered flows the likeliest to
/// go is one that was stored a moment ago.
fn the_newest_flow_never_makes_way(rig: &Rig, at: &Hooks, family: Family) {
    let first = rig.outsider_calls(&rig.own, Protocol::Udp, family);
    let single = rig.pod_calls(&rig.web, Protocol::Udp, family);
    for port in (1024..).take(3 * RECENT_FLOWS) {
        // Masquerading takes a second flow, which is stored before the first is used again.
        let sent = first.edit(|packet| packet.from.set_port(port));
        let inside = sent.with_destination(rig.client.port(family, TARGET));
        at.uplink_in.translates(&sent, &inside);
        let arrived = inside.with_source(at.pod_out.run(&inside).addresses().0);
        at.pod_in.translates(&arrived.answer(), &inside.answer());
        at.uplink_out.translates(&inside.answer(), &sent.answer());

        // Flows that are used again, at once and later, leave the LRU no better victim.
        for back in [0, 0, 20 + port % 7, 60 + port % 31] {
            at.pod_in
                .run(&single.edit(|packet| packet.from.set_port(port - back)));
        }
    }
}
