//! Direct return where what the entry node knows of an owner or a backend is stale or incomplete.

use std::thread::sleep;
use std::time::Duration;

use lb_tests::Habit::{Answers, Mute};
use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Family, Lab, Load, Proxy, SETTLE, eventually};
use serde_json::json;

use crate::routed::{Open, PORT, Routed, TARGET, from_files};

const SILENCE: Duration = Duration::from_millis(500);

fn wait_until_an_agent_is_missed(w: &Routed) {
    eventually("the entry node misses the agent", SETTLE, || {
        let peers = w.lab.node(0).agent().peers();
        let running = peers.iter().filter(|peer| peer["presence"] == "running");
        running.count() == 1
    });
}

#[test]
fn a_backend_is_still_reached_after_its_node_has_gone_back_to_kube_proxy() {
    let w = Routed::start(Lab::builder());
    w.publish(&w.web, &w.pods[..1]);
    let owner = w.lab.node(1);
    owner.proxy().stop();
    owner.agent().cleanup();
    owner.start_proxy(Proxy::Nftables);
    owner.wait_for_proxy();
    wait_until_an_agent_is_missed(&w);
    eventually("the backend answers", SETTLE, || {
        w.dial(Tcp, Family::V4).timeout(SILENCE).ask()
    });
}

#[test]
fn a_pod_that_replaces_another_is_reached_while_its_nodes_agent_is_down() {
    let w = Routed::start(from_files());
    w.publish(&w.web, &w.pods[..1]);
    let owner = w.lab.node(1);
    let next = owner.pod("next");
    next.serve(TARGET);
    owner.proxy().kill();
    wait_until_an_agent_is_missed(&w);
    w.publish(&w.web, [&next]);
    w.servers[0].stop();
    eventually("the new pod answers", SETTLE, || {
        w.dial(Tcp, Family::V4).timeout(SILENCE).ask()
    });
}

#[test]
fn flows_follow_their_owner_to_a_new_mac_address() {
    const MAC: &str = "02:00:00:00:14:01";
    let w = Routed::start(from_files());
    w.publish(&w.web, &w.pods[..1]);
    let flows = [Tcp, Udp].map(|protocol| Open::new(w.dial(protocol, Family::V4)));
    w.lab.node(1).ip(&format!("link set eth0 address {MAC}"));
    w.lab.router().ip("neighbour flush dev switch");
    for node in [0, 2] {
        w.lab.node(node).ip("neighbour flush dev eth0");
    }
    eventually("the entry node knows the address", SETTLE, || {
        w.lab
            .node(0)
            .agent()
            .peers()
            .iter()
            .any(|peer| peer["mac"] == MAC)
    });
    w.lab.node(0).agent().wait_for_owners(2);
    w.dial(Tcp, Family::V4).ask().unwrap();
    let answers = flows.each_ref().map(|open| open.0.ask());
    assert_eq!(answers, flows.map(|open| Ok(open.first_answer().clone())));
}

#[test]
fn a_rebooted_node_resets_no_connection_of_an_owner_whose_agent_it_has_not_met() {
    reboot_while_the_owners_agent_is_down("Cluster");
}

#[test]
fn a_rebooted_node_resets_no_connection_under_a_local_policy_either() {
    reboot_while_the_owners_agent_is_down("Local");
}

fn reboot_while_the_owners_agent_is_down(policy: &str) {
    let w = Routed::start(from_files());
    let policy = json!({ "externalTrafficPolicy": policy });
    w.publish(&w.web.clone().spec(policy), &w.pods[..1]);
    let (entry, owner) = (w.lab.node(0), w.lab.node(1));
    w.enter_by(&[1]);
    let open = Open::new(w.dial(Tcp, Family::V4));
    owner.proxy().kill();
    open.is_unchanged();

    entry.proxy().kill();
    entry.agent().lose_kernel_state();
    entry.proxy().start();
    entry.wait_for_proxy();
    w.enter_by(&[0]);
    // It is longer than an agent waits to meet the others.
    sleep(Duration::from_secs(6));
    std::thread::scope(|scope| {
        scope.spawn(|| open.is_unchanged());
        sleep(SILENCE);
        owner.proxy().start();
    });
}

#[test]
fn a_rebooted_node_resets_no_connection_whose_segments_come_as_it_starts() {
    let w = Routed::start(from_files());
    w.publish(&w.web, &w.pods[..1]);
    let entry = w.lab.node(0);
    let open = Vec::from_iter((0..100).map(|_| Open::new(w.dial(Tcp, Family::V4))));
    entry.proxy().kill();
    entry.agent().lose_kernel_state();
    std::thread::scope(|scope| {
        entry.proxy().start();
        eventually("the agent has made its maps", SETTLE, || {
            entry.agent().bpffs().join("lb_frontends").exists()
        });
        // With their retransmissions, they leave no gap of more than a few milliseconds for a second.
        for open in &open {
            scope.spawn(|| open.is_unchanged());
            sleep(Duration::from_millis(3));
        }
    });
}

#[test]
fn a_node_that_has_no_link_to_ask_on_resets_no_connection() {
    let w = Routed::start(from_files());
    w.publish(&w.web, &w.pods[..1]);
    let open = Family::BOTH.map(|family| Open::new(w.dial(Tcp, family)));
    let lone = w.lab.node(2);
    lone.proxy().kill();
    lone.agent().lose_kernel_state();
    lone.start_proxy(Proxy::holdfast_with(&["--segment-interface", "absent"]));
    lone.wait_for_proxy();
    w.enter_by(&[2]);
    std::thread::scope(|scope| {
        for open in &open {
            scope.spawn(|| open.is_unchanged());
        }
        eventually("their segments are dropped", SETTLE, || {
            lone.metric(r#"holdfast_drops_total{reason="owner_unknown"}"#) >= 4.0
        });
        w.enter_by(&[0]);
    });
}

#[test]
fn a_backend_is_not_evicted_for_young_streams_that_came_by_another_node() {
    let w = Routed::start(from_files().nodes(4));
    let web = w.web.clone().port(Udp, PORT + 1, TARGET);
    w.publish(&web, &w.pods);
    let dial = |client, port, to| {
        let frontend = (w.addresses.of(Family::V4), to).into();
        let dial = w.lab.outside().dial(Udp, frontend);
        dial.source_address(client).source_port(port)
    };
    // For each client, the source ports that lead to either backend, as its other port shows.
    let clients = w.lab.outside_crowd(Family::V4);
    let ports = Vec::from_iter(clients[..2].iter().map(|&client| {
        let is_first = |port: &u16| dial(client, *port, PORT + 1).ask().unwrap().server == "web-1";
        let (first, second): (Vec<_>, Vec<_>) = (20_000..20_080).partition(is_first);
        (client, first[0], second)
    }));
    let open = |(client, port, _): &(_, u16, _)| Open::new(dial(*client, *port, PORT));
    let streams = Vec::from_iter(ports.iter().map(open));

    w.enter_by(&[3]);
    for round in 0..20 {
        for (stream, (client, _, others)) in streams.iter().zip(&ports) {
            for _ in 0..2 {
                stream.is_unchanged();
                sleep(Duration::from_millis(60));
            }
            dial(*client, others[round], PORT).ask().unwrap();
        }
        let backends = w.lab.node(3).agent().backends();
        let evicted = backends.iter().find(|it| it.state == "evicted");
        assert!(evicted.is_none(), "{evicted:?}");
    }
}

#[test]
fn a_firewall_that_closes_the_peers_port_resets_no_connection() {
    let w = Routed::start(from_files());
    let open = w.open(Tcp, 2);
    w.lab.node(1).nft(
        "table inet guard {
            chain input {
                type filter hook input priority filter
                meta l4proto { tcp, udp } th dport 10256 drop
            }
            chain output {
                type filter hook output priority filter
                udp dport 10256 drop
            }
        }",
    );
    // It is longer than `--dead-after`.
    for _ in 0..16 {
        sleep(SILENCE);
        open.iter().for_each(Open::is_unchanged);
    }
}

#[test]
fn a_mute_backend_is_evicted_although_the_entry_node_sees_no_replies() {
    const MOODY: u16 = 7000;
    let w = Routed::start(from_files());
    let [_survivor, victim] = (w.pods.each_ref()).map(|pod| pod.serve_with(MOODY, Answers(0, 0)));
    let web = w.web.clone().port(Tcp, MOODY, MOODY);
    w.publish(&web, &w.pods);
    let client = w.lab.outside().clone();
    let frontend = (w.addresses.of(Family::V4), MOODY).into();
    let ask = move || client.dial(Tcp, frontend).timeout(SILENCE).ask();
    let for_load = ask.clone();
    let _load = Load::start(Duration::from_millis(40), move |_| Ok(for_load()?.server));
    victim.set(Mute);
    eventually("twenty flows in a row are answered", SETTLE, || {
        (0..20).all(|_| ask().is_ok())
    });
}

#[test]
fn an_owner_that_has_lost_the_apiserver_is_not_trusted_with_a_pod_that_it_does_not_know() {
    let w = Routed::start(Lab::builder());
    w.publish(&w.web, &w.pods[..1]);
    let owner = w.lab.node(1);
    let next = owner.pod("next");
    next.serve(TARGET);
    owner.nft("table inet deaf { chain input { type filter hook input priority 0; tcp sport 6443 drop; }; }");
    w.lab.apply(&w.web.slices([&next]));
    w.servers[0].stop();
    eventually("the new pod answers", SETTLE, || {
        w.dial(Tcp, Family::V4).timeout(SILENCE).ask()
    });
    let explanation = w
        .lab
        .node(0)
        .agent()
        .try_run(&["explain", "default/web"])
        .unwrap();
    assert!(
        explanation.contains("disagree on its backends"),
        "{explanation}"
    );
}

#[test]
fn a_backend_learns_of_a_narrow_hop_whose_errors_come_by_another_node() {
    let w = Routed::start(from_files());
    w.publish(&w.web, &w.pods[..1]);
    for family in Family::BOTH {
        let (frontend, client) = (w.addresses.of(family), w.lab.outside().address(family));
        let (ip, other) = (
            format!("ip -{}", &family.name()[3..]),
            w.lab.node(2).address(family),
        );
        w.lab.router().run(&format!(
            "{ip} route replace {client} dev outside mtu lock 1300
             {ip} route add {frontend} via {other} table 9
             {ip} rule add iif lo table 9"
        ));
        w.dial(Tcp, family)
            .connect()
            .unwrap()
            .echo(100_000)
            .unwrap();
    }
    let found = "holdfast_owner_searches_total{outcome=\"found\"}";
    assert!(w.lab.node(2).metric(found) >= 2.0);
}
