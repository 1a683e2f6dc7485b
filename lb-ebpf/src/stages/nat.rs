//! Rewriting addresses and ports.

use lb_common::{Delta, Family, Flow, Ports, Tuple};

use crate::{
    context::header::{Header, swap_order},
    packet::access::Packet,
};

const IPV4_ADDRESSES: u32 = 12;
const IPV4_TTL: u32 = 8;
const IPV6_ADDRESSES: u32 = 8;
const IPV6_HOP_LIMIT: u32 = 7;

/// Gives a TCP or UDP packet the tuple that its flow says.
#[inline(always)]
pub fn rewrite<P: Packet, A: Family>(packet: &P, header: &Header<A>, flow: &Flow<A>) -> Option<()> {
    let (addresses, ports) = (
        Delta::from_folded(flow.address_delta),
        Delta::from_folded(flow.port_delta),
    );
    rewrite_addresses(packet, &flow.to, addresses)?;
    write_ports(packet, header.transport::<P>(), flow.to.ports)?;
    // Branching on the protocol keeps the offset a constant for XDP's bounds checks.
    if header.is_tcp() {
        packet.update_checksum(header.checksum::<P>(), addresses, ports, false)
    } else {
        packet.update_checksum(header.checksum::<P>(), addresses, ports, true)
    }
}

/// Gives the packet's own IP header the addresses of `to`, which changes its sum by `delta`.
#[inline(always)]
pub fn rewrite_addresses<P: Packet, A: Family>(
    packet: &P,
    to: &Tuple<A>,
    delta: Delta,
) -> Option<()> {
    write_addresses(packet, 0, to)?;
    if A::IS_V6 {
        packet.note_ipv6_edit(delta);
        return Some(());
    }
    packet.update_ipv4_checksum(delta)
}

/// Writes the addresses of the IP header at `start`, leaving checksums to the caller.
#[inline(always)]
pub fn write_addresses<P: Packet, A: Family>(packet: &P, start: u32, to: &Tuple<A>) -> Option<()> {
    let addresses: &[A; 2] = bytemuck::from_bytes(&bytemuck::bytes_of(to)[..2 * size_of::<A>()]);
    packet.write(
        start
            + if A::IS_V6 {
                IPV6_ADDRESSES
            } else {
                IPV4_ADDRESSES
            },
        addresses,
    )
}

/// Writes the ports of the transport header at `start`, leaving checksums to the caller.
#[inline(always)]
pub fn write_ports<P: Packet>(packet: &P, start: u32, to: Ports) -> Option<()> {
    packet.write(start, &swap_order(to))
}

#[inline(never)]
pub fn address_delta<A: Family>(from: &Tuple<A>, to: &Tuple<A>) -> Delta {
    let sum = |tuple: &Tuple<A>| tuple.source.word_sum() + tuple.destination.word_sum();
    Delta::between(sum(from), sum(to))
}

#[inline(always)]
pub fn port_delta(from: Ports, to: Ports) -> Delta {
    let word = |ports| bytemuck::cast::<Ports, u32>(swap_order(ports)).into();
    Delta::between(word(from), word(to))
}

#[inline(always)]
pub fn decrement_ttl<P: Packet, A: Family>(packet: &P, header: &Header<A>) -> Option<()> {
    packet.write(
        if A::IS_V6 { IPV6_HOP_LIMIT } else { IPV4_TTL },
        &(header.ttl - 1),
    )?;
    if A::IS_V6 {
        return Some(());
    }
    // The TTL is the high byte of its word.
    packet.update_ipv4_checksum(Delta::between(0x0100u16.to_be().into(), 0))
}
