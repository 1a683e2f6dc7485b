//! What is on a node that Holdfast cannot work beside, and the way from kube-proxy.

use lb_tests::network::{NODES, PODS};
use lb_tests::{Family, Lab, Node, Proxy, SETTLE, Shape, Source, eventually, output_of};
use serde_json::{Value, json};

use crate::tools::shop;

/// The checks that did not pass, as `check: finding`.
fn complaints(node: &Node) -> Vec<String> {
    let output = node.agent().doctor().arg("-o=json").output().unwrap();
    let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        output.status.success(),
        findings
            .iter()
            .all(|finding| finding["severity"] != "error")
    );
    let complaints = findings
        .iter()
        .filter(|finding| finding["severity"] != "ok");
    complaints
        .inspect(|finding| assert!(finding["cure"].is_string(), "{finding}"))
        .map(|finding| {
            format!(
                "{}: {}",
                finding["check"].as_str().unwrap(),
                finding["finding"].as_str().unwrap()
            )
        })
        .collect()
}

#[test]
fn doctor_finds_what_is_wrong_and_nothing_else() {
    let (lab, ..) = shop(Proxy::holdfast());
    let node = lab.node(0);
    assert_eq!(complaints(node), Vec::<String>::new());

    node.sysctl("bridge/bridge-nf-call-iptables", "0");
    node.nft(
        "table inet host {
            chain by_port { tcp dport 30080 drop; }
            chain by_range { udp dport 30000-32767 accept; }
            chain by_status { ct status dnat accept; }
            chain harmless { tcp dport 22 accept; tcp sport 30080 accept; ct status snat accept; }
        }",
    );
    node.run("iptables-nft -A INPUT -p tcp --dport 30081 -j DROP");
    // As ufw opens the health-check ports, as Calico has it, and as Docker with a trusted device.
    node.run(
        "ip6tables-nft -A INPUT -p tcp --dport 30000:32767 -j ACCEPT &&
         ip6tables-nft -N empty && ip6tables-nft -A OUTPUT -m conntrack ! --ctstate DNAT -j empty &&
         iptables-nft -t raw -A PREROUTING -d 172.17.0.2 -i cni0 -j ACCEPT &&
         iptables-nft -t raw -A PREROUTING -d 172.17.0.2 ! -i docker0 -j DROP",
    );
    node.run("iptables-nft -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT");
    node.run("iptables-nft -A OUTPUT -m conntrack --ctstate ESTABLISHED,SNAT -j ACCEPT");
    // Without its pin, the agent's own hook is a stranger's.
    node.proxy().pause();
    std::fs::remove_file(node.agent().bpffs().join("link_connect4")).unwrap();

    let found = complaints(node);
    let expected = [
        "sysctls: net.bridge.bridge-nf-call-iptables is off",
        "other proxies: another eBPF program",
        "firewall: the chain FORWARD of table filter matches DNAT",
        "firewall: the chain INPUT of table filter matches a NodePort",
        "firewall: the chain by_port of table host matches a NodePort",
        "firewall: the chain by_range of table host matches a NodePort",
        "firewall: the chain by_status of table host matches DNAT",
    ];
    assert!(
        found.len() == expected.len()
            && found
                .iter()
                .zip(expected)
                .all(|(found, start)| found.starts_with(start)),
        "{found:#?}"
    );
}

#[test]
fn doctor_finds_kube_proxy_and_then_its_rules() {
    let lab = Lab::builder().nodes(1).proxy(Proxy::Nftables).start();
    let node = lab.node(0);
    eventually("its rules exist", SETTLE, || {
        node.run("nft list ruleset").contains("vmap @service-ips")
    });
    assert_eq!(
        complaints(node),
        ["kube-proxy: kube-proxy is running, in nftables mode"]
    );
    node.proxy().stop();
    assert_eq!(
        complaints(node),
        ["kube-proxy: kube-proxy has left its rules behind"]
    );
}

#[test]
fn doctor_gives_the_chart_values_that_keep_kube_proxys_behaviour() {
    const FLAGS: &[&str] = &[
        "--masquerade-all",
        "--nodeport-addresses=192.168.50.0/24",
        "--healthz-bind-address=127.0.0.1:10300",
        "--metrics-bind-address=0.0.0.0:10249",
        "--conntrack-min=7",
    ];
    let lab = Lab::builder()
        .nodes(3)
        .proxy(Proxy::Iptables)
        .proxy_on(1, Proxy::Nftables);
    let lab = lab.proxy_on(2, Proxy::KubeProxy("nftables", FLAGS)).start();
    let values = |node: &Node| -> Value {
        let printed = output_of(node.agent().doctor().arg("--chart-values"), "");
        printed.unwrap().parse().unwrap()
    };
    assert_eq!(
        values(lab.node(0))["nodePortAddresses"],
        json!(["0.0.0.0/0", "::/0"])
    );
    assert_eq!(values(lab.node(1))["nodePortAddresses"], json!(["primary"]));
    assert_eq!(values(lab.node(1))["masqueradeAll"], false);
    let expected = json!({
        "clusterCIDRs": PODS.both(),
        "nodePortAddresses": ["192.168.50.0/24"],
        "masqueradeAll": true,
        "conntrack": { "maxPerCore": 0, "min": 7, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s" },
        "healthz": { "bindAddress": "127.0.0.1", "port": 10300 },
        "metrics": { "bindAddress": "0.0.0.0", "port": 10249 },
    });
    assert_eq!(values(lab.node(2)), expected);

    lab.node(2).proxy().stop();
    let error = output_of(lab.node(2).agent().doctor().arg("--chart-values"), "").unwrap_err();
    assert!(
        error.contains("no kube-proxy tells its settings"),
        "{error}"
    );
}

#[test]
fn a_node_port_that_only_kube_proxys_rules_serve_is_named() {
    let lab = Lab::builder().nodes(1).proxy(Proxy::Iptables).start();
    let (node, floating) = (lab.node(0), NODES.host(100).v4);
    lab.apply(&lab.service("web").tcp_and_udp(80, 8080).with_node_ports());
    node.ip(&format!("address add {floating}/32 dev eth0"));
    node.proxy().stop();
    let words = ["only kube-proxy's rules serve", &floating.to_string()];
    assert!(
        complaints(node)
            .iter()
            .any(|found| words.iter().all(|word| found.contains(word)))
    );
    node.start_proxy(Proxy::holdfast());
    node.wait_for_proxy();
    node.agent()
        .wait_for_problem(&[words[1], "default/web", "--nodeport-addresses"]);
}

#[test]
fn a_range_up_to_the_last_port_opens_the_health_check_ports() {
    let (lab, ..) = shop(Proxy::holdfast());
    lab.node(0).nft(
        "table inet host {
            chain input { type filter hook input priority 0; policy drop; iif lo accept; tcp dport { 22, 1024-65535 } accept; }
        }",
    );
    assert_eq!(complaints(lab.node(0)), [""; 0]);
}

#[test]
fn what_cannot_work_is_named_by_the_agent_and_by_doctor() {
    let lab = Lab::builder()
        .nodes(2)
        .shape(Shape::Vxlan)
        .source(Source::Files)
        .start();
    let (node, peer) = (lab.node(0), lab.node(1).address(Family::V4));
    let (pod, balanced) = (node.pod("backend"), node.virtual_ips());
    let web = lab
        .service("web")
        .tcp_and_udp(69, 8080)
        .load_balancer(balanced);
    let web = web.spec(json!({ "externalTrafficPolicy": "Local" }));
    lab.apply(&web);
    lab.apply(&web.slices([&pod]));
    assert_eq!(node.agent().problems(), [""; 0]);

    let (address, device, port) = (pod.address(Family::V4), pod.device(), web.node_port(69));
    let (own, pods) = (
        node.address(Family::V4),
        lab.node(1).pod_subnet().of(Family::V4),
    );
    let balancer = balanced.v4;
    let cases: [(String, &[&str]); 12] = [
        (
            format!("iptables -t mangle -A PREROUTING -m conntrack --ctorigdst {balancer} -j MARK --set-mark 1"),
            &["chain PREROUTING of table mangle matches original destinations"],
        ),
        (
            format!("nft 'table ip steer {{ chain replies {{ ct original ip daddr {balancer} meta mark set 1; }}; }}'"),
            &["chain replies of table steer matches original destinations"],
        ),
        (
            "ip6tables -A OUTPUT -d fd00::/64 -j ACCEPT; ip6tables -A FORWARD -j REJECT".into(),
            &["IPv6 chain FORWARD", "drops by default"],
        ),
        (
            format!("iptables -t raw -A PREROUTING -d {address} ! -i docker0 -j DROP"),
            &["drops what is sent to", "trusted_host_interfaces"],
        ),
        (
            "iptables -t raw -A PREROUTING -p udp --dport 69 -j CT --helper tftp".into(),
            &["conntrack helper"],
        ),
        (
            format!("tc qdisc add dev {device} clsact; tc filter add dev {device} ingress bpf bytecode '1,6 0 0 0'"),
            &["another BPF program", &device],
        ),
        (
            "iptables -P FORWARD DROP; iptables -A FORWARD -i cni0 -j ACCEPT".into(),
            &["the chain FORWARD", "drops by default"],
        ),
        ("iptables -P INPUT DROP".into(), &["chain INPUT", "health-check port"]),
        (
            format!("iptables -t mangle -N closed; iptables -t mangle -A PREROUTING -j closed
                     iptables -t mangle -A closed -p tcp -m multiport --dports 22,{port}:32000 -j DROP"),
            &["chain closed", "matches a NodePort"],
        ),
        (
            "nft 'table inet host { set ports { type inet_service; flags interval; elements = { 29000-31000 }; };
                  chain early { type filter hook prerouting priority mangle; tcp dport @ports drop; }; }'".into(),
            &["chain early", "matches a NodePort"],
        ),
        (
            "iptables -t nat -N KUBE-MARK-MASQ; iptables -t nat -N CNI-DN; iptables -t nat -A CNI-DN -j KUBE-MARK-MASQ".into(),
            &["KUBE-MARK-MASQ", "externalSetMarkChain"],
        ),
        (
            format!("ip xfrm policy add dst {pods} dir out tmpl src {own} dst {peer} proto esp mode tunnel"),
            &["IPsec policies", "externalTrafficPolicy"],
        ),
    ];
    cases.iter().for_each(|(change, _)| _ = node.run(change));
    let found = complaints(node);
    for (_, words) in cases {
        node.agent().wait_for_problem(words);
        assert!(
            found.iter().any(|found| found.contains(words[0])),
            "{words:?}: {found:#?}"
        );
    }
    // Only the agent knows which addresses are frontends.
    node.run(&format!(
        "iptables -t raw -A PREROUTING -d {balancer} -j DROP"
    ));
    node.agent()
        .wait_for_problem(&["guards", "loadBalancerSourceRanges"]);
    let unnamed = node
        .agent()
        .problems()
        .into_iter()
        .filter(|problem| !problem.contains("default/web"));
    assert_eq!(unnamed.count(), ["a filter", "portmap's chain"].len());
}

#[test]
fn a_lone_tcx_program_on_a_pod_link_is_found() {
    let (lab, ..) = shop(Proxy::holdfast());
    let node = lab.node(0);
    // Without its pins, the agent's own programs are a stranger's.
    node.proxy().pause();
    for pin in std::fs::read_dir(node.agent().bpffs()).unwrap().flatten() {
        if pin
            .file_name()
            .to_string_lossy()
            .starts_with("link_ingress_")
        {
            std::fs::remove_file(pin.path()).unwrap();
        }
    }
    let found = complaints(node);
    assert!(
        found
            .iter()
            .any(|found| found.contains("is on the pod link")),
        "{found:#?}"
    );
}
