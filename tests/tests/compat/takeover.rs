//! Starting Holdfast on a node that is not as it would like.

use lb_tests::Protocol::Tcp;
use lb_tests::{Lab, Proxy, Xdp};

use crate::call::{Call, Open, cluster_ip, node_port};
use crate::world::World;

lb_tests::tests![
    connections_that_kube_proxy_made_survive,
    tc_serves_an_uplink_that_refuses_xdp,
];

fn connections_that_kube_proxy_made_survive() {
    let w = World::start(
        Lab::builder()
            .proxy(Proxy::Nftables)
            .xdp(Xdp::Native)
            .offload(false),
    );
    let service = w.service("inherited").with_node_ports();
    w.publish(&service, [&w.remote]);
    let targets = [cluster_ip(&service), node_port(w.here(), &service)];
    let calls = w
        .clients()
        .map(|client| targets.map(|target| w.call(client, target).over(Tcp)));
    let inherited: Vec<_> = calls.as_flattened().iter().flat_map(Call::open).collect();

    w.here().proxy().stop();
    w.here().start_proxy(Proxy::holdfast());
    w.here().wait_for_proxy();
    // kube-proxy's rules are still there, and still lead to the old backend.
    w.publish(&service, [&w.far]);

    inherited.iter().for_each(Open::is_unchanged);
    for call in calls.as_flattened() {
        call.reaches(&[&w.far]);
    }
}

fn tc_serves_an_uplink_that_refuses_xdp() {
    let w = World::start(
        Lab::builder()
            .proxy(Proxy::None)
            .xdp(Xdp::Native)
            .offload(false),
    );
    // A veth refuses native XDP if its peer may send frames larger than a page.
    w.lab
        .router()
        .ip(&format!("link set dev {} mtu 9000", w.here().name()));
    for node in w.lab.nodes() {
        node.start_proxy(Proxy::holdfast());
        node.wait_for_proxy();
    }

    let service = w.service("jumbo").with_node_ports();
    w.publish(&service, [&w.remote]);
    w.call(w.outside(), node_port(w.here(), &service))
        .reaches(&[&w.remote]);

    assert_eq!(
        w.here().metric(r#"holdfast_packets_total{path="xdp"}"#),
        0.0
    );
    let log = w.here().proxy().log();
    assert!(
        log.lines()
            .any(|line| line.contains("WARN") && line.contains("XDP") && line.contains("eth0"))
    );
}
