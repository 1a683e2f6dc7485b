//! Rewriting addresses and ports.

use lb_common::{Delta, Family, Ports, Tuple};

use crate::{
    packet::Packet,
    parse::{Header, swap_order},
};

const IPV4_ADDRESSES: u32 = 12;
const IPV4_TTL: u32 = 8;
const IPV6_ADDRESSES: u32 = 8;
const IPV6_HOP_LIMIT: u32 = 7;

/// Gives a TCP or UDP packet the tuple `to`.
#[inline(always)]
pub fn rewrite<P: Packet, A: Family>(packet: &P, header: &Header<A>, to: &Tuple<A>) -> Option<()> {
    let addresses = rewrite_addresses(packet, &header.key.tuple, to)?;
    let ports = write_ports(
        packet,
        header.transport::<P>(),
        header.key.tuple.ports,
        to.ports,
    )?;
    // Branching on the protocol keeps the offset a constant for XDP's bounds checks.
    if header.is_tcp() {
        packet.update_checksum(header.checksum::<P>(), addresses, ports, false)
    } else {
        packet.update_checksum(header.checksum::<P>(), addresses, ports, true)
    }
}

/// Gives the packet's own IP header the addresses of `to`. Returns the change to the pseudo-header.
#[inline(always)]
pub fn rewrite_addresses<P: Packet, A: Family>(
    packet: &P,
    from: &Tuple<A>,
    to: &Tuple<A>,
) -> Option<Delta> {
    let delta = write_addresses(packet, 0, from, to)?;
    if A::IS_V6 {
        packet.note_ipv6_edit(delta);
    } else {
        packet.update_ipv4_checksum(delta)?;
    }
    Some(delta)
}

/// Writes the addresses of the IP header at `start`, leaving checksums to the caller.
#[inline(always)]
pub fn write_addresses<P: Packet, A: Family>(
    packet: &P,
    start: u32,
    from: &Tuple<A>,
    to: &Tuple<A>,
) -> Option<Delta> {
    let sum = |source: &A, destination: &A| source.word_sum() + destination.word_sum();
    let addresses = [to.source, to.destination];
    let delta = Delta::between(
        sum(&from.source, &from.destination),
        sum(&addresses[0], &addresses[1]),
    );
    packet.write(
        start
            + if A::IS_V6 {
                IPV6_ADDRESSES
            } else {
                IPV4_ADDRESSES
            },
        &addresses,
    )?;
    Some(delta)
}

/// Writes the ports of the transport header at `start`, leaving checksums to the caller.
#[inline(always)]
pub fn write_ports<P: Packet>(packet: &P, start: u32, from: Ports, to: Ports) -> Option<Delta> {
    let word = |ports| bytemuck::cast::<Ports, u32>(swap_order(ports));
    packet.write(start, &word(to))?;
    Some(Delta::between(word(from).into(), word(to).into()))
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
