//! `kubectl holdfast`, from its tarball and through the real kubelets.

use std::process::{Command, Output};

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{eventually, lab_path, write_file};
use serde_json::{Value, json};

use crate::cluster::{Cluster, MASTER, PATIENCE, WORKER};
use crate::package;

pub fn all_nodes_are_asked_at_once(cluster: &Cluster) {
    the_agents_agree(cluster);
    health_is_switched_on_the_selected_nodes(cluster);
    an_eviction_by_one_node_comes_first(cluster);
    kubectls_conventions_hold(cluster);
    a_silent_node_is_named(cluster);
}

fn run(cluster: &Cluster, args: &str) -> Output {
    let mut kubectl = cluster.command("kubectl", &format!("holdfast {args}"));
    kubectl.output().unwrap()
}

#[track_caller]
fn table(cluster: &Cluster, args: &str) -> String {
    cluster.kubectl(&format!("holdfast {args}"))
}

#[track_caller]
fn report(cluster: &Cluster, args: &str) -> Value {
    serde_json::from_str(&table(cluster, &format!("{args} -o json"))).unwrap()
}

#[track_caller]
fn expect_failure(cluster: &Cluster, args: &str, words: &str) {
    let output = run(cluster, args);
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(1), "{args}: {text}");
    assert!(text.contains(words), "{args}: {text}");
}

fn the_agents_agree(cluster: &Cluster) {
    for (args, expected) in [
        ("status", "yes on 2 of 2 nodes"),
        ("backends", "default/web"),
        ("explain web", "forward on 2 of 2 nodes"),
        ("doctor", "ok on 2 of 2 nodes"),
        ("health", "enforce on 2 of 2 nodes"),
    ] {
        let table = table(cluster, args);
        assert!(table.contains(expected), "{args}: {table}");
    }
}

fn health_is_switched_on_the_selected_nodes(cluster: &Cluster) {
    let switched = report(cluster, "health observe -l kubernetes.io/hostname=worker-1");
    assert_eq!(switched["asked"], 1);
    let mode = &report(cluster, "health")["subjects"][0];
    let answers = mode["answers"].as_array().unwrap().iter();
    assert_eq!(mode["disagreement"], true);
    assert_eq!(
        Value::from_iter(answers.map(|it| json!([it["value"], it["nodes"]]))),
        json!([["enforce", ["master"]], ["observe", ["worker-1"]]])
    );
    assert!(table(cluster, "health reset").contains("enforce on 2 of 2 nodes"));
}

fn an_eviction_by_one_node_comes_first(cluster: &Cluster) {
    let lab = &cluster.lab;
    let pods = ["picky", "fair"].map(|name| lab.node(MASTER).pod(name));
    pods.iter().for_each(|pod| _ = pod.serve(8080));
    let service = lab.service("cart").port(Tcp, 80, 8080);
    lab.apply(&service);
    lab.apply(&service.slices(&pods));
    eventually("both nodes' probes pass", PATIENCE, || {
        let table = cluster.try_kubectl("holdfast explain cart")?;
        (table.matches("healthy on 2 of 2").count() == 4)
            .then_some(())
            .ok_or(table)
    });

    let worker = lab.node(WORKER).address(V4);
    pods[0].ip(&format!("route add blackhole {worker}"));
    let picky = format!("{}/TCP", pods[0].port(V4, 8080));
    eventually("the disagreement is on top", PATIENCE, || {
        let table = table(cluster, "backends");
        let first = table.lines().take(3).collect::<String>();
        let words = [
            "The nodes disagree",
            &picky,
            "worker-1  evicted on 1 of 2 nodes: ",
        ];
        words
            .iter()
            .all(|it| first.contains(it))
            .then_some(())
            .ok_or(table)
    });
    let explained = table(cluster, "explain default/cart");
    println!("{}{explained}", table(cluster, "backends"));
    assert!(explained.contains("absent on 1 of 2 nodes"), "{explained}");
    pods[0].ip(&format!("route del blackhole {worker}"));
    lab.delete(&service);
}

fn kubectls_conventions_hold(cluster: &Cluster) {
    let original = std::fs::read(lab_path("admin.kubeconfig")).unwrap();
    let mut config: Value = serde_json::from_slice(&original).unwrap();
    let mut other = config["contexts"][0].clone();
    other["name"] = "other".into();
    other["context"]["namespace"] = "elsewhere".into();
    config["contexts"].as_array_mut().unwrap().push(other);
    let path = write_file("two-contexts.kubeconfig", config.to_string());
    let other = format!("--kubeconfig={} --context=other", path.display());

    assert_eq!(
        report(cluster, &format!("explain web {other} -n default"))["answered"],
        2
    );
    for (args, words) in [
        (
            &*format!("explain web {other}"),
            "master,worker-1  this node proxies no Service elsewhere/web",
        ),
        ("status --context=missing", "no context named missing"),
        ("status --as=nobody", "\"nobody\" cannot list"),
        ("status --agent-namespace=default", "no pod with the label"),
        (
            "status --node=master,mister",
            "no selected node is named mister",
        ),
        ("status -l no=such", "matches no node"),
    ] {
        expect_failure(cluster, args, words);
    }
}

#[test]
fn a_bad_kubeconfig_is_named_and_no_secret_is_shown() {
    let folder = tempfile::tempdir().unwrap();
    package::extract_plugin(folder.path());
    let config = |script: &str| {
        let exec = json!({ "apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sh", "args": ["-c", script] });
        let config = json!({
            "current-context": "c",
            "contexts": [{ "name": "c", "context": { "cluster": "k", "user": "u" } }],
            "clusters": [{ "name": "k", "cluster": { "server": "http://127.0.0.1:0" } }],
            "users": [{ "name": "u", "user": { "exec": exec } }],
        });
        config.to_string()
    };
    for (contents, flag, words) in [
        (
            "users:\n- token: SECRET\n  : [".to_owned(),
            "-A",
            "config is no valid kubeconfig at line",
        ),
        (
            config("echo SECRET; exit 3"),
            "-A",
            "from /bin/sh: the credential plugin has failed with exit status: 3",
        ),
        (
            config("echo SECRET"),
            "-A",
            "has printed no valid credential",
        ),
        (
            config("exec sleep 5 2>&-"),
            "--timeout=100ms",
            "the credential plugin does not answer",
        ),
        (config("true"), "--user=other", "no user named other"),
    ] {
        std::fs::write(folder.path().join("config"), contents).unwrap();
        let mut plugin = Command::new(folder.path().join("kubectl-holdfast"));
        plugin
            .current_dir(&folder)
            .env("KUBECONFIG", "absent:config");
        let errors = plugin.args(["backends", flag]).output().unwrap().stderr;
        let errors = String::from_utf8(errors).unwrap();
        assert!(
            errors.contains(words) && !errors.contains("SECRET"),
            "{errors}"
        );
    }
}

fn a_silent_node_is_named(cluster: &Cluster) {
    cluster.lab.node(WORKER).cut();
    let output = run(cluster, "status --node-timeout=5s -o json");
    cluster.lab.node(WORKER).restore();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(report["answered"], 1, "{report}");
    assert_eq!(report["unanswered"][0]["node"], "worker-1");
    eventually("the node answers again", PATIENCE, || {
        cluster.try_kubectl("holdfast status")
    });
}
