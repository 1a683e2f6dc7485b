//! Load-balancer ingress entries and source ranges.

use lb_tests::{Addresses, Family};
use serde_json::{Value, json};

use super::DENIED;
use crate::call::{cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::World;

pub const ROWS: &[Row] = &[
    row!(source_ranges_guard_the_load_balancer_ip_against_everyone).differs(DENIED),
    row!(source_ranges_guard_no_other_frontend),
    row!(source_ranges_can_admit_a_pod_or_the_node_and_can_change),
    row!(source_ranges_of_one_family_leave_the_other_open),
    row!(ingress_entries_that_are_proxies_or_names_are_ignored),
    row!(a_load_balancer_needs_no_node_ports),
    row!(a_load_balancer_ip_can_change),
];

/// Ranges that hold just these addresses, with the spaces that the apiserver lets through.
fn admitting(addresses: Addresses) -> Value {
    let Addresses { v4, v6 } = addresses;
    json!({ "loadBalancerSourceRanges": [format!(" {v4}/32"), format!("{v6}/128 ")] })
}

fn source_ranges_guard_the_load_balancer_ip_against_everyone(w: &World) {
    let (service, balanced) = w.load_balancer("guarded");
    let admitted = w.outside_alias();
    w.publish(&service.spec(admitting(admitted)), [&w.local, &w.remote]);
    let target = virtual_ip(balanced);
    w.call(w.outside(), target)
        .from(admitted)
        .reaches(&[&w.local, &w.remote]);
    w.call(w.outside(), target).is_dropped();
    w.call(&w.client, target).is_dropped();
    w.call(w.here(), target).is_denied();
}

fn source_ranges_guard_no_other_frontend(w: &World) {
    let (service, _) = w.load_balancer("side-doors");
    let external = w.here().virtual_ips();
    let service = service
        .external_ips(external)
        .spec(admitting(w.far.addresses()));
    w.publish(&service, [&w.remote]);
    for target in [
        cluster_ip(&service),
        node_port(w.here(), &service),
        virtual_ip(external),
    ] {
        w.call(w.outside(), target).reaches(&[&w.remote]);
    }
}

fn source_ranges_can_admit_a_pod_or_the_node_and_can_change(w: &World) {
    let (service, balanced) = w.load_balancer("admitting");
    let (pod, node) = (
        w.call(&w.client, virtual_ip(balanced)),
        w.call(w.here(), virtual_ip(balanced)),
    );
    w.publish(
        &service.clone().spec(admitting(w.client.addresses())),
        [&w.remote],
    );
    pod.reaches(&[&w.remote]);

    w.publish(
        &service.clone().spec(admitting(w.here().addresses())),
        [&w.remote],
    );
    node.reaches(&[&w.remote]);
    pod.is_dropped();

    w.publish(&service, [&w.remote]);
    pod.reaches(&[&w.remote]);
}

fn source_ranges_of_one_family_leave_the_other_open(w: &World) {
    let (service, balanced) = w.load_balancer("half-guarded");
    w.publish(
        &service.spec(json!({ "loadBalancerSourceRanges": ["192.0.2.0/24"] })),
        [&w.remote],
    );
    let call = w.call(w.outside(), virtual_ip(balanced));
    call.clone().only(Family::V4).is_dropped();
    call.only(Family::V6).reaches(&[&w.remote]);
}

fn ingress_entries_that_are_proxies_or_names_are_ignored(w: &World) {
    let (service, proxied) = w.load_balancer("proxied");
    let direct = w.here().virtual_ips();
    let ingress = json!([
        { "hostname": "lb.example.com" },
        { "ip": proxied.v4, "ipMode": "Proxy" },
        { "ip": proxied.v6, "ipMode": "Proxy" },
        { "ip": direct.v4 },
        { "ip": direct.v6 },
    ]);
    w.publish(
        &service.patch(json!({ "status": { "loadBalancer": { "ingress": ingress } } })),
        [&w.remote],
    );
    w.call(&w.client, virtual_ip(direct)).reaches(&[&w.remote]);
    w.call(&w.client, virtual_ip(proxied)).is_dropped();
}

fn a_load_balancer_needs_no_node_ports(w: &World) {
    let (service, balanced) = w.load_balancer("no-node-ports");
    let service = service.spec(json!({ "allocateLoadBalancerNodePorts": false }));
    w.publish(&service, [&w.remote]);
    w.call(w.outside(), virtual_ip(balanced))
        .reaches(&[&w.remote]);
    w.call(w.outside(), node_port(w.here(), &service))
        .is_refused();
}

fn a_load_balancer_ip_can_change(w: &World) {
    let (service, old) = w.load_balancer("readdressed");
    let new = w.here().virtual_ips();
    w.publish(&service, [&w.remote]);
    w.publish(&service.load_balancer(new), [&w.remote]);
    w.call(w.outside(), virtual_ip(new)).reaches(&[&w.remote]);
    w.call(w.outside(), virtual_ip(old)).is_dropped();
}
