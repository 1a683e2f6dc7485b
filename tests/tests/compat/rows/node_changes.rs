//! Addresses and interfaces that change under a running proxy.

use lb_tests::Protocol::Tcp;
use lb_tests::network::NODES;
use lb_tests::{Addresses, Family, SETTLE, eventually};
use serde_json::{Value, json};

use crate::call::{Call, Open, Target, cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::{PORT, World};

pub const ROWS: &[Row] = &[
    row!(pods_come_and_go),
    row!(a_new_uplink_is_served).alone(),
    row!(connections_outlive_a_change_of_the_next_hops_mac_address).alone(),
    row!(node_ports_follow_the_nodes_address)
        .alone()
        .differs("kube-proxy has to be restarted"),
];

/// For changes that [`World::settle`] knows nothing of.
fn wait_for(call: &Call) {
    for path in call.paths() {
        eventually(&format!("{path} is answered"), SETTLE, || {
            path.dial().timeout(SETTLE / 100).ask()
        });
    }
}

fn pods_come_and_go(w: &World) {
    let service = w.service("for-newcomers");
    w.publish(&service, [&w.local, &w.remote]);
    for _ in 0..3 {
        let pod = w.pod(w.here(), "newcomer");
        w.call(&pod, cluster_ip(&service))
            .reaches(&[&w.local, &w.remote]);
        w.here().delete_pod(&pod);
    }
}

fn a_new_uplink_is_served(w: &World) {
    let (service, balanced) = w.load_balancer("second-uplink");
    let client = w.outside_alias();
    w.publish(&service, [&w.local, &w.remote]);

    w.here().ip(&format!(
        "link add eth1 index 500 up type veth peer name second netns router
         address add 192.168.51.2/24 dev eth1
         address add fd00:51::2/64 dev eth1
         route add default via 192.168.51.1 metric 2000
         route add default via fd00:51::1 metric 2000
         route add {} via 192.168.51.1
         route add {} via fd00:51::1",
        client.v4, client.v6
    ));
    w.lab.router().ip(&format!(
        "link set second up
         address add 192.168.51.1/24 dev second
         address add fd00:51::1/64 dev second
         route add {} via 192.168.51.2
         route add {} via fd00:51::2",
        balanced.v4, balanced.v6
    ));
    // Native XDP can send frames only to a veth that runs NAPI.
    w.lab.router().run("ethtool -K second gro on");

    let call = w.call(w.outside(), virtual_ip(balanced)).from(client);
    wait_for(&call);
    call.reaches(&[&w.local, &w.remote])
        .masqueraded_by(w.here());
    w.here().ip("link delete eth1");
}

fn connections_outlive_a_change_of_the_next_hops_mac_address(w: &World) {
    let service = w.service("new-mac").with_node_ports();
    w.publish(&service, [&w.remote]);
    let call = w.call(w.outside(), node_port(w.here(), &service)).over(Tcp);
    let connections: Vec<_> = call
        .paths()
        .into_iter()
        .map(|path| path.open(path.dial().timeout(SETTLE)))
        .collect();

    w.there().sysctl("ipv4/conf/eth0/arp_notify", "1");
    w.there().sysctl("ipv6/conf/eth0/ndisc_notify", "1");
    w.there().ip("link set eth0 address 02:00:00:00:ff:01");
    connections.iter().for_each(Open::is_unchanged);
    call.reaches(&[&w.remote]);
}

fn node_ports_follow_the_nodes_address(w: &World) {
    let service = w.service("readdressed-node").with_node_ports();
    w.publish(&service, [&w.local, &w.remote]);
    let at = |addresses| w.call(w.outside(), Target(addresses, service.node_port(PORT)));
    let (old, new) = (w.here().addresses(), NODES.host(101));
    for family in Family::BOTH {
        w.here().add_alias(NODES.on_link(new, family));
    }

    for (from, to) in [(old, new), (new, old)] {
        w.lab.apply(&with_internal_ips(w.here().manifest(), to));
        if !w.is_holdfast() {
            w.here().proxy().kill();
            w.here().proxy().start();
        }
        wait_for(&at(to));
        w.settle();
        at(to).reaches(&[&w.local, &w.remote]);
        at(from).is_refused();
    }
}

fn with_internal_ips(mut node: Value, addresses: Addresses) -> Value {
    node["status"]["addresses"] = addresses
        .both()
        .map(|ip| json!({ "type": "InternalIP", "address": ip }))
        .into();
    node
}
