//! The commands for a bad night, on a node with no apiserver.

use std::process::Stdio;

use lb_tests::Family::V4;
use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Lab, Node, Proxy, SETTLE, Service, Source, agent_binary, eventually};
use serde_json::Value;

use crate::text;

fn json(node: &Node, args: &[&str]) -> Value {
    serde_json::from_str(
        &node
            .agent()
            .try_run(&[args, &["-o", "json"]].concat())
            .unwrap(),
    )
    .unwrap()
}

/// Two nodes, a client on the first and a backend of `web` on the second.
pub fn shop(proxy: Proxy) -> (Lab, [lb_tests::Pod; 2], Service) {
    let lab = Lab::builder()
        .nodes(2)
        .source(Source::Files)
        .proxy(proxy)
        .start();
    let (client, backend) = (lab.node(0).pod("client"), lab.node(1).pod("backend"));
    backend.serve(8080);
    let web = lab.service("web").tcp_and_udp(80, 8080).with_node_ports();
    lab.apply(&web.slices([&backend]));
    lab.apply(&web);
    eventually("web answers", SETTLE, || {
        client.ask(Tcp, web.cluster_ip(V4, 80))
    });
    (lab, [client, backend], web)
}

#[test]
fn tables_name_the_service() {
    let (lab, [_, backend], web) = shop(Proxy::holdfast());
    let (agent, name) = (lab.node(0).agent(), format!("default/{}", web.name()));
    for command in ["services", "backends"] {
        let table = agent.try_run(&[command]).unwrap();
        let is_ours =
            |line: &str| line.contains(&name) && line.contains(&backend.port(V4, 8080).to_string());
        assert!(table.lines().any(is_ours), "{table}");
    }
    let status = agent.try_run(&["status", "--check"]).unwrap();
    assert!(
        status.lines().any(
            |line| line.split_whitespace().eq(["eth0", "uplink", "tcx", "off"])
                || line.contains("uplink  clsact")
        ),
        "{status}"
    );
    let error = agent.try_run(&["explain", "default/nothing"]).unwrap_err();
    assert!(error.contains("no Service default/nothing"), "{error}");
}

#[test]
fn flows_can_be_filtered() {
    let (lab, [client, backend], web) = shop(Proxy::holdfast());
    let node = lab.node(0);
    let outside = lab
        .outside()
        .dial(Tcp, node.port(V4, web.node_port(80)))
        .connect()
        .unwrap();
    outside.ask().unwrap();

    let flows = json(
        node,
        &[
            "flows",
            "--client",
            &outside.local_address().ip().to_string(),
        ],
    );
    assert_eq!(flows.as_array().unwrap().len(), 1, "{flows}");
    let fields =
        ["service", "backend", "state", "path"].map(|field| flows[0][field].as_str().unwrap());
    assert_eq!(
        fields,
        [
            &format!("default/{}", web.name()),
            &backend.port(V4, 8080).to_string(),
            "established",
            "direct"
        ]
    );

    let count = |filter: &str, value: &str| {
        json(node, &["flows", filter, value])
            .as_array()
            .unwrap()
            .len()
    };
    assert!(
        count("--service", web.name()) >= 2
            && count("--backend", &backend.address(V4).to_string()) >= 2
    );
    assert_eq!(
        (
            count("--service", "other"),
            count("--backend", &client.address(V4).to_string())
        ),
        (0, 0)
    );
}

#[test]
fn trace_shows_decisions_and_is_off_afterwards() {
    let (lab, [client, backend], web) = shop(Proxy::holdfast());
    let node = lab.node(0);
    let local = lab
        .service("local")
        .port(Udp, 80, 8080)
        .spec(serde_json::json!({"internalTrafficPolicy": "Local"}));
    lab.apply(&local.slices([&backend]));
    lab.apply(&local);
    eventually("it is programmed", SETTLE, || {
        node.agent().try_run(&["explain", local.name()])
    });

    let is_tracing = || node.agent().dump("lb_state")[0]["value"]["tracing"] == 1;
    assert!(!is_tracing());
    let mut command = node.command("timeout");
    command
        .arg("30")
        .arg(agent_binary())
        .args(["trace", "--count=2", "-o=json", "--state-dir"]);
    let trace = command
        .arg(node.agent().state_dir())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("tracing is on", SETTLE, is_tracing);
    client.ask(Tcp, web.cluster_ip(V4, 80)).unwrap();
    client
        .dial(Udp, local.cluster_ip(V4, 80))
        .connect()
        .unwrap()
        .send(b"lost")
        .unwrap();

    let output = trace.wait_with_output().unwrap();
    let lines: Vec<Value> = text(&output.stdout)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(
        (&lines[0]["decision"], &lines[0]["backend"]),
        (
            &"selected".into(),
            &backend.port(V4, 8080).to_string().into()
        )
    );
    assert_eq!(
        (&lines[1]["decision"], &lines[1]["dropped"]),
        (&"no_local_backend".into(), &true.into())
    );
    assert_eq!(lines[1]["service"], format!("default/{}", local.name()));
    eventually("tracing is off", SETTLE, || !is_tracing());
}

#[test]
fn traffic_is_counted_by_service_on_request() {
    let (lab, [client, _], web) = shop(Proxy::holdfast_with(&["--service-metrics"]));
    let series = |name: &str| {
        format!(
            r#"holdfast_service_{name}_total{{service="default/{}",direction="request"}}"#,
            web.name()
        )
    };
    let read = || ["packets", "bytes"].map(|name| lab.node(0).metric(&series(name)));
    // The first connection's last packets must have passed.
    eventually("it is closed", SETTLE, || {
        json(lab.node(0), &["flows"])
            .as_array()
            .unwrap()
            .iter()
            .all(|flow| flow["state"] == "closed")
    });
    let before = read();
    let flow = client.dial(Udp, web.cluster_ip(V4, 80)).connect().unwrap();
    (0..50).for_each(|_| flow.echo(92).unwrap());

    // Fifty datagrams of 100 bytes, and at most the closed connection's last ACK.
    let [packets, bytes] = [0, 1].map(|index| read()[index] - before[index]);
    assert!(
        (50.0..=51.0).contains(&packets) && (5000.0..5100.0).contains(&bytes),
        "{packets} {bytes}"
    );
}
