//! Pods that the real CNI plugins make.

use lb_tests::network::NODES;
use lb_tests::{Endpoint, Family, Host, SETTLE, eventually, output_of};
use serde_json::{Value, json};

use crate::stage::{POD_MTU, Scene, Stage, expect, scenes};

pub const SCENES: &[Scene] = scenes![ptp_with_portmap, ptp_with_bandwidth, macvlan];

/// Runs a plugin for a pod, and returns its result.
fn cni(stage: &Stage, verb: &str, pod: &Host, mut config: Value) -> Result<Value, String> {
    (config["cniVersion"], config["name"]) = ("1.0.0".into(), "lab".into());
    let mut plugin = stage
        .here()
        .command(format!("/usr/lib/cni/{}", config["type"].as_str().unwrap()));
    plugin.envs([
        ("CNI_COMMAND", verb),
        ("CNI_CONTAINERID", pod.name()),
        ("CNI_NETNS", &format!("/run/netns/{}", pod.name())),
        ("CNI_IFNAME", "eth0"),
        ("CNI_PATH", "/usr/lib/cni"),
    ]);
    Ok(output_of(&mut plugin, &config.to_string())?
        .parse()
        .unwrap_or_default())
}

/// A pod with the host number `number`, and the plugin's result.
fn ptp(stage: &Stage, name: &str, number: u16) -> (Host, Value) {
    let subnet = stage.here().pod_subnet();
    let pod = stage.here().unlinked_host(name, subnet.host(number));
    let address = |family| json!({ "address": subnet.on_link(pod.addresses(), family), "gateway": subnet.host(254).of(family) });
    let ipam = json!({
        "type": "static",
        "addresses": Family::BOTH.map(address),
        "routes": [{ "dst": "0.0.0.0/0" }, { "dst": "::/0" }],
    });
    let result = cni(
        stage,
        "ADD",
        &pod,
        json!({ "type": "ptp", "mtu": POD_MTU, "ipam": ipam }),
    );
    (pod, result.unwrap())
}

/// The pod reaches Services, and serves one.
fn expect_member(stage: &Stage, pod: &Host) {
    stage.expect_from(pod, &stage.near);
    stage.expect_from(pod, &stage.far);
    pod.serve(8080);
    let service = stage
        .lab
        .service(pod.name())
        .tcp_and_udp(80, 8080)
        .with_node_ports();
    let endpoint = Endpoint::at(pod.addresses()).patch(json!({ "nodeName": stage.here().name() }));
    stage.lab.apply(&service.slices([endpoint]));
    stage.lab.apply(&service);
    stage.expect_from(&stage.client, &service);
    stage.expect_from_outside(&service);
}

fn ptp_with_portmap(stage: &Stage) {
    let (pod, result) = ptp(stage, "mapped", 200);
    let mapping =
        |protocol| json!({ "hostPort": 8888, "containerPort": 8080, "protocol": protocol });
    let mappings = json!({ "portMappings": [mapping("tcp"), mapping("udp")] });
    let config = json!({ "type": "portmap", "runtimeConfig": mappings, "prevResult": result });
    cni(stage, "ADD", &pod, config).unwrap();
    expect_member(stage, &pod);
    for family in Family::BOTH {
        expect(
            stage.lab.outside(),
            stage.here().port(family, 8888),
            "mapped",
        );
    }
}

fn ptp_with_bandwidth(stage: &Stage) {
    let shape = |name, number| {
        let (pod, result) = ptp(stage, name, number);
        let (rate, burst) = (100_000_000, 10_000_000);
        let config = json!({
            "type": "bandwidth", "prevResult": result,
            "ingressRate": rate, "ingressBurst": burst, "egressRate": rate, "egressBurst": burst,
        });
        cni(stage, "ADD", &pod, config).map(|result| (pod, result))
    };
    // Without TCX, the first such pod of a node can lose the race for its link. The kubelet then
    // makes its sandbox again.
    let (pod, result) = shape("limited", 201)
        .or_else(|_| shape("limited-again", 202))
        .unwrap();
    expect_member(stage, &pod);

    let shaper = result["interfaces"].as_array().unwrap().last().unwrap()["name"]
        .as_str()
        .unwrap();
    eventually("the pod's packets have passed its shaper", SETTLE, || {
        let statistics = stage
            .here()
            .run(&format!("tc -json -stats qdisc show dev {shaper}"));
        statistics.parse::<Value>().unwrap()[0]["bytes"].as_u64() > Some(1_000_000)
    });
}

fn macvlan(stage: &Stage) {
    let pod = stage.here().unlinked_host("on-macvlan", NODES.host(150));
    let addresses =
        Family::BOTH.map(|family| json!({ "address": NODES.on_link(pod.addresses(), family) }));
    let config = json!({ "type": "macvlan", "master": "eth0", "ipam": { "type": "static", "addresses": addresses } });
    cni(stage, "ADD", &pod, config).unwrap();
    stage.here().add_sibling_macvlan(NODES.host(151), &pod);
    stage.expect_from(&pod, &stage.near);
    stage.expect_from(&pod, &stage.far);
    stage.expect_service();
}
