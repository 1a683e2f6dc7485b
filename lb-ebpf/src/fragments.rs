//! Fragments after the first carry no ports, so they borrow those of the first.

use lb_common::{Counter, Delta, FragmentKey, protocol};

use crate::{
    flows,
    maps::{FRAGMENTS, Ip, Table},
    nat,
    packet::{Packet, Verdict},
    parse::Header,
    pipeline::drop_as,
    route,
};

/// Notes every first fragment, ours or not, so that a reused id never finds stale ports.
#[inline(never)]
pub fn remember<A: Ip>(first: &Header<A>) {
    FRAGMENTS.put(&key(first), &first.key.tuple.ports);
}

#[inline(never)]
pub fn follow_first<P: Packet, A: Ip>(packet: &P, header: &mut Header<A>) -> Verdict {
    if !matches!(header.key.protocol, protocol::TCP | protocol::UDP) {
        return Verdict::Pass;
    }
    let Some(ports) = FRAGMENTS.find(&key(header)) else {
        return Verdict::Pass;
    };
    header.key.tuple.ports = *ports;
    let Some(flow) = flows::find(&header.key) else {
        return Verdict::Pass;
    };
    match nat::rewrite_addresses(packet, &flow.to, Delta::from_folded(flow.address_delta)) {
        Some(()) => route::send(packet, header, flow),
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
