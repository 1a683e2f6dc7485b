//! What eviction never does.

use lb_tests::{Family, SETTLE, eventually};
use serde_json::json;

use crate::world::{
    Backend, HASTY, Kind, PATIENT, World, assert_served_by, bar_connections, finish, lift, next,
};

crate::tests![
    established_connections_outlive_an_eviction,
    with_every_backend_evicted_all_are_used,
    an_internal_local_policy_is_never_crossed,
    an_external_local_policy_is_never_crossed_and_its_health_port_fails,
    what_the_source_removed_is_neither_kept_nor_added,
];

const REFUSE: &str = "reject with tcp reset";

fn established_connections_outlive_an_eviction() {
    let w = World::new();
    let web = w.expose(Kind::Web);
    let connections = w.connections(&web, "victim");

    bar_connections(&w.victim.pod, REFUSE);
    w.await_programmed(&web, &[&w.survivor.pod]);
    for connection in &connections {
        assert_eq!(connection.ask().unwrap().server, "victim");
        assert_eq!(connection.echo(100_000), Ok(()));
    }
}

/// Both backends turn away the node, and so its probes, but not the client.
fn with_every_backend_evicted_all_are_used() {
    let w = World::new();
    let web = w.expose(Kind::Web);
    let node = w.here().addresses();
    for pod in w.both() {
        bar_connections(pod, &format!("ip saddr {} {REFUSE}", node.v4));
        bar_connections(pod, &format!("ip6 saddr {} {REFUSE}", node.v6));
    }
    for pod in w.both() {
        w.await_state(pod, Kind::Web, "evicted");
    }

    assert_eq!(w.programmed(&web, &w.both()), Ok(()));
    assert!(w.here().metric("holdfast_fail_open_frontends") >= 2.0);
    // The agent would take back the first backend to answer, and leave the other out.
    w.here().proxy().pause();
    let load = web.load(&w.client, PATIENT);
    assert_served_by(&next(&load, 30), &["survivor", "victim"]);
    w.here().proxy().resume();
    let later = finish(load);
    assert!(later.failures().is_empty(), "{:?}", later.failures());
}

fn an_internal_local_policy_is_never_crossed() {
    let w = World::new();
    let local = Backend::new(w.here(), "local");
    let web = w.draft("web", Kind::Web);
    let web = web.map(|service| service.spec(json!({ "internalTrafficPolicy": "Local" })));
    w.lab
        .apply(&web.service.slices([&local.pod, &w.survivor.pod]));
    w.lab.apply(&web.service);
    w.await_state(&local.pod, Kind::Web, "healthy");

    local.kill();
    w.await_state(&local.pod, Kind::Web, "evicted");
    assert_eq!(w.programmed(&web, &[&local.pod]), Ok(()));
    assert!(finish(web.load(&w.client, HASTY)).servers().is_empty());
    assert_eq!(w.survivor.web.accepts(), 0);
}

fn an_external_local_policy_is_never_crossed_and_its_health_port_fails() {
    let w = World::new();
    let mut local = Backend::new(w.here(), "local");
    let web = w.draft("web", Kind::Web).map(|service| {
        let service = service.load_balancer(w.here().virtual_ips());
        service.spec(json!({ "externalTrafficPolicy": "Local" }))
    });
    w.publish(&web, &[&local.pod, &w.survivor.pod]);
    w.await_state(&local.pod, Kind::Web, "healthy");
    let await_status = |status| {
        for family in Family::BOTH {
            let port = w.here().port(family, web.service.health_check_port());
            eventually(&format!("the health port says {status}"), SETTLE, || {
                let response = w.lab.outside().get(port, "/healthz");
                response.is_ok_and(|response| response.status == status)
            });
        }
    };
    await_status(200);

    local.kill();
    await_status(503);
    let node_ports = Family::BOTH.map(|family| web.node_port(w.here(), family));
    assert!(
        finish(web.load_at(w.lab.outside(), node_ports, HASTY))
            .servers()
            .is_empty()
    );
    assert_eq!(w.survivor.web.accepts(), 0);

    local.restart();
    await_status(200);
}

fn what_the_source_removed_is_neither_kept_nor_added() {
    let w = World::new();
    let web = w.expose(Kind::Web);
    // It keeps health interested in both backends throughout.
    let twin = w.draft("twin", Kind::Web);
    w.publish(&twin, &w.both());
    bar_connections(&w.victim.pod, REFUSE);
    w.await_programmed(&web, &[&w.survivor.pod]);

    // The one healthy backend goes, although only an evicted one is left.
    w.publish(&web, &[&w.victim.pod]);
    let not_ready = w.survivor.pod.endpoint().not_ready();
    w.lab.apply(&web.service.slices([not_ready]));
    w.await_programmed(&web, &[]);

    lift(&w.victim.pod);
    w.await_programmed(&twin, &w.both());
    assert_eq!(w.programmed(&web, &[]), Ok(()));
}
