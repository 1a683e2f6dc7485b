//! A netfilter NetworkPolicy sees the real client and the chosen backend, on every path.
//!
//! Each Service here has one backend, so that health checks have no other to prefer.

use lb_tests::{Addresses, Node, Pod};
use serde_json::json;

use crate::call::{cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::{TARGET_PORT, World};

pub const ROWS: &[Row] = &[
    row!(an_ingress_policy_tells_pods_apart_behind_a_cluster_ip),
    row!(an_ingress_policy_tells_outsiders_apart_under_external_local),
    row!(an_ingress_policy_sees_an_outsider_before_it_is_masqueraded),
    row!(an_ingress_policy_on_another_node_sees_the_forwarding_node),
    row!(an_egress_policy_sees_the_chosen_backend),
];

/// Lets a pod be called only by `peers`.
fn admit_only(node: &Node, pod: &Pod, peers: &[Addresses]) {
    install(node, pod, "daddr", "saddr", peers);
}

/// Lets a pod call only `peers`.
fn confine_to(node: &Node, pod: &Pod, peers: &[Addresses]) {
    install(node, pod, "saddr", "daddr", peers);
}

/// The rules of a policy engine: on the forward hook, by address and port, with replies let through.
fn install(node: &Node, pod: &Pod, own: &str, other: &str, peers: &[Addresses]) {
    let Addresses { v4, v6 } = pod.addresses();
    let allow = |peer: &Addresses| {
        format!(
            "ip {other} {} th dport {TARGET_PORT} accept
             ip6 {other} {} th dport {TARGET_PORT} accept\n",
            peer.v4, peer.v6
        )
    };
    node.nft(&format!(
        "table inet {name} {{
            chain peers {{
                {allowed}
                drop
            }}
            chain forward {{
                type filter hook forward priority filter + 1
                ct state established,related accept
                meta l4proto ipv6-icmp accept
                ip {own} {v4} jump peers
                ip6 {own} {v6} jump peers
            }}
        }}",
        name = pod.name(),
        allowed = peers.iter().map(allow).collect::<String>(),
    ));
}

fn an_ingress_policy_tells_pods_apart_behind_a_cluster_ip(w: &World) {
    for node in [w.here(), w.there()] {
        let (service, guarded) = (w.service("ingress-policy"), w.pod(node, "guarded"));
        admit_only(node, &guarded, &[w.client.addresses()]);
        w.publish(&service, [&guarded]);
        w.call(&w.client, cluster_ip(&service)).reaches(&[&guarded]);
        w.call(&w.local, cluster_ip(&service)).is_dropped();
    }
}

fn an_ingress_policy_tells_outsiders_apart_under_external_local(w: &World) {
    ingress_policy_tells_outsiders_apart(w, "Local");
}

fn an_ingress_policy_sees_an_outsider_before_it_is_masqueraded(w: &World) {
    ingress_policy_tells_outsiders_apart(w, "Cluster");
}

fn ingress_policy_tells_outsiders_apart(w: &World, policy: &str) {
    let (service, balanced) = w.load_balancer("outside-policy");
    let (guarded, admitted) = (w.pod(w.here(), "guarded"), w.outside_alias());
    admit_only(w.here(), &guarded, &[admitted]);
    let service = service.spec(json!({ "externalTrafficPolicy": policy }));
    w.publish(&service, [&guarded]);
    for target in [node_port(w.here(), &service), virtual_ip(balanced)] {
        w.call(w.outside(), target)
            .from(admitted)
            .reaches(&[&guarded]);
        w.call(w.outside(), target).is_dropped();
    }
}

fn an_ingress_policy_on_another_node_sees_the_forwarding_node(w: &World) {
    let (service, guarded) = (
        w.service("remote-policy").with_node_ports(),
        w.pod(w.there(), "guarded"),
    );
    admit_only(w.there(), &guarded, &w.here().source_addresses());
    w.publish(&service, [&guarded]);
    w.call(w.outside(), node_port(w.here(), &service))
        .reaches(&[&guarded]);
    w.call(w.here(), cluster_ip(&service)).reaches(&[&guarded]);
    w.call(w.outside(), node_port(w.lab.node(0), &service))
        .is_dropped();
    w.call(w.lab.node(0), cluster_ip(&service)).is_dropped();
}

fn an_egress_policy_sees_the_chosen_backend(w: &World) {
    let confined = w.pod(w.here(), "confined");
    confine_to(
        w.here(),
        &confined,
        &[w.local.addresses(), w.remote.addresses()],
    );
    // The backends that it may not call are its own, so that no other row meets what health
    // checks make of them.
    let forbidden = [w.here(), w.there()].map(|node| w.pod(node, "forbidden"));
    let cases = [
        (&w.local, true),
        (&w.remote, true),
        (&forbidden[0], false),
        (&forbidden[1], false),
    ];
    let cases = cases.map(|(backend, allowed)| {
        let service = w.service("egress-policy").with_node_ports();
        w.apply(&service, [backend]);
        (service, backend, allowed)
    });
    w.settle();

    for (service, backend, allowed) in cases {
        for target in [cluster_ip(&service), node_port(w.here(), &service)] {
            let call = w.call(&confined, target);
            if allowed {
                call.reaches(&[backend]);
            } else {
                call.is_dropped();
            }
        }
    }
}
