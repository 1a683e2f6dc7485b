//! ARP and NDP for load-balancer addresses.
//!
//! The programs answer for the addresses that this node holds, so those outlast the agent. They also
//! tell the agent whenever another host speaks for an announced address, and send the agent's own
//! frames, for which it would otherwise need a packet socket.

use bytemuck::{Pod, Zeroable};
use lb_common::{Address, Announcer, Delta, Family, Hook, Ipv4, NextHop, Sighting, Stance, Voice};

use super::icmp;
use crate::{
    context::header::{Header, Ipv6Header, Part},
    maps::{
        declared::{ANNOUNCED, ANNOUNCER, Ip, SIGHTINGS},
        helpers::now,
        table::Find,
    },
    packet::{
        access::{ETHERNET_HEADER, Mark, Packet, Verdict, is_same_mac},
        skb::Skb,
    },
};

/// Ethernet and IPv4, and the lengths of their addresses.
const ARP_FORMAT: [u16; 3] = [1u16.to_be(), 0x0800u16.to_be(), 0x0604u16.to_be()];
const ARP_REQUEST: u16 = 1u16.to_be();
const ARP_REPLY: u16 = 2u16.to_be();
/// Follows the answer to a probe, where a short frame has padding.
const ARP_SIGNATURE: u32 = u32::from_ne_bytes(*b"hold");
const ARP_END: u32 = size_of::<Arp>() as u32;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// The type and the length of the option that holds the target's MAC address.
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
/// Proves that no router has forwarded the message.
const NDP_HOP_LIMIT: u8 = 255;
const NDP_START: u32 = size_of::<Ipv6Header>() as u32;
const ALL_NODES: [u32; 4] = [0xff02_0000u32.to_be(), 0, 0, 1u32.to_be()];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arp {
    format: [u16; 3],
    operation: u16,
    sender_mac: [u8; 6],
    sender: [u8; 4],
    target_mac: [u8; 6],
    target: [u8; 4],
}

/// A neighbour solicitation or advertisement, without its options.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ndp {
    kind: u8,
    code: u8,
    checksum: u16,
    flags: u8,
    reserved: [u8; 3],
    target: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Advertisement {
    ip: Ipv6Header,
    message: Ndp,
    option: [u8; 2],
    mac: [u8; 6],
}

/// Sends a frame of the agent's out of the segment's device, as it is. True if it is on its way.
#[inline(always)]
pub fn send(frame: &Skb<{ Hook::INGRESS }, ETHERNET_HEADER>) -> bool {
    (ANNOUNCER.get(0)).is_some_and(|own| frame.send_clone(own.ifindex, Mark::TRANSLATED))
}

#[inline(never)]
pub fn arp<P: Packet>(packet: &P) -> Verdict {
    let mut back = NextHop::zeroed();
    if !set_way_back(packet, &mut back) {
        return Verdict::Pass;
    }
    let Some(arp) = packet.read::<Arp>(0) else {
        return Verdict::Pass;
    };
    if (0..3).any(|i| arp.format[i] != ARP_FORMAT[i]) {
        return Verdict::Pass;
    }
    let is_request = arp.operation == ARP_REQUEST;
    let (sender, target) = (Ipv4 { octets: arp.sender }, Ipv4 { octets: arp.target });
    // Some hosts announce themselves with a reply, which then names the address twice.
    let voice = if is_request || sender == target {
        Voice::Claim
    } else if packet.read::<u32>(ARP_END) == Some(ARP_SIGNATURE) {
        Voice::Datapath
    } else {
        Voice::Answer
    };
    note(&sender.widen(), &back, voice);
    if !is_request || sender == target || !is_held(&target.widen()) {
        return Verdict::Pass;
    }
    if sender == Ipv4::zeroed() {
        // Only another host's probe can be too short for it.
        let _ = packet.write(ARP_END, &ARP_SIGNATURE);
    }
    let reply = Arp {
        format: ARP_FORMAT,
        operation: ARP_REPLY,
        sender_mac: back.source_mac,
        sender: arp.target,
        target_mac: arp.sender_mac,
        target: arp.sender,
    };
    match packet.write(0, &reply) {
        Some(()) => packet.send(&back),
        None => Verdict::Drop,
    }
}

/// For an ICMPv6 message that is no error.
#[inline(never)]
pub fn ndp<P: Packet, A: Ip>(packet: &P, header: &Header<A>) -> Verdict {
    let mut back = NextHop::zeroed();
    let is_plain = header.part == Part::Whole && header.transport::<P>() == NDP_START;
    if !is_plain || header.ttl != NDP_HOP_LIMIT || !set_way_back(packet, &mut back) {
        return Verdict::Pass;
    }
    let Some(message) = packet.read::<Ndp>(NDP_START) else {
        return Verdict::Pass;
    };
    let is_complete = header.transport_length >= size_of::<Ndp>() as u32;
    if !is_complete || message.code != 0 || message.target.is_v4() {
        return Verdict::Pass;
    }
    let tuple = &header.key.tuple;
    if message.kind == ADVERTISEMENT {
        // Other hosts answer a probe to all, and these programs only to the one that sent it.
        let voice = match message.flags & (SOLICITED | OVERRIDE) {
            OVERRIDE => Voice::Claim,
            0 if packet.is_addressed_to(&back.source_mac) => Voice::Datapath,
            _ => Voice::Answer,
        };
        note(&message.target, &back, voice);
        // The router answers a solicitation from a held address, and the stack would forward that.
        if is_held(&tuple.destination.widen()) {
            return Verdict::Drop;
        }
    } else if message.kind == SOLICITATION && is_held(&message.target) {
        if !advertise(packet, &message.target, header, &back) {
            return Verdict::Drop;
        }
        return packet.send(&back);
    }
    Verdict::Pass
}

/// Turns a solicitation into its answer. One from the unspecified address only asks whether the
/// target is in use, so its answer lacks Override and changes no neighbour cache.
#[inline(never)]
fn advertise<P: Packet, A: Ip>(
    packet: &P,
    target: &Address,
    solicitation: &Header<A>,
    back: &NextHop,
) -> bool {
    const LENGTH: u32 = size_of::<Advertisement>() as u32 - NDP_START;
    let mut answer = Advertisement::zeroed();
    answer.ip.version = 6 << 4;
    answer.ip.payload_length = (LENGTH as u16).to_be();
    answer.ip.next_header = icmp::protocol::<Address>();
    answer.ip.hop_limit = NDP_HOP_LIMIT;
    answer.ip.source = *target;
    answer.ip.destination = solicitation.key.tuple.source.widen();
    if answer.ip.destination.is_zero() {
        answer.ip.destination = Address::from_words(ALL_NODES);
    } else {
        answer.message.flags = SOLICITED | OVERRIDE;
    }
    answer.message.kind = ADVERTISEMENT;
    answer.message.target = *target;
    (answer.option, answer.mac) = (TARGET_MAC_OPTION, back.source_mac);

    // The pseudo-header's addresses lie just before the message, from the third word on.
    let words: &[u32; size_of::<Advertisement>() / 4] = bytemuck::cast_ref(&answer);
    let rest = (LENGTH + u32::from(icmp::protocol::<Address>())).to_be();
    let sum = (words[2..].iter()).fold(u64::from(rest), |sum, &word| sum + u64::from(word));
    answer.message.checksum = !Delta::between(0, sum).folded();
    packet.resize(NDP_START + LENGTH).is_some() && packet.write(0, &answer).is_some()
}

/// Sets where an answer would go. False unless the frame came over the segment's device, from
/// another host and for this one: a switch floods the frames for a dead node to all others.
#[inline(never)]
fn set_way_back<P: Packet>(packet: &P, back: &mut NextHop) -> bool {
    let Some(own) = ANNOUNCER.get(0) else {
        return false;
    };
    if own.ifindex != packet.ifindex() {
        return false;
    }
    let Some(macs) = packet.macs() else {
        return false;
    };
    let [destination, source] = macs.split();
    (back.ifindex, back.destination_mac, back.source_mac) = (own.ifindex, *source, own.mac);
    let is_group = |mac: &[u8; 6]| mac[0] & 1 != 0;
    (is_group(destination) || is_same_mac(destination, &own.mac))
        && !(is_group(source) || is_same_mac(source, &own.mac))
}

#[inline(always)]
fn is_held(address: &Address) -> bool {
    (ANNOUNCED.find(address)).is_some_and(|stance| *stance == Stance::HOLDING)
}

/// The frame's sender has spoken for `address`. With no agent to settle it, a claim wins.
#[inline(never)]
fn note(address: &Address, back: &NextHop, voice: Voice) {
    let Some(stance) = ANNOUNCED.find(address) else {
        return;
    };
    let Some(own) = ANNOUNCER.get(0) else {
        return;
    };
    if voice == Voice::Claim && now().millis_since(own.heartbeat) > Announcer::HEARTBEAT_MILLIS {
        *stance = Stance::LISTENING;
    }
    if let Some(mut entry) = SIGHTINGS.reserve(0) {
        entry.write(Sighting {
            address: *address,
            mac: back.destination_mac,
            voice: voice as u8,
            spare: 0,
        });
        entry.submit(0);
    }
}
