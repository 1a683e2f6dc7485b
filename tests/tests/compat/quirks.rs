//! Random changes to the node under test, for the differential test.

use lb_tests::network::{NODES, PODS, SECOND, SERVICES, in_both};
use lb_tests::{Family, Pod};

use crate::world::World;

#[derive(Clone, Copy, Debug)]
pub enum Quirk {
    /// The uplink gets addresses that are not the Node's.
    FloatingAddress,
    /// What the node sends from its second uplink's address leaves by that.
    SecondUplink,
    /// The node's own address has a routing table of its own.
    SourceRule,
    /// The node has a macvlan on its uplink.
    Macvlan,
    /// The client is replaced by a new pod.
    NewClient,
    /// The client is replaced by a pod that has a second link, which it uses for ClusterIPs.
    ClientWithTwoLinks,
}

impl Quirk {
    pub const ALL: [Self; 6] = [
        Self::FloatingAddress,
        Self::SecondUplink,
        Self::SourceRule,
        Self::Macvlan,
        Self::NewClient,
        Self::ClientWithTwoLinks,
    ];

    pub fn apply(self, w: &World, client: &mut Pod) {
        let node = w.here();
        let add_rule = |from: lb_tests::Addresses, table| {
            node.run(&format!(
                "ip -4 rule add from {} lookup {table} && ip -6 rule add from {} lookup {table}",
                from.v4, from.v6
            ));
        };
        match self {
            Self::FloatingAddress => {
                (Family::BOTH.iter())
                    .for_each(|&family| node.add_alias(NODES.on_link(NODES.host(120), family)));
            }
            Self::SecondUplink => {
                w.lab.add_second_uplink(node);
                add_rule(SECOND.host(2), 2);
            }
            Self::SourceRule => {
                node.ip(&in_both(|family| {
                    let (gateway, nodes) = (NODES.host(1).of(family), NODES.of(family));
                    format!(
                        "route add default via {gateway} table 3
                         route add {nodes} dev eth0 table 3"
                    )
                }));
                add_rule(node.addresses(), 3);
                let [v4, v6] = Family::BOTH.map(|family| PODS.of(family));
                node.run(&format!(
                    "ip -4 rule add to {v4} lookup main && ip -6 rule add to {v6} lookup main"
                ));
            }
            Self::Macvlan => node.ip("link add sibling link eth0 up type macvlan mode bridge"),
            Self::NewClient => *client = w.pod(node, "client"),
            Self::ClientWithTwoLinks => {
                *client = w.pod(node, "client");
                add_second_link(w, client);
            }
        }
    }
}

fn add_second_link(w: &World, pod: &Pod) {
    let (node, own) = (w.here(), w.here().pod_subnet().host(250));
    node.ip(&format!(
        "link add extra index 700 address ee:ee:ee:ee:ee:ee up type veth peer name eth1 netns {}",
        pod.name()
    ));
    node.ip(&in_both(|family| {
        format!("route add {} dev extra", own.of(family))
    }));
    pod.ip(&format!(
        "link set eth1 up
         address add {v4} dev eth1
         address add {v6} dev eth1
         neighbour add 169.254.1.2 lladdr ee:ee:ee:ee:ee:ee dev eth1
         route add {} via 169.254.1.2 dev eth1 onlink src {v4}
         route add {} via fe80::ecee:eeff:feee:eeee dev eth1",
        SERVICES.of(Family::V4),
        SERVICES.of(Family::V6),
        v4 = own.v4,
        v6 = own.v6,
    ));
    if w.is_holdfast() {
        lb_tests::eventually("the agent attaches to the link", lb_tests::SETTLE, || {
            node.agent().bpffs().join("link_ingress_700").exists()
        });
    }
}
