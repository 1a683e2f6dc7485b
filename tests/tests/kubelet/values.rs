//! The values files for other distributions, on imitations of their nodes.

use std::path::Path;

use lb_tests::Family::V4;
use lb_tests::network::{NODES, PODS};
use lb_tests::{
    Lab, Pod, Protocol, Proxy, SETTLE, Shape, Source, eventually, lab_path, write_file,
};
use serde_json::json;

use crate::chart;

#[test]
fn k3s() {
    let lab = lab(Shape::Vxlan);
    // The lab's pods have another network than those of k3s.
    let pods = format!("HOLDFAST_CLUSTER_CIDR={}", PODS.of(V4));
    serves_with("k3s", &[&pods], &lab, &lab.node(0).pod("backend"));
}

#[test]
fn eks() {
    let lab = lab(Shape::Routed);
    let (node, backend) = (lab.node(1), lab.node(1).pod("backend"));
    lab.add_second_uplink(node);
    lab.route_like_aws(node, &backend);
    serves_with("eks", &[], &lab, &backend);
}

fn lab(shape: Shape) -> Lab {
    Lab::builder()
        .nodes(2)
        .shape(shape)
        .source(Source::ApiServers(1))
        .proxy(Proxy::None)
        .start()
}

fn serves_with(file: &str, overrides: &[&str], lab: &Lab, backend: &Pod) {
    let (node, floating) = (lab.node(1), NODES.host(100));
    let client = node.pod("client");
    node.add_alias(NODES.on_link(floating, V4));
    backend.serve(8080);
    let web = lab.service("web").tcp_and_udp(80, 8080).with_node_ports();
    lab.apply(&web);
    lab.apply(&web.slices([backend]));

    let mut values = chart::read(&format!("helm/values/{file}.yaml"));
    values["apiServers"] = json!([format!("https://{}", lab.node(0).port(V4, 6443))]);
    let variables = chart::variables(&values).into_iter();
    let mut args = Vec::from_iter(variables.map(|(name, value)| format!("{name}={value}")));
    args.extend(overrides.iter().map(ToString::to_string));
    let flag = |name, path: &Path| format!("--{name}={}", path.display());
    args.extend([
        lb_tests::agent_binary().display().to_string(),
        "run".to_owned(),
        "--conntrack-max-per-core=0".to_owned(),
        format!("--node-name={}", node.name()),
        flag(
            "peer-key-file",
            &write_file("peer.key", "a key that lasts for one test"),
        ),
        flag("kubeconfig", &lab_path("kubeconfig")),
        flag("state-dir", &node.agent().state_dir()),
        flag("bpffs", &node.agent().bpffs()),
        flag("cgroup-root", node.cgroup_root()),
    ]);
    let agent = node.spawn(Path::new("env"), args);

    let calls = [
        (&*client, web.cluster_ip(V4, 80)),
        (&**node, web.cluster_ip(V4, 80)),
        (lab.outside(), node.port(V4, web.node_port(80))),
        (lab.outside(), (floating.v4, web.node_port(80)).into()),
    ];
    for (host, to) in calls {
        for protocol in Protocol::BOTH {
            eventually(&format!("{} reaches {to}", host.name()), SETTLE, || {
                agent.assert_alive();
                host.ask(protocol, to)
            });
        }
    }
}
