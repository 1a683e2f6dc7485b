//! The interface that programs may have been written against.
//!
//! A fixture lists what a release offered, one item a line. Later builds may only add to it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use lb_tests::Protocol::Tcp;
use lb_tests::{Family, Lab, Proxy, SETTLE, Source, eventually, lab_path, output_of};
use serde_json::{Value, json};

use crate::world::{PORT, World};

const RELEASED: &str = include_str!("fixtures/cf40e15.txt");
const FLAGS: [&str; 1] = ["--service-metrics"];

type Items = BTreeSet<String>;

fn released_items() -> Items {
    RELEASED.lines().map(str::to_owned).collect()
}

#[test]
fn this_build_offers_all_that_the_release_did() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let offered = interface(Proxy::holdfast_with(&FLAGS), &workspace);
    let mut missing: Vec<_> = released_items().difference(&offered).cloned().collect();
    // The list of unsupported ports is still there, but no input can fill it.
    missing.retain(|item| !item.contains(" .unsupported[]"));
    assert!(missing.is_empty(), "no longer offered: {missing:#?}");
}

#[test]
fn the_fixture_is_what_the_release_offers() {
    let proxy = Proxy::released_with(&FLAGS);
    let source = proxy.agent_binary().canonicalize().unwrap();
    let offered = interface(proxy, &source.with_file_name("source"));
    let lines: Vec<_> = offered.iter().map(String::as_str).collect();
    assert!(
        offered == released_items(),
        "the release offers:\n{}\n",
        lines.join("\n")
    );
}

/// `source` is the tree that the proxy was built from.
fn interface(proxy: Proxy, source: &Path) -> Items {
    let mut items = command_line(&proxy.agent_binary());
    let values = fs::read_to_string(source.join("helm/holdfast/values.yaml")).unwrap();
    let values: Value = serde_saphyr::from_str(&values).unwrap();
    add_fields(&mut items, "chart ", &values);

    let w = World::start(Lab::builder().source(Source::Files), proxy);
    add_oddities(&w);
    let to = w.web.cluster_ip(Family::V4, PORT);
    let open = Family::BOTH.map(|family| {
        let dial = w.client.dial(Tcp, w.web.cluster_ip(family, PORT));
        dial.connect().unwrap()
    });
    for connection in &open {
        connection.ask().unwrap();
    }
    items.extend(json_output(&w, source));
    items.extend(metrics(&w));
    items.extend(bpftool(&w));
    add_fields(&mut items, "json trace ", &trace(&w, to));
    for route in ["healthz", "livez"] {
        let url = format!("http://127.0.0.1:10256/{route}");
        let body = w.here().run(&format!("curl --silent --fail {url}"));
        add_fields(&mut items, &format!("route /{route} "), &parse(&body));
    }
    items
}

/// Fills the lists that are empty on a tidy cluster.
fn add_oddities(w: &World) {
    let address = w.here().virtual_ips();
    for name in ["first", "second"] {
        let service = w.lab.service(name).port(Tcp, PORT, PORT);
        w.lab.apply(&service.external_ips(address));
    }
    let sctp = json!({ "ports": [{ "protocol": "SCTP", "port": PORT }] });
    w.lab.apply(&w.lab.service("sctp").spec(sctp));
    let local = w.lab.service("local").port(Tcp, PORT, PORT);
    let local = local.load_balancer(w.here().virtual_ips()).spec(json!({
        "externalTrafficPolicy": "Local",
        "loadBalancerSourceRanges": ["192.0.2.0/24"],
    }));
    w.lab.apply(&local);
    eventually("the agent has the Services", SETTLE, || {
        w.here().agent().json::<Value>("status")["services"] == 7
    });
}

/// Each command's flags, with their variables, defaults and possible values.
fn command_line(agent: &Path) -> Items {
    let help = |args: &[&str]| output_of(Command::new(agent).args(args).arg("--help"), "").unwrap();
    let overview = help(&[]);
    let commands = overview.split("Commands:\n").nth(1).unwrap().lines();
    let commands = commands.map_while(|line| line.split_whitespace().next());
    let mut items = Items::new();
    for command in commands.filter(|command| *command != "help") {
        let mut subject = format!("command {command}");
        items.insert(subject.clone());
        let help = help(&[command]);
        let lines = help.lines().take_while(|line| !line.starts_with("Example"));
        for line in lines.map(str::trim) {
            if let Some(choice) = line.strip_prefix("- ") {
                items.insert(format!(
                    "{subject} value {}",
                    choice.split(':').next().unwrap()
                ));
                continue;
            }
            for name in line
                .split_whitespace()
                .take_while(|word| word.starts_with('-'))
            {
                subject = format!("command {command} {}", name.trim_end_matches(','));
                items.insert(subject.clone());
            }
            let detail = |start, end| line.split_once(start)?.1.split(end).next();
            items.extend(detail("[env: ", '=').map(|name| format!("{subject} variable {name}")));
            items.extend(detail("[default: ", ']').map(|text| format!("{subject} default {text}")));
            let choices = detail("[possible values: ", ']').into_iter();
            let choices = choices.flat_map(|choices| choices.split(", "));
            items.extend(choices.map(|choice| format!("{subject} value {choice}")));
        }
    }
    items
}

fn json_output(w: &World, source: &Path) -> Items {
    let (agent, mut items) = (w.here().agent(), Items::new());
    let explained = w.here().agent().backends()[0].services[0].clone();
    let commands: [&[&str]; 6] = [
        &["status"],
        &["services"],
        &["backends"],
        &["flows"],
        &["health"],
        &["explain", &explained],
    ];
    for command in commands {
        let output = agent.try_run(&[command, &["-o", "json"]].concat()).unwrap();
        add_fields(
            &mut items,
            &format!("json {} ", command[0]),
            &parse(&output),
        );
    }
    let mut plan = agent.command();
    plan.args(["plan", "-o", "json", "--node-name=worker-1", "--from-file"]);
    plan.arg(source.join("tests/tests/cli/fixtures/shop.yaml"));
    add_fields(
        &mut items,
        "json plan ",
        &parse(&output_of(&mut plan, "").unwrap()),
    );

    // It exits with 1 if any check fails, which depends on the machine.
    let mut doctor = agent.command();
    doctor
        .args(["doctor", "-o", "json", "--bpffs"])
        .arg(lab_path("bpf"));
    doctor.arg("--cgroup-root").arg(w.here().cgroup_root());
    let checks = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
    let mut fields = Items::new();
    add_fields(&mut fields, "json doctor ", &parse(&checks));
    let without_type = |field: &String| field.rsplit_once(' ').unwrap().0.to_owned();
    items.extend(fields.iter().map(without_type));
    items
}

fn trace(w: &World, to: std::net::SocketAddr) -> Value {
    let mut trace = w.here().agent().command();
    trace.args(["trace", "--count=1", "-o", "json", "--client"]);
    trace.arg(w.client.address(Family::V4).to_string());
    trace.arg("--state-dir").arg(w.here().agent().state_dir());
    let mut trace = trace.stdout(Stdio::piped()).spawn().unwrap();
    eventually("a flow is traced", SETTLE, || {
        w.client.ask(Tcp, to).unwrap();
        trace.try_wait().unwrap()
    });
    serde_json::from_slice(&trace.wait_with_output().unwrap().stdout).unwrap()
}

/// Each metric with its type, and each series with its labels.
fn metrics(w: &World) -> Items {
    let scrape = w.here().run("curl --silent http://127.0.0.1:10249/metrics");
    let item = |line: &str| match line.strip_prefix("# TYPE ") {
        Some(metric) => Some(format!("metric {metric}")),
        None if line.starts_with('#') => None,
        None => {
            let series = line.rsplit_once(' ')?.0;
            // The version is the one label whose value is bound to change.
            Some(format!("series {}", series.split("{version=").next()?))
        }
    };
    scrape.lines().filter_map(item).collect()
}

/// The fields that the manual's commands print.
fn bpftool(w: &World) -> Items {
    let (agent, mut items) = (w.here().agent(), Items::new());
    for map in ["lb_frontends", "lb_backends", "lb_flows4", "lb_flows6"] {
        let entries = eventually(&format!("{map} has entries"), SETTLE, || {
            Some(agent.dump(map)).filter(|entries| !entries.is_empty())
        });
        add_fields(&mut items, &format!("bpftool {map} "), &entries.into());
    }
    let pin = agent.bpffs().join("link_connect4");
    let link = format!("bpftool --json link show pinned {}", pin.display());
    let link = parse(&w.here().run(&link));
    items.insert(format!("bpftool link_connect4 {}", link["attach_type"]));
    items
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in {text}"))
}

/// Adds the path and the type of every field.
fn add_fields(items: &mut Items, path: &str, value: &Value) {
    let kind = match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                add_fields(items, &format!("{path}.{name}"), field);
            }
            "object"
        }
        Value::Array(elements) => {
            for element in elements {
                add_fields(items, &format!("{path}[]"), element);
            }
            "array"
        }
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
    };
    items.insert(format!("{} {kind}", path.trim_end()));
}
