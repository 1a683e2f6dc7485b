//! Applications never notice that they are probed.

use std::thread;
use std::time::Duration;

use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Family, Proxy};
use serde_json::json;

use crate::world::{Backend, EVICTIONS, Kind, PATIENT, PROBES, World};

crate::tests![
    a_minute_of_probing_shows_a_server_no_connection_and_no_datagram,
    a_probe_that_would_be_balanced_counts_for_nothing,
];

fn a_minute_of_probing_shows_a_server_no_connection_and_no_datagram() {
    let w = World::new();
    let local = Backend::new(w.here(), "local");
    let host = w.there();
    let host_web = host.serve_as("host", &[Tcp], Kind::Web as u16);
    let host_udp = host.serve_as("host", &[Udp], Kind::PlainUdp as u16);
    for (name, kind) in [("web", Kind::Web), ("udp", Kind::PlainUdp)] {
        let service = w.draft(name, kind).service;
        let endpoints = [
            local.pod.endpoint(),
            w.victim.pod.endpoint(),
            host.endpoint(),
        ];
        w.lab.apply(&service.slices(endpoints));
        w.lab.apply(&service);
    }
    for backend in [&*local.pod, &w.victim.pod, host] {
        w.await_state(backend, Kind::Web, "healthy");
    }

    thread::sleep(Duration::from_secs(60));

    // Six TCP backends, about once a second each.
    assert!(w.here().metric(PROBES) >= 6.0 * 50.0);
    assert_eq!(
        [&local.web, &w.victim.web, &host_web].map(|server| server.accepts()),
        [0; 3]
    );
    assert_eq!(
        [&local.udp, &w.victim.udp, &host_udp].map(|server| server.datagrams()),
        [0; 3]
    );
    assert_eq!(w.here().metric(EVICTIONS), 0.0);
}

/// The backends' own addresses are the Service's external IPs, on this node and on theirs.
fn a_probe_that_would_be_balanced_counts_for_nothing() {
    const PORT: u16 = Kind::Web as u16;
    let w = World::new();
    let (living, dying) = (w.lab.node(0), w.there());
    let mut web = w.draft("on-the-nodes", Kind::Web);
    let addresses = [living, dying].map(|node| node.addresses().both());
    web.service = web
        .service
        .spec(json!({ "externalIPs": addresses.as_flattened() }));
    let servers = [living, dying].map(|node| node.serve_as(node.name(), &[Tcp], PORT));
    w.lab
        .apply(&web.service.slices([living.endpoint(), dying.endpoint()]));
    w.lab.apply(&web.service);
    for node in [living, dying] {
        node.start_proxy(Proxy::holdfast());
        node.wait_for_proxy();
    }
    servers[1].stop();

    // As under kube-proxy, the backend's node balances each connection again, so some are refused.
    let _load = web.load(&w.client, PATIENT);
    w.await_metric(&format!("{PROBES}{{outcome=\"inconclusive\"}}"), 12.0);
    for node in w.lab.nodes() {
        for backend in node.agent().backends() {
            let is_living = Family::BOTH
                .map(|family| living.address(family))
                .contains(&backend.address);
            assert_ne!(
                backend.state,
                if is_living { "evicted" } else { "healthy" },
                "{backend:?}"
            );
        }
    }
}
