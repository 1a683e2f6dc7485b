//! Direct flows: finding their next hops, and sending their packets past the stack.

use aya_ebpf::bindings::{BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS};
use bytemuck::{Pod, Zeroable};
use lb_common::{Address, Counter, Flow, FlowFlags, Hook, Interface, NextHop, Role};

use crate::{
    flows,
    maps::{self, INTERFACES, Ip, Scratch, Table, copy},
    nat,
    packet::{Packet, Verdict},
    parse::Header,
    pipeline::{Step, Visit, drop_as},
};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// `struct bpf_fib_lookup`, without its unions. An IPv4 address takes the first word of its field.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FibQuery {
    family: u8,
    protocol: u8,
    source_port: u16,
    destination_port: u16,
    total_length: u16,
    ifindex: u32,
    tos: u32,
    source: Address,
    destination: Address,
    vlan: u32,
    source_mac: [u8; 6],
    destination_mac: [u8; 6],
}

const _: () = assert!(size_of::<FibQuery>() == size_of::<aya_ebpf::bindings::bpf_fib_lookup>());

/// Whether the drafted flow can go from the uplink `ingress` straight to another node and back. If
/// so, gives it its source address and both next hops.
#[inline(never)]
pub fn plan_direct<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    ingress: &Interface,
    scratch: &mut Scratch<A>,
) -> bool {
    let packet = visit.packet;
    // A frame for another host, seen in promiscuous mode or flooded, is the stack's to discard.
    let is_for_us = packet
        .macs()
        .is_some_and(|macs| same_mac(&macs.split()[0], &ingress.mac));
    let is_enabled = maps::state().is_some_and(|state| state.direct != 0);
    if !is_enabled
        || ingress.role != Role::UPLINK
        || ingress.direct == 0
        || !is_for_us
        || visit.header.ttl <= 1
    {
        return false;
    }
    let Scratch {
        flow, reply, fib, ..
    } = scratch;
    let protocol = visit.header.key.protocol;
    let ifindex = packet.ifindex();
    if !resolve(packet, ifindex, protocol, flow, fib) {
        return false;
    }
    let egress = if flow.next_hop.ifindex == ifindex {
        Some(ingress)
    } else {
        INTERFACES
            .find(&flow.next_hop.ifindex)
            .map(|egress| &*egress)
    };
    // Equal MTUs, since nobody would be there to fragment or to complain, in either direction.
    let Some(egress) = egress.filter(|egress| egress.direct != 0 && egress.mtu == ingress.mtu)
    else {
        return false;
    };
    let source = &egress.addresses[A::INDEX];
    // Replies must leave the way the request came, which is also what `rp_filter` would check.
    if source.is_zero()
        || !resolve(packet, flow.next_hop.ifindex, protocol, reply, fib)
        || reply.next_hop.ifindex != ifindex
    {
        return false;
    }
    for (half, device) in [(&mut *flow, egress), (reply, ingress)] {
        half.set(FlowFlags::XDP_TARGET, device.xdp != 0);
        if half.is(FlowFlags::UNRESOLVED) {
            half.checked = !visit.epoch;
        }
    }
    copy(&mut flow.to.source, &A::narrow(source));
    true
}

#[inline(always)]
fn same_mac(a: &[u8; 6], b: &[u8; 6]) -> bool {
    (0..6).fold(0, |difference, i| difference | (a[i] ^ b[i])) == 0
}

/// Points both halves of the drafted flow back at the pod that sent the packet.
#[inline(never)]
pub fn hairpin<P: Packet, A: Ip>(packet: &P, scratch: &mut Scratch<A>) {
    let [source_mac, destination_mac] = *packet.macs().unwrap_or(Zeroable::zeroed()).split();
    scratch.flow.next_hop = NextHop {
        ifindex: packet.ifindex(),
        destination_mac,
        source_mac,
    };
    scratch.reply.next_hop = scratch.flow.next_hop;
}

/// Brings `scratch.flow`, and the table's entry for it, into the current epoch.
#[inline(never)]
pub fn revalidate<P: Packet, A: Ip>(visit: &Visit<P, A>, scratch: &mut Scratch<A>) -> Step {
    let Scratch { flow, fib, .. } = scratch;
    let key = &visit.header.key;
    if flow.checked == visit.epoch {
        return Step::Translate;
    }
    let is_routed = is_direct::<P, A>(flow) && !flow.is(FlowFlags::HAIRPIN);
    if is_routed {
        if !resolve(
            visit.packet,
            visit.packet.ifindex(),
            key.protocol,
            flow,
            fib,
        ) {
            maps::count(Counter::DropNoRoute);
            return Step::Drop;
        }
        // The route may have moved to a tunnel or a bridge. The kernel then builds the link header.
        let device = INTERFACES
            .find(&flow.next_hop.ifindex)
            .filter(|device| device.direct != 0);
        flow.set(FlowFlags::UNRESOLVED.when(device.is_none()), true);
        flow.set(
            FlowFlags::XDP_TARGET,
            device.is_some_and(|device| device.xdp != 0),
        );
    }
    // While the neighbour is unknown, every packet asks again.
    if !flow.is(FlowFlags::UNRESOLVED)
        && let Some(stored) = flows::find(key)
    {
        copy(&mut stored.next_hop, &flow.next_hop);
        stored.set(FlowFlags::XDP_TARGET, flow.is(FlowFlags::XDP_TARGET));
        stored.set(FlowFlags::UNRESOLVED, false);
        stored.checked = visit.epoch;
    }
    Step::Translate
}

/// Sets the next hop for packets of `flow` that came in by `ifindex`. False if they are not to be
/// forwarded.
#[inline(never)]
fn resolve<P: Packet, A: Ip>(
    packet: &P,
    ifindex: u32,
    protocol: u8,
    flow: &mut Flow<A>,
    query: &mut FibQuery,
) -> bool {
    let field = |address: &A| {
        let wide = address.widen();
        if A::IS_V6 {
            wide
        } else {
            Address::from_words([wide.words()[3], 0, 0, 0])
        }
    };
    *query = FibQuery {
        family: if A::IS_V6 { AF_INET6 } else { AF_INET },
        protocol,
        source_port: flow.to.ports.source.to_be(),
        destination_port: flow.to.ports.destination.to_be(),
        // Any length that fits: without one, TC would measure this packet against the MTU.
        total_length: 1,
        ifindex,
        source: field(&flow.to.source),
        destination: field(&flow.to.destination),
        ..Zeroable::zeroed()
    };
    let status = packet.look_up_route(query);
    flow.next_hop = NextHop {
        ifindex: query.ifindex,
        destination_mac: query.destination_mac,
        source_mac: query.source_mac,
    };
    flow.set(FlowFlags::UNRESOLVED, status != BPF_FIB_LKUP_RET_SUCCESS);
    status == BPF_FIB_LKUP_RET_SUCCESS || status == BPF_FIB_LKUP_RET_NO_NEIGH
}

#[inline(always)]
fn is_direct<P: Packet, A: Ip>(flow: &Flow<A>) -> bool {
    P::HOOK == Hook::INGRESS && flow.is(FlowFlags::DIRECT)
}

/// Whether this hook can finish the packet. TC always can.
#[inline(always)]
pub fn can_send<P: Packet, A: Ip>(packet: &P, flow: &Flow<A>) -> bool {
    !P::IS_XDP
        || (flow.is(FlowFlags::DIRECT)
            && !flow.is(FlowFlags::UNRESOLVED)
            && (flow.next_hop.ifindex == packet.ifindex() || flow.is(FlowFlags::XDP_TARGET)))
}

/// Sends a translated packet on its way: into the stack, or past it.
#[inline(always)]
pub fn send<P: Packet, A: Ip>(packet: &P, header: &Header<A>, flow: &Flow<A>) -> Verdict {
    if !P::IS_XDP && !is_direct::<P, A>(flow) {
        maps::count(Counter::PacketTc);
        return Verdict::Pass;
    }
    if header.ttl <= 1 {
        return drop_as(Counter::DropTtl);
    }
    if nat::decrement_ttl(packet, header).is_none() {
        return drop_as(Counter::DropRewrite);
    }
    maps::count(if P::IS_XDP {
        Counter::PacketXdp
    } else {
        Counter::PacketTcDirect
    });
    if flow.is(FlowFlags::UNRESOLVED) {
        packet.send_unresolved(flow.next_hop.ifindex)
    } else {
        packet.send(&flow.next_hop)
    }
}
