//! Fragments after the first carry no ports, so they borrow those of the first.

use lb_common::{Counter, Delta, Flow, FragmentKey, protocol};

use super::{forward, nat};
use crate::{
    context::{header::Header, packet_context::drop_as},
    maps::{
        declared::{FRAGMENTS, Ip},
        table::{Find, Table},
    },
    packet::access::{Packet, Verdict},
};

/// Notes every first fragment, ours or not, so that a reused id never finds stale ports.
#[inline(never)]
pub fn remember<A: Ip>(first: &Header<A>) {
    FRAGMENTS.put(&key(first), &first.key.tuple.ports);
}

/// Gives a later fragment's header the ports of the first. False if that has not been seen.
#[inline(never)]
pub fn recall<A: Ip>(header: &mut Header<A>) -> bool {
    matches!(
        header.key.protocol,
        protocol::TCP | protocol::UDP | protocol::SCTP
    ) && FRAGMENTS
        .find(&key(header))
        .map(|ports| header.key.tuple.ports = *ports)
        .is_some()
}

#[inline(never)]
pub fn translate<P: Packet, A: Ip>(packet: &P, header: &Header<A>, entry: &Flow<A>) -> Verdict {
    match nat::rewrite_addresses(packet, &entry.to, Delta::from_folded(entry.address_delta)) {
        Some(()) => forward::send(packet, header, entry),
        None => drop_as(Counter::DropRewrite),
    }
}

#[inline(always)]
fn key<A: Ip>(header: &Header<A>) -> FragmentKey {
    FragmentKey {
        source: header.key.tuple.source.widen(),
        destination: header.key.tuple.destination.widen(),
        id: header.fragment_id,
        protocol: header.key.protocol,
        hook: header.key.hook,
        spare: 0,
    }
}
