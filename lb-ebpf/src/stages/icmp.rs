//! ICMP errors. One that quotes a packet of our flows is translated like a packet going the other
//! way, quote included, or path MTU discovery and refusals would not reach the sender.

use bytemuck::{Pod, Zeroable};
use lb_common::{Counter, Delta, FlowFlags, Ports, Tuple, lifecycle::Status, protocol};

use super::{evidence, forward, nat, track};
use crate::{
    context::{
        header::{Header, Part, swap_order},
        packet_context::{Outcome, PacketContext, drop_as},
        scratch::Scratch,
    },
    flows::table,
    maps::{declared::Ip, memory::copy},
    packet::access::{Packet, Verdict},
};

const ICMPV4: u8 = 1;
const V4_UNREACHABLE: u8 = 3;
const V4_PORT_UNREACHABLE: u8 = 3;
const V4_FRAGMENTATION_NEEDED: u8 = 4;
const V4_TIME_EXCEEDED: u8 = 11;
const V4_PARAMETER_PROBLEM: u8 = 12;

const ICMPV6: u8 = 58;
const V6_UNREACHABLE: u8 = 1;
const V6_PORT_UNREACHABLE: u8 = 4;
const V6_TOO_BIG: u8 = 2;
const V6_PARAMETER_PROBLEM: u8 = 4;

const ICMP_CHECKSUM: u32 = 2;
const QUOTED_IPV4_CHECKSUM: u32 = 10;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct IcmpHeader {
    kind: u8,
    code: u8,
    pub checksum: u16,
    rest: u32,
}

impl IcmpHeader {
    #[inline(always)]
    pub fn port_unreachable<A: Ip>() -> Self {
        let (kind, code) = if A::IS_V6 {
            (V6_UNREACHABLE, V6_PORT_UNREACHABLE)
        } else {
            (V4_UNREACHABLE, V4_PORT_UNREACHABLE)
        };
        Self {
            kind,
            code,
            ..Zeroable::zeroed()
        }
    }
}

/// The eight bytes of a transport header that every error quotes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct QuotedTransport {
    ports: Ports,
    tcp_sequence: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Error {
    PortUnreachable,
    Unreachable,
    /// Says nothing about the backend.
    Path,
}

#[inline(always)]
pub fn is_icmp<A: Ip>(header: &Header<A>) -> bool {
    header.key.protocol == protocol::<A>()
}

#[inline(always)]
pub(super) const fn protocol<A: Ip>() -> u8 {
    if A::IS_V6 { ICMPV6 } else { ICMPV4 }
}

/// `None` for queries, and for redirects: translated, one would reroute the frontend's address.
#[inline(always)]
fn classify<P: Packet, A: Ip>(packet: &P, header: &Header<A>) -> Option<Error> {
    let icmp: IcmpHeader = packet.read(header.transport::<P>())?;
    match (A::IS_V6, icmp.kind, icmp.code) {
        (false, V4_UNREACHABLE, V4_PORT_UNREACHABLE)
        | (true, V6_UNREACHABLE, V6_PORT_UNREACHABLE) => Some(Error::PortUnreachable),
        (false, V4_UNREACHABLE, V4_FRAGMENTATION_NEEDED)
        | (false, V4_TIME_EXCEEDED | V4_PARAMETER_PROBLEM, _)
        | (true, V6_TOO_BIG..=V6_PARAMETER_PROBLEM, _) => Some(Error::Path),
        (false, V4_UNREACHABLE, _) | (true, V6_UNREACHABLE, _) => Some(Error::Unreachable),
        _ => None,
    }
}

/// Sets the key of the flow that an error is about. False if the message is no such error.
#[inline(never)]
pub fn set_key<P: Packet, A: Ip>(packet: &P, outer: &Header<A>, scratch: &mut Scratch<A>) -> bool {
    let Scratch { quoted, key, .. } = scratch;
    let is_error = outer.part == Part::Whole && classify(packet, outer).is_some();
    if !(is_error && read_quote(packet, outer, quoted)) {
        return false;
    }
    table::set_reply_key(key, &quoted.key.tuple, quoted.key.protocol, P::HOOK);
    true
}

/// Takes an error about a request as evidence against the backend.
#[inline(never)]
pub fn note<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &Scratch<A>) -> Outcome {
    let (outer, quoted, flow) = (context.header, &scratch.quoted, &scratch.flow);
    let Some(error) = classify(context.packet, outer).filter(|_| scratch.place.is_reply) else {
        return Outcome::Translate;
    };
    if quoted.is_udp() {
        // A firewall that rejects one client sends the same error, but from its own address.
        if error == Error::PortUnreachable
            && flow.is(FlowFlags::SERVICE)
            && (scratch.place.is_handed || is_same(&outer.key.tuple.source, &flow.to.destination))
        {
            evidence::refused(flow, context.now);
        }
    } else if quoted.is_tcp() && !flow.state.status.has_any(Status::ANSWERED | Status::CLOSED) {
        if quoted.sequence != flow.state.client.isn {
            return Outcome::Pass;
        }
        if error != Error::Path && track::hides_refusal(scratch, context.now) {
            return Outcome::Drop;
        }
    }
    Outcome::Translate
}

/// Translates an error by `entry`.
#[inline(never)]
pub fn translate<P: Packet, A: Ip>(
    packet: &P,
    outer: &Header<A>,
    scratch: &mut Scratch<A>,
) -> Verdict {
    let Scratch {
        quoted, key, entry, ..
    } = scratch;
    let (to, mut body) = (&mut key.tuple, Delta::NONE);
    table::reverse(to, &entry.to);
    let is_quote_rewritten =
        rewrite_quote(packet, quote_offset::<P, A>(outer), quoted, to, &mut body);
    // Where the flow hides an address, the error takes the flow's source too: its own may be that
    // very address, or one that the receiver has no route to.
    let keeps_source = is_same(&entry.to.source, &quoted.key.tuple.destination);
    copy(
        &mut to.source,
        if keeps_source {
            &outer.key.tuple.source
        } else {
            &entry.to.source
        },
    );
    copy(&mut to.destination, &entry.to.destination);
    if !(is_quote_rewritten && rewrite_outer(packet, outer, body, to)) {
        return drop_as(Counter::DropRewrite);
    }
    forward::send(packet, outer, entry)
}

/// Out of line, or the words of all these addresses would be kept on the stack at once.
#[inline(never)]
fn is_same<A: Ip>(a: &A, b: &A) -> bool {
    a == b
}

/// False unless the quote is of a TCP, UDP or SCTP packet that the error's receiver sent.
#[inline(never)]
fn read_quote<P: Packet, A: Ip>(packet: &P, outer: &Header<A>, quoted: &mut Header<A>) -> bool {
    quoted.part = Part::Whole;
    let Some(transport) = quoted
        .read_network(packet, quote_offset::<P, A>(outer))
        .and_then(|()| packet.read::<QuotedTransport>(quoted.transport::<P>()))
    else {
        return false;
    };
    quoted.key.tuple.ports = swap_order(transport.ports);
    quoted.sequence = u32::from_be(transport.tcp_sequence);
    matches!(
        quoted.key.protocol,
        protocol::TCP | protocol::UDP | protocol::SCTP
    ) && quoted.part != Part::Later
        && is_same(&quoted.key.tuple.source, &outer.key.tuple.destination)
}

#[inline(always)]
fn quote_offset<P: Packet, A: Ip>(outer: &Header<A>) -> u32 {
    outer.transport::<P>() + size_of::<IcmpHeader>() as u32
}

/// `body` is the change that has been made to the quote.
#[inline(never)]
fn rewrite_outer<P: Packet, A: Ip>(
    packet: &P,
    outer: &Header<A>,
    body: Delta,
    to: &Tuple<A>,
) -> bool {
    let addresses = nat::address_delta(&outer.key.tuple, to);
    nat::rewrite_addresses(packet, to, addresses).is_some_and(|()| {
        let pseudo = if A::IS_V6 { addresses } else { Delta::NONE };
        packet
            .update_checksum(outer.transport::<P>() + ICMP_CHECKSUM, pseudo, body, false)
            .is_some()
    })
}

/// Sets `change` to the change in the ICMP message's bytes.
#[inline(never)]
fn rewrite_quote<P: Packet, A: Ip>(
    packet: &P,
    start: u32,
    quoted: &Header<A>,
    to: &Tuple<A>,
    change: &mut Delta,
) -> bool {
    let from = &quoted.key.tuple;
    let replace = |offset: u32, old: u16, new: u16| {
        packet
            .write(offset, &new)
            .map(|()| Delta::between(old.into(), new.into()))
    };
    let mut rewrite = || {
        let addresses = nat::address_delta(from, to);
        let tuple = addresses + nat::port_delta(from.ports, to.ports);
        nat::write_addresses(packet, start, to)?;
        nat::write_ports(packet, quoted.transport::<P>(), to.ports)?;
        *change = tuple;
        if !A::IS_V6 {
            let old = packet.read(start + QUOTED_IPV4_CHECKSUM)?;
            *change = *change + replace(start + QUOTED_IPV4_CHECKSUM, old, addresses.apply(old))?;
        }
        // A short quote ends before TCP's checksum, and nobody could verify SCTP's in a quote.
        if !quoted.is_sctp()
            && let Some(old) = packet.read(quoted.checksum::<P>())
        {
            let new = if quoted.is_tcp() {
                tuple.apply(old)
            } else {
                tuple.apply_udp(old)
            };
            *change = *change + replace(quoted.checksum::<P>(), old, new)?;
        }
        Some(())
    };
    rewrite().is_some()
}
