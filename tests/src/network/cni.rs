//! The pod networks that CNI plugins build.

use super::{NO_OFFLOAD, Tunnel, firewall, node_addresses, pod_subnet};
use crate::lab::Settings;
use crate::{Family, Host};

/// How pods are attached to their node, and how nodes carry pod traffic to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Pods on the bridge `cni0`; plain routes between nodes.
    Bridge,
    /// A route to each pod over a veth with no address, as Calico has it; plain routes between nodes.
    Routed,
    /// Pods on the bridge `cni0`; flannel's VXLAN devices and masquerade rules.
    Vxlan,
    /// Routed pods; between nodes `tun0`, which like IPIP and WireGuard has no Ethernet header.
    Tunnel,
}

impl Shape {
    fn has_bridge(self) -> bool {
        matches!(self, Self::Bridge | Self::Vxlan)
    }

    /// The MTU of the pod network.
    pub fn mtu(self) -> u16 {
        match self {
            Self::Bridge | Self::Routed => 1500,
            Self::Vxlan | Self::Tunnel => 1430,
        }
    }
}

/// Sets up a node's forwarding, firewall and paths to the other nodes' pods.
pub(crate) fn install(node: &Host, index: u8, settings: &Settings) -> Option<Tunnel> {
    let shape = settings.shape;
    node.netns().sysctls(&[
        ("ipv4/ip_forward", "1"),
        ("ipv6/conf/all/forwarding", "1"),
        ("ipv4/conf/all/rp_filter", "1"),
        ("bridge/bridge-nf-call-iptables", "1"),
        ("bridge/bridge-nf-call-ip6tables", "1"),
    ]);
    node.nft(&firewall::rules(shape, index));

    let tunnel = (shape == Shape::Tunnel).then(|| Tunnel::open(node));
    let peers = || (0..settings.nodes).filter(|&peer| peer != index);
    let subnet = pod_subnet(index);
    let mut script = String::new();
    if shape.has_bridge() {
        script += &format!(
            "link add cni0 address 02:00:00:00:01:{index:02x} mtu {} up type bridge mcast_snooping 0\n",
            shape.mtu()
        );
    }
    for family in Family::BOTH {
        script += &if shape.has_bridge() {
            format!(
                "address add {} dev cni0\n",
                subnet.on_link(subnet.host(1), family)
            )
        } else {
            format!("route add blackhole {}\n", subnet.of(family))
        };
        script += &match shape {
            Shape::Bridge | Shape::Routed => plain_routes(peers(), family),
            Shape::Vxlan => vxlan(index, peers(), family),
            Shape::Tunnel => tunnel_routes(index, peers(), family),
        };
    }
    node.ip(&script);
    if shape == Shape::Vxlan {
        node.netns().batch("bridge", &vxlan_peers(peers()));
    }
    tunnel
}

fn plain_routes(peers: impl Iterator<Item = u8>, family: Family) -> String {
    let route = |peer| {
        let (pods, via) = (pod_subnet(peer).of(family), node_addresses(peer).of(family));
        format!("route add {pods} via {via}\n")
    };
    peers.map(route).collect()
}

fn vxlan_device(family: Family) -> &'static str {
    match family {
        Family::V4 => "flannel.1",
        Family::V6 => "flannel-v6.1",
    }
}

fn vxlan_mac(node: u8, family: Family) -> String {
    format!("02:00:00:00:{:02x}:{node:02x}", 2 + family as u8)
}

fn vxlan(index: u8, peers: impl Iterator<Item = u8>, family: Family) -> String {
    let (device, mac, mtu) = (
        vxlan_device(family),
        vxlan_mac(index, family),
        Shape::Vxlan.mtu(),
    );
    let (inner, outer) = (
        pod_subnet(index).host(0).of(family),
        node_addresses(index).of(family),
    );
    let vxlan = format!("vxlan id 1 local {outer} dev eth0 dstport 8472 nolearning");
    let mut script = format!(
        "link add {device} address {mac} mtu {mtu} up type {vxlan}
         address add {inner} dev {device}\n"
    );
    for peer in peers {
        let (mac, pods) = (vxlan_mac(peer, family), pod_subnet(peer));
        let via = pods.host(0).of(family);
        script += &format!("neighbour add {via} lladdr {mac} dev {device} nud permanent\n");
        script += &format!(
            "route add {} via {via} dev {device} onlink\n",
            pods.of(family)
        );
    }
    script
}

/// Input for `bridge`, which tells the VXLAN devices where each peer is.
fn vxlan_peers(peers: impl Iterator<Item = u8>) -> String {
    let entry = |peer, family| {
        let (mac, device) = (vxlan_mac(peer, family), vxlan_device(family));
        format!(
            "fdb add {mac} dev {device} dst {}\n",
            node_addresses(peer).of(family)
        )
    };
    peers
        .flat_map(|peer| Family::BOTH.map(|family| entry(peer, family)))
        .collect()
}

fn tunnel_routes(index: u8, peers: impl Iterator<Item = u8>, family: Family) -> String {
    let mut script = format!(
        "link set tun0 mtu {} txqueuelen 10000 up
         address add {} dev tun0\n",
        Shape::Tunnel.mtu(),
        pod_subnet(index).host(1).of(family),
    );
    script
        .extend(peers.map(|peer| format!("route add {} dev tun0\n", pod_subnet(peer).of(family))));
    script
}

/// The node's end of a pod's veth.
pub(crate) fn pod_device(ifindex: u32) -> String {
    format!("veth{ifindex}")
}

/// Joins a pod to its node by a veth whose node end has the given index.
pub(crate) fn attach(pod: &Host, node: &Host, index: u8, ifindex: u32, settings: &Settings) {
    let (device, mtu) = (pod_device(ifindex), settings.shape.mtu());
    let veth = format!(
        "mtu {mtu} up type veth peer name eth0 mtu {mtu} netns {}",
        pod.name()
    );
    let mut inside = String::from("link set lo up\nlink set eth0 up\n");

    if settings.shape.has_bridge() {
        node.ip(&format!(
            "link add {device} index {ifindex} master cni0 {veth}
             link set {device} type bridge_slave hairpin on"
        ));
        let subnet = pod_subnet(index);
        for family in Family::BOTH {
            inside += &format!(
                "address add {} dev eth0\n",
                subnet.on_link(pod.addresses(), family)
            );
            inside += &format!("route add default via {}\n", subnet.host(1).of(family));
        }
    } else {
        let [v4, v6] = pod.addresses().both();
        node.ip(&format!(
            "link add {device} index {ifindex} address ee:ee:ee:ee:ee:ee {veth}
             route add {v4} dev {device}
             route add {v6} dev {device}"
        ));
        node.netns().sysctls(&[
            (&format!("ipv4/conf/{device}/proxy_arp"), "1"),
            (&format!("ipv4/neigh/{device}/proxy_delay"), "0"),
        ]);
        // The node answers for the first gateway by proxy ARP. The second follows from its MAC.
        inside += &format!(
            "address add {v4} dev eth0
             address add {v6} dev eth0
             route add 169.254.1.1 dev eth0
             route add default via 169.254.1.1
             route add default via fe80::ecee:eeff:feee:eeee dev eth0"
        );
    }
    pod.ip(&inside);
    // The node's end has only now got its carrier.
    node.wait_for_addresses();

    if !settings.offload {
        pod.netns().ethtool("eth0", NO_OFFLOAD);
        node.netns().ethtool(&device, NO_OFFLOAD);
    }
}
