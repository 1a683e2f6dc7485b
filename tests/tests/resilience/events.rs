//! Events on Services, against the real apiserver and with the rights that the chart gives.

use std::time::Duration;

use lb_tests::Family::V4;
use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Proxy, SETTLE, eventually};
use serde_json::{Value, json};

use crate::admin::Admin;
use crate::world::{PORT, TARGET, World, with_apiserver};

/// After failures an agent waits for up to a minute.
const BACKOFF: Duration = Duration::from_secs(90);
const FLAGS: [&str; 2] = ["--events=on", "--dead-after=2s"];

#[test]
fn a_service_tells_its_story() {
    let mut w = World::without_agent(with_apiserver().nodes(3));
    w.web = w.web.without_port(Udp, PORT);
    w.lab.apply(&w.web);
    let admin = Admin(&w.lab);
    admin.helm("install", "--set events.enabled=false");
    w.here().set_source(admin.flag_of("holdfast"));
    w.start_agent(&FLAGS);

    a_refused_event_holds_nothing_up_and_is_told_later(&w);
    a_second_node_adds_no_second_event(&w);
    a_death_during_an_outage_is_told_afterwards(&w);
    an_owner_learns_what_cannot_be_served(&w);
}

/// Waits until the one Event with this reason has all of `words` in its message.
#[track_caller]
fn expect(w: &World, service: &str, reason: &str, words: &[&str]) -> Value {
    eventually(&format!("{reason} says {words:?}"), BACKOFF, || {
        let events = Admin(&w.lab).events(service, reason);
        let says = |event: &Value| {
            let message = event["message"].as_str().unwrap();
            words.iter().all(|word| message.contains(word))
        };
        match &*events {
            [event] if says(event) => Ok(event.clone()),
            _ => Err(events),
        }
    })
}

fn wait_until_healthy(w: &World) {
    eventually("every backend is healthy", SETTLE, || {
        let backends: Vec<Value> = w.here().agent().json("backends");
        let mut own = backends.iter().filter(|it| it["port"] == TARGET);
        own.all(|it| it["state"] == "healthy")
    });
}

fn a_refused_event_holds_nothing_up_and_is_told_later(w: &World) {
    wait_until_healthy(w);
    w.servers[0].stop();
    w.wait_for_log(&["an Event cannot be written", "403"]);
    w.wait_for_backends(&w.web, &w.backends[1..]);

    Admin(&w.lab).helm("upgrade", "--set events.enabled=true");
    let near = format!(
        "{}/TCP on worker-2 (refused)",
        w.backends[0].port(V4, TARGET)
    );
    let event = expect(w, "web", "BackendEvicted", &["Evicted ", &near]);
    assert_eq!(event["type"], "Warning");
    assert_eq!(
        event["source"],
        json!({ "component": "holdfast", "host": "worker-2" })
    );
    w.move_web_to(&w.backends[1..]);
}

fn a_second_node_adds_no_second_event(w: &World) {
    let (admin, other) = (Admin(&w.lab), w.lab.node(0));
    other.set_source(admin.flag_of("holdfast"));
    other.start_proxy(Proxy::holdfast_with(&FLAGS));
    other.wait_for_proxy();
    let stored = admin.expect_event("web", "BackendEvicted");

    // Only the second node is cut off from this backend.
    let (backend, address) = (&w.backends[1], w.backends[1].port(V4, TARGET));
    eventually("the second node's probes pass", SETTLE, || {
        let backends: Vec<Value> = other.agent().json("backends");
        let is_it = |it: &&Value| it["address"] == address.ip().to_string();
        backends
            .iter()
            .find(is_it)
            .is_some_and(|it| it["state"] == "healthy")
    });
    let source = other.address(V4);
    backend.ip(&format!("route add blackhole {source}"));
    let event = expect(
        w,
        "web",
        "BackendEvicted",
        &[&address.to_string(), "(timed_out)"],
    );
    assert_eq!(event["source"]["host"], "master");
    assert_eq!(event["firstTimestamp"], stored["firstTimestamp"]);
    assert!(
        event["count"].as_u64() > stored["count"].as_u64(),
        "{event}"
    );

    backend.ip(&format!("route del blackhole {source}"));
    let event = expect(w, "web", "BackendRestored", &[&address.to_string()]);
    assert_eq!(event["type"], "Normal");
    other.proxy().stop();
}

fn a_death_during_an_outage_is_told_afterwards(w: &World) {
    let frontend = w.web.cluster_ip(V4, PORT);
    let connection = w.client.dial(Tcp, frontend).connect().unwrap();
    connection.ask().unwrap();
    // Nothing is reset without a living sibling, and another node that answers.
    let sibling = w.lab.node(0).pod("sibling");
    sibling.serve(TARGET);
    w.move_web_to(&[&w.backends[1..], &[sibling]].concat());
    wait_until_healthy(w);
    w.here().agent().wait_for_nodes(2);

    w.lab.apiserver(0).kill();
    w.lab.node(1).cut();
    w.wait_for_log(&["resetting the connections"]);
    w.lab.apiserver(0).start();
    w.lab.control_plane().wait_until_ready();
    expect(w, "web", "BackendEvicted", &["on worker-1"]);
    expect(w, "web", "ConnectionsReset", &["on worker-1"]);
    let story = Admin(&w.lab).kubectl("describe service web", "");
    for reason in ["BackendEvicted", "BackendRestored", "ConnectionsReset"] {
        assert!(story.contains(reason), "{story}");
    }
}

fn an_owner_learns_what_cannot_be_served(w: &World) {
    let address = w.lab.outside().addresses();
    let [older, younger] = ["older", "younger"].map(|name| {
        let service = w.lab.service(name).port(Tcp, PORT, TARGET);
        service.external_ips(address)
    });
    w.lab.apply(&older);
    let annotations = json!({ "holdfast.lb/health": "\u{1b}[2J" });
    w.lab
        .apply(&younger.patch(json!({ "metadata": { "annotations": annotations } })));

    let event = expect(w, "younger", "CannotServe", &["belongs to another Service"]);
    assert!(!event["message"].to_string().contains("older"), "{event}");
    expect(
        w,
        "younger",
        "SettingIgnored",
        &["holdfast.lb/health", "\\u001b"],
    );
    assert_eq!(
        Admin(&w.lab).events("older", "CannotServe"),
        [Value::Null; 0]
    );
}
