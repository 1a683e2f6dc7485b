//! Direct return at the node that a flow enters by: hands the flow to its backend's node, passes on
//! the first answer, and asks who owns a flow that it meets in mid-life.

use lb_common::{
    Counter, FlowFlags, Hook, NextHop, NodeId,
    tcp::{RST, SYN},
};

use super::{
    evidence,
    inquiry::{inquire, inquire_by_quote},
    owner::is_direct_frontend,
    report, select,
};
use crate::{
    context::{
        header::Header,
        packet_context::{Outcome, PacketContext, drop_as},
        scratch::{Arrival, Duty, Scratch},
    },
    flows::{handoffs, table},
    maps::{
        declared::{INTERFACES, Ip, OWNERS, PEERS, PLACEMENTS, count, may_be_vip},
        memory::copy,
        table::Find,
    },
    packet::access::{Packet, Verdict},
};

/// Sets `arrival` for a packet on the segment's link.
#[inline(never)]
pub fn classify<P: Packet, A: Ip>(packet: &P, scratch: &mut Scratch<A>) {
    let (tuple, direct) = (&scratch.key.tuple, &mut scratch.direct);
    if !(is_vip(&tuple.destination) || is_vip(&tuple.source)) {
        return;
    }
    let Some(macs) = packet.macs() else {
        return;
    };
    (direct.sender.octets, direct.sender.spare) = (macs.split()[1], 0);
    let Some(device) = INTERFACES.find(&packet.ifindex()) else {
        return;
    };
    direct.arrival = if !packet.is_addressed_to(&device.mac) {
        Arrival::Flooded
    } else if PEERS.find(&direct.sender).is_some() {
        Arrival::FromPeer
    } else {
        Arrival::FromClient
    };
}

#[inline(never)]
fn is_vip<A: Ip>(address: &A) -> bool {
    may_be_vip(&address.widen())
}

/// Copies the packet's flow, be it this node's own or one that it has handed over.
///
/// A SYN must meet the node's own flow, to replace it. Any other packet tries the cache first: a
/// segment fits only its own connection there, and the agent may have found a datagram's owner.
#[inline(always)]
pub fn find<A: Ip>(scratch: &mut Scratch<A>, header: &Header<A>) -> bool {
    let arrival = scratch.direct.arrival;
    let is_cache_first = arrival == Arrival::FromClient && !header.is_bare_syn();
    if is_cache_first && handoffs::find(scratch, header) {
        return true;
    }
    if table::find(scratch, header) {
        return !is_cache_first || !is_superseded(scratch, header);
    }
    !is_cache_first
        && matches!(arrival, Arrival::FromClient | Arrival::FromPeer)
        && handoffs::find(scratch, header)
}

/// Whether the segment is of a later connection than the node's own flow.
#[inline(never)]
fn is_superseded<A: Ip>(scratch: &Scratch<A>, header: &Header<A>) -> bool {
    let (flow, tuple) = (&scratch.flow, &header.key.tuple);
    handoffs::is_mid_life(header)
        && !scratch.place.is_reply
        && !flow.state.may_own(&header.event(&flow.state, false))
        && is_direct_frontend(&tuple.destination, tuple.ports.destination, flow.protocol)
}

/// Decides who carries the flow that has been prepared. True if it has been handed over.
#[inline(never)]
pub fn hand_over<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) -> bool {
    let Some(node) = PLACEMENTS.find(&scratch.choice.member.backend.address) else {
        return false;
    };
    if *node == NodeId::THIS_NODE {
        scratch.selection.masquerades = false;
        return false;
    }
    let Some(owner) = OWNERS.find(node) else {
        return false;
    };
    let direct = &mut scratch.direct;
    copy(&mut direct.handoff.peer, owner);
    copy(&mut direct.handoff.last_hop, &direct.sender);
    scratch.flow.flags = FlowFlags::SERVICE | FlowFlags::DIRECT;
    // Without its entry the flow's answer is dropped, and the client sends again.
    handoffs::put(scratch, Hook::INGRESS);
    (scratch.place.is_handed, scratch.place.is_reply) = (true, false);
    evidence::asked(&scratch.flow, context.now);
    report::flow(scratch.selection.decision, &scratch.flow);
    true
}

/// A datagram does not show whether it is its flow's first. So it goes where any entry node would
/// send it now, and the agent asks meanwhile whether some node has had the flow for longer.
#[inline(always)]
pub fn note_opening<A: Ip>(header: &Header<A>, scratch: &Scratch<A>) {
    if scratch.direct.duty == Duty::Entry
        && header.is_udp()
        && scratch.selection.decision != Counter::Moved
    {
        inquire(header, scratch);
    }
}

/// For a TCP segment on the segment's link that has no flow and cannot open one.
#[inline(never)]
pub fn stray<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> Outcome {
    let (header, tuple) = (context.header, &context.header.key.tuple);
    let (arrival, protocol) = (scratch.direct.arrival, header.key.protocol);
    if arrival == Arrival::FromPeer
        && header.has(SYN | RST)
        && is_direct_frontend(&tuple.source, tuple.ports.source, protocol)
    {
        count(Counter::DropStaleAnswer);
        return Outcome::Drop;
    }
    if !is_direct_frontend(&tuple.destination, tuple.ports.destination, protocol) {
        return Outcome::Stray;
    }
    match arrival {
        Arrival::FromPeer => {
            scratch.selection.decision = Counter::ResetStray;
            Outcome::Refuse
        }
        Arrival::FromClient if select::is_excluded(&header.key, &mut scratch.choice) => {
            report::packet(Counter::DropSourceRange, &header.key);
            Outcome::Drop
        }
        Arrival::FromClient => {
            inquire(header, scratch);
            report::packet(Counter::DropOwnerUnknown, &header.key);
            Outcome::Drop
        }
        _ => Outcome::Pass,
    }
}

/// For an ICMP error that has no flow. A router that spreads flows over several nodes may send their
/// errors to any of them. The backend's next large segment causes another, which then finds its way.
#[inline(never)]
pub fn stray_error<A: Ip>(scratch: &Scratch<A>) -> Outcome {
    let (tuple, protocol) = (&scratch.key.tuple, scratch.key.protocol);
    if scratch.direct.arrival == Arrival::FromClient
        && is_direct_frontend(&tuple.destination, tuple.ports.destination, protocol)
    {
        inquire_by_quote(scratch);
    }
    Outcome::Pass
}

/// Sends a packet of a flow that has been handed over: to its owner, or back to its client.
#[inline(never)]
pub fn pass_on<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &Scratch<A>) -> Verdict {
    let (packet, handoff) = (context.packet, &scratch.direct.handoff);
    if !scratch.place.is_reply {
        handoffs::note_request(scratch, context.header, context.epoch);
    }
    if handoff.peer.is_zero() {
        return Verdict::Pass;
    }
    let Some(macs) = packet.macs() else {
        return drop_as(Counter::DropRewrite);
    };
    let next = if scratch.place.is_reply {
        &handoff.last_hop
    } else {
        &handoff.peer
    };
    count(if P::IS_XDP {
        Counter::PacketXdpHanded
    } else {
        Counter::PacketTcHanded
    });
    packet.send(&NextHop {
        ifindex: packet.ifindex(),
        destination_mac: next.octets,
        source_mac: macs.split()[0],
    })
}
