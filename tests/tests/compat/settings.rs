//! Settings of kube-proxy and of the node that Holdfast honours too.

use lb_tests::{Family, Lab, Proxy, SETTLE, Source, eventually};
use serde_json::json;

use crate::call::cluster_ip;
use crate::world::World;

lb_tests::tests![
    masquerade_all_hides_a_pods_address_as_under_kube_proxy,
    with_node_ports_on_every_address_so_are_health_checks,
    a_node_that_does_not_forward_is_unready_once_a_service_needs_it,
    conntrack_keeps_connections_as_long_as_under_kube_proxy,
    our_clsact_filters_run_before_one_that_is_added_later,
    clsact_leaves_a_mirror_in_an_ingress_qdisc_as_it_is,
    with_clsact_an_agent_starts_after_a_pod_has_gone,
];

fn masquerade_all_hides_a_pods_address_as_under_kube_proxy() {
    const FLAG: &[&str] = &["--masquerade-all"];
    for proxy in [
        Proxy::KubeProxy("nftables", FLAG),
        Proxy::holdfast_with(FLAG),
    ] {
        let w = World::start(Lab::builder().proxy(proxy));
        let service = w.service("masqueraded");
        w.publish(&service, [&w.local, &w.remote]);
        let call = w.call(&w.client, cluster_ip(&service));
        call.reaches(&[&w.local, &w.remote])
            .masqueraded_by(w.here());
    }
}

fn with_node_ports_on_every_address_so_are_health_checks() {
    const FLAG: &[&str] = &["--nodeport-addresses=0.0.0.0/0,::/0"];
    for proxy in [
        Proxy::KubeProxy("nftables", FLAG),
        Proxy::holdfast_with(FLAG),
    ] {
        let w = World::start(Lab::builder().proxy(proxy));
        let (service, _) = w.load_balancer("checked");
        let service = service.spec(json!({ "externalTrafficPolicy": "Local" }));
        w.publish(&service, [&w.local]);
        let routed = w.here().virtual_ips().v4;
        w.here().ip(&format!("route add local {routed} dev eth0"));
        let response = w
            .outside()
            .get((routed, service.health_check_port()).into(), "/");
        assert_eq!(response.unwrap().status, 200);
    }
}

fn a_node_that_does_not_forward_is_unready_once_a_service_needs_it() {
    let w = World::start(Lab::builder().source(Source::Files));
    let health = || {
        w.outside()
            .get(w.here().port(Family::V4, 10256), "/healthz")
            .unwrap()
            .status
    };
    w.here().sysctl("ipv4/ip_forward", "0");
    w.here().agent().wait_for_problem(&["net.ipv4.ip_forward"]);
    assert_eq!(health(), 200);

    w.apply(&w.service("exposed").with_node_ports(), [&w.local]);
    eventually("/healthz fails", SETTLE, || health() == 503);
    w.here().sysctl("ipv4/ip_forward", "1");
    eventually("/healthz passes", SETTLE, || health() == 200);
}

fn conntrack_keeps_connections_as_long_as_under_kube_proxy() {
    let lab = Lab::builder().nodes(1).source(Source::Files).start();
    let read = |state| {
        lab.node(0).run(&format!(
            "cat /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_{state}"
        ))
    };
    assert_eq!(
        ["established", "close_wait"].map(read),
        ["86400\n", "3600\n"]
    );
}

fn our_clsact_filters_run_before_one_that_is_added_later() {
    let builder = Lab::builder().source(Source::Files);
    let w = World::start(builder.proxy(Proxy::holdfast_with(&["--tc-attach=clsact"])));
    let service = w.service("overtaken");
    w.publish(&service, [&w.remote]);
    // A classic program that returns 0, which is TC_ACT_OK and ends the chain of filters.
    for side in ["ingress", "egress"] {
        let device = w.client.device();
        w.here().run(&format!(
            "tc filter add dev {device} {side} priority 1 protocol all bpf da bytecode '1,6 0 0 0'"
        ));
    }
    w.call(&w.client, cluster_ip(&service))
        .comes_to_reach("remote");
}

fn clsact_leaves_a_mirror_in_an_ingress_qdisc_as_it_is() {
    let lab = Lab::builder().nodes(1).source(Source::Files);
    let lab = lab.proxy(Proxy::None).start();
    let (node, pod) = (lab.node(0), lab.node(0).pod("mirrored"));
    let device = pod.device();
    node.run(&format!(
        "tc qdisc add dev {device} ingress &&
         tc filter add dev {device} parent ffff: protocol all u32 match u8 0 0 action mirred egress mirror dev lo"
    ));
    node.start_proxy(Proxy::holdfast_with(&["--tc-attach=clsact"]));
    node.wait_for_proxy();
    node.agent().wait_for_problem(&[&device, "ingress qdisc"]);
    let filters = node.run(&format!("tc filter show dev {device} parent ffff:"));
    assert!(filters.contains("Egress Mirror"), "{filters}");
}

fn with_clsact_an_agent_starts_after_a_pod_has_gone() {
    let agent = Proxy::holdfast_with(&["--tc-attach=clsact"]);
    let lab = Lab::builder().nodes(1).source(Source::Files);
    let lab = lab.proxy(agent.clone()).start();
    let node = lab.node(0);
    let [early, late] = ["early", "late"].map(|name| node.pod(name));
    let [is_early_marked, is_late_marked] = [&early, &late].map(|pod| {
        let mark = (node.agent().bpffs()).join(format!("clsact_filters_{}", pod.ifindex()));
        assert!(mark.exists());
        move || mark.exists()
    });

    node.delete_pod(&early);
    eventually("its link is forgotten", SETTLE, || !is_early_marked());
    node.proxy().stop();
    node.delete_pod(&late);
    node.start_proxy(agent);
    node.wait_for_proxy();
    assert!(!is_late_marked());
}
