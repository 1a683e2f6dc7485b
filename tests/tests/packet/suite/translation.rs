//! Flows that go through the node's stack.

use lb_tests::{Family, Protocol};

use super::hook::{Hook, Verdict};
use super::icmp::port_unreachable;
use super::rig::{Hooks, PORT, Rig, TARGET};
use super::wire::{ACK, Packet, RST, SERVER_ISN, Transport};
use super::{Case, cases};

pub const CASES: &[Case] = cases![
    a_cluster_ip_becomes_its_backend_and_back,
    a_local_backend_is_reached_through_the_stack,
    a_pod_is_masqueraded_where_it_leaves_for_a_node_ports_backend,
    a_pod_reaches_itself_from_the_frontends_address,
    a_service_without_endpoints_is_refused,
    a_local_policy_with_backends_only_elsewhere_drops,
    a_cluster_ip_refuses_its_undeclared_ports_and_protocols,
    the_nodes_other_ports_and_other_hosts_node_ports_are_not_captured,
    fragments_follow_their_first,
    a_udp_checksum_that_comes_to_zero_is_sent_as_ones,
];

fn a_cluster_ip_becomes_its_backend_and_back(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        let mut sent = rig.pod_calls(&rig.web, protocol, family);
        // The handshake, and then the path of established flows.
        for _ in 0..3 {
            let arrived = sent.with_destination(rig.backend(family));
            at.pod_in.translates(&sent, &arrived);
            at.uplink_out.ignores(&arrived);
            at.xdp.ignores(&arrived.answer());
            at.uplink_in.ignores(&arrived.answer());
            at.pod_out.translates(&arrived.answer(), &sent.answer());
            sent = sent.answer().answer();
        }
    }
}

fn a_local_backend_is_reached_through_the_stack(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        let sent = rig.outsider_calls(&rig.own, protocol, family);
        at.xdp.ignores(&sent);
        let inside = sent.with_destination(rig.client.port(family, TARGET));
        at.uplink_in.translates(&sent, &inside);

        let left = at.pod_out.run(&inside);
        let (source, _) = left.addresses();
        assert!(
            rig.node()
                .source_addresses()
                .iter()
                .any(|own| own.of(family) == source.ip()),
            "{source}"
        );
        left.expect(Verdict::Pass, &inside.with_source(source));

        at.pod_in
            .translates(&inside.with_source(source).answer(), &inside.answer());
        at.uplink_out.translates(&inside.answer(), &sent.answer());
    }
}

fn a_pod_is_masqueraded_where_it_leaves_for_a_node_ports_backend(
    rig: &Rig,
    at: &Hooks,
    family: Family,
) {
    for protocol in Protocol::BOTH {
        let node_port = rig.node().port(family, rig.web.node_port(PORT));
        let sent = rig
            .pod_calls(&rig.web, protocol, family)
            .with_destination(node_port);
        let inside = sent.with_destination(rig.backend(family));
        at.pod_in.translates(&sent, &inside);

        let left = at.uplink_out.run(&inside);
        let arrived = inside.with_source(rig.node().port(family, left.addresses().0.port()));
        left.expect(Verdict::Pass, &arrived);

        at.xdp.ignores(&arrived.answer());
        at.uplink_in.translates(&arrived.answer(), &inside.answer());
        at.pod_out.translates(&inside.answer(), &sent.answer());
    }
}

fn a_pod_reaches_itself_from_the_frontends_address(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        let sent = rig.pod_calls(&rig.own, protocol, family);
        let turned = at.pod_in.run(&sent);
        let arrived = sent
            .with_source((sent.to.ip(), turned.addresses().0.port()).into())
            .with_destination(rig.client.port(family, TARGET))
            .routed(rig.from_pod.reversed());
        turned.expect(Verdict::Redirect, &arrived);

        let answered = sent.answer().routed(rig.from_pod.reversed());
        at.pod_in
            .run(&arrived.answer())
            .expect(Verdict::Redirect, &answered);
    }
}

/// What a host with no listener answers to a SYN or a datagram.
#[track_caller]
fn refuses(hook: &Hook, sent: &Packet, family: Family) {
    let refusal = match sent.transport {
        Transport::Udp => sent.error(sent.to.ip(), port_unreachable(family), 8),
        _ => (sent.answer().with_flags(RST | ACK)).shifted(SERVER_ISN.wrapping_neg(), 0),
    };
    hook.run(sent).expect(Verdict::Redirect, &refusal);
}

fn a_service_without_endpoints_is_refused(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        let sent = rig.outsider_calls(&rig.empty, protocol, family);
        at.xdp.ignores(&sent);
        refuses(&at.uplink_in, &sent, family);
        let sent = rig.pod_calls(&rig.empty, protocol, family);
        refuses(&at.pod_in, &sent, family);
    }
}

fn a_local_policy_with_backends_only_elsewhere_drops(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        at.pod_in
            .drops(&rig.pod_calls(&rig.elsewhere, protocol, family));
        for hook in [&at.uplink_in, &at.xdp] {
            hook.drops(&rig.outsider_calls(&rig.elsewhere, protocol, family));
        }
    }
}

fn a_cluster_ip_refuses_its_undeclared_ports_and_protocols(rig: &Rig, at: &Hooks, family: Family) {
    let other_port = rig.web.cluster_ip(family, PORT + 1);
    for protocol in Protocol::BOTH {
        let sent = rig.pod_calls(&rig.web, protocol, family);
        refuses(&at.pod_in, &sent.with_destination(other_port), family);
    }
    let sent = rig.pod_calls(&rig.pair, Protocol::Udp, family);
    refuses(&at.pod_in, &sent, family);
}

fn the_nodes_other_ports_and_other_hosts_node_ports_are_not_captured(
    rig: &Rig,
    at: &Hooks,
    family: Family,
) {
    let other_host = rig.remote.port(family, rig.web.node_port(PORT));
    for hook in [&at.uplink_in, &at.xdp] {
        hook.ignores(
            &rig.outsider_calls(&rig.web, Protocol::Tcp, family)
                .with_destination(other_host),
        );
        hook.ignores(&rig.outsider_calls(&rig.pair, Protocol::Udp, family));
    }
}

fn fragments_follow_their_first(rig: &Rig, at: &Hooks, family: Family) {
    let sent = rig
        .pod_calls(&rig.web, Protocol::Udp, family)
        .edit(|packet| packet.payload = vec![7; 2992]);
    let arrived = sent.with_destination(rig.backend(family));
    let id = rig.fresh_port();
    let piece = |whole: &Packet, part| whole.edit(|packet| packet.fragment = Some((id, part)));

    // One that overtakes its first must not leave the node as it is.
    at.pod_in.drops(&piece(&sent, 1200..2400));
    for part in [0..1200, 2400..3000, 1200..2400] {
        at.pod_in
            .translates(&piece(&sent, part.clone()), &piece(&arrived, part.clone()));
        at.pod_out.translates(
            &piece(&arrived.answer(), part.clone()),
            &piece(&sent.answer(), part),
        );
    }

    // The id comes round again, on a datagram that is refused.
    let other = sent.with_destination(rig.web.cluster_ip(family, PORT + 1));
    at.pod_in.run(&piece(&other, 0..1200));
    at.pod_in.drops(&piece(&other, 1200..2400));
}

fn a_udp_checksum_that_comes_to_zero_is_sent_as_ones(rig: &Rig, at: &Hooks, family: Family) {
    let sent = rig
        .pod_calls(&rig.web, Protocol::Udp, family)
        .edit(|packet| packet.payload = vec![0; 2]);
    // A payload that equals the checksum without it cancels that checksum.
    let checksum = |packet: &Packet| packet.bytes().rchunks(2).nth(1).unwrap().to_vec();
    let sent =
        sent.edit(|packet| packet.payload = checksum(&sent.with_destination(rig.backend(family))));
    let arrived = sent.with_destination(rig.backend(family));
    assert_eq!(checksum(&arrived), [0xff; 2]);
    at.pod_in.translates(&sent, &arrived);
}
