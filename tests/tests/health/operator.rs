//! The operator can see each verdict, tune how it is reached, and overrule it.

use std::time::Instant;

use lb_tests::{Failure, Family, SETTLE, Service, Timeline, eventually};
use serde_json::{Value, json};

use crate::world::{
    EVICTIONS, HASTY, Kind, PATIENT, PROBES, RETRIES, World, assert_served_by, bar_connections,
    finish, next, seen,
};

crate::tests![
    the_switch_acts_at_once_and_outlasts_a_restart,
    observe_mode_reports_and_changes_nothing,
    off_mode_sends_no_probe,
    an_annotated_service_keeps_its_backends_and_is_not_retried,
    each_verdict_is_logged_once_and_counted,
    explain_shows_the_source_health_and_the_maps,
    the_interval_and_the_threshold_can_be_tuned,
];

/// What kube-proxy's clients would see with the victim's process dead.
#[track_caller]
fn assert_left_alone(timeline: &Timeline) {
    assert_eq!(timeline.servers(), ["survivor"].into());
    let failures = timeline.failures();
    assert!(!failures.is_empty(), "the dead backend was avoided");
    assert!(
        failures
            .iter()
            .all(|attempt| attempt.outcome == Err(Failure::Refused)),
        "{failures:?}"
    );
}

/// The lines of the agent's log that say `verb` of the victim's web port.
fn verdicts(w: &World, verb: &str, family: Family) -> Vec<String> {
    let phrase = format!("{verb} {}/TCP", w.victim.pod.port(family, Kind::Web as u16));
    let log = w.here().proxy().log();
    log.lines()
        .filter(|line| line.contains(&phrase))
        .map(str::to_owned)
        .collect()
}

fn observe_mode_reports_and_changes_nothing() {
    let w = World::with_flags(&["--health=observe"]);
    let web = w.expose(Kind::Web);
    w.victim.kill();
    w.await_metric(EVICTIONS, 2.0);

    assert_eq!(w.programmed(&web, &w.both()), Ok(()));
    assert_left_alone(&finish(web.load(&w.client, PATIENT)));
    assert_eq!(w.here().metric(RETRIES), 0.0);
    for family in Family::BOTH {
        assert_eq!(verdicts(&w, "would evict", family).len(), 1);
        assert_eq!(verdicts(&w, "evicted", family).len(), 0);
    }
}

fn off_mode_sends_no_probe() {
    let w = World::with_flags(&["--health=off"]);
    let web = w.draft("web", Kind::Web);
    w.publish(&web, &w.both());
    w.victim.kill();

    assert_left_alone(&next(&web.load(&w.client, PATIENT), 60));
    assert_eq!(w.here().metric(PROBES), 0.0);
}

fn an_annotated_service_keeps_its_backends_and_is_not_retried() {
    let w = World::new();
    let web = w.expose(Kind::Web);
    let annotate = |value: Value| {
        move |service: Service| {
            service.patch(json!({ "metadata": { "annotations": { "holdfast.lb/health": value } } }))
        }
    };
    let exempt = w.draft("exempt", Kind::Web).map(annotate(json!("off")));
    w.publish(&exempt, &w.both());

    w.victim.kill();
    w.await_programmed(&web, &[&w.survivor.pod]);
    assert_eq!(w.programmed(&exempt, &w.both()), Ok(()));
    assert_left_alone(&finish(exempt.load(&w.client, PATIENT)));

    let exempt = exempt.map(annotate(Value::Null));
    w.lab.apply(&exempt.service);
    w.await_programmed(&exempt, &[&w.survivor.pod]);
}

fn the_switch_acts_at_once_and_outlasts_a_restart() {
    let w = World::new();
    let web = w.expose(Kind::Web);
    let (agent, alone) = (w.here().agent(), [&w.survivor.pod]);
    let switch = |mode| agent.try_run(&["health", mode]).unwrap();
    w.victim.kill();
    w.await_programmed(&web, &alone);

    switch("observe");
    assert_eq!(w.programmed(&web, &w.both()), Ok(()));
    assert_left_alone(&finish(web.load(&w.client, PATIENT)));

    switch("enforce");
    assert_eq!(w.programmed(&web, &alone), Ok(()));
    assert_served_by(&finish(web.load(&w.client, HASTY)), &["survivor"]);

    switch("off");
    assert_eq!(w.programmed(&web, &w.both()), Ok(()));
    w.here().proxy().stop();
    w.here().proxy().start();
    w.here().wait_for_proxy();
    let switched = json!({ "mode": "off", "configured": "enforce", "switched": true });
    assert_eq!(agent.json::<Value>("health"), switched);
    assert_eq!(w.here().metric(r#"holdfast_health_mode{mode="off"}"#), 1.0);
    assert_left_alone(&finish(web.load(&w.client, PATIENT)));
    assert_eq!(w.here().metric(PROBES), 0.0);

    switch("reset");
    let reset = json!({ "mode": "enforce", "configured": "enforce", "switched": false });
    assert_eq!(agent.json::<Value>("health"), reset);
    let load = web.load(&w.client, PATIENT);
    w.await_programmed(&web, &alone);
    assert_served_by(&load.stop(), &["survivor"]);
}

fn each_verdict_is_logged_once_and_counted() {
    let mut w = World::new();
    let web = w.expose(Kind::Web);
    let load = web.load(&w.client, PATIENT);
    w.victim.kill();
    w.await_programmed(&web, &[&w.survivor.pod]);
    // More probes fail meanwhile.
    next(&load, 60);
    w.victim.restart();
    w.await_programmed(&web, &w.both());
    next(&load, 40);

    for family in Family::BOTH {
        let [eviction] = &verdicts(&w, "evicted", family)[..] else {
            panic!("not one eviction in the log");
        };
        assert!(
            eviction.contains("probes were refused") && eviction.contains("default/web"),
            "{eviction}"
        );
        assert_eq!(verdicts(&w, "restored", family).len(), 1);
    }
    assert_eq!(w.here().metric(EVICTIONS), 2.0);
    assert_eq!(
        w.here()
            .metric(r#"holdfast_evictions_total{reason="refused"}"#),
        2.0
    );
    assert_eq!(w.here().metric("holdfast_restorations_total"), 2.0);
}

fn explain_shows_the_source_health_and_the_maps() {
    let w = World::new();
    let web = w.expose(Kind::Web);
    let starting = w.there().pod("starting");
    let [survivor, victim] = w.both().map(|pod| pod.endpoint());
    w.lab.apply(
        &web.service
            .slices([survivor, victim, starting.endpoint().not_ready()]),
    );
    let before_the_death = Instant::now();
    w.victim.kill();
    w.await_programmed(&web, &[&w.survivor.pod]);

    let explain = |format: &[&str]| {
        let arguments = [&["explain", "default/web"], format].concat();
        w.here().agent().try_run(&arguments).unwrap()
    };
    let backends = eventually("all three are explained", SETTLE, || {
        let explanation: Value = serde_json::from_str(&explain(&["-o", "json"])).unwrap();
        explanation["backends"]
            .as_array()
            .filter(|backends| backends.len() == 6)
            .cloned()
    });
    for family in Family::BOTH {
        let [survivor, victim, starting] = [&w.survivor.pod, &w.victim.pod, &starting].map(|pod| {
            let address = json!(pod.address(family));
            backends
                .iter()
                .find(|backend| backend["address"] == address)
                .unwrap()
        });
        let summary =
            |backend: &Value| json!([backend["apiserver"], backend["state"], backend["reason"]]);
        assert_eq!(summary(survivor), json!(["ready", "healthy", null]));
        assert_eq!(summary(victim), json!(["ready", "evicted", "refused"]));
        assert_eq!(starting["apiserver"], "not_ready");

        assert!(
            victim["evidence"]
                .as_str()
                .unwrap()
                .contains("probes were refused")
        );
        assert!(
            victim["secondsInState"].as_f64().unwrap() <= before_the_death.elapsed().as_secs_f64()
        );
        let cluster_ip = json!({ "address": web.cluster_ip(family).ip(), "port": Kind::Web as u16, "protocol": "TCP" });
        assert!(
            survivor["inMaps"].as_array().unwrap().contains(&cluster_ip),
            "{survivor}"
        );
        assert_eq!([&victim["inMaps"], &starting["inMaps"]], [&json!([]); 2]);
    }

    let (table, address) = (
        explain(&[]),
        w.victim.pod.port(Family::V4, Kind::Web as u16),
    );
    let is_its_row =
        |line: &str| line.starts_with(&address.to_string()) && line.contains("evicted (refused)");
    assert!(table.lines().any(is_its_row), "{table}");
    let unknown = w.here().agent().try_run(&["explain", "default/other"]);
    assert!(unknown.is_err());
}

fn the_interval_and_the_threshold_can_be_tuned() {
    let w = World::with_flags(&["--probe-interval=100ms", "--probe-fall=20"]);
    let web = w.expose(Kind::Web);
    // By default, four backends and two nodes would get fewer in the time allowed.
    w.await_metric(PROBES, 250.0);

    bar_connections(&w.victim.pod, "counter name seen drop");
    w.await_programmed(&web, &[&w.survivor.pod]);
    assert!(seen(&w.victim.pod) >= 2 * 20);
}
