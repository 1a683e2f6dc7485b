//! Direct return at the backend's node. It translates a flow as any other, but sends the answers to
//! a handshake back by the entry node, which may have tried another node since.

use lb_common::{
    Audience, FlowFlags, FrontendKey, Hook, NextHop,
    lifecycle::{Action, Status},
    tcp::{RST, SYN},
};

use super::{icmp, inquiry::inquire};
use crate::{
    context::{
        header::{Header, Part},
        packet_context::PacketContext,
        scratch::{Arrival, Scratch},
    },
    flows::handoffs,
    maps::{
        declared::{FRONTENDS, INTERFACES, Ip},
        memory::copy,
        table::Find,
    },
    packet::access::{Packet, Verdict},
};

/// A frontend uses direct return if it has an entry for the flows that peers hand over.
#[inline(never)]
pub fn is_direct_frontend<A: Ip>(address: &A, port: u16, protocol: u8) -> bool {
    let key = FrontendKey {
        address: address.widen(),
        port,
        protocol,
        audience: Audience::PEER,
    };
    FRONTENDS.find(&key).is_some()
}

/// Follows the translation of a packet on the segment's link.
#[inline(never)]
pub fn finish<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) -> Verdict {
    if !scratch.flow.is(FlowFlags::SERVICE) || context.header.part == Part::Later {
        return Verdict::Pass;
    }
    if P::HOOK == Hook::INGRESS {
        note_entry_node(context.header, scratch);
    } else if is_first_answer(context.header, scratch) {
        return send_by_entry_node(context.packet, scratch);
    }
    Verdict::Pass
}

#[inline(always)]
fn note_entry_node<A: Ip>(header: &Header<A>, scratch: &mut Scratch<A>) {
    let (flow, status) = (&scratch.flow, scratch.flow.state.status);
    let is_young = header.is_bare_syn() || (header.is_udp() && !status.is_established());
    let (address, port) = (&flow.from.destination, flow.from.ports.destination);
    if !(is_young && is_direct_frontend(address, port, flow.protocol)) {
        return;
    }
    if scratch.direct.arrival == Arrival::FromPeer {
        if header.is_tcp() || !status.has(Status::ANSWERED) {
            copy(&mut scratch.direct.handoff.peer, &scratch.direct.sender);
            handoffs::put(scratch, Hook::EGRESS);
        }
        return;
    }
    handoffs::set_key(scratch, Hook::EGRESS);
    if handoffs::entry(&scratch.direct.key).is_some() {
        handoffs::remove(scratch, Hook::EGRESS);
        // The last entry node may have sent a datagram here before it had found the flow's owner.
        if header.is_udp() {
            inquire(header, scratch);
        }
    }
}

#[inline(always)]
fn is_first_answer<A: Ip>(header: &Header<A>, scratch: &Scratch<A>) -> bool {
    let status = scratch.flow.state.status;
    if icmp::is_icmp(header) {
        !status.has(Status::ANSWERED)
    } else if header.is_udp() {
        scratch.action == Action::Answered
    } else {
        header.has(SYN | RST) && !status.has(Status::ESTABLISHED)
    }
}

#[inline(always)]
fn send_by_entry_node<P: Packet, A: Ip>(packet: &P, scratch: &mut Scratch<A>) -> Verdict {
    let flow = &scratch.flow;
    let (address, port) = (&flow.from.destination, flow.from.ports.destination);
    if !is_direct_frontend(address, port, flow.protocol) {
        return Verdict::Pass;
    }
    handoffs::set_key(scratch, Hook::EGRESS);
    let Some(handoff) = handoffs::entry(&scratch.direct.key) else {
        return Verdict::Pass;
    };
    let Some(device) = INTERFACES.find(&packet.ifindex()) else {
        return Verdict::Pass;
    };
    packet.send(&NextHop {
        ifindex: packet.ifindex(),
        destination_mac: handoff.peer.octets,
        source_mac: device.mac,
    })
}
