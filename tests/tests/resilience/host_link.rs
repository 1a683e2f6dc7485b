//! The link, rules and routes by which the node's own sockets reach ClusterIPs.

use std::time::Duration;

use lb_tests::Protocol::Tcp;
use lb_tests::{Failure, Family, SETTLE, eventually};
use serde_json::Value;

use crate::world::{PORT, World, from_files};

impl World {
    fn is_routed_to_host_link(&self) -> bool {
        self.web.cluster_ips().both().iter().all(|address| {
            let route = self.here().run(&format!("ip route get {address} || true"));
            route.contains("holdfast0")
        })
    }

    fn node_sockets(&self) -> Value {
        self.here().agent().json::<Value>("status")["nodeSockets"].take()
    }

    fn assert_node_is_served(&self) {
        for family in Family::BOTH {
            (self.here().ask(Tcp, self.web.cluster_ip(family, PORT))).unwrap();
        }
    }
}

#[test]
fn whatever_is_done_to_the_host_link_is_repaired_and_its_connections_go_on() {
    let w = World::start(from_files(), &[]);
    w.here().agent().wait_for_routes(w.web.cluster_ips());
    let connections = Family::BOTH.map(|family| {
        let dial = w.here().dial(Tcp, w.web.cluster_ip(family, PORT));
        dial.timeout(SETTLE).connect().unwrap()
    });
    for damage in [
        "ip rule del table 18502; ip -6 rule del table 18502",
        "ip route add blackhole default table 9; ip rule add to 10.96.0.0/16 table 9",
        "ip route flush table 18502; ip -6 route flush table 18502",
        "ip link set holdfast0 down",
        "ip link set holdfast1 down",
        "ip link set holdfast0 down; ip link set holdfast0 up",
        "ip link del holdfast0",
    ] {
        w.here().run(damage);
        eventually(&format!("`{damage}` is undone"), SETTLE, || {
            w.is_routed_to_host_link()
        });
        for connection in &connections {
            assert!(connection.ask().is_ok(), "after `{damage}`");
        }
        w.assert_node_is_served();
    }
}

#[test]
fn switching_it_off_keeps_open_connections_and_leaves_new_ones_to_the_socket_hooks() {
    let w = World::start(from_files(), &[]);
    w.here().agent().wait_for_routes(w.web.cluster_ips());
    let traffic = w.traffic();
    w.restart_agent(&["--node-packet-nat=off"]);
    eventually("status gives the reason", SETTLE, || {
        let sockets = w.node_sockets();
        sockets["perPacket"] == 0 && sockets["reason"] == "--node-packet-nat is off"
    });
    traffic.finish();

    w.here().proxy().stop();
    w.here().agent().cleanup();
    w.start_agent(&["--node-packet-nat=off"]);
    w.assert_node_is_served();
    assert!(!w.here().run("ip link; ip rule").contains("holdfast"));
}

#[test]
fn a_node_that_stops_forwarding_goes_back_to_the_socket_hooks() {
    let w = World::start(from_files(), &[]);
    w.here().agent().wait_for_routes(w.web.cluster_ips());
    w.here().sysctl("ipv4/ip_forward", "0");
    eventually("IPv4 is left to the hooks", SETTLE, || {
        w.node_sockets()["byHooks"] == 1
    });
    w.assert_node_is_served();
}

#[test]
fn a_cluster_ip_refuses_for_just_as_long_as_its_service_exists_while_interfaces_wait() {
    let w = World::start(from_files(), &[]);
    let other = w.lab.service("other").port(Tcp, PORT, PORT);
    let closed_port = w.client.dial(Tcp, other.cluster_ip(Family::V4, PORT + 1));
    let comes_to_fail_with = |failure: Failure| {
        eventually(&format!("a call fails with {failure:?}"), SETTLE, || {
            closed_port.timeout(Duration::from_millis(200)).ask() == Err(failure.clone())
        });
    };
    w.here().proxy().with_stalled_thread("interfaces", || {
        w.lab.apply(&other);
        comes_to_fail_with(Failure::Refused);
        w.lab.delete(&other);
        comes_to_fail_with(Failure::TimedOut);
    });
}
