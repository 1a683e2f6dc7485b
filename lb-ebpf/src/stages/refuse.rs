//! Packets for a frontend that no flow can carry. They are turned into the answer of a host with
//! no listener: a TCP reset, an SCTP abort, or ICMP's "port unreachable".
//!
//! A segment of an unknown connection may be one of kube-proxy's, so it first goes through the
//! stack, marked. If it comes out with the same destination, conntrack has not claimed it.

use bytemuck::{Pod, Zeroable};
use lb_common::{
    Counter, Delta, Family, Hook, Role, Tuple, hash, protocol,
    sctp::{self, ABORT, REFLECTED},
    tcp::{ACK, FIN, RST, SYN},
};

use super::{choose, icmp, nat, owner::is_direct_frontend, report, select::find_frontend};
use crate::{
    context::{
        header::{Header, Ipv4Header, Ipv6Header, SctpHeader, TcpHeader, UdpHeader, swap_order},
        packet_context::{Outcome, PacketContext, drop_as},
        scratch::Scratch,
    },
    flows::table::reverse,
    maps::{
        declared::{INTERFACES, Ip},
        table::Find,
    },
    packet::access::{Mark, Packet, Verdict},
};

const TTL: u8 = 64;
const IPV4_DONT_FRAGMENT: u16 = 0x4000;
/// Where UDP has its checksum, ICMP's header has bytes that its receiver ignores.
const ICMP_UNUSED: u32 = 6;
const TCP_CHECKSUM: u32 = 16;

/// For a packet at ingress that could open a flow and has no frontend.
#[inline(always)]
pub fn is_for_closed_port<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    scratch.selection.decision = Counter::RefusedPort;
    choose::cluster_ip(&scratch.choice.member.backend.address).is_some()
}

/// The rest of a datagram whose first fragment was refused or is late would follow the default route.
#[inline(never)]
pub fn flowless_fragment<P: Packet, A: Ip>(header: &Header<A>) -> Verdict {
    if P::HOOK == Hook::INGRESS
        && header.key.protocol == protocol::UDP
        && choose::cluster_ip(&header.key.tuple.destination.widen()).is_some()
    {
        return drop_as(Counter::ResetStray);
    }
    Verdict::Pass
}

/// For a TCP or SCTP packet that has no flow and cannot open one.
#[inline(never)]
pub fn stray<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> Outcome {
    let (packet, key) = (context.packet, &context.header.key);
    let port = key.tuple.ports.destination;
    let mark = Mark::stray(hash::mix(port.into(), key.tuple.destination.word_sum()) as u8);
    let is_direct = || is_direct_frontend(&key.tuple.destination, port, key.protocol);
    if P::HOOK == Hook::EGRESS && packet.mark() == Mark::OWNER_UNKNOWN && is_direct() {
        report::packet(Counter::DropOwnerUnknown, key);
        return Outcome::Drop;
    }
    if P::HOOK == Hook::EGRESS && packet.mark() != mark {
        return Outcome::Pass;
    }
    let is_frontend = find_frontend(&key.tuple, key.protocol, &mut scratch.choice);
    let is_cluster_ip = choose::cluster_ip(&scratch.choice.member.backend.address).is_some();
    if !(is_frontend || is_cluster_ip) {
        return Outcome::Pass;
    }
    scratch.selection.decision = Counter::ResetStray;
    if P::HOOK == Hook::EGRESS {
        return Outcome::Refuse;
    }
    if is_for_another_host(packet) {
        return Outcome::Pass;
    }
    match INTERFACES.find(&packet.ifindex()).map(|device| device.role) {
        // The node's own packets have been through conntrack already.
        Some(Role::HOST) => return Outcome::Refuse,
        // The address may be a real host's, to which the pod connected before the Service existed.
        Some(Role::POD) if !is_cluster_ip => {}
        // Another node may own the connection, and this one has no link yet on which to ask.
        _ if scratch.settings.segment_ifindex == 0 && is_direct() => {
            packet.set_mark(Mark::OWNER_UNKNOWN)
        }
        _ => packet.set_mark(mark),
    }
    Outcome::Pass
}

/// Such a frame, flooded or seen in promiscuous mode, is the stack's to discard or to bridge.
#[inline(never)]
fn is_for_another_host<P: Packet>(packet: &P) -> bool {
    INTERFACES.find(&packet.ifindex()).is_some_and(|device| {
        device.role == Role::UPLINK
            && packet.macs().is_some()
            && !packet.is_addressed_to(&device.mac)
    })
}

/// Turns the packet into its refusal, and sends that back the way the packet came.
#[inline(never)]
pub fn answer<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) -> Verdict {
    let (packet, header) = (context.packet, context.header);
    if P::HOOK == Hook::INGRESS && is_for_another_host(packet) {
        return Verdict::Pass;
    }
    if scratch.selection.decision == Counter::ResetDead {
        report::flow(Counter::ResetDead, &scratch.flow);
    } else {
        report::packet(scratch.selection.decision, &header.key);
    }
    if header.has(RST) || !header.key.tuple.source.widen().is_unicast() {
        return Verdict::Drop;
    }
    let back = &mut scratch.key.tuple;
    reverse(back, &header.key.tuple);
    let is_built = if header.is_tcp() {
        reset(packet, header, back)
    } else if header.is_sctp() {
        abort(packet, header, back)
    } else {
        port_unreachable(packet, header, back)
    };
    if !is_built {
        return drop_as(Counter::DropRewrite);
    }
    packet.turn_around()
}

/// As in RFC 9293, section 3.10.7.1.
#[inline(never)]
fn reset<P: Packet, A: Ip>(packet: &P, header: &Header<A>, back: &Tuple<A>) -> bool {
    let mut tcp = TcpHeader {
        ports: swap_order(back.ports),
        data_offset: (size_of::<TcpHeader>() as u8 / 4) << 4,
        ..Zeroable::zeroed()
    };
    if header.has(ACK) {
        (tcp.flags, tcp.sequence) = (RST, header.acknowledgement.to_be());
    } else {
        let length = header.tcp_payload_length() + u32::from(header.has(SYN | FIN));
        let next = header.sequence.wrapping_add(length);
        (tcp.flags, tcp.acknowledgement) = (RST | ACK, next.to_be());
    }
    let (start, length) = (Header::<A>::PLAIN_LENGTH, size_of::<TcpHeader>() as u32);
    let build = || {
        packet.resize(start + length)?;
        write_ip_header(packet, 0, back, protocol::TCP, length).then_some(())?;
        packet.write(start, &tcp)?;
        let pseudo = pseudo_header(back, protocol::TCP, length);
        // Adding to a zero field is right whether or not a device is still to finish the checksum.
        packet.update_checksum(start + TCP_CHECKSUM, pseudo, sum(&tcp), false)
    };
    build().is_some()
}

/// As in RFC 9260, section 8.4.
#[inline(never)]
fn abort<P: Packet, A: Ip>(packet: &P, header: &Header<A>, back: &Tuple<A>) -> bool {
    const CHUNK_LENGTH: u16 = 4;
    let (tag, chunk_flags) = if header.is_bare_syn() {
        (header.sequence, 0)
    } else {
        (header.acknowledgement, REFLECTED)
    };
    let mut abort = SctpHeader {
        ports: swap_order(back.ports),
        tag: tag.to_be(),
        checksum: 0,
        chunk: ABORT,
        chunk_flags,
        chunk_length: CHUNK_LENGTH.to_be(),
    };
    let checksum = sctp::checksum(bytemuck::cast_ref(&abort));
    if !super::sctp::checksum(packet, header).is_some_and(super::sctp::is_offloaded) {
        abort.checksum = checksum.to_le();
    }
    let (start, length) = (Header::<A>::PLAIN_LENGTH, size_of::<SctpHeader>() as u32);
    packet.resize(start + length).is_some()
        && write_ip_header(packet, 0, back, protocol::SCTP, length)
        && packet.write(start, &abort).is_some()
}

#[inline(never)]
fn port_unreachable<P: Packet, A: Ip>(packet: &P, header: &Header<A>, back: &Tuple<A>) -> bool {
    let start = Header::<A>::PLAIN_LENGTH;
    let quote = start + size_of::<icmp::IcmpHeader>() as u32;
    let length = quote + size_of::<UdpHeader>() as u32;
    let build = || {
        let udp: UdpHeader = packet.read(header.transport::<P>())?;
        let (sent, sent_length) = (&header.key.tuple, header.transport_length);
        packet.resize(start + length)?;
        write_ip_header(packet, 0, back, icmp::protocol::<A>(), length).then_some(())?;
        write_ip_header(packet, quote, sent, protocol::UDP, sent_length).then_some(())?;
        packet.write(quote + start, &udp)?;

        // An IPv4 header sums to zero, and only ICMPv6 has a pseudo-header.
        let (pseudo, quoted) = if A::IS_V6 {
            let fixed = sum(&packet.read::<[u32; 2]>(quote)?);
            let addresses = sent.source.word_sum() + sent.destination.word_sum();
            let pseudo = pseudo_header(back, icmp::protocol::<A>(), length);
            (pseudo, fixed + Delta::between(0, addresses))
        } else {
            (Delta::NONE, Delta::NONE)
        };
        let mut message = icmp::IcmpHeader::port_unreachable::<A>();
        message.checksum = !(pseudo + quoted + sum(&udp) + sum(&message)).folded();
        packet.write(start, &message)?;
        // A device may still be due to finish UDP's checksum. This makes it write a zero there.
        let rest = Delta::from_folded(!pseudo.folded());
        packet.update_checksum(start + ICMP_UNUSED, pseudo, rest, false)
    };
    build().is_some()
}

#[inline(never)]
fn write_ip_header<P: Packet, A: Ip>(
    packet: &P,
    start: u32,
    tuple: &Tuple<A>,
    protocol: u8,
    payload_length: u32,
) -> bool {
    let written = if A::IS_V6 {
        let header = Ipv6Header {
            version: 6 << 4,
            payload_length: (payload_length as u16).to_be(),
            next_header: protocol,
            hop_limit: TTL,
            ..Zeroable::zeroed()
        };
        packet
            .write(start, &bytemuck::cast_ref::<_, [[u32; 2]; 5]>(&header)[0])
            .and_then(|()| nat::write_addresses(packet, start, tuple))
    } else {
        let mut header = Ipv4Header {
            version_and_length: 4 << 4 | (size_of::<Ipv4Header>() as u8 / 4),
            total_length: ((size_of::<Ipv4Header>() as u32 + payload_length) as u16).to_be(),
            fragment: IPV4_DONT_FRAGMENT.to_be(),
            ttl: TTL,
            protocol,
            source: Family::narrow(&tuple.source.widen()),
            destination: Family::narrow(&tuple.destination.widen()),
            ..Zeroable::zeroed()
        };
        header.checksum = !sum(&header).folded();
        packet.write(start, &header)
    };
    written.is_some()
}

#[inline(always)]
fn pseudo_header<A: Ip>(tuple: &Tuple<A>, protocol: u8, length: u32) -> Delta {
    let rest = (u32::from(protocol) + length).to_be();
    let addresses = tuple.source.word_sum() + tuple.destination.word_sum();
    Delta::between(0, addresses + u64::from(rest))
}

#[inline(always)]
fn sum<T: Pod>(value: &T) -> Delta {
    const { assert!(align_of::<T>() >= 4) };
    let words = bytemuck::cast_slice::<T, u32>(core::slice::from_ref(value));
    Delta::between(0, words.iter().copied().map(u64::from).sum())
}
