//! The messages between the nodes.

use std::net::SocketAddr;

use lb_tests::Protocol::Tcp;
use lb_tests::{Family, Node, Proxy, SETTLE, eventually, write_file};
use serde_json::Value;
use socket2::{Domain, Type};

use crate::routed::{Open, Routed, annotated, from_files};

const PEER_PORT: u16 = 10_256;

fn restart(node: &Node, flags: &[&str]) {
    node.proxy().stop();
    node.start_proxy(Proxy::holdfast_with(flags));
    node.wait_for_proxy();
}

fn rejected(node: &Node, reason: &str) -> f64 {
    node.metric(&format!(
        "holdfast_rejected_messages_total{{reason=\"{reason}\"}}"
    ))
}

#[test]
fn a_cluster_that_asks_for_none_of_it_has_no_port_and_no_cache() {
    let w = Routed::start(from_files());
    let node = w.lab.node(0);
    let is_on = || {
        let path = node.agent().bpffs().join("lb_handoffs4");
        let map = node.run(&format!("bpftool -j map show pinned {}", path.display()));
        let map: Value = serde_json::from_str(&map).unwrap();
        [
            map["max_entries"].as_u64() > Some(1),
            node.run("ss -lnu").contains(&PEER_PORT.to_string()),
            !node.agent().dump("lb_peers").is_empty(),
            node.agent()
                .try_run(&["status"])
                .unwrap()
                .contains("only from a Node's own address"),
        ]
    };
    assert_eq!(is_on(), [true; 4]);
    w.publish(&annotated(w.web.clone(), "off"), &w.pods);
    restart(node, &[]);
    // It is ready on the maps that it found, before it has read the Services.
    eventually("all of it is off", SETTLE, || {
        let parts = is_on();
        (parts == [false; 4]).then_some(()).ok_or(parts)
    });

    let unannotated = serde_json::json!({ "metadata": { "annotations": null } });
    w.publish(&w.web.clone().patch(unannotated), &w.pods);
    w.lab
        .nodes()
        .iter()
        .for_each(|node| restart(node, &["--direct-return"]));
    node.agent().wait_for_owners(2);
    assert!(
        w.open(Tcp, 2)
            .iter()
            .all(|open| w.is_client(open.first_answer()))
    );
}

#[test]
fn forged_replayed_and_malformed_messages_change_nothing() {
    let w = Routed::unsettled(from_files());
    let [ours, theirs] = ["ours", "theirs"]
        .map(|name| write_file(name, format!("a key of {name}, and long enough")))
        .map(|file| format!("--peer-key-file={}", file.display()));
    for (node, key) in w.lab.nodes().iter().zip([&ours, &ours, &theirs]) {
        node.proxy().stop();
        node.agent().cleanup();
        node.start_proxy(Proxy::holdfast_with(&[key]));
        node.wait_for_proxy();
    }
    let (entry, owner) = (w.lab.node(0), w.lab.node(1));
    entry.agent().wait_for_owners(1);
    (entry.agent()).wait_for_problem(&["192.168.50.12", "not signed with this node's key"]);
    let open = w.open(Tcp, 2);
    for open in &open {
        assert_eq!(w.is_client(open.first_answer()), open.server() == "web-1");
    }

    // The router overhears a hello, and sends it again: as it is, damaged, and from its own address.
    let listener = w
        .lab
        .router()
        .socket(Domain::IPV4, Type::DGRAM, None)
        .unwrap();
    listener
        .bind(&SocketAddr::from(([0; 4], PEER_PORT)).into())
        .unwrap();
    let listener = std::net::UdpSocket::from(listener);
    listener.set_read_timeout(Some(SETTLE)).unwrap();
    let mut buffer = [0; 2000];
    let length = eventually("a hello is overheard", SETTLE, || {
        let (length, from) = listener.recv_from(&mut buffer).unwrap();
        (from.ip() == owner.address(Family::V4)).then_some(length)
    });
    let hello = &buffer[..length];
    let impostor = owner.socket(Domain::IPV4, Type::DGRAM, None).unwrap();
    impostor.bind_device(Some(b"eth0")).unwrap();
    impostor.set_broadcast(true).unwrap();
    let (before, everybody) = (
        entry.agent().peers(),
        SocketAddr::from(([255; 4], PEER_PORT)),
    );
    let mut rng = fastrand::Rng::with_seed(10_256);
    for _ in 0..30 {
        let mut damaged = hello.to_vec();
        damaged[rng.usize(..length)] ^= rng.u8(1..);
        for datagram in [hello, &damaged, &hello[..rng.usize(..32)]] {
            impostor.send_to(datagram, &everybody.into()).unwrap();
        }
        listener
            .send_to(hello, entry.port(Family::V4, PEER_PORT))
            .unwrap();
    }
    eventually("all are rejected", SETTLE, || {
        ["replayed", "unsigned", "malformed"].map(|reason| rejected(entry, reason) >= 30.0)
            == [true; 3]
    });
    assert_eq!(entry.agent().peers(), before);
    open.iter().for_each(Open::is_unchanged);
}

#[test]
fn without_a_key_a_host_that_is_no_node_is_not_heard_and_ipv6_alone_will_do() {
    let w = Routed::unsettled(from_files().proxy(Proxy::None));
    for node in w.lab.nodes() {
        node.ip("address flush dev eth0 to 192.168.50.0/24");
    }
    w.lab.delete(&w.lab.node(2).manifest());
    for node in w.lab.nodes() {
        node.start_proxy(Proxy::holdfast());
    }
    let entry = w.lab.node(0);
    eventually("the agent answers", SETTLE, || {
        entry.agent().try_run(&["status", "--check"])
    });
    entry.agent().wait_for_owners(1);
    eventually("the stranger is rejected", SETTLE, || {
        rejected(entry, "unknown_node") > 0.0
    });
    assert_eq!(entry.agent().peers().len(), 1);
    eventually("the Node's backend sees the client", SETTLE, || {
        let answer = w.dial(Tcp, Family::V6).ask().unwrap();
        answer.server == "web-1" && w.is_client(&answer)
    });
}
