//! `internalTrafficPolicy` and `externalTrafficPolicy`.

use lb_tests::Service;
use serde_json::json;

use super::NOBODY;
use crate::call::{Target, cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::World;

pub const ROWS: &[Row] = &[
    row!(internal_local_governs_the_cluster_ip_only),
    row!(internal_local_drops_when_the_endpoints_are_elsewhere)
        .differs("a datagram of the node is dropped without EPERM"),
    row!(external_local_keeps_an_outsider_here_and_keeps_its_address),
    row!(external_local_keeps_the_address_for_a_host_network_backend),
    row!(external_local_drops_an_outsider_when_the_endpoints_are_elsewhere),
    row!(external_local_does_not_bind_this_nodes_pods_or_the_node),
    row!(external_local_serves_this_nodes_pods_when_the_endpoints_are_elsewhere),
    row!(a_pod_is_an_outsider_at_another_nodes_node_port).alone(),
    row!(a_local_policy_refuses_when_there_are_no_endpoints_anywhere),
    row!(draining_is_decided_separately_for_local_and_cluster),
    row!(the_external_policy_of_a_live_service_can_change),
];

fn internally_local(w: &World) -> Service {
    w.service("internal-local")
        .with_node_ports()
        .spec(json!({ "internalTrafficPolicy": "Local" }))
}

/// With its NodePort, load-balancer IP and external IP on `here`.
fn externally_local(w: &World) -> (Service, [Target; 3]) {
    let (service, balanced) = w.load_balancer("external-local");
    let external = w.here().virtual_ips();
    let service = service
        .external_ips(external)
        .spec(json!({ "externalTrafficPolicy": "Local" }));
    let targets = [
        node_port(w.here(), &service),
        virtual_ip(balanced),
        virtual_ip(external),
    ];
    (service, targets)
}

fn internal_local_governs_the_cluster_ip_only(w: &World) {
    let service = internally_local(w);
    w.publish(&service, [&w.local, &w.remote]);
    for client in w.clients() {
        w.call(client, cluster_ip(&service)).reaches(&[&w.local]);
        w.call(client, node_port(w.here(), &service))
            .reaches(&[&w.local, &w.remote]);
    }
}

fn internal_local_drops_when_the_endpoints_are_elsewhere(w: &World) {
    let service = internally_local(w);
    w.publish_for_node(&service, [&w.remote]);
    w.call(&w.client, cluster_ip(&service)).is_dropped();
    let own = w.call(w.here(), cluster_ip(&service));
    if w.is_holdfast() {
        own.is_dropped();
    } else {
        own.is_denied();
    }
}

fn external_local_keeps_an_outsider_here_and_keeps_its_address(w: &World) {
    let (service, targets) = externally_local(w);
    w.publish(&service, [&w.local, &w.local2, &w.remote]);
    for target in targets {
        w.call(w.outside(), target)
            .reaches(&[&w.local, &w.local2])
            .keeping_its_address();
    }
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.local, &w.local2, &w.remote]);
}

fn external_local_keeps_the_address_for_a_host_network_backend(w: &World) {
    let (service, targets) = externally_local(w);
    w.publish(&service, [w.here(), w.there()]);
    for target in targets {
        w.call(w.outside(), target)
            .reaches(&[w.here()])
            .keeping_its_address();
    }
}

fn external_local_drops_an_outsider_when_the_endpoints_are_elsewhere(w: &World) {
    let (service, targets) = externally_local(w);
    w.publish(&service, [&w.remote]);
    for target in targets {
        w.call(w.outside(), target).is_dropped();
    }
}

fn external_local_does_not_bind_this_nodes_pods_or_the_node(w: &World) {
    let (service, targets) = externally_local(w);
    w.publish(&service, [&w.local, &w.remote]);
    for target in targets {
        w.call(&w.client, target)
            .reaches(&[&w.local, &w.remote])
            .keeping_its_address();
        w.call(w.here(), target).reaches(&[&w.local, &w.remote]);
    }
}

fn external_local_serves_this_nodes_pods_when_the_endpoints_are_elsewhere(w: &World) {
    let (service, targets) = externally_local(w);
    w.publish(&service, [&w.remote]);
    for target in targets {
        w.call(&w.client, target).reaches(&[&w.remote]);
        w.call(w.here(), target).reaches(&[&w.remote]);
    }
}

fn a_pod_is_an_outsider_at_another_nodes_node_port(w: &World) {
    let (service, _) = externally_local(w);
    w.publish(&service, [&w.remote, &w.far]);
    w.call(&w.client, node_port(w.there(), &service))
        .reaches(&[&w.remote]);
}

fn a_local_policy_refuses_when_there_are_no_endpoints_anywhere(w: &World) {
    let (service, targets) = externally_local(w);
    let service = service.spec(json!({ "internalTrafficPolicy": "Local" }));
    w.publish(&service, NOBODY);
    w.call(&w.client, cluster_ip(&service)).is_refused();
    for target in targets {
        w.call(w.outside(), target).is_refused();
    }
}

fn draining_is_decided_separately_for_local_and_cluster(w: &World) {
    let (service, [target, ..]) = externally_local(w);
    w.publish(
        &service,
        [w.local.endpoint().draining(), w.remote.endpoint()],
    );
    w.call(w.outside(), target).reaches(&[&w.local]);
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.remote]);
}

fn the_external_policy_of_a_live_service_can_change(w: &World) {
    let (local, [target, ..]) = externally_local(w);
    let cluster = local
        .clone()
        .spec(json!({ "externalTrafficPolicy": "Cluster" }));
    let call = w.call(w.outside(), target);
    w.publish(&local, [&w.local, &w.remote]);
    call.reaches(&[&w.local]).keeping_its_address();

    w.publish(&cluster, [&w.local, &w.remote]);
    call.reaches(&[&w.local, &w.remote])
        .masqueraded_by(w.here());
}
