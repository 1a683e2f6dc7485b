//! Translates a packet and sends it on its way: into the stack, or past it.

use bytemuck::Zeroable;
use lb_common::{Counter, Flow, FlowFlags, HOST_LINK_MAC, Hook, NextHop, Role, Settings};

use super::{nat, report, route};
use crate::{
    context::{
        header::Header,
        packet_context::{PacketContext, drop_as},
        scratch::Scratch,
    },
    flows::table,
    maps::{
        declared::{ADDRESSES, INTERFACES, Ip, count, source_toward},
        memory::copy,
        table::Find,
    },
    packet::access::{Mark, Packet, Verdict},
};

/// Sets `entry` to the packet's direction of `flow`, with its next hop. False if there is no route.
#[inline(never)]
pub fn prepare<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> bool {
    let is_reply = scratch.place.is_reply;
    table::set_entry(&mut scratch.entry, &scratch.flow, is_reply);
    scratch.is_resolved = true;
    let (packet, entry) = (context.packet, &mut scratch.entry);
    if !is_direct::<P, A>(entry) {
        if P::HOOK == Hook::EGRESS
            && scratch.settings.has_source_rules != 0
            && entry.is(FlowFlags::SERVICE | FlowFlags::REPLY)
        {
            route_from_frontend(context, scratch);
        }
        return true;
    }
    if entry.is(FlowFlags::HAIRPIN) {
        let [source_mac, destination_mac] = *packet.macs().unwrap_or(Zeroable::zeroed()).split();
        entry.next_hop = NextHop {
            ifindex: packet.ifindex(),
            destination_mac,
            source_mac,
        };
        return true;
    }
    if entry.is(FlowFlags::HOST | FlowFlags::REPLY) {
        entry.next_hop = host_link(&scratch.settings);
        return true;
    }
    if !route::look_up(context, scratch, packet.ifindex(), is_reply) {
        return false;
    }
    let (entry, device) = (&mut scratch.entry, &scratch.route.device);
    copy(&mut entry.next_hop, &scratch.route.next_hop);
    // The kernel builds the link header for a tunnel or a bridge. It also does for the node's own
    // packets, which keeps their neighbours under its watch.
    let is_left_to_kernel = !scratch.is_resolved || device.direct == 0 || entry.is(FlowFlags::HOST);
    entry.set(FlowFlags::UNRESOLVED, is_left_to_kernel);
    entry.set(FlowFlags::XDP_TARGET, device.xdp != 0);
    true
}

/// The stack has routed this reply by its backend's address. Where a rule sends that address out of
/// another device than the one that holds the frontend's, the reply changes over. The AWS VPC CNI
/// does that with a mark on connections to the node's address, which netfilter no longer sees.
#[inline(always)]
fn route_from_frontend<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) {
    if !is_on_node(&scratch.flow.from.destination) {
        return;
    }
    let ifindex = context.packet.ifindex();
    let Some(mtu) = (INTERFACES.find(&ifindex))
        .filter(|device| device.role != Role::TUNNEL)
        .map(|device| device.mtu)
    else {
        return;
    };
    let is_routed = route::look_up(context, scratch, ifindex, true);
    scratch.is_resolved = true;
    let (hop, device) = (&scratch.route.next_hop, &scratch.route.device);
    if is_routed
        && hop.ifindex != ifindex
        && device.direct != 0
        && device.mtu >= mtu
        && is_on_device(hop.ifindex, &scratch.flow.from.destination)
    {
        scratch.entry.next_hop.ifindex = hop.ifindex;
        scratch.entry.set(FlowFlags::UNRESOLVED, true);
    }
}

#[inline(never)]
fn is_on_node<A: Ip>(address: &A) -> bool {
    ADDRESSES.find(&address.widen()).is_some()
}

#[inline(never)]
fn is_on_device<A: Ip>(ifindex: u32, address: &A) -> bool {
    let address = address.widen();
    source_toward(ifindex, &address).is_some_and(|own| *own == address)
}

#[inline(always)]
fn host_link(settings: &Settings) -> NextHop {
    NextHop {
        ifindex: settings.host_ifindex,
        destination_mac: HOST_LINK_MAC,
        source_mac: HOST_LINK_MAC,
    }
}

#[inline(never)]
pub fn to_host_link<P: Packet, A: Ip>(packet: &P, scratch: &Scratch<A>) -> Verdict {
    packet.inject(&host_link(&scratch.settings))
}

/// Translates a TCP or UDP packet by an entry of its flow, and sends it.
#[inline(always)]
pub fn translate<P: Packet, A: Ip>(packet: &P, header: &Header<A>, entry: &Flow<A>) -> Verdict {
    if !can_send(packet, entry) {
        return Verdict::Pass;
    }
    report::usage(header, entry);
    match nat::rewrite(packet, header, entry) {
        Some(()) => send(packet, header, entry),
        None => drop_as(Counter::DropRewrite),
    }
}

#[inline(always)]
fn is_direct<P: Packet, A: Ip>(entry: &Flow<A>) -> bool {
    P::HOOK == Hook::INGRESS && entry.is(FlowFlags::DIRECT)
}

/// Whether this hook can finish the packet. TC always can.
#[inline(always)]
fn can_send<P: Packet, A: Ip>(packet: &P, entry: &Flow<A>) -> bool {
    let path = FlowFlags::DIRECT | FlowFlags::UNRESOLVED | FlowFlags::HOST;
    !P::IS_XDP
        || (entry.flags.only(path) == FlowFlags::DIRECT
            && (entry.next_hop.ifindex == packet.ifindex() || entry.is(FlowFlags::XDP_TARGET)))
}

/// Sends a packet that has been translated.
#[inline(always)]
pub(super) fn send<P: Packet, A: Ip>(packet: &P, header: &Header<A>, entry: &Flow<A>) -> Verdict {
    if !P::IS_XDP && !is_direct::<P, A>(entry) {
        count(Counter::PacketTc);
        let role = FlowFlags::SERVICE | FlowFlags::MASQUERADE | FlowFlags::REPLY;
        if P::HOOK == Hook::EGRESS {
            if entry.is(FlowFlags::UNRESOLVED) {
                return packet.send_unresolved(entry.next_hop.ifindex);
            }
            packet.set_mark(Mark::NONE);
        } else if entry.flags.only(role) == FlowFlags::MASQUERADE | FlowFlags::REPLY {
            packet.set_mark(Mark::HALF_TRANSLATED);
        }
        return Verdict::Pass;
    }
    // The node's own packets start or end here, so they make no hop.
    if P::IS_XDP || !entry.is(FlowFlags::HOST) {
        if header.ttl <= 1 {
            return drop_as(Counter::DropTtl);
        }
        if nat::decrement_ttl(packet, header).is_none() {
            return drop_as(Counter::DropRewrite);
        }
    }
    count(if P::IS_XDP {
        Counter::PacketXdp
    } else {
        Counter::PacketTcDirect
    });
    if !P::IS_XDP && entry.is(FlowFlags::UNRESOLVED) {
        packet.send_unresolved(entry.next_hop.ifindex)
    } else {
        packet.send(&entry.next_hop)
    }
}
