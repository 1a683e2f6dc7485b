//! Ranges of IP addresses, as an operator writes them.

use std::{net::IpAddr, str::FromStr};

use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};

/// Addresses that no Service can have: unspecified, loopback, link-local, multicast, broadcast, and
/// IPv4 addresses in IPv6's notation.
const SPECIAL: [&str; 9] = [
    "0.0.0.0/8",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::/127",
    "::ffff:0:0/96",
    "fe80::/10",
    "ff00::/8",
];

/// Consecutive addresses of one family. It is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressRange {
    first: IpAddr,
    last: IpAddr,
}

impl AddressRange {
    pub fn contains(&self, address: &IpAddr) -> bool {
        // Every IPv4 address sorts before every IPv6 address.
        (self.first..=self.last).contains(address)
    }

    pub fn is_ipv6(&self) -> bool {
        self.first.is_ipv6()
    }

    pub fn addresses(&self) -> IpAddrRange {
        match (self.first, self.last) {
            (IpAddr::V4(first), IpAddr::V4(last)) => Ipv4AddrRange::new(first, last).into(),
            (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6AddrRange::new(first, last).into(),
            _ => unreachable!("both ends are of one family"),
        }
    }

    /// The smallest CIDR that has all its addresses.
    pub fn enclosing_network(&self) -> IpNet {
        let mut network = IpNet::from(self.first);
        while let Some(wider) = network.supernet().filter(|_| !network.contains(&self.last)) {
            network = wider;
        }
        network
    }

    /// Leaves out the addresses that stand for the network itself: the first, and in IPv4 the last.
    fn hosts_of(network: IpNet) -> Option<Self> {
        let mut hosts = network.hosts();
        if network.addr().is_ipv6() && network.prefix_len() < 127 {
            hosts.next();
        }
        let first = hosts.next()?;
        let last = hosts.next_back().unwrap_or(first);
        Some(Self { first, last })
    }
}

/// Every address of the network.
impl From<IpNet> for AddressRange {
    fn from(network: IpNet) -> Self {
        Self {
            first: network.network(),
            last: network.broadcast(),
        }
    }
}

/// Takes the hosts of a CIDR, `FIRST-LAST` or a single address, and only if Services can have them.
impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str =
            "expected a CIDR such as 192.0.2.64/26, or a range such as 192.0.2.10-192.0.2.20";
        let range = if let Ok(network) = text.trim().parse::<IpNet>() {
            // Read as a whole subnet, `192.0.2.240/24` would give away the gateway's address.
            if network != network.trunc() {
                let whole = network.trunc();
                return Err(format!("its network starts earlier, at {whole}"));
            }
            Self::hosts_of(network).ok_or(EXPECTED)?
        } else {
            let address = |text: &str| text.trim().parse().map_err(|_| EXPECTED);
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Self {
                first: address(first)?,
                last: address(last)?,
            }
        };
        if range.first.is_ipv6() != range.last.is_ipv6() {
            return Err("its ends are of different families".to_owned());
        }
        if range.first > range.last {
            return Err("its first address comes after its last".to_owned());
        }
        let mut special = SPECIAL.iter().filter_map(|text| text.parse::<IpNet>().ok());
        match special.find(|net| net.network() <= range.last && range.first <= net.broadcast()) {
            Some(net) => Err(format!("no Service can have an address in {net}")),
            None => Ok(range),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cidr_gives_its_hosts_and_a_range_all_that_it_names() {
        for (text, first, last) in [
            ("192.0.2.64/26", "192.0.2.65", "192.0.2.126"),
            ("192.0.2.64/31", "192.0.2.64", "192.0.2.65"),
            ("192.0.2.64/32", "192.0.2.64", "192.0.2.64"),
            ("192.0.2.64", "192.0.2.64", "192.0.2.64"),
            (" 192.0.2.0 - 192.0.3.255", "192.0.2.0", "192.0.3.255"),
            ("fd00::/64", "fd00::1", "fd00::ffff:ffff:ffff:ffff"),
            ("fd00::8/128", "fd00::8", "fd00::8"),
            ("fd00::8-fd00::a", "fd00::8", "fd00::a"),
        ] {
            let mut addresses = text.parse::<AddressRange>().unwrap().addresses();
            assert_eq!(addresses.clone().next(), first.parse().ok(), "{text}");
            assert_eq!(addresses.next_back(), last.parse().ok(), "{text}");
        }
    }

    #[test]
    fn the_enclosing_network_is_the_smallest() {
        for (range, network) in [
            ("192.0.2.200-192.0.2.209", "192.0.2.192/27"),
            ("192.0.2.7", "192.0.2.7/32"),
            ("fd00::/64", "fd00::/64"),
        ] {
            let range: AddressRange = range.parse().unwrap();
            assert_eq!(range.enclosing_network().to_string(), network);
        }
    }

    #[test]
    fn a_wrong_range_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "expected a CIDR"),
            ("192.0.2.1-20", "expected a CIDR"),
            ("192.0.2.0/33", "expected a CIDR"),
            ("192.0.2.240/24", "192.0.2.0/24"),
            ("192.0.2.9-192.0.2.8", "comes after"),
            ("192.0.2.9-fd00::1", "families"),
            ("126.0.0.1-128.0.0.1", "127.0.0.0/8"),
            ("0.0.0.0/0", "0.0.0.0/8"),
            ("fe80::/64", "fe80::/10"),
        ] {
            let error = text.parse::<AddressRange>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
