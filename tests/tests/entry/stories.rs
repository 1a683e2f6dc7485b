//! Announcement and direct return together.

use std::time::Duration;

use lb_tests::Protocol::Tcp;
use lb_tests::network::NODES;
use lb_tests::takeover::{Mover, Takeover};
use lb_tests::{Failure, Family, Host, Lab, Proxy, SETTLE, Source, eventually, lab_path};
use serde_json::{Value, json};

use crate::holders::{ANNOUNCE, wait_for_holders};
use crate::routed::from_files;

const CONNECTIONS: usize = 40;
const APISERVER_PORT: u16 = 6443;

#[test]
fn connections_outlive_the_holder_its_return_without_an_agent_and_a_restart_of_all_agents() {
    let story = Takeover::stage(from_files(), Proxy::holdfast(), Mover::Holdfast);
    let (holder, older) = (story.holder(), story.open(CONNECTIONS));
    story.cut_power();
    holder.proxy().kill();
    let newer = story.open(CONNECTIONS);
    holder.restore();
    story.lab.router().ip("neighbour flush dev switch");
    assert_eq!(newer.broken(), 0);

    holder.proxy().start();
    story.wait_for_holder();
    for node in story.lab.nodes() {
        node.proxy().stop();
        node.proxy().start();
        node.wait_for_proxy();
    }
    assert_eq!(older.broken(), 0);
}

/// The holder has not heard the other agents for longer than it waits for one.
#[test]
fn connections_that_open_as_a_split_heals_outlive_the_holder() {
    let story = Takeover::stage(from_files(), Proxy::holdfast(), Mover::Holdfast);
    let holder = story.holder();
    story.route_by(Some(holder));
    holder.agent().wait_for_owners(2);
    holder.agent().wait_for_nodes(2);
    holder.cut_off();
    eventually("the holder has lost the others", SETTLE, || {
        let status: Value = holder.agent().json("status");
        let peers = status["segment"]["peers"].as_array().unwrap();
        peers.iter().all(|peer| peer["presence"] == "silent")
    });
    holder.restore();
    let connections = story.open(CONNECTIONS);

    story.route_by(None);
    story.wait_for_holder();
    story.cut_power();
    assert_eq!(connections.broken(), 0);
}

#[test]
fn connections_outlive_the_node_from_which_keepalived_moves_the_address() {
    let story = Takeover::stage(from_files(), Proxy::holdfast(), Mover::TunedKeepalived);
    story
        .lab
        .nodes()
        .iter()
        .for_each(|node| node.agent().wait_for_owners(2));
    let connections = story.open(CONNECTIONS);
    story.cut_power();
    assert_eq!(connections.broken(), 0);
}

/// The recipe of the manual.
#[test]
fn the_apiservers_address_outlives_one_of_them_and_comes_back_before_any() {
    let builder = Lab::builder().source(Source::ApiServers(2));
    let lab = builder.proxy(Proxy::holdfast_with(&[ANNOUNCE])).start();
    let addresses = NODES.host(100);
    let annotations = json!({
        "holdfast.lb/probe": "https",
        "holdfast.lb/probe-path": "/readyz",
        "holdfast.lb/probe-statuses": "200-499",
    });
    let service = lab
        .service("control-plane")
        .port(Tcp, APISERVER_PORT, APISERVER_PORT);
    let service = service
        .external_ips(addresses)
        .patch(json!({ "metadata": { "annotations": annotations } }));
    lab.apply(&service.slices(&lab.nodes()[..2]));
    lab.apply(&service);

    // The certificates of the lab have the name, and not the address.
    let request = format!(
        "curl -s -m 2 --cacert {} --resolve kubernetes:{APISERVER_PORT}:{} -H 'Authorization: Bearer admin' https://kubernetes:{APISERVER_PORT}/readyz || true",
        lab_path("pki/ca.crt").display(),
        addresses.v4
    );
    let clients: [&Host; 2] = [lab.outside(), lab.node(2)];
    let serves = || {
        for client in clients {
            eventually(&format!("{} is served", client.name()), 3 * SETTLE, || {
                (0..6).all(|_| client.run(&request) == "ok")
            });
        }
    };
    serves();
    lab.node(0).cut();
    serves();
    lab.node(0).restore();

    // Every machine reboots, and the agents start before any apiserver does.
    for master in 0..2 {
        lab.apiserver(master).kill();
    }
    for node in lab.nodes() {
        node.proxy().stop();
        node.agent().lose_kernel_state();
    }
    lab.router().ip("neighbour flush dev switch");
    lab.nodes().iter().for_each(|node| node.proxy().start());
    lab.nodes().iter().for_each(|node| node.wait_for_proxy());
    wait_for_holders(&Vec::from_iter(lab.nodes()), &addresses.both());
    let dial = lab
        .outside()
        .dial(Tcp, (addresses.of(Family::V4), APISERVER_PORT).into());
    eventually("the address leads to the closed ports", SETTLE, || {
        dial.timeout(Duration::from_secs(5)).ask() == Err(Failure::Refused)
    });
    lab.apiserver(1).start();
    serves();
}
