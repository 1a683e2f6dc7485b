//! ICMP errors. One that quotes a packet of our flows is translated like a packet going the other
//! way, quote included, or path MTU discovery and refusals would not reach the sender.

use bytemuck::{Pod, Zeroable};
use lb_common::{Counter, Delta, FlowFlags, Phase, Ports, Tuple, protocol};

use crate::{
    flows, lifecycle,
    maps::{self, Ip, Scratch, copy},
    nat,
    packet::{Packet, Verdict},
    parse::{Header, Part, swap_order},
    pipeline::drop_as,
    route, traffic,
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
struct IcmpHeader {
    kind: u8,
    code: u8,
    checksum: u16,
    rest: u32,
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
    header.key.protocol == if A::IS_V6 { ICMPV6 } else { ICMPV4 }
}

/// `None` for queries, and for redirects: translated, one would reroute the frontend's address.
#[inline(always)]
fn classify<A: Ip>(icmp: &IcmpHeader) -> Option<Error> {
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

#[inline(never)]
pub fn translate<P: Packet, A: Ip>(
    packet: &P,
    outer: &Header<A>,
    scratch: &mut Scratch<A>,
) -> Verdict {
    let Scratch {
        quoted,
        reply_key: key,
        reply,
        ..
    } = scratch;
    let Some(error) = packet
        .read(outer.transport::<P>())
        .and_then(|icmp| classify::<A>(&icmp))
    else {
        return Verdict::Pass;
    };
    if outer.part != Part::Whole || !read_quote(packet, outer, quoted) {
        return Verdict::Pass;
    }
    flows::answering(key, &quoted.key.tuple, quoted.key.protocol, P::HOOK);
    let Some(flow) = flows::find(key) else {
        return Verdict::Pass;
    };
    if flow.is(FlowFlags::REPLY) && quoted.is_tcp() && flow.phase == Phase::OPENING {
        if quoted.sequence != flow.isn {
            return Verdict::Pass;
        }
        if error != Error::Path && lifecycle::hides_refusal(key, flow, maps::now()) {
            return Verdict::Drop;
        }
    }
    // A firewall that rejects one client sends the same error, but from its own address.
    let is_closed_port = !quoted.is_tcp()
        && error == Error::PortUnreachable
        && is_same(&outer.key.tuple.source, &key.tuple.source);
    if is_closed_port && flow.is(FlowFlags::SERVICE | FlowFlags::REPLY) {
        traffic::refused(key, flow, maps::now());
    }

    let (to, mut body) = (&mut reply.to, Delta::NONE);
    flows::reverse(to, &flow.to);
    let is_quote_rewritten =
        rewrite_quote(packet, quote_offset::<P, A>(outer), quoted, to, &mut body);
    // Where the flow hides an address, the error takes the flow's source too: its own may be that
    // very address, or one that the receiver has no route to.
    let keeps_source = is_same(&flow.to.source, &key.tuple.source);
    copy(
        &mut to.source,
        if keeps_source {
            &outer.key.tuple.source
        } else {
            &flow.to.source
        },
    );
    copy(&mut to.destination, &flow.to.destination);
    if !(is_quote_rewritten && rewrite_outer(packet, outer, body, to)) {
        return drop_as(Counter::DropRewrite);
    }
    route::send(packet, outer, flow)
}

/// Out of line, or the words of all these addresses would be kept on the stack at once.
#[inline(never)]
fn is_same<A: Ip>(a: &A, b: &A) -> bool {
    a == b
}

/// False unless the quote is of a TCP or UDP packet that the error's receiver sent.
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
    matches!(quoted.key.protocol, protocol::TCP | protocol::UDP)
        && quoted.part != Part::Later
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
        // A short quote ends before TCP's checksum.
        if let Some(old) = packet.read(quoted.checksum::<P>()) {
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
