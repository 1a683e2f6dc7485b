//! The node's uplink is replaced by other kinds of device.

use std::process::Command;

use lb_tests::{Family, Protocol, SETTLE, eventually, output_of};

use crate::stage::{Scene, Stage, scenes};

pub const SCENES: &[Scene] = scenes![vlan, bond, virtio_with_offloads_and_then_native_xdp];

/// `build` is to make `eth0` on the node, and to join its other end to the switch.
fn replace_uplink(stage: &Stage, build: impl FnOnce()) {
    stage.here().ip("link delete eth0");
    build();
    stage.here().restore_uplink(&stage.lab);
    for neighbour in [stage.lab.router(), stage.there()] {
        neighbour.ip("neighbour flush all");
    }
}

fn vlan(stage: &Stage) {
    replace_uplink(stage, || {
        stage.here().ip(
            "link add trunk index 801 up type veth peer name trunk netns router
             link add eth0 link trunk type vlan id 7",
        );
        (stage.lab.router())
            .ip("link set trunk up\nlink add tagged link trunk up master switch type vlan id 7");
    });
    stage.expect_service();
}

fn bond(stage: &Stage) {
    let (node, router) = (stage.here(), stage.lab.router());
    replace_uplink(stage, || {
        node.ip("link add eth0 type bond mode active-backup miimon 100 num_grat_arp 3");
        for n in 0..2 {
            node.ip(&format!(
                "link add leg{n} index 81{n} master eth0 type veth peer name leg{n} netns router"
            ));
            router.ip(&format!("link set leg{n} up master switch"));
        }
    });
    stage.expect_service();

    let calls = Family::BOTH.into_iter().flat_map(|family| {
        [
            stage
                .client
                .dial(Protocol::Tcp, stage.far.cluster_ip(family, 80)),
            node.dial(Protocol::Tcp, stage.far.cluster_ip(family, 80)),
            stage
                .lab
                .outside()
                .dial(Protocol::Tcp, node.port(family, stage.far.node_port(80))),
        ]
    });
    let connections = Vec::from_iter(calls.map(|dial| dial.connect().unwrap()));
    let active = || {
        let details = node.run("ip -details link show eth0");
        details
            .split("active_slave ")
            .nth(1)
            .unwrap_or_default()
            .split(' ')
            .next()
            .map(str::to_owned)
    };
    let (first, has_failed_over) = (
        active().unwrap(),
        &std::sync::atomic::AtomicBool::new(false),
    );
    std::thread::scope(|scope| {
        for connection in &connections {
            scope.spawn(move || {
                let turns = (0..10_000)
                    .take_while(|_| !has_failed_over.load(std::sync::atomic::Ordering::Relaxed));
                turns
                    .chain([0])
                    .for_each(|_| connection.echo(20_000).unwrap());
            });
        }
        router.ip(&format!("link set {first} down"));
        eventually("the other leg is active", SETTLE, || {
            active().is_some_and(|leg| leg != first && !leg.is_empty())
        });
        has_failed_over.store(true, std::sync::atomic::Ordering::Relaxed);
    });
    stage.expect_service();
}

fn virtio_with_offloads_and_then_native_xdp(stage: &Stage) {
    let (node, router) = (stage.here(), stage.lab.router());
    replace_uplink(stage, || {
        let moves = format!(
            "link set eth0 netns {}\nlink set eth1 netns router",
            node.name()
        );
        output_of(Command::new("ip").args(["-batch", "-"]), &moves).unwrap();
        router.ip("link set eth1 up master switch");
    });
    let features = node.run("ethtool -i eth0; ethtool -k eth0");
    for feature in [
        "virtio_net",
        "tx-checksumming: on",
        "tcp-segmentation-offload: on",
        "rx-gro-hw: on",
    ] {
        assert!(features.contains(feature), "{features}");
    }
    stage.expect_service();

    node.proxy().stop();
    stage.start_agent(&["--xdp=native"]);
    assert!(node.run("ip link show eth0").contains(" xdp "));
    stage.expect_service();
    assert!(node.metric(r#"holdfast_packets_total{path="xdp"}"#) > 100.0);
}
