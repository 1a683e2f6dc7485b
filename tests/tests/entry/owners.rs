//! Connections that come to enter by another node.

use std::thread::sleep;
use std::time::Duration;

use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Failure, Family, Lab, Load, Proxy, SETTLE, Xdp, eventually};
use serde_json::json;

use crate::routed::{Open, Routed, TARGET, from_files};

fn all_are_unchanged(flows: &[Open]) {
    std::thread::scope(|scope| {
        for open in flows {
            scope.spawn(|| open.is_unchanged());
        }
    });
}

#[test]
fn flows_outlive_their_entry_node_even_if_their_backend_is_draining() {
    let w = Routed::start(from_files().nodes(4));
    let (connections, streams) = (w.open(Tcp, 2), w.open(Udp, 2));
    eventually("the streams have lasted", SETTLE, || {
        all_are_unchanged(&streams);
        let flows = [1, 2].map(|node| w.lab.node(node).agent().try_run(&["flows"]).unwrap());
        let is_stream = |line: &&str| line.contains("UDP") && line.contains("established");
        flows.concat().lines().filter(is_stream).count() == streams.len()
    });
    w.publish(
        &w.web,
        [w.pods[0].endpoint().draining(), w.pods[1].endpoint()],
    );

    w.lab.node(0).cut();
    for entry in [3, 2, 1] {
        w.enter_by(&[entry]);
        all_are_unchanged(&connections);
        // A stream's first datagram by a new node goes where a new flow would.
        for stream in &streams {
            eventually("the stream is back with its backend", SETTLE, || {
                stream.0.ask().as_ref() == Ok(stream.first_answer())
            });
        }
    }
    let found = "holdfast_owner_searches_total{outcome=\"found\"}";
    assert!(w.lab.node(3).metric(found) >= connections.len() as f64);
}

#[test]
fn no_connection_breaks_while_the_route_flips_and_agents_restart() {
    let w = Routed::start(from_files().xdp(Xdp::Native).offload(false));
    let (open, streams) = (w.open(Tcp, 2), w.open(Udp, 2));
    // With so few ports, a node often has an older connection of the same tuple.
    w.lab
        .outside()
        .sysctl("ipv4/ip_local_port_range", "40000 40060");
    let (client, frontends) = (
        w.lab.outside().clone(),
        Family::BOTH.map(|it| w.frontend(it)),
    );
    let load = Load::start(Duration::from_millis(80), move |number| {
        let connection = client
            .dial(Tcp, frontends[number % 2])
            .timeout(SETTLE)
            .connect()?;
        let first = connection.ask()?;
        sleep(Duration::from_millis(200));
        assert_eq!(connection.ask()?, first);
        connection.reset();
        Ok(first.server)
    });
    for round in 0..12 {
        w.enter_by([&[0][..], &[1], &[0, 1, 2], &[2]][round % 4]);
        all_are_unchanged(&open);
        all_are_unchanged(&streams);
        if round % 4 == 2 {
            let node = w.lab.node(round / 4);
            node.proxy().kill();
            node.proxy().start();
            node.wait_for_proxy();
            node.agent().wait_for_owners(2);
        }
    }
    let timeline = load.stop();
    assert!(timeline.failures().is_empty(), "{:?}", timeline.failures());
    assert_eq!(timeline.servers().len(), 2);
}

#[test]
fn under_a_local_policy_connections_stay_with_the_node_that_has_lost_the_address() {
    let w = Routed::start(from_files());
    w.publish(
        &w.web
            .clone()
            .spec(json!({ "externalTrafficPolicy": "Local" })),
        &w.pods,
    );
    w.enter_by(&[1]);
    let open = w.open(Tcp, 1);
    // As keepalived would, the next node takes the address as its own.
    for address in w.addresses.both() {
        w.lab.node(2).add_alias(address.into());
    }
    w.enter_by(&[2]);
    all_are_unchanged(&open);
    assert!(w.open(Tcp, 1).iter().all(|open| open.server() == "web-2"));
}

#[test]
fn a_connection_that_nobody_owns_is_reset_but_not_while_an_agent_cannot_answer() {
    let w = Routed::start(from_files());
    w.publish(&w.web, &w.pods[..1]);
    let (owner, [kept, lost]) = (w.lab.node(1), [(); 2].map(|()| w.open(Tcp, 1)));

    owner.proxy().pause();
    w.enter_by(&[2]);
    std::thread::scope(|scope| {
        scope.spawn(|| all_are_unchanged(&kept));
        // It is longer than `--dead-after`.
        sleep(Duration::from_secs(7));
        owner.proxy().resume();
    });

    // A reboot.
    owner.proxy().stop();
    owner.agent().cleanup();
    owner.proxy().start();
    owner.wait_for_proxy();
    owner.agent().wait_for_owners(2);
    // The second has never seen these, and the first hands them to the node that has forgotten.
    for (entry, open) in [2, 0].into_iter().cycle().zip(&lost) {
        w.enter_by(&[entry]);
        let failure = open.0.ask().unwrap_err();
        assert!(
            matches!(&failure, Failure::Other(text) if text.contains("reset")),
            "{failure:?}"
        );
    }
}

#[test]
fn connections_that_kube_proxy_made_stay_with_conntrack() {
    let w = Routed::unsettled(Lab::builder().proxy_on(0, Proxy::Nftables));
    eventually("kube-proxy serves", SETTLE, || {
        (Family::BOTH.iter()).all(|&it| {
            w.dial(Tcp, it)
                .timeout(Duration::from_millis(200))
                .ask()
                .is_ok()
        })
    });
    let (entry, inherited) = (w.lab.node(0), w.open(Tcp, 2));

    // A backend's node that runs kube-proxy is reached by masquerade, and `explain` says so.
    let far = entry.pod("far");
    far.serve(TARGET);
    w.publish(&w.web, w.pods.iter().chain([&far]));
    w.lab.node(1).agent().wait_for_owners(1);
    w.enter_by(&[1]);
    let open = w.open(Tcp, 3);
    for open in &open {
        assert_eq!(w.is_client(open.first_answer()), open.server() != "far");
    }
    let explanation = w
        .lab
        .node(1)
        .agent()
        .try_run(&["explain", "default/web"])
        .unwrap();
    for words in [
        "owned by this node",
        "handed to worker-2",
        "masqueraded, because master is not heard",
    ] {
        assert!(explanation.contains(words), "{explanation}");
    }
    // The node that masquerades a connection owns it.
    w.enter_by(&[2]);
    all_are_unchanged(&open);

    entry.proxy().stop();
    entry.start_proxy(Proxy::holdfast());
    entry.wait_for_proxy();
    entry.agent().wait_for_owners(2);
    w.enter_by(&[0]);
    all_are_unchanged(&inherited);
    let claimed = entry.metric("holdfast_owner_searches_total{outcome=\"conntrack\"}");
    assert!(claimed >= inherited.len() as f64, "{claimed}");
}

#[test]
fn a_connection_is_not_taken_for_an_earlier_one_from_its_port() {
    let w = Routed::start(from_files());
    // The first node has handed the earlier connection over, and the second has owned it.
    for (entry, port) in [(0, 20_000), (1, 20_001)] {
        let dial = w.dial(Tcp, Family::V4).source_port(port);
        w.publish(&w.web, &w.pods[..1]);
        w.enter_by(&[entry]);
        Open::new(dial).0.reset();

        w.publish(&w.web, &w.pods[1..]);
        w.enter_by(&[2]);
        let later = Open::new(dial);
        w.enter_by(&[entry]);
        later.is_unchanged();
    }
}
