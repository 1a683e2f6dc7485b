//! What a node tells the others of its part in announcing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::AddressRange;

/// With these limits an offer stays under 1,000 bytes.
const MAX_RANGES: usize = 8;
const MAX_OWN: usize = 16;
const MAX_DECLINED: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// They cover all that it announces, and may cover more. Empty on a node that announces nothing.
    ranges: Vec<IpNet>,
    /// It is excluded or stopping, and wants to hold no address.
    is_withdrawn: bool,
    /// The addresses of its devices that lie in the ranges, which nobody is to claim.
    own: Vec<IpAddr>,
    /// Addresses that others would expect it to hold, and that it cannot serve.
    declined: Vec<IpAddr>,
}

impl Offer {
    /// `declined` has the most urgent first. Leaving one out only delays its move.
    pub(super) fn new(
        ranges: &[AddressRange],
        is_withdrawn: bool,
        own: impl Iterator<Item = IpAddr>,
        declined: impl Iterator<Item = IpAddr>,
    ) -> Self {
        let mut ranges = Vec::from_iter(ranges.iter().map(AddressRange::enclosing_network));
        if ranges.len() > MAX_RANGES {
            let everything = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
            ranges = everything.map(|any| IpNet::new_assert(any, 0)).into();
        }
        Self {
            ranges,
            is_withdrawn,
            own: own.take(MAX_OWN).collect(),
            declined: declined.take(MAX_DECLINED).collect(),
        }
    }

    pub(super) fn covers(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }

    pub(super) fn declines(&self, address: IpAddr) -> bool {
        self.is_withdrawn || self.declined.contains(&address)
    }

    pub(super) fn own(&self) -> &[IpAddr] {
        &self.own
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_offer_fits_a_hello_and_covers_all_its_ranges() {
        let addresses = || (0..1000).map(|n| IpAddr::from([0x2001, 0xdb8, n, 0, 0, 0, 0, 1]));
        for count in [MAX_RANGES, 1000] {
            let ranges = Vec::from_iter(addresses().take(count).map(|it| IpNet::from(it).into()));
            let offer = Offer::new(&ranges, true, addresses(), addresses());
            assert!(postcard::to_slice(&offer, &mut [0; 1000]).is_ok());
            assert!(addresses().take(count).all(|address| offer.covers(address)));
        }
    }
}
