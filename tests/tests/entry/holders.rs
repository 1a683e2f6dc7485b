//! Who holds an announced address, as the kernels and the agents have it.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use lb_common::Stance;
use lb_tests::{Lab, Node, SETTLE, eventually};
use serde::Deserialize;
use serde_json::Value;

/// Makes the agents announce the addresses of the nodes' own subnet.
pub const ANNOUNCE: &str = "--announce=192.168.50.0/24,fd00:50::/64";

/// The addresses that a node's datapath answers for, with or without its agent.
pub fn held_by(node: &Node) -> Vec<IpAddr> {
    let entries = node.agent().dump("lb_announced");
    let held = (entries.iter()).filter(|entry| entry["value"] == Stance::HOLDING);
    let address = |entry: &Value| {
        let octets = <[u8; 16]>::deserialize(&entry["key"]["octets"]).expect("an address");
        Ipv6Addr::from(octets).to_canonical()
    };
    let mut held: Vec<_> = held.map(address).collect();
    held.sort();
    held
}

/// Waits until each address is held by exactly one of `nodes`, and returns those in the same order.
#[track_caller]
pub fn wait_for_holders<'a>(nodes: &[&'a Node], addresses: &[IpAddr]) -> Vec<&'a Node> {
    eventually("each address has one holder", SETTLE, || {
        let held = Vec::from_iter(nodes.iter().map(|node| (*node, held_by(node))));
        let holder = |address: &IpAddr| {
            let holders = held.iter().filter(|(_, held)| held.contains(address));
            match Vec::from_iter(holders.map(|(node, _)| *node))[..] {
                [holder] => Ok(holder),
                ref holders => Err(format!("{address} has {} holders", holders.len())),
            }
        };
        addresses.iter().map(holder).collect::<Result<Vec<_>, _>>()
    })
}

/// Waits until each address is held by exactly one of `nodes`, and the router sends its traffic
/// there. It makes the router ask nothing.
#[track_caller]
pub fn wait_for_router(lab: &Lab, nodes: &[&Node], addresses: &[IpAddr]) {
    let macs = BTreeMap::from_iter(
        nodes
            .iter()
            .map(|node| (node.name(), node.link("eth0").address)),
    );
    eventually("the router knows the holders", SETTLE, || {
        let holders = wait_for_holders(nodes, addresses);
        let entries = lab.router().run("ip neighbour show dev switch");
        let is_known = |(address, holder): (&IpAddr, &Node)| {
            let start = format!("{address} lladdr {}", macs[holder.name()]);
            entries.lines().any(|entry| entry.starts_with(&start))
        };
        let is_told = addresses.iter().zip(holders).all(is_known);
        is_told.then_some(()).ok_or(entries)
    });
}

/// What a node's `status` says of an address, or `null`.
pub fn announced(node: &Node, address: IpAddr) -> Value {
    let status: Value = node.agent().json("status");
    let mut all = status["announcement"]["addresses"]
        .as_array()
        .into_iter()
        .flatten();
    let found = all.find(|entry| entry["address"] == address.to_string());
    found.cloned().unwrap_or_default()
}

/// Waits until the agents of `nodes` agree on each address's holder, and none has a better right to
/// it. Returns the holders in the order of the addresses.
#[track_caller]
pub fn wait_for_agreement<'a>(nodes: &[&'a Node], addresses: &[IpAddr]) -> Vec<&'a Node> {
    eventually("the agents agree on the holders", SETTLE, || {
        let holders = wait_for_holders(nodes, addresses);
        for node in nodes {
            let status: Value = node.agent().json("status");
            let all = status["announcement"]["addresses"].as_array();
            for (address, holder) in addresses.iter().zip(&holders) {
                let mut all = all.into_iter().flatten();
                let entry = all.find(|entry| entry["address"] == address.to_string());
                let is_settled = entry.is_some_and(|entry| {
                    let why = entry["why"].as_str().unwrap_or_default();
                    entry["holder"] == holder.name()
                        && entry["rival"].is_null()
                        && (entry["state"] == "held" || why.starts_with("it ranks better"))
                });
                if !is_settled {
                    return Err(format!("{} says {entry:?}", node.name()));
                }
            }
        }
        Ok(holders)
    })
}
