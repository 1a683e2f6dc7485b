//! The commands on a node whose agent has died, and what goes into a bug report.

use std::process::Output;

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{Node, Proxy, SETTLE, eventually, lab_path, write_file};
use serde_json::{Value, json};

use crate::text;
use crate::tools::shop;

fn run(node: &Node, args: &[&str]) -> Output {
    let (agent, mut command) = (node.agent(), node.agent().command());
    command.args(args).arg("--bpffs").arg(agent.bpffs());
    command.arg("--state-dir").arg(agent.state_dir());
    command.output().unwrap()
}

fn ask(node: &Node, command: &str) -> Value {
    serde_json::from_slice(&run(node, &[command, "-o", "json"]).stdout).unwrap()
}

#[test]
fn without_an_agent_the_commands_answer_from_the_maps_and_say_so() {
    let (lab, [client, backend], web) = shop(Proxy::holdfast());
    let (node, closed) = (lab.node(0), lab.node(1).pod("closed"));
    let server = closed.serve(8080);
    lab.apply(&web.slices([&backend, &closed]));
    eventually("both backends have passed their probes", SETTLE, || {
        let backends = node.agent().backends();
        backends.iter().filter(|it| it.state == "healthy").count() == 4
    });
    server.stop();
    let evicted = || {
        let mut backends = ask(node, "backends").as_array().cloned().unwrap();
        backends.retain(|it| it["state"] == "evicted" && it["protocol"] == "TCP");
        Vec::from_iter(
            backends
                .iter()
                .map(|it| json!([it["address"], it["reason"], it["services"]])),
        )
    };
    eventually(
        "the closed port is evicted in both families",
        SETTLE,
        || evicted().len() == 2,
    );
    let connection = client.dial(Tcp, web.cluster_ip(V4, 80)).connect().unwrap();
    connection.ask().unwrap();
    let tcp_frontends = || {
        let mut frontends = ask(node, "services").as_array().cloned().unwrap();
        frontends.retain(|it| it["protocol"] == "TCP");
        frontends
    };
    let (status, frontends, verdicts) = (ask(node, "status"), tcp_frontends(), evicted());

    node.proxy().stop();
    assert_eq!((tcp_frontends(), evicted()), (frontends, verdicts));
    let stopped = ask(node, "status");
    for field in [
        "node",
        "services",
        "healthMode",
        "nodePortAddresses",
        "interfaces",
    ] {
        assert_eq!(stopped[field], status[field], "{field}");
    }
    assert_eq!(
        [&stopped["agentStopped"], &status["agentStopped"]],
        [true, false]
    );
    let flows = run(node, &["flows", "--service", "default/web"]);
    assert!(text(&flows.stdout).contains(&connection.local_address().to_string()));
    for command in ["status", "services", "backends", "flows"] {
        let Output {
            status,
            stdout,
            stderr,
        } = run(node, &[command]);
        let said = [text(&stdout), text(&stderr)].concat();
        assert!(
            status.success() && said.contains("the agent is not running"),
            "{said}"
        );
    }
    assert_eq!(run(node, &["status", "--check"]).status.code(), Some(1));

    // The maps alone still tell what the node does.
    std::fs::remove_file(node.agent().state_dir().join("snapshot")).unwrap();
    let served = backend.port(V4, 8080).to_string();
    assert!(text(&run(node, &["services"]).stdout).contains(&served));
    node.agent().cleanup();
    assert!(text(&run(node, &["status"]).stderr).contains("no agent answers"));
}

#[test]
fn a_bundle_has_the_nodes_state_and_none_of_its_secrets_with_or_without_an_agent() {
    const KEY: &str = "a key that must stay on the node";
    let (lab, [_, backend], _) = shop(Proxy::holdfast());
    let (node, key) = (lab.node(0), write_file("key", KEY));
    node.proxy().stop();
    let flag = format!("--peer-key-file={}", key.display());
    node.start_proxy(Proxy::holdfast_with(&[
        &flag,
        "--direct-return",
        "--log-format=json",
    ]));
    node.wait_for_proxy();
    let secret = node.agent().dump("lb_settings")[0]["value"]["secret"]
        .as_u64()
        .unwrap();
    let secrets = [KEY.to_owned(), format!("{:016x}", secret.swap_bytes())];

    for name in ["running", "stopped"] {
        let path = lab_path(name).display().to_string();
        let written = run(node, &["bundle", &path]);
        assert!(
            written.status.success() && !text(&written.stderr).contains("lacks"),
            "{written:?}"
        );
        let part = |name: &str| node.run(&format!("tar -xzOf {path} holdfast-bundle{name}"));
        let expected = [
            ("/services.json", backend.port(V4, 8080).to_string()),
            (
                "/status.json",
                format!("\"agentStopped\": {}", name == "stopped"),
            ),
            ("/snapshot.json", "default/web".to_owned()),
            ("/doctor.json", "privileges".to_owned()),
            ("/routes.txt", "192.168.50.1)".to_owned()),
            ("/rules.txt", "Table(18502)".to_owned()),
            ("/links.txt", "eth0".to_owned()),
            ("/versions.txt", "Linux version".to_owned()),
            ("/maps/lb_frontends.txt", "ffff0a60000a5000".to_owned()),
        ];
        for (name, words) in expected {
            assert!(part(name).contains(&words), "{name}: {}", part(name));
        }
        let all = part("");
        assert!(secrets.iter().all(|secret| !all.contains(secret)));
        assert!(text(&run(node, &["bundle", &path]).stderr).contains("exists"));
        if name == "running" {
            node.proxy().stop();
        }
    }

    let log = node.proxy().log();
    let lines = Vec::from_iter(
        log.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    let is_start =
        |line: &Value| line["message"] == "the programs are attached" && line["node"] == "master";
    assert!(lines.iter().any(is_start), "{log}");
}
