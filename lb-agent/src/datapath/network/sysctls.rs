//! The settings that the node must have on. The agent reports them and changes none.

use super::topology::Topology;
use crate::problem::Problem;

pub struct Sysctl {
    pub name: &'static str,
    without_it: &'static str,
    cure: &'static str,
}

/// By family, IPv4 first.
const FORWARDING: [&str; 2] = ["net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"];
const BRIDGE_NETFILTER: [&str; 2] = [
    "net.bridge.bridge-nf-call-iptables",
    "net.bridge.bridge-nf-call-ip6tables",
];

/// `families` says which of IPv4 and IPv6 are in use; those that the pods' bridge has always are.
pub fn needed(topology: &Topology, families: [bool; 2]) -> Vec<Sysctl> {
    let has_pods = |bridge: u32| {
        topology
            .links
            .values()
            .any(|link| link.master == Some(bridge) && link.kind == "veth")
    };
    let mut needed = Vec::new();
    for (family, v6) in [false, true].into_iter().enumerate() {
        let mut addresses = topology
            .addresses
            .iter()
            .filter(|address| address.is_global && address.address.is_ipv6() == v6);
        let is_bridged = addresses.any(|address| {
            topology
                .links
                .get(&address.link)
                .is_some_and(|link| link.kind == "bridge")
                && has_pods(address.link)
        });
        if families[family] || is_bridged {
            needed.push(Sysctl {
                name: FORWARDING[family],
                without_it: "no packet is forwarded to a backend",
                cure: "set it to 1",
            });
        }
        if is_bridged {
            let without_it =
                "netfilter sees only one direction of a flow between two pods on the bridge";
            needed.push(Sysctl {
                name: BRIDGE_NETFILTER[family],
                without_it,
                cure: "load br_netfilter and set it to 1",
            });
        }
    }
    needed
}

impl Sysctl {
    pub fn is_on(&self) -> bool {
        is_on(&self.name.replace('.', "/"))
    }

    pub fn problem(&self) -> Problem {
        Problem::new(
            format!("{} is off, so {}", self.name, self.without_it),
            self.cure,
        )
    }
}

pub fn forwards(device: &str, v6: bool) -> bool {
    let family = if v6 { "ipv6" } else { "ipv4" };
    is_on(&format!("net/{family}/conf/{device}/forwarding"))
}

fn is_on(path: &str) -> bool {
    std::fs::read_to_string(format!("/proc/sys/{path}")).is_ok_and(|value| value.trim() != "0")
}
