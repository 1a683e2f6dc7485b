//! The chart's alerts and dashboard, against a real Prometheus.

use std::collections::BTreeSet;
use std::process::Command;

use lb_tests::Family::V4;
use lb_tests::{eventually, lab_path, output_of, tool, write_file};
use serde_json::{Value, json};

use crate::chart::read;
use crate::cluster::{Cluster, PATIENCE, must};
use crate::package::repository;

const ALERTS: &str = "helm/holdfast/files/alerts.yaml";
const ALERT_TESTS: &str = "tests/tests/kubelet/fixtures/alerts.test.yaml";
const DASHBOARD: &str = "helm/holdfast/files/dashboard.json";
const RUNBOOK: &str = include_str!("../../../docs/alerts.md");
const PROMETHEUS: &str = "127.0.0.1:9090";

#[test]
fn each_alert_fires_when_it_should() {
    let mut promtool = Command::new(tool("promtool"));
    promtool
        .args(["test", "rules"])
        .arg(repository().join(ALERT_TESTS));
    must(output_of(&mut promtool, ""));

    let (rules, tests) = (read(ALERTS), read(ALERT_TESTS));
    let alerts = rules["groups"][0]["rules"].as_array().unwrap();
    for alert in alerts.iter().map(|rule| &rule["alert"]) {
        let label = format!(r#"alertname=\"{}\""#, alert.as_str().unwrap());
        assert!(tests.to_string().contains(&label), "{alert} has no test");
    }
}

#[test]
fn each_alert_has_its_entry_in_the_runbook() {
    let rules = read(ALERTS);
    let rules = rules["groups"][0]["rules"].as_array().unwrap().iter();
    let alerts = BTreeSet::from_iter(rules.map(|rule| rule["alert"].as_str().unwrap()));
    let entries = RUNBOOK.lines().filter_map(|line| line.strip_prefix("### "));
    assert_eq!(alerts, entries.collect());
}

pub fn prometheus_has_what_the_chart_asks_for(cluster: &Cluster) {
    let host = cluster.lab.router();
    let promtool =
        |args: &[&str], input| output_of(host.command(tool("promtool")).args(args), input);
    let targets = Vec::from_iter(cluster.lab.nodes().iter().map(|node| node.port(V4, 10249)));
    let exposed = host.get(targets[0], "/metrics").unwrap().body;
    must(promtool(&["check", "metrics"], &exposed));

    let config = json!({
        "global": { "scrape_interval": "1s" },
        "scrape_configs": [{ "job_name": "holdfast", "static_configs": [{ "targets": targets }] }],
    });
    let config = write_file("prometheus.json", config.to_string());
    let args = vec![
        format!("--config.file={}", config.display()),
        format!("--storage.tsdb.path={}", lab_path("prometheus").display()),
        format!("--web.listen-address={PROMETHEUS}"),
    ];
    let prometheus = host.spawn(&tool("prometheus"), args);
    let server = format!("http://{PROMETHEUS}");
    let count = |query: &str| {
        let series = promtool(&["query", "instant", "--format=json", &server, query], "")?;
        Ok::<_, String>(serde_json::from_str::<Vec<Value>>(&series).unwrap().len())
    };
    eventually("Prometheus has scraped every agent", PATIENCE, || {
        count("holdfast_ready == 1") == Ok(targets.len())
    });

    let queries = queries();
    for query in &queries {
        count(query).unwrap_or_else(|error| panic!("{error}"));
    }
    let is_name = |character: char| character.is_ascii_lowercase() || character == '_';
    let words = queries
        .iter()
        .flat_map(|query| query.split(|character| !is_name(character)));
    let metrics = BTreeSet::from_iter(words.filter(|word| word.starts_with("holdfast_")));
    assert!(!metrics.is_empty());
    // Only a node that holds an announced address has that series, as the suite `entry` shows.
    for metric in metrics
        .into_iter()
        .filter(|it| *it != "holdfast_address_held")
    {
        assert_ne!(count(metric).unwrap(), 0, "no agent has {metric}");
    }
    prometheus.kill();
}

/// Every query of the dashboard and the alerts, with Grafana's variables filled in.
fn queries() -> Vec<String> {
    let (dashboard, alerts) = (read(DASHBOARD), read(ALERTS));
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter(|panel| panel["type"] != "row");
    let targets = targets.flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = alerts["groups"][0]["rules"].as_array().unwrap();
    let query = |holder: &Value| {
        let query = holder["expr"].as_str().unwrap();
        query
            .replace("$instance", ".*")
            .replace("$__rate_interval", "1m")
    };
    targets.chain(rules).map(query).collect()
}
