//! `ClientIP` session affinity.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use lb_tests::Protocol::Tcp;
use lb_tests::{Family, Service};
use serde_json::json;

use crate::call::{Call, Path, cluster_ip, node_port};
use crate::table::{Row, row};
use crate::world::World;

pub const ROWS: &[Row] = &[
    row!(every_kind_of_client_sticks_to_one_backend),
    row!(a_client_has_one_backend_across_the_frontends_of_a_port),
    row!(different_clients_stick_to_different_backends),
    row!(affinity_is_switched_on_and_off_on_a_live_service),
    row!(affinity_outlasts_new_endpoints_but_not_its_own),
    row!(affinity_ends_after_its_timeout),
];

fn sticky(service: Service) -> Service {
    service.spec(json!({ "sessionAffinity": "ClientIP" }))
}

/// The one backend that all requests on a path reach.
#[track_caller]
fn favourite(path: Path) -> String {
    let mut servers: BTreeSet<_> = (0..16)
        .map(|_| path.must(path.dial().ask()).server)
        .collect();
    assert!(servers.len() == 1, "{path} reached {servers:?}");
    servers.pop_first().unwrap()
}

#[track_caller]
fn favourites(call: &Call) -> Vec<String> {
    call.paths().into_iter().map(favourite).collect()
}

fn every_kind_of_client_sticks_to_one_backend(w: &World) {
    let service = sticky(w.service("sticky").with_node_ports());
    w.publish(&service, [&w.local, &w.remote, &w.far]);
    for client in w.clients() {
        favourites(&w.call(client, cluster_ip(&service)));
        favourites(&w.call(client, node_port(w.here(), &service)));
    }
}

fn a_client_has_one_backend_across_the_frontends_of_a_port(w: &World) {
    let service = sticky(w.service("sticky-frontends").with_node_ports());
    w.publish(&service, [&w.local, &w.local2, &w.remote, &w.far]);
    for client in [&w.client, w.outside()] {
        let by_cluster_ip = favourites(&w.call(client, cluster_ip(&service)));
        assert_eq!(
            favourites(&w.call(client, node_port(w.here(), &service))),
            by_cluster_ip
        );
    }
}

fn different_clients_stick_to_different_backends(w: &World) {
    let service = sticky(w.service("sticky-crowd").with_node_ports());
    w.publish(
        &service,
        [&w.local, &w.local2, &w.remote, &w.remote2, &w.far],
    );
    for family in Family::BOTH {
        let call = w
            .call(w.outside(), node_port(w.here(), &service))
            .over(Tcp)
            .only(family);
        let first = favourites(&call);
        let spread = (0..16).any(|_| favourites(&call.clone().from(w.outside_alias())) != first);
        assert!(spread, "17 clients all reached {first:?}");
    }
}

fn affinity_is_switched_on_and_off_on_a_live_service(w: &World) {
    let service = w.service("switched");
    let call = w.call(&w.client, cluster_ip(&service));
    w.publish(&service, [&w.local, &w.remote]);
    w.publish(&sticky(service.clone()), [&w.local, &w.remote]);
    favourites(&call);

    w.publish(&service, [&w.local, &w.remote]);
    call.reaches(&[&w.local, &w.remote]);
}

fn affinity_outlasts_new_endpoints_but_not_its_own(w: &World) {
    let service = sticky(w.service("sticky-changes"));
    let call = w.call(&w.client, cluster_ip(&service));
    w.publish(&service, [&w.remote]);
    call.reaches(&[&w.remote]);

    w.publish(&service, [&w.local, &w.local2, &w.remote, &w.far]);
    call.reaches(&[&w.remote]);

    w.publish(&service, [&w.local, &w.far]);
    assert!(!favourites(&call).contains(&"remote".to_owned()));
}

fn affinity_ends_after_its_timeout(w: &World) {
    let one_second = json!({ "sessionAffinityConfig": { "clientIP": { "timeoutSeconds": 1 } } });
    let service = sticky(w.service("forgetful")).spec(one_second);
    w.publish(
        &service,
        [&w.local, &w.local2, &w.remote, &w.remote2, &w.far],
    );

    let ask = |path: Path| path.must(path.dial().ask()).server;
    let paths = w.call(&w.client, cluster_ip(&service)).paths();
    let mut unmoved: Vec<_> = paths.into_iter().map(|path| (path, ask(path))).collect();
    // A fresh choice is the old one a fifth of the time.
    for _ in 0..12 {
        // Each request renews the affinity, so the only way to wait is to keep quiet.
        thread::sleep(Duration::from_millis(1500));
        unmoved.retain(|(path, first)| ask(*path) == *first);
        if unmoved.is_empty() {
            return;
        }
    }
    panic!("{} never left {}", unmoved[0].0, unmoved[0].1);
}
