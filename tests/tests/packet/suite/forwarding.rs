//! Flows from outside to another node, and when they may bypass the stack.

use lb_tests::{Family, Protocol};

use super::hook::{Hook, Verdict};
use super::rig::{Hooks, Rig, TARGET};
use super::wire::{Checksum, Packet};
use super::{Case, cases};

pub const CASES: &[Case] = cases![
    tc_and_xdp_forward_directly_both_ways,
    a_direct_flow_may_leave_by_another_device,
    a_device_with_a_smaller_mtu_is_left_to_the_stack,
    a_frame_for_another_host_is_left_to_the_stack,
    the_last_hop_is_left_to_the_stack_and_never_forwarded,
    xdp_leaves_an_unfinished_checksum_to_tc,
];

pub const WITH_DIRECT_FORWARDING_OFF: &[Case] = cases![every_flow_goes_through_the_stack];

/// Opens a direct flow to the remote backend, and returns the packet as that receives it.
#[track_caller]
pub fn open_direct(rig: &Rig, hook: &Hook, sent: &Packet, family: Family) -> Packet {
    let left = hook.run(sent);
    let arrived = sent
        .with_source(rig.node().port(family, left.addresses().0.port()))
        .with_destination(rig.backend(family))
        .routed(rig.from_worker.reversed());
    left.expect(hook.turn_around(), &arrived);
    arrived
}

/// Source ports are random, so one checksum in 65,536 would look unfinished and be left to TC.
#[track_caller]
fn forwards(hook: &Hook, input: &Packet, verdict: Verdict, output: &Packet) {
    let padding = if input.looks_offloaded() {
        &[1, 1][..]
    } else {
        &[]
    };
    let pad = |packet: &Packet| packet.edit(|packet| packet.payload.extend(padding));
    hook.run(&pad(input)).expect(verdict, &pad(output));
}

fn tc_and_xdp_forward_directly_both_ways(rig: &Rig, at: &Hooks, family: Family) {
    let hooks = [&at.uplink_in, &at.xdp];
    for protocol in Protocol::BOTH {
        for (opener, carrier) in hooks
            .into_iter()
            .flat_map(|opener| hooks.map(|carrier| (opener, carrier)))
        {
            let mut sent = rig.outsider_calls(&rig.web, protocol, family);
            let mut arrived = open_direct(rig, opener, &sent, family);
            for _ in 0..3 {
                let answered = sent.answer().routed(rig.from_router.reversed());
                forwards(carrier, &arrived.answer(), carrier.turn_around(), &answered);
                sent = sent.answer().answer();
                arrived = arrived.answer().answer().routed(rig.from_worker.reversed());
                forwards(carrier, &sent, carrier.turn_around(), &arrived);
            }
        }
    }
}

fn a_direct_flow_may_leave_by_another_device(rig: &Rig, at: &Hooks, family: Family) {
    let side = &rig.wide;
    for (front, back) in [(&at.uplink_in, &at.wide_in), (&at.xdp, &at.wide_xdp)] {
        let sent = rig.outsider_calls(&side.service, Protocol::Tcp, family);
        let left = front.run(&sent);
        let arrived = sent
            .with_source((side.node.of(family), left.addresses().0.port()).into())
            .with_destination((side.backend.of(family), TARGET).into())
            .routed(side.from_backend.reversed());
        left.expect(Verdict::Redirect, &arrived);

        let answered = sent.answer().routed(rig.from_router.reversed());
        forwards(back, &arrived.answer(), Verdict::Redirect, &answered);
    }
}

fn a_device_with_a_smaller_mtu_is_left_to_the_stack(rig: &Rig, at: &Hooks, family: Family) {
    let sent = rig.outsider_calls(&rig.narrow.service, Protocol::Tcp, family);
    at.xdp.ignores(&sent);
    let backend = (rig.narrow.backend.of(family), TARGET).into();
    at.uplink_in
        .translates(&sent, &sent.with_destination(backend));
}

fn a_frame_for_another_host_is_left_to_the_stack(rig: &Rig, at: &Hooks, family: Family) {
    let sent = rig
        .outsider_calls(&rig.web, Protocol::Tcp, family)
        .edit(|packet| packet.link.destination[5] ^= 1);
    at.xdp.ignores(&sent);
    at.uplink_in
        .translates(&sent, &sent.with_destination(rig.backend(family)));
}

fn the_last_hop_is_left_to_the_stack_and_never_forwarded(rig: &Rig, at: &Hooks, family: Family) {
    let expiring = |packet: &Packet| packet.edit(|packet| packet.ttl = 1);
    let sent = expiring(&rig.outsider_calls(&rig.web, Protocol::Udp, family));
    at.xdp.ignores(&sent);
    at.uplink_in
        .translates(&sent, &sent.with_destination(rig.backend(family)));

    for hook in [&at.uplink_in, &at.xdp] {
        let sent = rig.outsider_calls(&rig.web, Protocol::Udp, family);
        open_direct(rig, hook, &sent, family);
        hook.drops(&expiring(&sent));
    }
}

fn xdp_leaves_an_unfinished_checksum_to_tc(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        let sent = rig.outsider_calls(&rig.web, protocol, family);
        let unfinished =
            |packet: &Packet| packet.edit(|packet| packet.checksum = Checksum::Offloaded);
        at.xdp.ignores(&unfinished(&sent));
        let arrived = open_direct(rig, &at.xdp, &sent, family);
        at.xdp.ignores(&unfinished(&arrived.answer()));
    }
}

fn every_flow_goes_through_the_stack(rig: &Rig, at: &Hooks, family: Family) {
    for protocol in Protocol::BOTH {
        let sent = rig.outsider_calls(&rig.web, protocol, family);
        at.xdp.ignores(&sent);
        let inside = sent.with_destination(rig.backend(family));
        at.uplink_in.translates(&sent, &inside);

        let left = at.uplink_out.run(&inside);
        let arrived = inside.with_source(rig.node().port(family, left.addresses().0.port()));
        left.expect(Verdict::Pass, &arrived);

        at.xdp.ignores(&arrived.answer());
        at.uplink_in.translates(&arrived.answer(), &inside.answer());
        at.uplink_out.translates(&inside.answer(), &sent.answer());
    }
}
