//! From bytes to a [`Header`].

use bytemuck::{Pod, Zeroable};
use lb_common::{
    Address, Delta, Family, FlowKey, L4Address, Ports, Tuple,
    lifecycle::{Event, FlowState},
    protocol, sctp,
    tcp::{ACK, FIN, RST, SYN},
};

use crate::packet::access::Packet;

const TCP_CHECKSUM: u32 = 16;
const UDP_CHECKSUM: u32 = 6;
const SCTP_COMMON_HEADER: u32 = 12;

const IPV4_VERSION_AND_PLAIN_LENGTH: u8 = 0x45;
const IPV4_MORE_FRAGMENTS: u16 = 0x2000;
const IPV4_FRAGMENT_OFFSET: u16 = 0x1fff;

const IPV6_MORE_FRAGMENTS: u16 = 0x0001;
const IPV6_FRAGMENT_OFFSET: u16 = 0xfff8;
const IPV6_HOP_BY_HOP: u8 = 0;
const IPV6_ROUTING: u8 = 43;
const IPV6_FRAGMENT: u8 = 44;
const IPV6_DESTINATION: u8 = 60;
/// RFC 8200 allows five of the kinds above in one packet.
const MAX_EXTENSION_HEADERS: u32 = 5;

/// Which part of its datagram a packet is.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq, Zeroable)]
pub enum Part {
    Whole = 0,
    First,
    /// Carries no ports.
    Later,
}

impl Part {
    #[inline(always)]
    fn of(offset: u16, more: u16) -> Self {
        match (offset, more) {
            (0, 0) => Self::Whole,
            (0, _) => Self::First,
            _ => Self::Later,
        }
    }
}

/// All that the datapath needs of a packet's headers.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct Header<A> {
    pub key: FlowKey<A>,
    /// Where the transport header starts.
    transport: u32,
    /// The length of that header and all after it, as the IP header states it.
    pub transport_length: u32,
    pub fragment_id: u32,
    /// For SCTP, these two are the initiate tag and the verification tag.
    pub sequence: u32,
    pub acknowledgement: u32,
    pub part: Part,
    pub ttl: u8,
    pub tcp_flags: u8,
    tcp_header_length: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv4Header {
    pub version_and_length: u8,
    pub tos: u8,
    pub total_length: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub source: lb_common::Ipv4,
    pub destination: lb_common::Ipv4,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv6Header {
    pub version: u8,
    pub class_and_label: [u8; 3],
    pub payload_length: u16,
    pub next_header: u8,
    pub hop_limit: u8,
    pub source: Address,
    pub destination: Address,
}

/// The first eight bytes of any extension header.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Extension {
    next_header: u8,
    length: u8,
    /// A fragment's offset and flags, or a routing header's type and segments left.
    detail: u16,
    fragment_id: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TcpHeader {
    pub ports: Ports,
    pub sequence: u32,
    pub acknowledgement: u32,
    pub data_offset: u8,
    pub flags: u8,
    pub window: u16,
    pub checksum: u16,
    pub urgent: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct UdpHeader {
    pub ports: Ports,
    pub length: u16,
    pub checksum: u16,
}

/// The common header, and the header of the first chunk.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SctpHeader {
    pub ports: Ports,
    pub tag: u32,
    pub checksum: u32,
    pub chunk: u8,
    pub chunk_flags: u8,
    pub chunk_length: u16,
}

/// Converts between network and host order.
#[inline(always)]
pub fn swap_order(ports: Ports) -> Ports {
    // As one word, since the key's hash would stall on reading it back after two narrower writes.
    let word = bytemuck::cast::<Ports, u32>(ports);
    bytemuck::cast(if cfg!(target_endian = "little") {
        word.swap_bytes().rotate_left(16)
    } else {
        word
    })
}

impl<A: Family> Header<A> {
    pub const PLAIN_LENGTH: u32 = if A::IS_V6 {
        size_of::<Ipv6Header>()
    } else {
        size_of::<Ipv4Header>()
    } as u32;

    /// Reads the IP header at `start`. `None` if it is malformed, or not for this hook to handle.
    #[inline(always)]
    pub fn read_network<P: Packet>(&mut self, packet: &P, start: u32) -> Option<()> {
        if A::IS_V6 {
            self.read_ipv6(packet, start)
        } else {
            self.read_ipv4(packet, start)
        }
    }

    #[inline(always)]
    fn read_ipv4<P: Packet>(&mut self, packet: &P, start: u32) -> Option<()> {
        let ip: Ipv4Header = packet.read(start)?;
        let fragment = u16::from_be(ip.fragment);
        let is_plain = ip.version_and_length == IPV4_VERSION_AND_PLAIN_LENGTH
            && fragment & (IPV4_FRAGMENT_OFFSET | IPV4_MORE_FRAGMENTS) == 0;
        let mut length = Self::PLAIN_LENGTH;
        if !is_plain {
            length = u32::from(ip.version_and_length & 0xf) * 4;
            if P::IS_XDP || ip.version_and_length >> 4 != 4 || length < Self::PLAIN_LENGTH {
                return None;
            }
            self.part = Part::of(
                fragment & IPV4_FRAGMENT_OFFSET,
                fragment & IPV4_MORE_FRAGMENTS,
            );
            self.fragment_id = ip.id.into();
        }
        self.key.tuple.source = A::narrow(&ip.source.widen());
        self.key.tuple.destination = A::narrow(&ip.destination.widen());
        self.key.protocol = ip.protocol;
        self.ttl = ip.ttl;
        self.transport = start + length;
        self.transport_length = u32::from(u16::from_be(ip.total_length)).wrapping_sub(length);
        Some(())
    }

    #[inline(always)]
    fn read_ipv6<P: Packet>(&mut self, packet: &P, start: u32) -> Option<()> {
        let ip: Ipv6Header = packet.read(start)?;
        // A mapped address on the wire would alias an IPv4 frontend or client.
        if ip.version >> 4 != 6 || ip.source.is_v4() || ip.destination.is_v4() {
            return None;
        }
        self.key.tuple.source = A::narrow(&ip.source);
        self.key.tuple.destination = A::narrow(&ip.destination);
        self.key.protocol = ip.next_header;
        self.ttl = ip.hop_limit;
        self.transport = start + Self::PLAIN_LENGTH;
        self.transport_length = u16::from_be(ip.payload_length).into();
        if P::IS_XDP || !is_extension(ip.next_header) {
            return Some(());
        }
        self.skip_extensions(packet).then_some(())
    }

    #[inline(never)]
    fn skip_extensions<P: Packet>(&mut self, packet: &P) -> bool {
        for _ in 0..MAX_EXTENSION_HEADERS {
            let Some(extension) = packet.read::<Extension>(self.transport) else {
                return false;
            };
            let detail = u16::from_be(extension.detail);
            let mut length = (u32::from(extension.length) + 1) * 8;
            if self.key.protocol == IPV6_FRAGMENT {
                self.part = Part::of(detail & IPV6_FRAGMENT_OFFSET, detail & IPV6_MORE_FRAGMENTS);
                self.fragment_id = extension.fragment_id;
                length = size_of::<Extension>() as u32;
            } else if self.key.protocol == IPV6_ROUTING && detail & 0xff != 0 {
                // Segments are left, so the destination we see is not the packet's last.
                return false;
            }
            self.key.protocol = extension.next_header;
            self.transport += length;
            self.transport_length = self.transport_length.wrapping_sub(length);
            if self.part == Part::Later || !is_extension(extension.next_header) {
                return true;
            }
        }
        false
    }

    /// Reads the TCP or UDP header. `None` for anything else, and if XDP must leave it to TC.
    #[inline(always)]
    pub fn read_transport<P: Packet>(&mut self, packet: &P) -> Option<()> {
        let protocol = self.key.protocol;
        let (ports, checksum) = match protocol {
            protocol::TCP => {
                let tcp: TcpHeader = packet.read(self.transport::<P>())?;
                self.sequence = u32::from_be(tcp.sequence);
                self.acknowledgement = u32::from_be(tcp.acknowledgement);
                self.tcp_flags = tcp.flags;
                self.tcp_header_length = (tcp.data_offset >> 4) * 4;
                (tcp.ports, tcp.checksum)
            }
            protocol::UDP => {
                let udp: UdpHeader = packet.read(self.transport::<P>())?;
                (udp.ports, udp.checksum)
            }
            _ => return None,
        };
        let [.., ports_word, last_word] =
            bytemuck::cast_slice_mut::<_, u32>(core::slice::from_mut(&mut self.key))
        else {
            return None;
        };
        (*ports_word, *last_word) = (
            bytemuck::cast(swap_order(ports)),
            u32::from_ne_bytes([protocol, P::HOOK, 0, 0]),
        );
        (!P::IS_XDP || checksum != self.pseudo_header_sum()).then_some(())
    }

    /// Reads the SCTP header, which only the slow path does.
    #[inline(never)]
    pub fn read_sctp<P: Packet>(&mut self, packet: &P) -> bool {
        let Some(header) = packet.read::<SctpHeader>(self.transport) else {
            return false;
        };
        self.key.tuple.ports = swap_order(header.ports);
        self.acknowledgement = u32::from_be(header.tag);
        self.tcp_flags = sctp::flags(header.chunk);
        if self.part == Part::First {
            // SCTP has IP fragment only a chunk that is too large for the path, which travels alone.
            let chunk = u32::from(u16::from_be(header.chunk_length));
            self.transport_length = SCTP_COMMON_HEADER + chunk.next_multiple_of(4);
        }
        let initiate_tag = packet.read(self.transport + size_of::<SctpHeader>() as u32);
        self.sequence = u32::from_be(initiate_tag.unwrap_or(0));
        true
    }

    /// What the checksum field holds while a virtual device still owes the real checksum. Only TC
    /// can update such a packet. One finished checksum in 65,536 looks the same, and TC is right
    /// for those too.
    #[inline(always)]
    fn pseudo_header_sum(&self) -> u16 {
        let tuple = &self.key.tuple;
        let rest = u32::from(self.key.protocol)
            .wrapping_add(self.transport_length)
            .to_be();
        Delta::between(
            0,
            tuple.source.word_sum() + tuple.destination.word_sum() + u64::from(rest),
        )
        .folded()
    }

    /// The transport header's offset. XDP sees only plain headers, so there it is a constant.
    #[inline(always)]
    pub fn transport<P: Packet>(&self) -> u32 {
        if P::IS_XDP {
            Self::PLAIN_LENGTH
        } else {
            self.transport
        }
    }

    /// The offset of the TCP or UDP checksum.
    #[inline(always)]
    pub fn checksum<P: Packet>(&self) -> u32 {
        self.transport::<P>()
            + if self.is_tcp() {
                TCP_CHECKSUM
            } else {
                UDP_CHECKSUM
            }
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.key.protocol == protocol::TCP
    }

    #[inline(always)]
    pub fn is_udp(&self) -> bool {
        self.key.protocol == protocol::UDP
    }

    #[inline(always)]
    pub fn is_sctp(&self) -> bool {
        self.key.protocol == protocol::SCTP
    }

    /// Whether any of the TCP flags is set.
    #[inline(always)]
    pub fn has(&self, flags: u8) -> bool {
        self.tcp_flags & flags != 0
    }

    #[inline(always)]
    pub fn is_bare_syn(&self) -> bool {
        self.tcp_flags & (SYN | ACK | FIN | RST) == SYN
    }

    /// Only a bare SYN or an INIT opens a connection's flow, so those of another proxy are left alone.
    #[inline(always)]
    pub fn may_open_flow(&self) -> bool {
        self.is_udp() || self.is_bare_syn()
    }

    #[inline(always)]
    pub fn has_tcp_payload(&self) -> bool {
        self.is_tcp() && self.transport_length > self.tcp_header_length.into()
    }

    #[inline(always)]
    pub fn tcp_payload_length(&self) -> u32 {
        (self.transport_length).saturating_sub(self.tcp_header_length.into())
    }

    /// What the packet means to its flow.
    #[inline(always)]
    pub fn event(&self, state: &FlowState, is_reply: bool) -> Event {
        if self.is_sctp() {
            let (tag, initiate_tag) = (self.acknowledgement, self.sequence);
            return sctp::event(state, is_reply, self.tcp_flags, tag, initiate_tag);
        }
        Event {
            is_reply,
            flags: self.tcp_flags,
            has_payload: self.has_tcp_payload(),
            sequence: self.sequence,
            acknowledgement: self.acknowledgement,
        }
    }
}

#[inline(always)]
fn is_extension(next_header: u8) -> bool {
    matches!(
        next_header,
        IPV6_HOP_BY_HOP | IPV6_ROUTING | IPV6_FRAGMENT | IPV6_DESTINATION
    )
}

#[inline(always)]
pub fn destination<A: Family>(tuple: &Tuple<A>, protocol: u8) -> L4Address {
    L4Address::new(tuple.destination.widen(), tuple.ports.destination, protocol)
}
