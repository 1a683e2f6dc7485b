//! The real apiserver, where it stops in mid-list, forbids, queues, goes back in time or holds a
//! bad address.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use lb_tests::{Proxy, SETTLE, eventually};
use serde_json::{Value, json};

use crate::world::{PORT, TARGET, World, with_apiserver};

const STALENESS: &str = "holdfast_source_staleness_seconds";

/// Leaves kube-proxy's role only these verbs on EndpointSlices and on Nodes.
fn allow(w: &World, on_slices: &[&str], on_nodes: &[&str]) {
    let rule = |group, resource, verbs: &[&str]| json!({ "apiGroups": [group], "resources": [resource], "verbs": verbs });
    w.lab.apply(&json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": { "name": "system:node-proxier" },
        "rules": [
            rule("", "services", FOLLOW),
            rule("discovery.k8s.io", "endpointslices", on_slices),
            rule("", "nodes", on_nodes),
        ],
    }));
    let slices = "/apis/discovery.k8s.io/v1/endpointslices";
    eventually("the role is in force", SETTLE, || {
        let status = |path| w.lab.control_plane().get("proxy", path).unwrap().0;
        (status(slices) == 200, status("/api/v1/nodes/master") == 200)
            == (on_slices.contains(&"list"), on_nodes.contains(&"get"))
    });
}

const FOLLOW: &[&str] = &["get", "list", "watch"];

/// The agent's ends of its connections to the apiserver.
fn connections(w: &World) -> BTreeSet<String> {
    let sockets = w.here().run("ss -Htn state established dport = 6443");
    let local = sockets
        .lines()
        .filter_map(|line| line.split_whitespace().nth(2));
    local.map(str::to_owned).collect()
}

/// Runs `work`, and checks that the three watches stay on their connections meanwhile.
fn keeping_the_watches(w: &World, work: impl FnOnce()) {
    let before = eventually("the watches are open", SETTLE, || {
        Some(connections(w)).filter(|open| open.len() >= 3)
    });
    work();
    let after = connections(w);
    assert!(
        before.intersection(&after).count() >= 3,
        "{before:?} became {after:?}"
    );
}

const FAIRNESS: &str = "--enable-priority-and-fairness=true";

/// Keeps the agent's requests that match this rule in a queue that never moves. Returns the
/// FlowSchema, and `path` is one such request.
fn starve(w: &World, mut rule: Value, path: &str) -> Value {
    let object = |kind, spec: Value| {
        json!({
            "apiVersion": "flowcontrol.apiserver.k8s.io/v1",
            "kind": kind,
            "metadata": { "name": "starved" },
            "spec": spec,
        })
    };
    let limits = json!({
        "nominalConcurrencyShares": 0,
        "borrowingLimitPercent": 0,
        "limitResponse": { "type": "Queue", "queuing": {} },
    });
    w.lab.apply(&object(
        "PriorityLevelConfiguration",
        json!({ "type": "Limited", "limited": limits }),
    ));
    rule["subjects"] = json!([{ "kind": "User", "user": { "name": "system:kube-proxy" } }]);
    let spec = json!({ "priorityLevelConfiguration": { "name": "starved" }, "matchingPrecedence": 3, "rules": [rule] });
    let schema = object("FlowSchema", spec);
    w.lab.apply(&schema);
    eventually("the queue holds it", 2 * SETTLE, || {
        !matches!(w.lab.control_plane().get("proxy", path), Ok((200, _)))
    });
    schema
}

#[test]
fn an_outage_between_the_two_lists_ends_in_a_sync() {
    let w = World::without_agent(with_apiserver().apiserver_flag(FAIRNESS));
    let slices = json!({ "verbs": ["*"], "apiGroups": ["*"], "resources": ["endpointslices"], "clusterScope": true });
    let path = "/apis/discovery.k8s.io/v1/endpointslices?timeout=4s";
    let schema = starve(&w, json!({ "resourceRules": [slices] }), path);
    let lists = || {
        let (_, metrics) = w.lab.control_plane().get("admin", "/metrics").unwrap();
        let is_of_services = |line: &&str| {
            line.starts_with("apiserver_request_total")
                && line.contains(r#"resource="services""#)
                && line.contains("LIST")
        };
        metrics.lines().filter(is_of_services).collect::<String>()
    };
    let before = lists();
    w.here().start_proxy(Proxy::holdfast());
    eventually("the Services are listed", SETTLE, || lists() != before);

    w.lab.apiserver(0).pause();
    thread::sleep(Duration::from_secs(12));
    assert_eq!(w.healthz().status, 503);
    w.lab.apiserver(0).resume();
    w.lab.delete(&schema);
    w.here().wait_for_proxy();
    assert_eq!(w.has_backends(&w.web, &w.backends), Ok(()));
}

#[test]
fn a_forbidden_node_or_watch_takes_no_other_with_it_and_shows_as_stale() {
    let w = World::without_agent(with_apiserver());
    allow(&w, FOLLOW, &["list", "watch"]);
    w.start_agent(&[]);
    keeping_the_watches(&w, || {
        w.wait_for_log(&["WARN", "403", "nodes"]);
        eventually("the Node is asked for again", SETTLE, || {
            w.here().metric("holdfast_source_errors_total") >= 4.0
        });
        w.move_web_to(&w.backends[1..]);
    });

    allow(&w, &["get"], FOLLOW);
    w.here().run("ss -HKtn state established dport = 6443");
    eventually("the source is stale", SETTLE, || {
        w.here().metric(STALENESS) > 12.0
    });
    assert_eq!(w.here().metric("holdfast_source_connected"), 1.0);
    w.lab
        .apply(&w.lab.service("later").tcp_and_udp(PORT, TARGET));
    eventually("Services are still followed", SETTLE, || {
        w.here().metric("holdfast_services") == 3.0
    });

    allow(&w, FOLLOW, FOLLOW);
    w.move_web_to(&w.backends);
    assert!(w.here().metric(STALENESS) < 10.0);
}

/// Both faults show only as time passes, so they share the wait.
#[test]
fn the_watches_outlast_a_quiet_cluster_and_a_full_queue() {
    let w = World::start(with_apiserver().apiserver_flag(FAIRNESS), &["--health=off"]);
    keeping_the_watches(&w, || {
        let rule = json!({ "nonResourceRules": [{ "verbs": ["*"], "nonResourceURLs": ["*"] }] });
        starve(&w, rule, "/version?timeout=4s");
        for _ in 0..100 {
            thread::sleep(Duration::from_secs(1));
            assert!(w.here().metric(STALENESS) < 10.0);
        }
    });
    assert_eq!(w.here().metric("holdfast_source_errors_total"), 0.0);
    w.move_web_to(&w.backends[..1]);
}

#[test]
fn a_restore_of_etcd_is_noticed() {
    let w = World::start(with_apiserver(), &["--health=off"]);
    let control_plane = w.lab.control_plane();
    let lose_changes = |downtime| {
        control_plane.back_up_etcd();
        for _ in 0..100 {
            w.lab.apply(&w.web.slices(&w.backends[..1]));
            w.lab.apply(&w.web.slices(&w.backends[..2]));
        }
        w.move_web_to(&w.backends[2..]);
        control_plane.restore_etcd(downtime);
    };
    let restart_apiserver = || {
        // The agent does not even see the outage.
        w.here().proxy().pause();
        w.lab.apiserver(0).kill();
        w.lab.apiserver(0).start();
        control_plane.wait_until_ready();
        w.here().proxy().resume();
        eventually(
            "the maps hold the older backends",
            Duration::from_secs(30),
            || w.has_backends(&w.web, &w.backends),
        );
        w.move_web_to(&w.backends[..1]);
        w.move_web_to(&w.backends);
    };
    lose_changes(Duration::ZERO);
    restart_apiserver();

    // An apiserver that runs on through a restore lists from its old cache until it is restarted.
    lose_changes(Duration::from_secs(8));
    eventually("the agent notices again", Duration::from_secs(30), || {
        w.here().proxy().log().matches("etcd has gone back").count() == 2
    });
    restart_apiserver();
}

#[test]
fn a_node_loses_only_the_address_that_does_not_parse() {
    let w = World::start(with_apiserver(), &[]);
    let mut node = w.here().manifest();
    node["status"]["addresses"][0] = json!({ "type": "InternalIP", "address": "not an address" });
    node["spec"]["taints"] =
        json!([{ "key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule" }]);
    w.lab.apply(&node);
    w.wait_for_log(&["WARN", "not an address", "skipping that address"]);
    eventually("the rest of the Node is in force", SETTLE, || {
        let status: Value = w.here().agent().json("status");
        let addresses = status["nodePortAddresses"].as_array().unwrap();
        w.healthz().status == 503 && addresses.contains(&json!(w.here().addresses().v6))
    });
}
