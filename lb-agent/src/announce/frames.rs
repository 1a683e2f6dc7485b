//! The ARP and NDP frames that the agent sends.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{
    ArpEthIpv4Packet, ArpOperation, Icmpv6Type, PacketBuilder, icmpv6::NeighborAdvertisementHeader,
};

use super::election::Frame;
use crate::peers::Mac;

const BROADCAST: Mac = Mac([0xff; 6]);
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
/// The programs sign their answer to a probe in its padding.
const SHORTEST_FRAME: usize = 60;
const NDP_HOP_LIMIT: u8 = 255;
/// The type and the length of the options that hold a MAC address.
const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

/// The multicast group to which solicitations for `address` go.
pub fn solicited_node_group(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | address.to_bits() & 0xff_ffff)
}

/// A claim is followed by an ordinary request for each router's address, sent from the claimed one.
/// That moves a router which ignores what it has not asked for.
pub fn encode(frame: Frame, own: Mac, routers: &[IpAddr]) -> Vec<Vec<u8>> {
    let claim = |address, to| match address {
        IpAddr::V4(address) => request(own, to, address, address),
        IpAddr::V6(address) => advertisement(own, to, address),
    };
    let frames = match frame {
        Frame::Probe { address, to } => vec![match address {
            IpAddr::V4(address) => request(own, to, Ipv4Addr::UNSPECIFIED, address),
            IpAddr::V6(address) => solicitation(own, to, Ipv6Addr::UNSPECIFIED, address),
        }],
        Frame::Challenge { address, to } => vec![claim(address, Some(to))],
        Frame::Claim(address) => {
            let ask = |router: &IpAddr| match (address, *router) {
                (IpAddr::V4(from), IpAddr::V4(router)) => request(own, None, from, router),
                (IpAddr::V6(from), IpAddr::V6(router)) => solicitation(own, None, from, router),
                _ => None,
            };
            (std::iter::once(claim(address, None)).chain(routers.iter().map(ask))).collect()
        }
    };
    frames.into_iter().flatten().collect()
}

fn request(own: Mac, to: Option<Mac>, sender: Ipv4Addr, target: Ipv4Addr) -> Option<Vec<u8>> {
    let request = ArpEthIpv4Packet {
        operation: ArpOperation::REQUEST,
        sender_mac: own.0,
        sender_ipv4: sender.octets(),
        target_mac: [0; 6],
        target_ipv4: target.octets(),
    };
    let mut frame = Vec::new();
    let link = PacketBuilder::ethernet2(own.0, to.unwrap_or(BROADCAST).0);
    link.arp(request.to_arp_packet()).write(&mut frame).ok()?;
    frame.resize(SHORTEST_FRAME, 0);
    Some(frame)
}

fn solicitation(own: Mac, to: Option<Mac>, sender: Ipv6Addr, target: Ipv6Addr) -> Option<Vec<u8>> {
    let mut body = target.octets().to_vec();
    if !sender.is_unspecified() {
        body.extend(SOURCE_MAC_OPTION.into_iter().chain(own.0));
    }
    let addresses = [sender, solicited_node_group(target)];
    ndp(own, to, addresses, Icmpv6Type::NeighborSolicitation, &body)
}

fn advertisement(own: Mac, to: Option<Mac>, address: Ipv6Addr) -> Option<Vec<u8>> {
    let kind = Icmpv6Type::NeighborAdvertisement(NeighborAdvertisementHeader {
        router: false,
        solicited: false,
        r#override: true,
    });
    let body = [&address.octets()[..], &TARGET_MAC_OPTION, &own.0].concat();
    ndp(own, to, [address, ALL_NODES], kind, &body)
}

/// A multicast packet may go to one host's MAC address (RFC 6085).
fn ndp(
    own: Mac,
    to: Option<Mac>,
    [source, group]: [Ipv6Addr; 2],
    kind: Icmpv6Type,
    body: &[u8],
) -> Option<Vec<u8>> {
    let [.., a, b, c, d] = group.octets();
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(own.0, to.map_or([0x33, 0x33, a, b, c, d], |mac| mac.0))
        .ipv6(source.octets(), group.octets(), NDP_HOP_LIMIT)
        .icmpv6(kind)
        .write(&mut frame, body)
        .ok()?;
    Some(frame)
}
