//! What a Service keeps under direct return, while its traffic enters by one node.

use std::collections::BTreeSet;
use std::time::Duration;

use lb_tests::Protocol::{self, Tcp, Udp};
use lb_tests::{Builder, Failure, Family, Host, SETTLE, Shape, Xdp, eventually};
use serde_json::json;

use crate::routed::{Open, Routed, TARGET, annotated, from_files};

const BULK: usize = 2 << 20;
const SILENCE: Duration = Duration::from_millis(300);

fn paths() -> impl Iterator<Item = (Protocol, Family)> {
    (Protocol::BOTH.into_iter()).flat_map(|protocol| Family::BOTH.map(|family| (protocol, family)))
}

fn bytes_sent(node: &Host) -> usize {
    let links: serde_json::Value =
        serde_json::from_str(&node.run("ip -j -s link show eth0")).unwrap();
    links[0]["stats64"]["tx"]["bytes"].as_u64().unwrap() as usize
}

fn pods_see_the_client_and_answer_it_directly(builder: Builder, path: &str) {
    let w = Routed::start(builder);
    let entry = w.lab.node(0);
    for open in Protocol::BOTH
        .into_iter()
        .flat_map(|protocol| w.open(protocol, 2))
    {
        assert!(
            w.is_client(open.first_answer()),
            "{:?}",
            open.first_answer()
        );
        open.is_unchanged();
    }
    for family in Family::BOTH {
        // The echo's way back does not pass the entry node.
        let before = bytes_sent(entry);
        w.dial(Tcp, family).connect().unwrap().echo(BULK).unwrap();
        let sent = bytes_sent(entry) - before;
        assert!(sent < BULK * 3 / 2, "{sent}");

        // Where a pod's MTU is smaller, an IPv6 client learns of that by losing a datagram.
        eventually("a large datagram comes back", SETTLE, || {
            w.dial(Udp, family).timeout(SILENCE).connect()?.echo(4000)
        });
        let datagrams = w.dial(Udp, family).connect().unwrap();
        for length in [4000, 100, 9000] {
            datagrams.echo(length).unwrap();
        }
    }
    assert!(entry.metric(&format!("holdfast_packets_total{{path=\"{path}\"}}")) > 20.0);

    let open = Open::new(w.dial(Tcp, Family::V4));
    let flows = entry.agent().try_run(&["flows"]).unwrap();
    let client = open.0.local_address().to_string();
    let flow = flows.lines().find(|line| line.contains(&client));
    assert!(flow.is_some_and(|line| line.contains("handed")), "{flows}");

    // The router is a narrow hop toward the client, which only its ICMP tells the backend.
    for address in w.lab.outside().addresses().both() {
        (w.lab.router()).ip(&format!(
            "route replace {address} dev outside mtu lock 1300"
        ));
    }
    for family in Family::BOTH {
        w.dial(Tcp, family).connect().unwrap().echo(BULK).unwrap();
    }
}

#[test]
fn in_tc_pods_see_the_client_and_answer_it_directly() {
    pods_see_the_client_and_answer_it_directly(from_files(), "tc_handed");
}

#[test]
fn in_xdp_pods_see_the_client_and_answer_it_directly() {
    let builder = from_files()
        .shape(Shape::Vxlan)
        .xdp(Xdp::Native)
        .offload(false);
    pods_see_the_client_and_answer_it_directly(builder, "xdp_handed");
}

#[test]
fn source_ranges_policies_and_the_annotation_apply() {
    let w = Routed::start(from_files().shape(Shape::Routed).offload(false));
    let strangers = Family::BOTH.map(|family| w.lab.outside_crowd(family)[0]);
    let admits_only_the_client = || {
        for (protocol, family) in paths() {
            let dial = w.dial(protocol, family);
            assert!(w.is_client(&dial.ask().unwrap()));
            let stranger = dial.source_address(strangers[family as usize]);
            assert_eq!(stranger.timeout(SILENCE).ask(), Err(Failure::TimedOut));
        }
    };
    let ranges = w.lab.outside().addresses().both().map(ipnet::IpNet::from);
    let guarded = (w.web.clone()).spec(json!({ "loadBalancerSourceRanges": ranges }));
    w.publish(&guarded, &w.pods);
    admits_only_the_client();

    // A NetworkPolicy on the backend's node sees the client.
    w.publish(&w.web, &w.pods[..1]);
    let [v4, v6] = strangers;
    w.lab.node(1).nft(&format!(
        "table inet guard {{
            chain forward {{
                type filter hook forward priority filter + 1
                ip saddr {v4} drop
                ip6 saddr {v6} drop
            }}
        }}"
    ));
    admits_only_the_client();

    // A backend on its node's own network, and one on the entry node.
    w.lab.node(2).serve(TARGET);
    let near = w.lab.node(0).pod("near");
    near.serve(TARGET);
    w.publish(&w.web, [w.lab.node(2).endpoint(), near.endpoint()]);
    for open in Protocol::BOTH
        .into_iter()
        .flat_map(|protocol| w.open(protocol, 2))
    {
        assert!(
            w.is_client(open.first_answer()),
            "{:?}",
            open.first_answer()
        );
    }

    w.publish(&w.web, &w.pods);
    let older = w.open(Tcp, 2);
    w.publish(&annotated(w.web.clone(), "off"), &w.pods);
    for (protocol, family) in paths() {
        assert!(!w.is_client(&w.dial(protocol, family).ask().unwrap()));
    }
    older.iter().for_each(Open::is_unchanged);
}

#[test]
fn a_client_with_affinity_keeps_its_backend_by_whichever_node_it_enters() {
    let w = Routed::start(from_files());
    let more = [1, 2, 2].map(|node| w.lab.node(node).pod(&format!("more-{}", fastrand::u16(..))));
    more.iter().for_each(|pod| _ = pod.serve(TARGET));
    let sticky = w.web.clone().spec(json!({ "sessionAffinity": "ClientIP" }));
    w.publish(&sticky, w.pods.iter().chain(&more));
    for family in Family::BOTH {
        let clients = w.lab.outside_crowd(family);
        let servers = || {
            let ask = |client| {
                w.dial(Tcp, family)
                    .source_address(client)
                    .ask()
                    .unwrap()
                    .server
            };
            Vec::from_iter(clients.iter().copied().map(ask))
        };
        w.enter_by(&[0]);
        let first = servers();
        assert!(BTreeSet::from_iter(&first).len() > 1, "{first:?}");
        for node in [0, 1, 2] {
            w.enter_by(&[node]);
            assert_eq!(servers(), first, "by node {node}");
        }
    }
}

#[test]
fn a_refusal_is_retried_and_its_backend_evicted_and_the_last_reaches_the_client() {
    let w = Routed::start(from_files());
    let entry = w.lab.node(0);
    w.servers[0].stop();
    eventually("the entry node evicts the backend", SETTLE, || {
        assert_eq!(w.dial(Tcp, Family::V4).ask().unwrap().server, "web-2");
        let mut backends = entry.agent().backends().into_iter();
        backends.any(|it| it.address == w.pods[0].address(Family::V4) && it.state == "evicted")
    });

    w.publish(&w.web, &w.pods[..1]);
    for (protocol, family) in paths() {
        assert_eq!(w.dial(protocol, family).ask(), Err(Failure::Refused));
    }
}

#[test]
fn of_two_backends_that_answer_one_syn_the_client_hears_only_the_current() {
    const CONNECTIONS: usize = 24;
    let w = Routed::start(from_files());
    let (entry, client) = (w.lab.node(0), w.lab.outside().address(Family::V4));
    for pod in &w.pods {
        pod.nft(&format!(
            "table inet loss {{ chain output {{ type filter hook output priority 0; ip daddr {client} drop; }}; }}"
        ));
    }
    std::thread::scope(|scope| {
        for _ in 0..CONNECTIONS {
            scope.spawn(|| Open::new(w.dial(Tcp, Family::V4)).is_unchanged());
        }
        // Each backend then has every connection half open, and repeats its lost answers.
        eventually("every connection has been retried", SETTLE, || {
            entry.metric("holdfast_retries_total") >= CONNECTIONS as f64
        });
        w.pods
            .iter()
            .for_each(|pod| pod.nft("delete table inet loss"));
    });
    eventually("a stale answer has been dropped", SETTLE, || {
        entry.metric("holdfast_drops_total{reason=\"stale_answer\"}") > 0.0
    });
}

#[test]
fn the_clients_of_a_dead_owner_are_reset_and_no_others() {
    let w = Routed::start(from_files());
    let open = w.open(Tcp, 2);
    // These are of the same backends, but the node that now has the address has never seen them.
    w.enter_by(&[2]);
    let unseen = w.open(Tcp, 2);
    w.enter_by(&[0]);
    let entry = w.lab.node(0).agent();
    entry.wait_for_nodes(2);
    eventually("the peers have answered a probe", SETTLE, || {
        (entry.peers().iter()).all(|peer| peer["hasAnsweredProbe"] == true)
    });
    w.lab.node(1).cut();

    let is_reset = |failure| matches!(failure, Failure::Other(text) if text.contains("reset"));
    std::thread::scope(|scope| {
        for (open, writes) in
            (open.iter().map(|it| (it, false))).chain(unseen.iter().map(|it| (it, true)))
        {
            scope.spawn(move || match open.server() {
                "web-2" => open.is_unchanged(),
                _ if writes => assert!(is_reset(open.0.ask().unwrap_err())),
                _ => assert!(is_reset(open.0.receive().unwrap_err())),
            });
        }
    });
    for family in Family::BOTH {
        assert_eq!(w.dial(Tcp, family).ask().unwrap().server, "web-2");
    }
}
