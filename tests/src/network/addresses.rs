//! The address plan. Nodes are numbered from 0, the master.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    /// The name that Kubernetes uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

/// One address of each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Addresses {
    pub const LOOPBACK: Self = Self {
        v4: Ipv4Addr::LOCALHOST,
        v6: Ipv6Addr::LOCALHOST,
    };

    pub fn of(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => self.v4.into(),
            Family::V6 => self.v6.into(),
        }
    }

    pub fn both(self) -> [IpAddr; 2] {
        Family::BOTH.map(|family| self.of(family))
    }
}

/// One prefix of each family, with as many host bits as the lab numbers in it.
#[derive(Clone, Copy, Debug)]
pub struct Subnet {
    base: Addresses,
    lengths: [u8; 2],
}

impl Subnet {
    const fn new(v4: [u8; 4], v6: [u16; 3], lengths: [u8; 2]) -> Self {
        let v6 = Ipv6Addr::new(v6[0], v6[1], v6[2], 0, 0, 0, 0, 0);
        Self {
            base: Addresses {
                v4: Ipv4Addr::from_octets(v4),
                v6,
            },
            lengths,
        }
    }

    /// Its `n`th addresses.
    pub const fn host(self, n: u16) -> Addresses {
        Addresses {
            v4: Ipv4Addr::from_bits(self.base.v4.to_bits() + n as u32),
            v6: Ipv6Addr::from_bits(self.base.v6.to_bits() + n as u128),
        }
    }

    pub fn of(self, family: Family) -> IpNet {
        self.on_link(self.base, family)
    }

    pub fn both(self) -> [IpNet; 2] {
        Family::BOTH.map(|family| self.of(family))
    }

    /// An address with this subnet's prefix length, as an interface carries it.
    pub fn on_link(self, addresses: Addresses, family: Family) -> IpNet {
        IpNet::new_assert(addresses.of(family), self.lengths[family as usize])
    }

    /// Input for `ip`, which gives a device these addresses.
    pub fn add(self, addresses: Addresses, device: &str) -> String {
        let add = |family| {
            format!(
                "address add {} dev {device}\n",
                self.on_link(addresses, family)
            )
        };
        Family::BOTH.map(add).concat()
    }

    /// Both prefixes as a flag's value.
    pub(crate) fn flag(self) -> String {
        self.both().map(|prefix| prefix.to_string()).join(",")
    }
}

/// The link that the nodes and the router share. Hosts from 100 up are free for tests.
pub const NODES: Subnet = Subnet::new([192, 168, 50, 0], [0xfd00, 0x50, 0], [24, 64]);
/// The link between the router and the outside client. Hosts from 100 up are free for tests.
pub const OUTSIDE: Subnet = Subnet::new([203, 0, 113, 0], [0x2001, 0xdb8, 0], [24, 64]);
/// For tests that give a node another link, or its link another subnet.
pub const SECOND: Subnet = Subnet::new([192, 168, 60, 0], [0xfd00, 0x60, 0], [24, 64]);
/// The cluster CIDR.
pub const PODS: Subnet = Subnet::new([10, 244, 0, 0], [0xfd00, 0x244, 0], [16, 32]);
/// The ClusterIP range. The router sends the outside client's packets for it to the last node.
pub const SERVICES: Subnet = Subnet::new([10, 96, 0, 0], [0xfd00, 0x96, 0], [16, 112]);

pub(crate) const fn node_addresses(node: u8) -> Addresses {
    NODES.host(10 + node as u16)
}

pub(crate) const fn pod_subnet(node: u8) -> Subnet {
    Subnet::new([10, 244, node, 0], [0xfd00, 0x244, node as u16], [24, 64])
}

/// Load-balancer and external IPs, which the router delivers to one node.
pub(crate) const fn virtual_subnet(node: u8) -> Subnet {
    Subnet::new(
        [198, 18, node, 0],
        [0x2001, 0xdb8, 0x100 + node as u16],
        [24, 64],
    )
}
