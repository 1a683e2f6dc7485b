//! What clouds and other CNIs add to a node of the shape [`Routed`](super::Shape::Routed).

use super::{NODES, PODS, SECOND, SERVICES};
use crate::{Addresses, Family, Host, Lab, Node};

/// Input for `ip`: the line that `line` makes, in each family.
pub fn in_both(line: impl Fn(Family) -> String) -> String {
    Family::BOTH.map(|family| line(family) + "\n").concat()
}

impl Lab {
    /// Joins a node's `eth1` to the router's `second`. Table 2 has a default route through it.
    pub fn add_second_uplink(&self, node: &Node) {
        node.ip("link add eth1 index 600 up type veth peer name second netns router");
        self.router().ip(&format!(
            "link set second up\n{}",
            SECOND.add(SECOND.host(1), "second")
        ));
        node.ip(&SECOND.add(SECOND.host(2), "eth1"));
        node.ip(&in_both(|family| {
            format!(
                "route add default via {} table 2",
                SECOND.host(1).of(family)
            )
        }));
        // Native XDP can send frames only to a veth that runs NAPI.
        self.router().run("ethtool -K second gro on");
    }

    /// Does for IPv4 what the AWS VPC CNI does for a pod whose address is on the second uplink.
    pub fn route_like_aws(&self, node: &Node, pod: &Host) {
        let pod = pod.address(Family::V4);
        node.sysctl("ipv4/conf/eth0/rp_filter", "2");
        node.ip(&format!(
            "rule add priority 512 to {} lookup main
             rule add priority 1024 fwmark 0x80/0x80 lookup main
             rule add priority 1536 from {pod} lookup 2",
            PODS.of(Family::V4)
        ));
        node.run(
            "iptables -t mangle -A PREROUTING -i eth0 -m addrtype --dst-type LOCAL -j CONNMARK --set-xmark 0x80/0x80 &&
             iptables -t mangle -A PREROUTING -i veth+ -j CONNMARK --restore-mark --mask 0x80",
        );
        self.router().nft(&format!(
            "table ip cloud {{
                chain source_check {{
                    type filter hook prerouting priority raw
                    iifname second ip saddr != {pod} drop
                }}
            }}"
        ));
    }
}

impl Node {
    /// Gives the node a macvlan on its uplink, through which a pod with another reaches Services.
    pub fn add_sibling_macvlan(&self, own: Addresses, pod: &Host) {
        self.ip("link add sibling link eth0 up type macvlan mode bridge");
        self.ip(&in_both(|family| {
            let (own, pod) = (own.of(family), pod.address(family));
            format!("address add {own} dev sibling\nroute add {pod} dev sibling")
        }));
        pod.ip(&in_both(|family| {
            format!("route add {} via {}", SERVICES.of(family), own.of(family))
        }));
    }

    /// Gives `eth0` the addresses and routes that it had before it was replaced.
    pub fn restore_uplink(&self, lab: &Lab) {
        self.ip(&format!(
            "link set eth0 up\n{}",
            NODES.add(self.addresses(), "eth0")
        ));
        self.ip(&in_both(|family| {
            format!("route add default via {}", NODES.host(1).of(family))
        }));
        for peer in lab.nodes().iter().filter(|peer| peer.name() != self.name()) {
            self.ip(&in_both(|family| {
                format!(
                    "route replace {} via {}",
                    peer.pod_subnet().of(family),
                    peer.address(family)
                )
            }));
        }
    }
}
