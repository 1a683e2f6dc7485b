//! Transport addresses.

use std::{
    cmp::Ordering,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SocketAddress {
    /// In a frontend, the unspecified address stands for every NodePort address.
    pub address: IpAddr,
    pub port: u16,
    pub protocol: Protocol,
}

pub type Backend = SocketAddress;

impl SocketAddress {
    pub fn new(address: IpAddr, port: u16, protocol: Protocol) -> Self {
        Self {
            address,
            port,
            protocol,
        }
    }

    /// The frontend that this address reaches if it is one of the node's.
    pub fn as_node_port(&self) -> Self {
        let any = if self.address.is_ipv6() {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        Self {
            address: any,
            ..*self
        }
    }

    pub fn socket_addr(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}

/// By address first, so that the ports of one pod are neighbours. Routing spends much of its time
/// here, and the derived order would compare the addresses as strings of bytes.
impl Ord for SocketAddress {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let addresses = match (self.address, other.address) {
            (IpAddr::V4(own), IpAddr::V4(other)) => own.to_bits().cmp(&other.to_bits()),
            (IpAddr::V6(own), IpAddr::V6(other)) => own.to_bits().cmp(&other.to_bits()),
            (own, other) => own.is_ipv6().cmp(&other.is_ipv6()),
        };
        addresses.then_with(|| (self.port, self.protocol).cmp(&(other.port, other.protocol)))
    }
}

impl PartialOrd for SocketAddress {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for SocketAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.socket_addr(), self.protocol)
    }
}
