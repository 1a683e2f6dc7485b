//! Asks the routing table for the next hops of direct flows, and caches its answers on each CPU.

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_NOT_FWDED, BPF_FIB_LKUP_RET_SUCCESS,
    BPF_FIB_LOOKUP_DIRECT,
};
use bytemuck::Zeroable;
use lb_common::{Address, CachedRoute, Family, Hook, Ipv4, NextHop, RouteKey, hash, maps::ROUTES};

use crate::{
    context::{packet_context::PacketContext, scratch::Scratch},
    maps::{
        declared::{self, INTERFACES, Ip},
        memory::copy,
        table::Find,
    },
    packet::access::{FibQuery, Packet},
};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// Sets `route` and `is_resolved` for the requests or replies of `flow` that come in by `ifindex`.
/// False if they are not to be forwarded.
///
/// As in netfilter, a request is routed before its source changes.
#[inline(never)]
pub fn look_up<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
    ifindex: u32,
    is_reply: bool,
) -> bool {
    let (flow, key) = (&scratch.flow, &mut scratch.route.key);
    let (source, destination, server) = if is_reply {
        (&flow.from.destination, &flow.from.source, &flow.from)
    } else {
        (&flow.from.source, &flow.to.destination, &flow.to)
    };
    copy(&mut key.source, source);
    copy(&mut key.destination, destination);
    (key.ifindex, key.epoch, key.server_port) = (ifindex, context.epoch, server.ports.destination);
    (key.protocol, key.is_reply) = (flow.protocol, is_reply.into());

    let Some(cached) = A::routes().find(&place(key)) else {
        return false;
    };
    scratch.is_resolved = true;
    if is_same(&cached.key, key) {
        copy(&mut scratch.route.next_hop, &cached.next_hop);
        copy(&mut scratch.route.device, &cached.device);
        return true;
    }
    let mut status = ask(context.packet, &mut scratch.route, &mut scratch.fib, 0);
    // In IPv6 the helper stops at a `throw` route, where the stack goes on to the main table. Other
    // flows are then left to the stack, but the node's own cannot be.
    if A::IS_V6
        && !P::IS_XDP
        && P::HOOK == Hook::INGRESS
        && status == BPF_FIB_LKUP_RET_NOT_FWDED
        && ifindex == scratch.settings.host_ifindex
    {
        status = ask(
            context.packet,
            &mut scratch.route,
            &mut scratch.fib,
            BPF_FIB_LOOKUP_DIRECT,
        );
    }
    if scratch.settings.has_subnets != 0 {
        choose_source(&mut scratch.route, &scratch.fib);
    }
    match status {
        BPF_FIB_LKUP_RET_SUCCESS => copy(cached, &scratch.route),
        // While the neighbour is unknown, every packet asks again.
        BPF_FIB_LKUP_RET_NO_NEIGH => scratch.is_resolved = false,
        _ => return false,
    }
    true
}

/// On a device with several subnets, masquerade takes its address in that of the next hop.
#[inline(never)]
fn choose_source<A: Ip>(route: &mut CachedRoute<A>, answer: &FibQuery) {
    let next_hop = if answer.family == AF_INET6 {
        answer.destination
    } else {
        bytemuck::cast::<u32, Ipv4>(answer.destination.words()[0]).widen()
    };
    if let Some(source) = declared::source_toward(answer.ifindex, &next_hop) {
        copy(&mut route.device.addresses[A::INDEX], source);
    }
}

#[inline(always)]
fn place<A: Ip>(key: &RouteKey<A>) -> u32 {
    let service = u64::from(key.server_port) << 8 | u64::from(key.protocol);
    let hash = hash::mix(
        hash::mix(service, key.source.word_sum() << 24),
        key.destination.word_sum(),
    );
    hash::scale(hash as u32, ROUTES as u32)
}

#[inline(never)]
fn is_same<A: Ip>(a: &RouteKey<A>, b: &RouteKey<A>) -> bool {
    let words = |key| bytemuck::cast_slice::<RouteKey<A>, u32>(core::slice::from_ref(key));
    let pairs = words(a).iter().zip(words(b));
    pairs.fold(0, |difference, (a, b)| difference | (a ^ b)) == 0
}

/// Fills in the route for its key, and returns a `BPF_FIB_LKUP_RET_*`.
#[inline(never)]
fn ask<P: Packet, A: Ip>(
    packet: &P,
    route: &mut CachedRoute<A>,
    query: &mut FibQuery,
    flags: u32,
) -> u32 {
    let key = &route.key;
    set_query(query, &key.source, &key.destination, key.ifindex);
    query.protocol = key.protocol;
    if key.is_reply != 0 {
        query.source_port = key.server_port.to_be();
    } else {
        query.destination_port = key.server_port.to_be();
    }
    let status = packet.look_up_route(query, flags);
    route.next_hop = NextHop {
        ifindex: query.ifindex,
        destination_mac: query.destination_mac,
        source_mac: query.source_mac,
    };
    match INTERFACES.find(&query.ifindex) {
        Some(device) => copy(&mut route.device, device),
        None => route.device = Zeroable::zeroed(),
    }
    status
}

/// Asks how a packet that comes in by `ifindex` is forwarded.
#[inline(always)]
pub(super) fn set_query<A: Ip>(query: &mut FibQuery, source: &A, destination: &A, ifindex: u32) {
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
        // Any length that fits. Without one, TC would measure this packet against the MTU.
        total_length: 1,
        ifindex,
        source: field(source),
        destination: field(destination),
        ..Zeroable::zeroed()
    };
}
