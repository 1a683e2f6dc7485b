//! What lies between the nodes: a switch with a router on it, and the client beyond.

use super::{NO_OFFLOAD, NODES, OUTSIDE, SERVICES, Subnet, node_addresses, virtual_subnet};
use crate::host::Machine;
use crate::lab::Settings;
use crate::system::Cgroup;
use crate::{Family, Host, Xdp};

const GATEWAY: u16 = 1;
/// The two ends of a veth get different indexes: if they are equal, the kernel may take a second
/// to notice the carrier.
const FIRST_PORT_INDEX: u32 = 100;

pub(crate) struct Fabric {
    pub(crate) router: Host,
    pub(crate) outside: Host,
}

impl Fabric {
    pub(crate) fn create(cgroup: &Cgroup, settings: &Settings) -> Self {
        let machine = Machine::new(cgroup);
        let router = Host::create("router", NODES.host(GATEWAY), &machine);
        let outside = Host::create("outside", OUTSIDE.host(10), &machine);
        router.netns().sysctls(&[
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("bridge/bridge-nf-call-iptables", "0"),
            ("bridge/bridge-nf-call-ip6tables", "0"),
        ]);

        let mut script = String::from(
            "link set lo up
             link add switch address 02:00:00:00:00:01 up type bridge mcast_snooping 0
             link add outside up index 99 type veth peer name eth0 netns outside\n",
        );
        for family in Family::BOTH {
            let gateway = |subnet: Subnet| subnet.on_link(subnet.host(GATEWAY), family);
            let last_node = node_addresses(settings.nodes - 1).of(family);
            script += &format!("address add {} dev switch\n", gateway(NODES));
            script += &format!("address add {} dev outside\n", gateway(OUTSIDE));
            script += &format!("route add {} via {last_node}\n", SERVICES.of(family));
            for node in 0..settings.nodes {
                let (prefix, via) = (
                    virtual_subnet(node).of(family),
                    node_addresses(node).of(family),
                );
                script += &format!("route add {prefix} via {via}\n");
            }
        }
        router.ip(&script);

        // Otherwise a packet that one node failed to translate could be served by another.
        router.nft(
            "table inet router {
                chain prerouting {
                    type filter hook prerouting priority filter
                    iifname switch fib daddr type unicast fib daddr oifname switch drop
                }
            }",
        );

        let fabric = Self { router, outside };
        fabric.configure(&fabric.outside, OUTSIDE, "outside", settings);
        fabric
    }

    /// Gives a node its uplink, `eth0`. The switch's port is named after the node.
    pub(crate) fn connect(&self, node: &Host, index: u8, settings: &Settings) {
        let (name, index) = (node.name(), FIRST_PORT_INDEX + u32::from(index));
        self.router.ip(&format!(
            "link add name {name} up index {index} master switch type veth peer name eth0 netns {name}"
        ));
        if settings.xdp == Xdp::Native {
            // A veth receives XDP frames only if it runs NAPI.
            self.router.netns().ethtool(name, "gro on");
        }
        self.configure(node, NODES, name, settings);
    }

    fn configure(&self, host: &Host, subnet: Subnet, peer: &str, settings: &Settings) {
        let mut script = String::from("link set lo up\nlink set eth0 up\n");
        for family in Family::BOTH {
            script += &format!(
                "address add {} dev eth0\n",
                subnet.on_link(host.addresses(), family)
            );
            script += &format!(
                "route add default via {}\n",
                subnet.host(GATEWAY).of(family)
            );
        }
        host.ip(&script);
        self.router.wait_for_addresses();
        if !settings.offload {
            host.netns().ethtool("eth0", NO_OFFLOAD);
            self.router.netns().ethtool(peer, NO_OFFLOAD);
        }
    }
}
