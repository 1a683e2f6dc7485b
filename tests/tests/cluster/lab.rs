//! The lab itself, with no proxy: other tests mean little unless these hold.

use std::collections::BTreeSet;
use std::time::Duration;

use lb_tests::network::NODES;
use lb_tests::{Builder, Failure, Family, Lab, Protocol, Proxy, SETTLE, Shape, Source, eventually};

fn bare() -> Builder {
    Lab::builder()
        .nodes(2)
        .proxy(Proxy::None)
        .source(Source::Files)
}

#[test]
fn every_shape_keeps_pod_addresses_inside_the_cluster_and_masquerades_outside() {
    for shape in [Shape::Bridge, Shape::Routed, Shape::Vxlan, Shape::Tunnel] {
        let lab = bare().shape(shape).offload(false).start();
        let (client, server) = (lab.node(0).pod("client"), lab.node(1).pod("server"));
        server.serve(80);
        lab.outside().serve(80);

        for family in Family::BOTH {
            for protocol in Protocol::BOTH {
                let seen_at =
                    |address| client.ask(protocol, address).map(|answer| answer.peer.ip());
                assert_eq!(
                    seen_at(server.port(family, 80)),
                    Ok(client.address(family)),
                    "{shape:?}"
                );
                let masqueraded = lab.node(0).address(family);
                assert_eq!(
                    seen_at(lab.outside().port(family, 80)),
                    Ok(masqueraded),
                    "{shape:?}"
                );
            }
        }
    }
}

#[test]
fn each_udp_question_comes_from_a_port_of_its_own() {
    let lab = bare().start();
    let (client, server) = (lab.node(0), lab.node(1));
    server.serve(80);
    client.sysctl("ipv4/ip_local_port_range", "40000 40199");
    for family in Family::BOTH {
        let ask = |_| client.ask(Protocol::Udp, server.port(family, 80)).unwrap();
        let peers = BTreeSet::from_iter((0..60).map(ask).map(|answer| answer.peer));
        assert_eq!(peers.len(), 60);
    }
}

#[test]
fn an_address_is_usable_once_it_has_been_added() {
    let lab = bare().start();
    let (client, server) = (lab.node(0), lab.node(1));
    // Duplicate detection stretches the kernel's usual short delay to a second.
    server.sysctl("ipv6/conf/eth0/accept_dad", "1");
    let added = NODES.host(100);
    server.ip(&NODES.add(added, "eth0"));
    server.serve_at("added", added, 80);
    for address in added.both() {
        let answer = client.ask(Protocol::Udp, (address, 80).into());
        assert_eq!(answer.unwrap().server, "added");
    }
}

#[test]
fn a_cut_node_is_silent_until_it_is_restored() {
    let lab = bare().start();
    lab.node(0).serve(80);
    let dial = lab
        .node(1)
        .dial(Protocol::Tcp, lab.node(0).port(Family::V4, 80));
    assert_eq!(dial.ask().unwrap().server, "master");

    lab.node(0).cut();
    assert_eq!(
        dial.timeout(Duration::from_millis(300)).ask(),
        Err(Failure::TimedOut)
    );

    lab.node(0).restore();
    eventually("the master answers again", SETTLE, || dial.ask());
}

#[test]
fn a_pods_sockets_are_in_its_nodes_cgroup_which_goes_with_the_lab() {
    let lab = bare().start();
    let pod = lab.node(1).pod("server");
    pod.serve(80);
    let sockets = pod.run("ss --no-header --listening --tcp --cgroup");
    assert!(sockets.contains("/worker-1/"), "{sockets}");

    let cgroup = lab.node(1).cgroup_root().to_owned();
    drop(lab);
    assert!(!cgroup.exists());
}
