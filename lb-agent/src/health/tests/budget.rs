//! How much probing a cluster does. `--nocapture` prints the rates that the manual states.

use std::net::Ipv4Addr;

use super::world::{World, default_settings, ms, secs};
use crate::{
    health::probe::Subject,
    model::{
        Backend, Protocol,
        fixtures::{http_check, name},
    },
};

fn backend(n: usize) -> Backend {
    Backend::new(
        Ipv4Addr::from(0x0a00_0000 + n as u32).into(),
        80,
        Protocol::Tcp,
    )
}

/// One node's view of a cluster whose endpoints are spread evenly.
fn cluster(nodes: usize, endpoints: usize) -> World {
    let mut world = World::on("n0", nodes);
    for n in 0..endpoints {
        world.add(backend(n), &format!("n{}", n % nodes));
    }
    world
}

/// Probes a second: from this node, and from all nodes at the most probed target if each node does
/// as this one. `busy` backends get a new flow every ten seconds.
fn rates(world: &mut World, nodes: usize, busy: usize, seconds: u64) -> (f64, f64) {
    world.probes_sent.clear();
    for _ in 0..seconds / 10 {
        (0..busy).for_each(|n| world.flow(backend(n), true));
        world.run(secs(10));
    }
    let per_second = |probes: u32| f64::from(probes) / seconds as f64;
    (
        per_second(world.probes_sent.values().sum()),
        per_second(*world.probes_sent.values().max().unwrap()) * nodes as f64,
    )
}

#[test]
fn five_thousand_nodes_stay_within_both_budgets() {
    const NODES: usize = 5000;
    const BUSY: usize = 1000;
    let mut world = cluster(NODES, 150_000);
    let (per_node, per_target) = rates(&mut world, NODES, BUSY, 1000);
    println!(
        "{NODES} nodes: {per_node:.1} probes/s from a node, at most {per_target:.1}/s at a backend or node; {} Nodes fetched",
        world.nodes_fetched
    );

    let settings = default_settings();
    // The bucket starts full, which is one second's worth.
    assert!(
        per_node <= f64::from(settings.node_budget) * 1.001,
        "{per_node}"
    );
    assert!(
        per_target <= f64::from(settings.backend_budget),
        "{per_target}"
    );
    assert_eq!(world.nodes_fetched, BUSY);
    assert!(
        (0..BUSY).all(|n| world.probes_sent[&Subject::Backend(backend(n))] >= 3),
        "backends in use come first"
    );

    // However long the queue, a suspect does not wait in it.
    world.dead_nodes.insert("n7".into());
    world.run_with_flows(ms(240), backend(7), ms(40));
    assert!(world.is_evicted(backend(7)));
}

#[test]
fn a_small_cluster_probes_every_backend_once_a_second() {
    let mut world = cluster(10, 60);
    let (per_node, per_target) = rates(&mut world, 10, 5, 100);
    println!(
        "10 nodes: {per_node:.1} probes/s from a node, at most {per_target:.1}/s at a backend or node"
    );
    assert!((0..60).all(|n| world.probes_sent[&Subject::Backend(backend(n))].abs_diff(100) <= 1));
}

#[test]
fn a_crowd_of_idle_backends_gets_a_quarter_of_the_budget() {
    let mut world = cluster(2, 20_000);
    let (per_node, _) = rates(&mut world, 2, 0, 100);
    assert!((24.0..28.0).contains(&per_node), "{per_node}");
}

#[test]
fn a_storm_of_suspects_stays_within_the_urgent_budget() {
    let mut world = cluster(10, 5000);
    world.run(secs(60));
    world
        .dead_nodes
        .extend((1..10).map(|n| format!("n{n}").into()));
    let (per_node, _) = rates(&mut world, 10, 0, 10);
    assert!(
        per_node <= f64::from(default_settings().node_budget) * 6.0 * 1.1,
        "{per_node}"
    );
    assert!(world.is_evicted(backend(4999)));
}

#[test]
fn application_probes_leave_room_for_idle_backends() {
    let mut world = cluster(3, 300);
    let wanted = (http_check().into(), (0..200).map(backend).collect());
    (world.monitor).set_checks(&name("web"), Some(wanted), world.now);
    world.run(secs(30));
    world.probes_sent.clear();
    world.run(secs(30));
    let idle = Subject::Backend(backend(299));
    assert!(world.probes_sent.contains_key(&idle));
}
