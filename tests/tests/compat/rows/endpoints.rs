//! Which endpoints serve: conditions and topology hints.

use serde_json::json;

use super::NOBODY;
use crate::call::{cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::World;

pub const ROWS: &[Row] = &[
    row!(only_ready_endpoints_serve_while_there_are_any),
    row!(unset_conditions_mean_ready_and_serving),
    row!(draining_endpoints_serve_when_none_is_ready),
    row!(with_no_endpoints_every_client_is_refused),
    row!(a_service_is_refused_while_no_endpoint_serves),
    row!(zone_hints_keep_traffic_in_the_zone_they_name),
    row!(hints_are_ignored_unless_every_ready_endpoint_has_one),
    row!(hints_are_ignored_unless_one_names_this_node_or_zone),
    row!(node_hints_come_before_zone_hints),
    row!(hints_never_filter_a_local_policy),
];

fn only_ready_endpoints_serve_while_there_are_any(w: &World) {
    let service = w.service("ready");
    w.publish(
        &service,
        [
            w.local.endpoint().not_ready(),
            w.local2.endpoint().draining(),
            w.remote.endpoint(),
        ],
    );
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.remote]);
}

fn unset_conditions_mean_ready_and_serving(w: &World) {
    let (ready, serving) = (w.service("unset-ready"), w.service("unset-serving"));
    w.apply(
        &ready,
        [
            w.local.endpoint().patch(json!({ "conditions": null })),
            w.remote.endpoint(),
        ],
    );
    w.publish(
        &serving,
        [w.remote
            .endpoint()
            .draining()
            .patch(json!({ "conditions": { "serving": null } }))],
    );
    w.call(&w.client, cluster_ip(&ready))
        .reaches(&[&w.local, &w.remote]);
    w.call(&w.client, cluster_ip(&serving))
        .reaches(&[&w.remote]);
}

fn draining_endpoints_serve_when_none_is_ready(w: &World) {
    let service = w.service("draining");
    let stopped = w.local2.endpoint().draining().not_ready();
    let starting = w
        .far
        .endpoint()
        .patch(json!({ "conditions": { "ready": false } }));
    w.publish(
        &service,
        [
            w.local.endpoint().draining(),
            w.remote.endpoint().draining(),
            stopped,
            starting,
        ],
    );
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.local, &w.remote]);
}

fn with_no_endpoints_every_client_is_refused(w: &World) {
    let (service, balanced) = w.load_balancer("empty");
    let external = w.here().virtual_ips();
    let service = service.external_ips(external);
    w.publish(&service, NOBODY);
    for client in w.clients() {
        w.call(client, cluster_ip(&service)).is_refused();
        w.call(client, node_port(w.here(), &service)).is_refused();
        w.call(client, virtual_ip(balanced)).is_refused();
        w.call(client, virtual_ip(external)).is_refused();
    }
}

fn a_service_is_refused_while_no_endpoint_serves(w: &World) {
    let service = w.service("unready");
    let call = w.call(&w.client, cluster_ip(&service));
    w.lab.apply(&service);
    w.settle();
    call.is_refused();

    w.publish(&service, [&w.remote]);
    call.reaches(&[&w.remote]);

    w.publish(&service, [w.remote.endpoint().not_ready()]);
    call.is_refused();
}

fn zone_hints_keep_traffic_in_the_zone_they_name(w: &World) {
    let service = w.service("zones").with_node_ports();
    let endpoints = [
        w.local.endpoint().for_zone_of(w.there()),
        w.remote.endpoint().for_zone_of(w.here()),
        w.far.endpoint().for_zone_of(w.here()),
        w.local2.endpoint().not_ready(),
    ];
    w.publish(&service, endpoints);
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.remote, &w.far]);
    w.call(w.outside(), node_port(w.here(), &service))
        .reaches(&[&w.remote, &w.far]);
    w.call(w.there(), cluster_ip(&service)).reaches(&[&w.local]);
}

fn hints_are_ignored_unless_every_ready_endpoint_has_one(w: &World) {
    let service = w.service("some-hints");
    w.publish(
        &service,
        [
            w.local.endpoint().for_zone_of(w.here()).for_node(w.here()),
            w.remote.endpoint(),
        ],
    );
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.local, &w.remote]);
}

fn hints_are_ignored_unless_one_names_this_node_or_zone(w: &World) {
    let service = w.service("foreign-hints");
    let endpoints =
        [&w.local, &w.remote].map(|pod| pod.endpoint().for_zone_of(w.there()).for_node(w.there()));
    w.publish(&service, endpoints);
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.local, &w.remote]);
}

fn node_hints_come_before_zone_hints(w: &World) {
    let service = w.service("node-hints");
    let call = w.call(&w.client, cluster_ip(&service));
    let endpoints = |local_is_for| {
        [
            w.local
                .endpoint()
                .for_zone_of(w.here())
                .for_node(local_is_for),
            w.remote
                .endpoint()
                .for_zone_of(w.here())
                .for_node(w.there()),
            w.far.endpoint().for_zone_of(w.there()).for_node(w.there()),
        ]
    };
    w.publish(&service, endpoints(w.here()));
    call.reaches(&[&w.local]);

    w.publish(&service, endpoints(w.there()));
    call.reaches(&[&w.local, &w.remote]);
}

fn hints_never_filter_a_local_policy(w: &World) {
    let service = w
        .service("local-hints")
        .spec(json!({ "internalTrafficPolicy": "Local" }));
    w.publish(
        &service,
        [
            w.local.endpoint().for_zone_of(w.here()),
            w.local2.endpoint().for_zone_of(w.there()),
        ],
    );
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.local, &w.local2]);
}
