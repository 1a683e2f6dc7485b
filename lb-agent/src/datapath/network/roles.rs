//! Which devices get our programs, and what each is to them. No I/O.
//!
//! A packet must meet exactly one hooked device on its way in and one on its way out. So a bridge's
//! ports are hooked and the bridge is not; a bond is and its members are not; and an ipvlan leaves
//! it to its lower device. A VLAN or a macvlan and its lower device both are, and the programs on
//! the lower one skip the other's frames.

use std::{collections::BTreeMap, net::IpAddr};

use bytemuck::Zeroable;
use lb_common::{Address, Interface, NodePorts, Role};

use super::status::InterfaceRole;
use super::{
    host_link::{HOOKED_END, ROUTED_END},
    subnets,
    topology::{Link, LinkAddress, Topology},
};
use crate::datapath::options::{NodePortAddresses, Options, XdpMode};
use crate::{peers, problem::Problem};

/// Their ports are hooked in their stead.
const SWITCHES: [&str; 3] = ["bridge", "openvswitch", "vrf"];
const NO_TRAFFIC: [&str; 3] = ["dummy", "ifb", "nlmon"];
const ON_A_LOWER_DEVICE: [&str; 4] = ["macvlan", "macvtap", "ipvlan", "ipvtap"];
const ETHERNET_TUNNELS: [&str; 6] = [
    "vxlan",
    "geneve",
    "gretap",
    "ip6gretap",
    "erspan",
    "ip6erspan",
];
/// `tun` with an Ethernet header is a tap.
const POD_LINKS: [&str; 3] = ["veth", "netkit", "tun"];
const ETHERNET_MTU: u32 = 1500;
const IPV6_MINIMUM_MTU: u32 = 1280;
const LARGEST_ROUTE_MTU: u32 = 65_520;

#[derive(Debug, Default)]
pub struct Plan {
    pub devices: BTreeMap<u32, Device>,
    /// Devices that have an address but no programs, such as the pods' bridge. Routes lead there.
    pub unhooked: BTreeMap<u32, Interface>,
    /// The node's main address in IPv4 and in IPv6.
    pub primary: [Option<IpAddr>; 2],
    /// Every address of the node, with who reaches NodePorts on it.
    pub addresses: BTreeMap<IpAddr, u32>,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub name: String,
    pub framing: Framing,
    /// The CNI may be about to add an ingress qdisc, which it cannot beside clsact.
    pub may_get_shaped: bool,
    pub xdp: XdpMode,
    pub interface: Interface,
}

/// What decides which programs a device gets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    Ethernet,
    /// Ethernet that also carries the frames of one of the node's macvlans.
    UnderMacvlan,
    /// An XFRM device sends bare packets, but those it has decrypted keep their Ethernet header.
    Xfrm,
    None,
}

impl Plan {
    /// The plain Ethernet uplinks, with an address each. One that has the Node's address is first.
    pub fn segment_links(&self) -> Vec<peers::Link> {
        let plain =
            (self.devices.iter()).filter(|(_, it)| it.is_uplink() && it.interface.direct != 0);
        let mut links = Vec::from_iter(plain.filter_map(|(&ifindex, device)| {
            let addresses = device.interface.addresses.into_iter();
            let addresses = addresses.filter(|it| !it.is_zero()).map(IpAddr::from);
            Some(peers::Link {
                name: device.name.clone(),
                ifindex,
                mac: peers::Mac(device.interface.mac),
                address: addresses.min_by_key(|it| !self.primary.contains(&Some(*it)))?,
            })
        }));
        links.sort_by_key(|link| !self.primary.contains(&Some(link.address)));
        links
    }

    /// The routes to the host link take this MTU, as nothing would fragment their packets or complain of them.
    pub fn smallest_mtu(&self) -> u32 {
        let devices = self.devices.values().map(|device| &device.interface);
        let others = devices.filter(|interface| interface.role != Role::HOST);
        let smallest = others.map(|interface| interface.mtu).min();
        smallest.map_or(ETHERNET_MTU, |mtu| {
            mtu.clamp(IPV6_MINIMUM_MTU, LARGEST_ROUTE_MTU)
        })
    }
}

impl Device {
    pub fn is_uplink(&self) -> bool {
        self.interface.role == Role::UPLINK
    }

    pub fn role(&self) -> InterfaceRole {
        InterfaceRole::of(self.interface.role)
    }
}

/// `node_addresses` are those of the Node object. `is_attached` tells the devices that are hooked.
pub fn plan(
    topology: &Topology,
    node_addresses: &[IpAddr],
    options: &Options,
    is_attached: impl Fn(u32) -> bool,
) -> Plan {
    let node = Node {
        topology,
        node_addresses,
        options,
    };
    let primary = [false, true].map(|v6| node.primary_address(v6));
    let mut plan = Plan {
        addresses: node.addresses(primary),
        problems: node.unknown_names(),
        primary,
        ..Plan::default()
    };
    let macvlans = topology
        .links
        .values()
        .filter(|link| node.is_own_macvlan(link));
    let lowers: Vec<_> = macvlans.filter_map(|link| link.lower).collect();
    for (&index, link) in &topology.links {
        let role = node.role(index, link);
        let own_address = |v6| {
            node.address_of(index, v6)
                .or_else(|| node.address_of(link.master?, v6))
        };
        let interface = Interface {
            addresses: [false, true].map(|v6| {
                own_address(v6)
                    .or(primary[usize::from(v6)])
                    .map_or(Address::zeroed(), Into::into)
            }),
            mtu: link.mtu,
            // Frames for the node are addressed to the bridge, not to its port.
            mac: node.master(link).unwrap_or(link).mac,
            role,
            direct: (matches!(role, Role::UPLINK | Role::OTHER)
                && !is_tunnel(link)
                && !node.is_own_macvlan(link)
                && link.master.is_none())
            .into(),
            ..Interface::zeroed()
        };
        // Waiting for "up" spares the unused devices that tunnel modules make, and a veth pair until
        // one end has moved to its pod.
        if !node.is_hooked(link) || !(link.is_up || link.leads_elsewhere || is_attached(index)) {
            if !link.is_loopback && node.addresses_of(index).next().is_some() {
                let direct = false.into();
                plan.unhooked.insert(
                    index,
                    Interface {
                        direct,
                        ..interface
                    },
                );
            }
            continue;
        }
        let wants_xdp = if options.xdp_interface.is_empty() {
            role == Role::UPLINK && !node.is_own_macvlan(link)
        } else {
            options.xdp_interface.contains(&link.name)
        };
        let xdp = if wants_xdp { options.xdp } else { XdpMode::Off };
        plan.devices.insert(
            index,
            Device {
                name: link.name.clone(),
                framing: match link.is_ethernet {
                    true if lowers.contains(&index) => Framing::UnderMacvlan,
                    true => Framing::Ethernet,
                    false if link.kind == "xfrm" => Framing::Xfrm,
                    false => Framing::None,
                },
                may_get_shaped: role == Role::POD && topology.has_bandwidth_plugin,
                xdp,
                interface,
            },
        );
    }
    plan
}

pub fn is_tunnel(link: &Link) -> bool {
    !link.is_ethernet || ETHERNET_TUNNELS.contains(&link.kind.as_str())
}

struct Node<'a> {
    topology: &'a Topology,
    node_addresses: &'a [IpAddr],
    options: &'a Options,
}

impl Node<'_> {
    fn master(&self, link: &Link) -> Option<&Link> {
        self.topology.links.get(&link.master?)
    }

    /// Frames between it and a pod's macvlan never leave by their lower device.
    fn is_own_macvlan(&self, link: &Link) -> bool {
        let lower = link.lower.and_then(|lower| self.topology.links.get(&lower));
        link.kind == "macvlan"
            && link.is_up
            && !link.leads_elsewhere
            && lower.is_some_and(|lower| lower.mac != link.mac && self.is_hooked(lower))
    }

    fn is_hooked(&self, link: &Link) -> bool {
        let kind = link.kind.as_str();
        !link.is_loopback
            && link.name != ROUTED_END
            && !SWITCHES.contains(&kind)
            && !NO_TRAFFIC.contains(&kind)
            && (!ON_A_LOWER_DEVICE.contains(&kind)
                || link.leads_elsewhere
                || self.is_own_macvlan(link))
            && self
                .master(link)
                .is_none_or(|master| SWITCHES.contains(&master.kind.as_str()))
    }

    fn is_uplink(&self, index: u32) -> bool {
        if !self.options.uplink.is_empty() {
            return self
                .topology
                .links
                .get(&index)
                .is_some_and(|link| self.options.uplink.contains(&link.name));
        }
        self.topology.default_routes.contains(&index)
            || self
                .addresses_of(index)
                .any(|address| self.node_addresses.contains(&address))
    }

    fn role(&self, index: u32, link: &Link) -> u8 {
        let may_be_pod = POD_LINKS.contains(&link.kind.as_str());
        if link.name == HOOKED_END {
            Role::HOST
        } else if self.is_uplink(index)
            || (!may_be_pod && link.master.is_some_and(|master| self.is_uplink(master)))
        {
            Role::UPLINK
        } else if is_tunnel(link) {
            Role::TUNNEL
        } else if may_be_pod {
            Role::POD
        } else {
            Role::OTHER
        }
    }

    fn addresses_of(&self, index: u32) -> impl Iterator<Item = IpAddr> {
        self.topology
            .addresses
            .iter()
            .filter(move |address| address.link == index && address.is_global)
            .map(|address| address.address)
    }

    fn address_of(&self, index: u32, v6: bool) -> Option<IpAddr> {
        let addresses = self.topology.addresses.iter();
        addresses
            .filter(|own| own.link == index && own.is_global && own.address.is_ipv6() == v6)
            .min_by_key(|own| subnets::rank(own, self.node_addresses))
            .map(|own| own.address)
    }

    /// The Node's first address that the node really has; without one, an uplink's.
    fn primary_address(&self, v6: bool) -> Option<IpAddr> {
        let global = || {
            self.topology
                .addresses
                .iter()
                .filter(|address| address.is_global && address.address.is_ipv6() == v6)
        };
        let of_node = self
            .node_addresses
            .iter()
            .copied()
            .find(|wanted| global().any(|address| address.address == *wanted));
        of_node.or_else(|| {
            let on_uplinks = global().filter(|address| self.is_uplink(address.link));
            Some(
                on_uplinks
                    .min_by_key(|address| subnets::rank(address, &[]))?
                    .address,
            )
        })
    }

    fn addresses(&self, primary: [Option<IpAddr>; 2]) -> BTreeMap<IpAddr, u32> {
        let access = |&LinkAddress {
                          address, is_global, ..
                      }: &LinkAddress| {
            let is_chosen = self
                .options
                .nodeport_addresses
                .iter()
                .any(|choice| match choice {
                    NodePortAddresses::Primary => {
                        address.is_loopback() || primary.contains(&Some(address))
                    }
                    NodePortAddresses::Within(range) => range.contains(&address),
                });
            match address {
                // As in kube-proxy's iptables mode, which serves 127.0.0.1 but not ::1.
                IpAddr::V4(v4) if is_chosen && v4.is_loopback() => NodePorts::SOCKETS,
                _ if is_chosen && is_global => NodePorts::ANYONE,
                _ => NodePorts::NOBODY,
            }
        };
        self.topology
            .addresses
            .iter()
            .map(|address| (address.address, access(address)))
            .collect()
    }

    fn unknown_names(&self) -> Vec<Problem> {
        let named = [
            ("--uplink", &self.options.uplink),
            ("--xdp-interface", &self.options.xdp_interface),
        ];
        let named = named
            .into_iter()
            .flat_map(|(flag, names)| names.iter().map(move |name| (flag, name)));
        let unknown =
            named.filter(|(_, name)| !self.topology.links.values().any(|link| link.name == **name));
        unknown
            .map(|(flag, name)| {
                Problem::without_cure(format!(
                    "{flag} names {name:?}, and there is no such interface yet"
                ))
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixtures::ip;

    /// Links as (name, kind, master), numbered from 1. The first has the default route.
    fn planned(
        links: &[(&str, &str, Option<u32>)],
        addresses: &[(u32, &str)],
        flags: &[&str],
    ) -> Plan {
        let link = |&(name, kind, master): &(&str, &str, _)| Link {
            name: name.into(),
            kind: kind.into(),
            master,
            is_up: true,
            is_ethernet: kind != "wireguard",
            ..Link::default()
        };
        let topology = Topology {
            links: (1..).zip(links.iter().map(link)).collect(),
            addresses: addresses
                .iter()
                .map(|&(link, address)| LinkAddress {
                    link,
                    address: ip(address),
                    subnet: ip(address).into(),
                    is_global: true,
                    is_deprecated: false,
                    is_secondary: false,
                })
                .collect(),
            default_routes: [1].into(),
            ..Topology::default()
        };
        plan(
            &topology,
            &[ip("192.0.2.1")],
            &Options::from_flags(flags),
            |_| false,
        )
    }

    /// Each hooked device with its role, and whether direct flows may use it.
    fn roles(plan: &Plan) -> Vec<(&str, &str, bool)> {
        plan.devices
            .values()
            .map(|device| {
                (
                    device.name.as_str(),
                    device.role().into(),
                    device.interface.direct != 0,
                )
            })
            .collect()
    }

    #[test]
    fn of_stacked_devices_one_is_hooked() {
        let links = [
            ("bond0", "bond", None),
            ("eth0", "", Some(1)),
            ("mv0", "macvlan", None),
            ("cni0", "bridge", None),
            ("veth0", "veth", Some(4)),
            ("wg0", "wireguard", None),
        ];
        assert_eq!(
            roles(&planned(&links, &[], &[])),
            [
                ("bond0", "uplink", true),
                ("veth0", "pod", false),
                ("wg0", "tunnel", false)
            ]
        );
    }

    #[test]
    fn the_port_of_a_bridged_uplink_is_an_uplink_but_not_direct() {
        let plan = planned(
            &[("br0", "bridge", None), ("eth0", "", Some(1))],
            &[(1, "192.0.2.1")],
            &[],
        );
        assert_eq!(roles(&plan), [("eth0", "uplink", false)]);
        assert_eq!(
            plan.devices[&2].interface.addresses[0],
            ip("192.0.2.1").into()
        );
    }

    #[test]
    fn the_nodes_address_makes_an_uplink_unless_the_flag_names_others() {
        let (links, addresses) = (
            [("eth0", "", None), ("eth1", "veth", None)],
            [(2, "192.0.2.1")],
        );
        assert_eq!(
            roles(&planned(&links, &addresses, &[])),
            [("eth0", "uplink", true), ("eth1", "uplink", true)]
        );
        assert_eq!(
            roles(&planned(&links, &addresses, &["--uplink", "eth1"])),
            [("eth0", "other", true), ("eth1", "uplink", true)]
        );
    }

    #[test]
    fn a_floating_address_neither_masquerades_nor_serves_node_ports_unless_asked() {
        let with = |flags| {
            planned(
                &[("eth0", "", None)],
                &[(1, "192.0.2.100"), (1, "192.0.2.1")],
                flags,
            )
        };
        assert_eq!(
            with(&[]).devices[&1].interface.addresses[0],
            ip("192.0.2.1").into()
        );
        assert_eq!(with(&[]).addresses[&ip("192.0.2.100")], NodePorts::NOBODY);
        assert_eq!(
            with(&["--nodeport-addresses", "0.0.0.0/0"]).addresses[&ip("192.0.2.100")],
            NodePorts::ANYONE
        );
    }
}
