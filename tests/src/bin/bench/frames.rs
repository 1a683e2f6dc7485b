//! Building and reading the frames that the benchmarks' programs send.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    IpHeaders, NetHeaders, PacketBuilder, PacketBuilderStep, PacketHeaders, TcpHeader,
    TransportHeader,
};
use lb_tests::Host;

use crate::shared::{FORWARDED_TTL, FRAME_V4, FRAME_V6, TRANSPORT_V4, TRANSPORT_V6};

const SENDER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const TTL: u8 = FORWARDED_TTL + 1;
const UDP_HEADER: usize = 8;

/// A network device of a host.
#[derive(Clone, Copy)]
pub struct Device {
    pub index: u32,
    mac: [u8; 6],
}

/// Both ends of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

/// The packets of a connection without data. Both sides start their sequence numbers at 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Segment {
    Syn,
    SynAck,
    Ack,
    Fin,
    /// The FIN that answers the first.
    FinAck,
    LastAck,
}

impl Device {
    pub fn find(host: &Host, name: &str) -> Self {
        let link = host.link(name);
        Self {
            index: link.index,
            mac: link.mac(),
        }
    }

    /// A padded TCP frame for this device.
    pub fn tcp(self, ends: Ends, segment: Segment, window: u16) -> Vec<u8> {
        let (sequence, acknowledgement) = match segment {
            Segment::Syn => (0, 0),
            Segment::SynAck => (0, 1),
            Segment::Ack | Segment::Fin => (1, 1),
            Segment::FinAck => (1, 2),
            Segment::LastAck => (2, 2),
        };
        let mut tcp = TcpHeader::new(ends.from.port(), ends.to.port(), sequence, window);
        (tcp.syn, tcp.ack) = (sequence == 0, acknowledgement != 0);
        tcp.fin = matches!(segment, Segment::Fin | Segment::FinAck);
        tcp.acknowledgment_number = acknowledgement;
        let mut frame = Vec::with_capacity(FRAME_V6);
        let packet = self.ip(ends).tcp_header(tcp);
        packet.write(&mut frame, &[]).expect("a valid packet");
        frame.resize(
            if ends.to.is_ipv4() {
                FRAME_V4
            } else {
                FRAME_V6
            },
            0,
        );
        frame
    }

    /// A UDP frame for this device, of the same length.
    pub fn udp(self, ends: Ends) -> Vec<u8> {
        let room = match ends.to {
            SocketAddr::V4(_) => FRAME_V4 - TRANSPORT_V4,
            SocketAddr::V6(_) => FRAME_V6 - TRANSPORT_V6,
        };
        let (mut frame, payload) = (Vec::new(), vec![0; room - UDP_HEADER]);
        let packet = self.ip(ends).udp(ends.from.port(), ends.to.port());
        packet.write(&mut frame, &payload).expect("a valid packet");
        frame
    }

    fn ip(self, ends: Ends) -> PacketBuilderStep<IpHeaders> {
        let link = PacketBuilder::ethernet2(SENDER_MAC, self.mac);
        match (ends.from.ip(), ends.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), TTL),
            (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), TTL),
            _ => panic!("{ends:?} are of two families"),
        }
    }
}

impl Ends {
    /// Those of a TCP frame, whose checksums must be right.
    pub fn of(frame: &[u8]) -> Self {
        let headers = PacketHeaders::from_ethernet_slice(frame).expect("a valid frame");
        let Some(TransportHeader::Tcp(tcp)) = headers.transport else {
            panic!("not TCP: {frame:02x?}");
        };
        let (from, to, checksum): (IpAddr, IpAddr, _) = match headers.net {
            Some(NetHeaders::Ipv4(ip, _)) => {
                assert_same_sum(ip.header_checksum, ip.calc_header_checksum());
                let checksum = tcp.calc_checksum_ipv4(&ip, &[]);
                (ip.source.into(), ip.destination.into(), checksum)
            }
            Some(NetHeaders::Ipv6(ip, _)) => {
                let checksum = tcp.calc_checksum_ipv6(&ip, &[]);
                (ip.source.into(), ip.destination.into(), checksum)
            }
            _ => panic!("not IP: {frame:02x?}"),
        };
        assert_same_sum(tcp.checksum, checksum.expect("a short segment"));
        Self {
            from: (from, tcp.source_port).into(),
            to: (to, tcp.destination_port).into(),
        }
    }

    pub fn reversed(self) -> Self {
        Self {
            from: self.to,
            to: self.from,
        }
    }
}

/// Ones' complement has two zeros.
fn assert_same_sum(found: u16, right: u16) {
    assert_eq!(found % u16::MAX, right % u16::MAX, "a wrong checksum");
}
