//! Which of a device's addresses to masquerade with. No I/O.

use std::{collections::BTreeMap, net::IpAddr};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use lb_common::{Address, SubnetKey};

use super::topology::{LinkAddress, Topology};

/// Key of `lb_subnets`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Subnet {
    prefix_length: u32,
    key: SubnetKey,
}

impl Subnet {
    pub fn new(ifindex: u32, network: IpNet) -> Self {
        let host_bits = u32::from(network.max_prefix_len() - network.prefix_len());
        let next_hop = network.network().into();
        Self {
            prefix_length: 8 * size_of::<SubnetKey>() as u32 - host_bits,
            key: SubnetKey { ifindex, next_hop },
        }
    }
}

/// The lowest is best. A floating address is one that something added to a link that had another:
/// it is secondary, or has no subnet of its own.
pub fn rank(address: &LinkAddress, node_addresses: &[IpAddr]) -> impl Ord + use<> {
    (
        !node_addresses.contains(&address.address),
        address.is_deprecated,
        address.is_secondary,
        address.is_alone(),
    )
}

/// The address for each subnet of the links that have several in one family. Where routing goes by
/// source, each of a link's own addresses is also a subnet of one.
pub fn sources(topology: &Topology, node_addresses: &[IpAddr]) -> BTreeMap<Subnet, Address> {
    let mut usable: Vec<_> = (topology.addresses.iter())
        .filter(|address| address.is_global && !address.is_deprecated && !address.is_alone())
        .collect();
    usable.sort_by_key(|address| rank(address, node_addresses));
    let mut by_link = BTreeMap::<_, BTreeMap<_, _>>::new();
    for address in usable {
        let subnets = by_link.entry((address.link, address.address.is_ipv6()));
        (subnets.or_default())
            .entry(Subnet::new(address.link, address.subnet))
            .or_insert(address.address.into());
    }
    let several = by_link.into_values().filter(|subnets| subnets.len() > 1);
    // So that a reply can find the device that holds its frontend's address.
    let own = (topology.addresses.iter())
        .filter(|own| topology.has_source_rules && own.is_global)
        .map(|own| {
            (
                Subnet::new(own.link, own.address.into()),
                own.address.into(),
            )
        });
    several.flatten().chain(own).collect()
}
