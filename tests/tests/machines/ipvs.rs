//! From kube-proxy's IPVS mode to Holdfast, under traffic.

use std::time::Duration;

use lb_tests::Protocol::Tcp;
use lb_tests::{
    Connection, Family, Host, Lab, Load, Protocol, Proxy, SETTLE, eventually, output_of, tool,
};
use serde_json::{Value, json};

lb_tests::tests![migrate_under_traffic];

fn migrate_under_traffic() {
    let lab = Lab::builder().nodes(2).proxy(Proxy::None);
    let lab = lab
        .proxy_on(1, Proxy::KubeProxy("ipvs", &["--ipvs-scheduler=lc"]))
        .start();
    let node = lab.node(1);
    let (client, backend) = (node.pod("client"), lab.node(0).pod("backend"));
    backend.serve(8080);
    let web = lab.service("web").tcp_and_udp(80, 8080).with_node_ports();
    lab.apply(&web);
    lab.apply(&web.slices([&backend]));

    let calls = Vec::from_iter(Family::BOTH.into_iter().flat_map(|family| {
        [
            (Host::clone(&client), web.cluster_ip(family, 80)),
            (Host::clone(node), web.cluster_ip(family, 80)),
            (lab.outside().clone(), node.port(family, web.node_port(80))),
        ]
    }));
    let connect = || -> Vec<Connection> {
        let open = |(host, to): &(Host, _)| {
            eventually("web answers", SETTLE, || {
                host.dial(Tcp, *to).timeout(SETTLE / 100).ask()
            });
            host.dial(Tcp, *to).connect().unwrap()
        };
        calls.iter().map(open).collect()
    };
    let expect_alive = |connections: &[Connection]| {
        for connection in connections {
            assert!(connection.ask().is_ok(), "{connection:?}");
        }
    };
    let inherited = connect();

    let values = output_of(node.agent().doctor().arg("--chart-values"), "").unwrap();
    assert_eq!(
        values.parse::<Value>().unwrap()["nodePortAddresses"],
        json!(["0.0.0.0/0", "::/0"])
    );
    let findings = node.agent().doctor().output().unwrap().stdout;
    assert!(
        String::from_utf8(findings)
            .unwrap()
            .contains("IPVS scheduler lc")
    );

    node.add_clsact_qdiscs();
    let targets = calls.clone();
    let load = Load::start(Duration::from_millis(200), move |number| {
        let ((host, to), protocol) = (
            &targets[number / 2 % targets.len()],
            Protocol::BOTH[number % 2],
        );
        Ok(host.ask(protocol, *to)?.server)
    });
    let kube_proxy = node.proxy();
    node.start_proxy(Proxy::holdfast_with(&["--health=off"]));
    eventually("the agent is ready", 3 * SETTLE, || {
        node.agent().try_run(&["status", "--check"])
    });
    let ours = connect();
    assert!(
        node.agent()
            .try_run(&["flows"])
            .unwrap()
            .contains("default/web")
    );
    kube_proxy.stop();
    expect_alive(&inherited);

    // The cleanup removes IPVS's virtual servers, and with them the connections that it opened.
    drop(inherited);
    let clean_up = || output_of(node.command(tool("kube-proxy")).arg("--cleanup"), "");
    // It starts with the chains of the iptables mode, to which those of this mode still refer.
    assert!(clean_up().unwrap_err().contains("CHAIN_DEL failed"));
    clean_up().unwrap();
    assert!(!node.run("ip link").contains("kube-ipvs0"));
    node.agent().wait_for_routes(web.cluster_ips());
    expect_alive(&ours);
    expect_alive(&connect());
    let timeline = load.stop();
    assert!(
        timeline.attempts().len() > 50 && timeline.failures().is_empty(),
        "{:?}",
        timeline.failures()
    );
}
