//! Application probes.

use lb_tests::Family::V4;
use lb_tests::Habit::{Http, Mute};
use lb_tests::{Lab, Proxy, SETTLE, Source, eventually, lab_path, tool};
use serde_json::{Value, json};

use crate::world::{App, Kind, PROBES, World};

crate::tests![
    an_apiserver_without_etcd_leaves_the_kubernetes_service,
    an_http_probe_evicts_for_its_own_service_alone,
    a_grpc_probe_asks_a_real_server,
];

const PROBE_PORT: u16 = 2379;

fn annotated(w: &World, name: &str, annotations: Value) -> App {
    let annotations = json!({ "metadata": { "annotations": annotations } });
    w.draft(name, Kind::Web)
        .map(|service| service.patch(annotations))
}

fn an_http_probe_evicts_for_its_own_service_alone() {
    let w = World::new();
    let [_survivor, victim] = w.both().map(|pod| pod.serve_with(PROBE_PORT, Http(204)));
    let checked = annotated(
        &w,
        "checked",
        json!({
            "holdfast.lb/probe": "http",
            "holdfast.lb/probe-port": PROBE_PORT.to_string(),
            "holdfast.lb/probe-path": "/ready",
            "holdfast.lb/probe-host": "shop.example",
            "holdfast.lb/probe-statuses": "200-299",
        }),
    );
    let mistaken = annotated(
        &w,
        "mistaken",
        json!({ "holdfast.lb/probe": "http", "holdfast.lb/probe-path": "ready" }),
    );
    for app in [&checked, &mistaken] {
        w.publish(app, &w.both());
    }
    assert!(
        w.here()
            .proxy()
            .log()
            .contains("keeping the default probes: the annotation holdfast.lb/probe-path")
    );

    for (habit, evidence) in [(Http(302), "gets status 302"), (Mute, "gets no answer")] {
        victim.set(Http(200));
        w.await_programmed(&checked, &w.both());
        victim.set(habit);
        w.await_programmed(&checked, &[&w.survivor.pod]);
        let explanation = w
            .here()
            .agent()
            .try_run(&["explain", "default/checked"])
            .unwrap();
        assert!(
            explanation.contains("check_failed") && explanation.contains(evidence),
            "{explanation}"
        );
        let request = victim.last_request();
        assert!(
            request.starts_with("GET /ready ") && request.contains("host: shop.example"),
            "{request}"
        );
        assert_eq!(w.programmed(&mistaken, &w.both()), Ok(()));
    }

    let restart = |flag: &str| {
        w.here().proxy().stop();
        w.here().start_proxy(Proxy::holdfast_with(&[flag]));
        w.here().wait_for_proxy();
    };
    restart("--probe-fall=100");
    assert_eq!(w.programmed(&checked, &[&w.survivor.pod]), Ok(()));
    restart("--application-probes=off");
    w.await_programmed(&checked, &w.both());
    victim.set(Http(500));
    w.await_metric(PROBES, 20.0);
    assert_eq!(
        w.here()
            .metric(&format!(r#"{PROBES}{{outcome="rejected"}}"#)),
        0.0
    );
}

/// etcd speaks gRPC's health protocol, and knows only the service with no name.
fn a_grpc_probe_asks_a_real_server() {
    let w = World::new();
    let urls = w
        .survivor
        .pod
        .addresses()
        .both()
        .map(|address| format!("http://{}", std::net::SocketAddr::new(address, PROBE_PORT)))
        .join(",");
    let args = vec![
        format!("--data-dir={}", lab_path("etcd").display()),
        format!("--listen-client-urls={urls}"),
        format!("--advertise-client-urls={urls}"),
    ];
    w.survivor.pod.spawn(&tool("etcd"), args);
    let _no_grpc = w.victim.pod.serve_with(PROBE_PORT, Http(200));
    let app = |name, service| {
        let app = annotated(
            &w,
            name,
            json!({ "holdfast.lb/probe": "grpc", "holdfast.lb/probe-port": PROBE_PORT, "holdfast.lb/probe-service": service }),
        );
        w.lab.apply(&app.service.slices(w.both()));
        w.lab.apply(&app.service);
        app
    };
    w.await_programmed(&app("known", ""), &[&w.survivor.pod]);
    let unknown = app("unknown", "shop.Cart");
    eventually(
        "all four fail for that Service, and two for the other",
        SETTLE,
        || w.here().metric("holdfast_failing_checks") == 6.0,
    );
    assert_eq!(w.programmed(&unknown, &w.both()), Ok(()));
}

fn an_apiserver_without_etcd_leaves_the_kubernetes_service() {
    let lab = Lab::builder()
        .source(Source::ApiServers(2))
        .proxy(Proxy::None)
        .proxy_on(2, Proxy::holdfast())
        .start();
    let await_apiservers = |nodes: &[usize]| {
        let wanted = nodes
            .iter()
            .map(|&node| lab.node(node).port(V4, 6443))
            .collect();
        let frontend = "10.96.0.1:443".parse().unwrap();
        eventually(
            &format!("the apiservers of {nodes:?} serve"),
            2 * SETTLE,
            || lab.node(2).agent().programmed_backends(frontend) == wanted,
        );
    };
    await_apiservers(&[0, 1]);
    // While the first runs, it would remove the second from the slice in the end.
    lab.apiserver(0).kill();
    crate::world::filter(lab.node(1), "output", "tcp dport 2379 drop");
    eventually("it fails /readyz", SETTLE, || {
        let backends = lab.node(2).agent().backends();
        backends.iter().any(|backend| {
            backend.address == lab.node(1).address(V4)
                && backend.reason.as_deref() == Some("check_failed")
        })
    });
    lab.apiserver(0).start();
    await_apiservers(&[0]);
}
