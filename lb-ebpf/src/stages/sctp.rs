//! Rewriting SCTP packets. Their checksum is a CRC of the ports and all after them, so it needs no
//! change for an address.

use lb_common::{Counter, Delta, Flow, Ports, sctp};

use super::{forward, nat, report};
use crate::{
    context::{
        header::{Header, swap_order},
        packet_context::drop_as,
    },
    maps::declared::Ip,
    packet::access::{Packet, Verdict},
};

const CHECKSUM: u32 = 8;

#[inline(never)]
pub fn translate<P: Packet, A: Ip>(packet: &P, header: &Header<A>, entry: &Flow<A>) -> Verdict {
    report::usage(header, entry);
    let addresses = Delta::from_folded(entry.address_delta);
    if rewrite_ports(packet, header, entry.to.ports)
        && nat::rewrite_addresses(packet, &entry.to, addresses).is_some()
    {
        forward::send(packet, header, entry)
    } else {
        drop_as(Counter::DropRewrite)
    }
}

#[inline(never)]
fn rewrite_ports<P: Packet, A: Ip>(packet: &P, header: &Header<A>, to: Ports) -> bool {
    let word = |ports| u32::from_le(bytemuck::cast(swap_order(ports)));
    let flipped = word(header.key.tuple.ports) ^ word(to);
    let change = sctp::contribution(flipped, header.transport_length as u16);
    let start = header.transport::<P>();
    let Some(old) = checksum(packet, header) else {
        return false;
    };
    let new = if is_offloaded(old) { old } else { old ^ change };
    nat::write_ports(packet, start, to)
        .and_then(|()| packet.write(start + CHECKSUM, &new.to_le()))
        .is_some()
}

#[inline(always)]
pub(super) fn checksum<P: Packet, A: Ip>(packet: &P, header: &Header<A>) -> Option<u32> {
    let field = packet.read(header.transport::<P>() + CHECKSUM);
    field.map(u32::from_le)
}

/// A device that is still to compute the checksum needs the field to stay zero.
#[inline(always)]
pub(super) fn is_offloaded(checksum: u32) -> bool {
    checksum == 0
}
