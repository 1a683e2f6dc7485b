//! Applications never notice that they are probed.

use std::thread;
use std::time::Duration;

use lb_tests::Protocol::{Tcp, Udp};

use crate::world::{Backend, EVICTIONS, Kind, PROBES, World};

crate::tests![a_minute_of_probing_shows_a_server_no_connection_and_no_datagram];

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
