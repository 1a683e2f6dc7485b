//! Where probes mislead or say nothing.

use std::thread;
use std::time::Duration;

use lb_tests::Protocol::Udp;
use lb_tests::{Endpoint, Family, Load, SETTLE, eventually};
use serde_json::{Value, json};

use crate::world::{
    Backend, EVICTIONS, HASTY, Kind, World, assert_served_by, bar_connections, filter, finish,
    reach, seen,
};

crate::tests![
    a_backend_that_rests_after_flapping_serves_when_the_other_goes_silent,
    a_udp_stream_speaks_for_a_node_behind_a_new_firewall,
    a_node_that_cannot_be_probed_is_named_and_clients_find_its_death,
    the_cap_does_not_keep_silent_backends_on_no_node,
    a_starved_agent_finds_a_dead_node,
    an_overloaded_local_backend_keeps_the_health_check_port_up,
];

const DROP_KUBELET: &str = "tcp dport 10250 counter name seen drop";

fn a_udp_stream_speaks_for_a_node_behind_a_new_firewall() {
    let w = World::new();
    let udp = w.expose(Kind::PlainUdp);
    let streams =
        Family::BOTH.map(|family| reach(&w.client, Udp, udp.cluster_ip(family), "victim"));
    let load = Load::start(Duration::from_millis(10), move |n| {
        streams[n % 2].send(b"x").map(|()| String::new())
    });
    // By then the streams are on the fast path.
    eventually("the streams are established", SETTLE, || {
        !w.here().agent().dump("lb_flows4").is_empty()
    });

    filter(w.there(), "input", DROP_KUBELET);
    eventually("the node's probes are given up on", SETTLE, || {
        w.here().metric("holdfast_unprobeable_nodes") == 1.0
    });
    assert!(seen(w.there()) >= 3 && load.stop().failures().is_empty());
    assert_eq!(w.here().metric(EVICTIONS), 0.0);
}

fn a_node_that_cannot_be_probed_is_named_and_clients_find_its_death() {
    let w = World::new();
    filter(w.there(), "input", DROP_KUBELET);
    let udp = w.draft("plainudp", Kind::PlainUdp);
    w.publish(&udp, &w.both());
    let load = udp.load(&w.client, HASTY);
    eventually("status names it", SETTLE, || {
        w.here().agent().json::<Value>("status")["unprobeableNodes"] == json!(["worker-1"])
    });
    w.here().agent().wait_for_nodes(1);
    for command in [&["status"][..], &["explain", "default/plainudp"]] {
        let text = w.here().agent().try_run(command).unwrap();
        assert!(text.contains("cannot be probed"), "{text}");
    }

    w.there().cut();
    w.await_programmed(&udp, &[&w.survivor.pod]);
    assert_served_by(&finish(load), &["survivor"]);
}

fn a_backend_that_rests_after_flapping_serves_when_the_other_goes_silent() {
    let mut w = World::new();
    let web = w.expose(Kind::Web);
    for round in 1..=5 {
        w.victim.kill();
        w.await_state(&w.victim.pod, Kind::Web, "evicted");
        w.victim.restart();
        if round < 5 {
            w.await_state(&w.victim.pod, Kind::Web, "healthy");
        }
    }
    bar_connections(&w.survivor.pod, "drop");
    w.await_programmed(&web, &[&w.victim.pod]);
    // It serves although its rest of 15 s is not over.
    w.await_state(&w.victim.pod, Kind::Web, "evicted");
    assert_served_by(&finish(web.load(&w.client, HASTY)), &["victim"]);
}

fn the_cap_does_not_keep_silent_backends_on_no_node() {
    let w = World::new();
    let third = Backend::new(w.there(), "third");
    let pods = [&w.survivor.pod, &w.victim.pod, &third.pod];
    let web = w.draft("web", Kind::Web);
    w.lab.apply(
        &web.service
            .slices(pods.map(|pod| Endpoint::at(pod.addresses()))),
    );
    w.lab.apply(&web.service);
    pods.iter()
        .for_each(|pod| w.await_state(pod, Kind::Web, "healthy"));
    pods[1..]
        .iter()
        .for_each(|pod| filter(pod, "input", "meta l4proto tcp drop"));
    w.await_programmed(&web, &pods[..1]);
}

fn a_starved_agent_finds_a_dead_node() {
    let w = World::new();
    let web = w.expose(Kind::Web);
    let _starving = w.here().starve_proxy();
    w.there().cut();
    w.await_programmed(&web, &[&w.survivor.pod]);
}

fn an_overloaded_local_backend_keeps_the_health_check_port_up() {
    let w = World::new();
    let local = Backend::new(w.here(), "local");
    let web = w.draft("web", Kind::Web).map(|service| {
        let service = service.load_balancer(w.here().virtual_ips());
        service.spec(json!({ "externalTrafficPolicy": "Local" }))
    });
    w.publish(&web, &[&local.pod, &w.survivor.pod]);
    w.await_state(&local.pod, Kind::Web, "healthy");
    local.kill();
    let _queues = Family::BOTH.map(|family| crate::strain::full_queue(&local.pod, family));
    eventually("it is evicted for time-outs", SETTLE, || {
        let backends = w.here().agent().backends();
        backends
            .iter()
            .filter(|backend| backend.reason.as_deref() == Some("timed_out"))
            .count()
            == 2
    });
    // Longer than a death takes.
    for _ in 0..7 {
        let port = w.here().port(Family::V4, web.service.health_check_port());
        assert_eq!(w.lab.outside().get(port, "/healthz").unwrap().status, 200);
        thread::sleep(Duration::from_secs(1));
    }
}
