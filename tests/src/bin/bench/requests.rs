//! What each proxy asks of the apiserver, as its audit log has it. There are 100 Services.
//!
//! - *Idle*: requests an hour. Those of one minute are multiplied by 60, and each open watch counts
//!   once for each of its time-outs that fit in an hour. `/livez` is given apart.
//! - *Reconnect*: the requests in the 30 s after the proxy's connections were reset, and in the 45 s
//!   after the only apiserver has come back from a restart, without `/livez`.

use std::time::Duration;
use std::{fs, thread};

use lb_tests::{Lab, Node, Proxy, lab_path, write_file};
use serde_json::{Value, json};

use crate::figure::Figure;
use crate::{Options, catalogue};

const LARGEST_CLUSTER: f64 = 5000.0;
const LIVENESS: &str = "/livez";

pub fn run(options: &Options) -> Vec<Figure> {
    let lab = Lab::builder().nodes(3).proxy(Proxy::None).start();
    catalogue::store(lab.node(0), 100, lab.node(0).name());
    let rules = json!([{ "level": "Metadata", "users": ["system:kube-proxy"] }]);
    let policy = json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules });
    let flags = [
        format!(
            "--audit-policy-file={}",
            write_file("policy.json", policy.to_string()).display()
        ),
        format!("--audit-log-path={}", lab_path("audit.log").display()),
    ];
    let restart_apiserver = || {
        lab.apiserver(0).kill();
        lab.apiserver(0)
            .start_with(|command| _ = command.args(&flags));
        lab.control_plane().wait_until_ready();
    };
    restart_apiserver();
    let nodes = [lab.node(1), lab.node(2)];
    for (node, proxy) in nodes.iter().zip([Proxy::holdfast(), Proxy::Nftables]) {
        node.start_proxy(proxy);
        node.wait_for_proxy();
    }
    thread::sleep(Duration::from_secs(2));
    let during = |seconds: u64, action: &dyn Fn()| {
        let before = nodes.map(|node| requests(node).len());
        action();
        thread::sleep(Duration::from_secs(options.size(seconds, 5)));
        [0, 1].map(|n| requests(nodes[n]).split_off(before[n]))
    };
    let work = |uris: &[String]| uris.iter().filter(|uri| *uri != LIVENESS).count() as f64;

    let renewals = nodes.map(|node| {
        requests(node)
            .iter()
            .filter_map(|uri| Some(3600.0 / timeout(uri)?))
            .sum::<f64>()
    });
    let idle = during(60, &|| {});
    let hours = options.size(60.0, 5.0) / 3600.0;
    let liveness = idle
        .each_ref()
        .map(|uris| (uris.len() as f64 - work(uris)) / hours);
    let idle = [0, 1].map(|n| renewals[n] + work(&idle[n]) / hours);
    let reset = during(30, &|| {
        nodes
            .iter()
            .for_each(|node| _ = node.run("ss -HKtn state established dport = 6443"))
    });
    let restart = during(45, &restart_apiserver);

    let in_cluster = |hourly: [f64; 2]| hourly.map(|count| count * LARGEST_CLUSTER / 3600.0);
    let rows = [
        ("Idle: requests", "an hour", idle),
        (
            "Idle: requests of 5,000 nodes",
            "a second",
            in_cluster(idle),
        ),
        ("Idle: liveness checks", "an hour", liveness),
        (
            "Idle: liveness checks of 5,000 nodes",
            "a second",
            in_cluster(liveness),
        ),
        (
            "After a reset of its connections",
            "requests",
            reset.map(|uris| work(&uris)),
        ),
        (
            "After a restart of the apiserver",
            "requests",
            restart.map(|uris| work(&uris)),
        ),
    ];
    let figure = |(name, unit, [ours, theirs]): (&str, &str, [f64; 2])| {
        Figure::new(name, unit, ours).beside("kube-proxy", theirs)
    };
    rows.map(figure).into()
}

/// The URIs that a node has asked for so far.
fn requests(node: &Node) -> Vec<String> {
    let log = fs::read_to_string(lab_path("audit.log")).expect("read the audit log");
    let events = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let address = node.addresses().v4.to_string();
    events
        .filter(|event| event["stage"] == "RequestReceived" && event["sourceIPs"][0] == address)
        .filter_map(|event| Some(event["requestURI"].as_str()?.to_owned()))
        .collect()
}

fn timeout(uri: &str) -> Option<f64> {
    let (_, query) = uri.split_once('?')?;
    let mut pairs = query.split('&');
    pairs
        .find_map(|pair| pair.strip_prefix("timeoutSeconds="))?
        .parse()
        .ok()
}
