//! Packets as values. Their bytes are always built afresh, with checksums summed by etherparse, so
//! comparing with them checks every incremental update that the programs make.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, Ethernet2Header, IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header,
    TcpHeader, UdpHeader,
};
use lb_tests::Protocol;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;

pub const CLIENT_ISN: u32 = 1_000_000;
pub const SERVER_ISN: u32 = 5_000_000;

const IPV4_NO_OPERATION: u8 = 1;

pub type Mac = [u8; 6];

#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    pub source: Mac,
    pub destination: Mac,
}

impl Link {
    pub fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp {
        flags: u8,
        sequence: u32,
        acknowledgement: u32,
    },
    Udp,
    Icmp {
        kind: u8,
        code: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Checksum {
    Finished,
    /// UDP's way of having none.
    Zero,
    /// Only the pseudo-header's sum, for the device to finish.
    Offloaded,
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub link: Link,
    pub vlan: Option<u16>,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub ttl: u8,
    /// IPv6 extension headers. IPv4 gets a word of options for each.
    pub options: Vec<IpNumber>,
    /// The datagram's id, and the part of it that this packet carries.
    pub fragment: Option<(u16, Range<usize>)>,
    pub transport: Transport,
    pub checksum: Checksum,
    pub payload: Vec<u8>,
}

impl Packet {
    /// The packet that opens a flow: a SYN, or a datagram.
    pub fn first(protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Self {
        let (transport, payload) = match protocol {
            Protocol::Tcp | Protocol::Sctp => (
                Transport::Tcp {
                    flags: SYN,
                    sequence: CLIENT_ISN,
                    acknowledgement: 0,
                },
                Vec::new(),
            ),
            Protocol::Udp => (Transport::Udp, b"of an odd length.".to_vec()),
        };
        Self {
            link: Link::default(),
            vlan: None,
            from,
            to,
            ttl: 64,
            options: Vec::new(),
            fragment: None,
            transport,
            checksum: Checksum::Finished,
            payload,
        }
    }

    /// What its receiver sends next: a SYN-ACK, an ACK or a datagram.
    pub fn answer(&self) -> Self {
        let transport = match self.transport {
            Transport::Tcp {
                flags: SYN,
                sequence,
                ..
            } => Transport::Tcp {
                flags: SYN | ACK,
                sequence: SERVER_ISN,
                acknowledgement: sequence + 1,
            },
            Transport::Tcp {
                flags,
                sequence,
                acknowledgement,
            } => Transport::Tcp {
                flags: ACK,
                sequence: acknowledgement,
                acknowledgement: sequence + u32::from(flags & (SYN | FIN) != 0),
            },
            other => other,
        };
        Self {
            link: self.link.reversed(),
            from: self.to,
            to: self.from,
            ttl: 64,
            transport,
            ..self.clone()
        }
    }

    /// An error about this packet that quotes its IP header and at most `length` bytes more.
    pub fn error(&self, reporter: IpAddr, (kind, code): (u8, u8), length: usize) -> Self {
        let mut quote = self.ip_bytes();
        quote.truncate(self.header_length().saturating_add(length));
        Self {
            link: self.link.reversed(),
            transport: Transport::Icmp { kind, code },
            payload: quote,
            ..Self::first(Protocol::Udp, (reporter, 0).into(), self.from)
        }
    }

    pub fn edit(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut packet = self.clone();
        change(&mut packet);
        packet
    }

    pub fn with_source(&self, from: SocketAddr) -> Self {
        self.edit(|packet| packet.from = from)
    }

    pub fn with_destination(&self, to: SocketAddr) -> Self {
        self.edit(|packet| packet.to = to)
    }

    pub fn with_flags(&self, new: u8) -> Self {
        self.edit(|packet| match &mut packet.transport {
            Transport::Tcp { flags, .. } => *flags = new,
            other => panic!("{other:?} has no flags"),
        })
    }

    /// With its sequence and acknowledgement numbers moved on by so much.
    pub fn shifted(&self, by_sequence: u32, by_acknowledgement: u32) -> Self {
        self.edit(|packet| match &mut packet.transport {
            Transport::Tcp {
                sequence,
                acknowledgement,
                ..
            } => {
                *sequence = sequence.wrapping_add(by_sequence);
                *acknowledgement = acknowledgement.wrapping_add(by_acknowledgement);
            }
            other => panic!("{other:?} has no numbers"),
        })
    }

    pub fn on(&self, link: Link) -> Self {
        self.edit(|packet| packet.link = link)
    }

    /// As a router would send it on.
    pub fn routed(&self, link: Link) -> Self {
        self.on(link).edit(|packet| packet.ttl -= 1)
    }

    /// Whether its checksum is, or happens to equal, an unfinished one.
    pub fn looks_offloaded(&self) -> bool {
        self.segment()
            == self
                .edit(|packet| packet.checksum = Checksum::Offloaded)
                .segment()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let Link {
            source,
            destination,
        } = self.link;
        let ip = if self.from.is_ipv4() {
            EtherType::IPV4
        } else {
            EtherType::IPV6
        };
        let ether_type = self.vlan.map_or(ip, |_| EtherType::VLAN_TAGGED_FRAME);
        let mut bytes = Ethernet2Header {
            source,
            destination,
            ether_type,
        }
        .to_bytes()
        .to_vec();
        bytes.extend(
            self.vlan
                .iter()
                .flat_map(|&id| [id, ip.0])
                .flat_map(u16::to_be_bytes),
        );
        bytes.extend(self.ip_bytes());
        bytes
    }

    /// The length of the IP header, with options or extensions.
    pub fn header_length(&self) -> usize {
        self.ip_header(0).len()
    }

    /// The length of the whole datagram's transport header and payload.
    pub fn segment_length(&self) -> usize {
        self.segment().len()
    }

    fn ip_bytes(&self) -> Vec<u8> {
        let segment = self.segment();
        let carried = self
            .fragment
            .as_ref()
            .map_or(&segment[..], |(_, part)| &segment[part.clone()]);
        [&self.ip_header(carried.len()), carried].concat()
    }

    fn ip_header(&self, carried: usize) -> Vec<u8> {
        let fragment = self.fragment.as_ref().map(|(id, part)| {
            let offset = IpFragOffset::try_new(part.start as u16 / 8).unwrap();
            (*id, offset, part.end < self.segment_length())
        });
        match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut header =
                    Ipv4Header::new(0, self.ttl, self.protocol(), from.octets(), to.octets())
                        .unwrap();
                header.options = vec![IPV4_NO_OPERATION; 4 * self.options.len()][..]
                    .try_into()
                    .unwrap();
                header.set_payload_len(carried).unwrap();
                if let Some(fragment) = fragment {
                    (
                        header.identification,
                        header.fragment_offset,
                        header.more_fragments,
                    ) = fragment;
                    header.dont_fragment = false;
                }
                header.header_checksum = header.calc_header_checksum();
                header.to_bytes().to_vec()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                // Built from the last header to the first, as each names the next.
                let (mut next_header, mut extensions) = (self.protocol(), Vec::new());
                if let Some((id, offset, more)) = fragment {
                    extensions.push(
                        Ipv6FragmentHeader::new(next_header, offset, more, id.into()).to_bytes(),
                    );
                    next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
                }
                for &kind in self.options.iter().rev() {
                    extensions.push([next_header.0, 0, 0, 0, 0, 0, 0, 0]);
                    next_header = kind;
                }
                extensions.reverse();
                let header = Ipv6Header {
                    payload_length: (extensions.as_flattened().len() + carried) as u16,
                    next_header,
                    hop_limit: self.ttl,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                [&header.to_bytes(), extensions.as_flattened()].concat()
            }
            mixed => panic!("{mixed:?} are of two families"),
        }
    }

    fn protocol(&self) -> IpNumber {
        match self.transport {
            Transport::Tcp { .. } => IpNumber::TCP,
            Transport::Udp => IpNumber::UDP,
            Transport::Icmp { .. } if self.from.is_ipv4() => IpNumber::ICMP,
            Transport::Icmp { .. } => IpNumber::IPV6_ICMP,
        }
    }

    fn segment(&self) -> Vec<u8> {
        let (source_port, destination_port) = (self.from.port(), self.to.port());
        let (mut bytes, checksum_at) = match self.transport {
            Transport::Tcp {
                flags,
                sequence,
                acknowledgement,
            } => {
                let window = if flags & RST == 0 { u16::MAX } else { 0 };
                let mut header = TcpHeader::new(source_port, destination_port, sequence, window);
                header.acknowledgment_number = acknowledgement;
                [header.fin, header.syn, header.rst, header.psh, header.ack] =
                    [FIN, SYN, RST, PSH, ACK].map(|flag| flags & flag != 0);
                (header.to_bytes().to_vec(), 16)
            }
            Transport::Udp => {
                let length = (UdpHeader::LEN + self.payload.len()) as u16;
                (
                    UdpHeader {
                        source_port,
                        destination_port,
                        length,
                        checksum: 0,
                    }
                    .to_bytes()
                    .to_vec(),
                    6,
                )
            }
            Transport::Icmp { kind, code } => (vec![kind, code, 0, 0, 0, 0, 0, 0], 2),
        };
        bytes.extend(&self.payload);

        let pseudo_header = self.pseudo_header(bytes.len());
        let checksum = match (self.checksum, self.transport) {
            (Checksum::Zero, _) => 0,
            (Checksum::Offloaded, _) => !pseudo_header.ones_complement(),
            (_, Transport::Udp) => pseudo_header
                .add_slice(&bytes)
                .to_ones_complement_with_no_zero(),
            _ => pseudo_header.add_slice(&bytes).ones_complement(),
        };
        bytes[checksum_at..][..2].copy_from_slice(&checksum.to_ne_bytes());
        bytes
    }

    fn pseudo_header(&self, length: usize) -> Sum16BitWords {
        let add = |sum: Sum16BitWords, address| match address {
            IpAddr::V4(address) => sum.add_slice(&address.octets()),
            IpAddr::V6(address) => sum.add_slice(&address.octets()),
        };
        if self.protocol() == IpNumber::ICMP {
            return Sum16BitWords::new();
        }
        [self.from.ip(), self.to.ip()]
            .into_iter()
            .fold(Sum16BitWords::new(), add)
            .add_2bytes([0, self.protocol().0])
            .add_2bytes((length as u16).to_be_bytes())
    }
}
