//! How flows open, last and close, and that they never cross.

use std::thread;
use std::time::Duration;

use lb_tests::{Family, Protocol, SETTLE, eventually};

use super::hook::Verdict;
use super::rig::{Hooks, PORT, Rig, TARGET, YOUNG_FLOWS};
use super::wire::{ACK, FIN, PSH, Packet, RST, SYN};
use super::{Case, cases};

pub const CASES: &[Case] = cases![
    only_a_bare_syn_opens_a_flow,
    a_flow_is_in_the_hash_map_from_soon_after_its_handshake_until_it_closes,
    segments_that_the_ends_would_ignore_leave_a_flow_as_it_is,
    a_new_connection_from_the_same_port_takes_over_once_it_is_established,
    a_half_open_flow_leaves_other_connections_alone,
    a_challenge_ack_reaches_the_client_translated,
    one_port_reaches_one_backend_by_three_ways,
    a_late_answer_and_udp_streams_outlast_churn,
    the_newest_flow_never_makes_way,
];

/// Far outside any window.
const FAR: u32 = 1 << 30;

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

#[track_caller]
fn wait_for_promotion(rig: &Rig, packet: &Packet) {
    eventually("the flow is in the hash map", SETTLE, || {
        rig.established_halves(packet) == 2
    });
}

/// Turns the table of young flows over several times, with questions that are answered at once.
fn churn(rig: &Rig, at: &Hooks, family: Family) {
    let first = rig.pod_calls(&rig.twin, Protocol::Udp, family);
    for port in (10_000..).take(3 * YOUNG_FLOWS) {
        let sent = first.edit(|packet| packet.from.set_port(port));
        let (source, backend) = at.pod_in.run(&sent).addresses();
        at.pod_out
            .run(&sent.with_source(source).with_destination(backend).answer());
    }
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

fn a_flow_is_in_the_hash_map_from_soon_after_its_handshake_until_it_closes(
    rig: &Rig,
    at: &Hooks,
    family: Family,
) {
    let [forged, finished, reset] = [(); 3].map(|()| shake_hands(rig, at, family));
    // Whoever forges a source address has not seen the SYN-ACK.
    send(rig, at, &forged.shifted(0, FAR), family);
    for ack in [&finished, &reset] {
        send(rig, at, ack, family);
    }
    wait_for_promotion(rig, &finished);
    wait_for_promotion(rig, &reset);
    assert_eq!(rig.established_halves(&forged), 0);

    let fin = finished.with_flags(FIN | ACK);
    send(rig, at, &fin, family);
    assert_eq!(
        rig.established_halves(&finished),
        2,
        "the server may go on sending"
    );
    let last = fin.answer().with_flags(FIN | ACK);
    receive(rig, at, &last, family);
    assert_eq!(rig.established_halves(&finished), 0);
    send(rig, at, &last.answer(), family);

    receive(rig, at, &reset.answer().with_flags(RST), family);
    assert_eq!(rig.established_halves(&reset), 0);
}

fn segments_that_the_ends_would_ignore_leave_a_flow_as_it_is(
    rig: &Rig,
    at: &Hooks,
    family: Family,
) {
    let old = shake_hands(rig, at, family);
    send(rig, at, &old, family);
    wait_for_promotion(rig, &old);
    let young = shake_hands(rig, at, family);
    send(rig, at, &young, family);

    for ack in [&young, &old] {
        for flags in [RST, RST | ACK, FIN | ACK] {
            send(rig, at, &ack.with_flags(flags).shifted(FAR, 0), family);
            receive(
                rig,
                at,
                &ack.answer().with_flags(flags).shifted(FAR, 0),
                family,
            );
        }
        // The server challenges a reset that is merely near, and the connection goes on.
        send(rig, at, &ack.with_flags(RST).shifted(100, 0), family);
        receive(rig, at, &ack.answer(), family);
        at.pod_in.run(&ack.with_flags(SYN).shifted(FAR, 0));
    }
    churn(rig, at, family);
    for ack in [&young, &old] {
        send(rig, at, ack, family);
        receive(rig, at, &ack.answer(), family);
    }
}

fn a_new_connection_from_the_same_port_takes_over_once_it_is_established(
    rig: &Rig,
    at: &Hooks,
    family: Family,
) {
    let old = shake_hands(rig, at, family);
    send(rig, at, &old, family);

    let syn = old.with_flags(SYN).shifted(FAR, 0);
    let (source, backend) = at.pod_in.run(&syn).addresses();
    assert_ne!(source, syn.from, "the backend still has the old connection");
    let inside = |sent: &Packet| sent.with_source(source).with_destination(backend);
    let answer = syn.answer().shifted(FAR, 0);
    at.pod_out
        .translates(&inside(&syn).answer().shifted(FAR, 0), &answer);
    send(rig, at, &old, family);
    for _ in 0..2 {
        at.pod_in
            .translates(&answer.answer(), &inside(&answer.answer()));
    }
    at.pod_out.ignores(&old.with_destination(backend).answer());
}

fn a_half_open_flow_leaves_other_connections_alone(rig: &Rig, at: &Hooks, family: Family) {
    let syn = rig.pod_calls(&rig.web, Protocol::Tcp, family);
    send(rig, at, &syn, family);
    let direct = syn.with_destination(rig.backend(family));
    let data = direct.answer().with_flags(ACK).shifted(0, FAR);
    at.pod_out
        .ignores(&data.edit(|packet| packet.payload = b"data".to_vec()));

    // The client's retransmission then takes a port of its own.
    let (source, backend) = at.pod_in.run(&syn).addresses();
    assert_eq!(backend, direct.to);
    assert_ne!(source.port(), syn.from.port());
}

/// A backend sends one when it has the tuple in TIME_WAIT.
fn a_challenge_ack_reaches_the_client_translated(rig: &Rig, at: &Hooks, family: Family) {
    let challenge = |syn: &Packet| syn.answer().with_flags(ACK).shifted(0, FAR);
    let syn = rig.outsider_calls(&rig.own, Protocol::Tcp, family);
    let inside = syn.with_destination(rig.client.port(family, TARGET));
    at.uplink_in.translates(&syn, &inside);
    let arrived = inside.with_source(at.pod_out.run(&inside).addresses().0);
    at.pod_in
        .translates(&challenge(&arrived), &challenge(&inside));
    at.uplink_out
        .translates(&challenge(&inside), &challenge(&syn));

    let (source, backend) = at.uplink_in.run(&syn).addresses();
    let again = at
        .pod_out
        .run(&syn.with_source(source).with_destination(backend));
    assert_ne!(again.addresses().0, arrived.from);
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

fn a_late_answer_and_udp_streams_outlast_churn(rig: &Rig, at: &Hooks, family: Family) {
    let [keep_alive, broadcast] = [(); 2].map(|()| rig.pod_calls(&rig.web, Protocol::Udp, family));
    // Both ask first, since a flow that has had its answer would make way for the other.
    for sent in [&keep_alive, &broadcast] {
        send(rig, at, sent, family);
    }
    for sent in [&keep_alive, &broadcast] {
        receive(rig, at, &sent.answer(), family);
    }
    thread::sleep(Duration::from_millis(2100));
    send(rig, at, &keep_alive, family);
    receive(rig, at, &broadcast.answer(), family);
    let slow = rig.pod_calls(&rig.web, Protocol::Udp, family);
    send(rig, at, &slow, family);

    churn(rig, at, family);
    for sent in [&slow, &keep_alive, &broadcast] {
        receive(rig, at, &sent.answer(), family);
    }
}

fn the_newest_flow_never_makes_way(rig: &Rig, at: &Hooks, family: Family) {
    let first = rig.outsider_calls(&rig.own, Protocol::Udp, family);
    let single = rig.pod_calls(&rig.web, Protocol::Udp, family);
    for port in (1024..).take(3 * YOUNG_FLOWS) {
        // Masquerading takes a second flow, which is stored before the first is used again.
        let sent = first.edit(|packet| packet.from.set_port(port));
        let left = at.uplink_in.run(&sent);
        // Among so many, one may find its line of the reply index full, and take another port.
        let inside = sent
            .with_source((sent.from.ip(), left.addresses().0.port()).into())
            .with_destination(rig.client.port(family, TARGET));
        left.expect(Verdict::Pass, &inside);
        let arrived = inside.with_source(at.pod_out.run(&inside).addresses().0);
        at.pod_in.translates(&arrived.answer(), &inside.answer());
        at.uplink_out.translates(&inside.answer(), &sent.answer());

        // Flows that are used again, at once and later, leave no finished one to evict.
        for back in [0, 0, 20 + port % 7, 60 + port % 31] {
            at.pod_in
                .run(&single.edit(|packet| packet.from.set_port(port - back)));
        }
    }
}
