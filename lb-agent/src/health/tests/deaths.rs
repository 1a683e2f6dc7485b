//! When an evicted backend is declared dead.

use super::world::{HERE, Reply, World, default_settings, ms, secs};
use crate::{
    health::{Life, Monitor, Settings, State},
    model::{Backend, Placement, fixtures::tcp},
};

const RESET: Life = Life::Dead { may_reset: true };

/// A backend with a connection on `n1`, and idle ones on the other nodes.
fn cluster(nodes: usize, others: &[&str]) -> (World, Backend) {
    let mut world = World::on(HERE, nodes);
    let web = world.add(tcp("10.1.0.1", 80), "n1");
    world.pod(web).connections = 1;
    for (n, node) in others.iter().enumerate() {
        let other = world.add(tcp(&format!("10.2.0.{n}"), 80), node);
        world.flow(other, true);
    }
    world.flow(web, true);
    world.run(secs(300));
    (world, web)
}

fn verdicts(world: &World) -> Vec<Life> {
    world.deaths.iter().map(|(.., life)| *life).collect()
}

#[test]
fn it_takes_five_seconds_of_silence_in_a_cluster_of_any_size() {
    for nodes in [3, 5000] {
        let (mut world, web) = cluster(nodes, &["n2"]);
        world.dead_nodes.insert("n1".into());
        world.run_with_flows(ms(240), web, ms(40));
        let took = ms(240) + world.within(secs(6), |world| !world.deaths.is_empty());
        assert!(took >= secs(5), "{took:?}");
        assert_eq!(verdicts(&world), [RESET]);
    }
}

#[test]
fn a_connection_that_is_too_young_for_the_survey_at_a_death_is_reset_soon_after() {
    let mut world = World::new();
    let settings = Settings {
        dead_after: secs(2),
        ..default_settings()
    };
    world.monitor = Monitor::new(settings, HERE.into());
    let web = world.add(tcp("10.1.0.1", 80), "n1");
    world.add(tcp("10.2.0.1", 80), "n2");
    world.run(secs(10));
    world.dead_nodes.insert("n1".into());
    world.within(secs(5), |world| !world.deaths.is_empty());
    world.run(secs(1));
    world.pod(web).connections = 1;
    world.within(secs(1), |world| world.woken_at.is_some());
}

#[test]
fn a_blip_is_no_death_even_where_routine_probes_are_minutes_apart() {
    let (mut world, web) = cluster(5000, &["n2"]);
    world.pod(web).connections = 0;
    world.dead_nodes.insert("n1".into());
    world.run_with_flows(secs(2), web, ms(40));
    world.dead_nodes.clear();
    world.run(secs(60));
    assert_eq!((world.evictions.len(), verdicts(&world)), (1, vec![]));
}

#[test]
fn nobody_is_dead_while_this_node_is_cut_off_nor_just_after() {
    let (mut world, _) = cluster(3, &["n2"]);
    world.dead_nodes.extend(["n1".into(), "n2".into()]);
    world.run(secs(60));
    world.dead_nodes.remove("n2");
    world.run(secs(4));
    assert_eq!(verdicts(&world), []);
    world.run(secs(3));
    assert_eq!(verdicts(&world), [RESET]);
}

#[test]
fn with_no_other_host_to_ask_sessions_move_but_nothing_is_reset() {
    let (mut world, _) = cluster(2, &[HERE]);
    world.dead_nodes.insert("n1".into());
    world.run(secs(60));
    assert_eq!(verdicts(&world), [Life::Dead { may_reset: false }]);
}

#[test]
fn time_in_which_the_agent_did_not_run_does_not_count() {
    let (mut world, _) = cluster(3, &["n2"]);
    world.dead_nodes.insert("n1".into());
    world.run(secs(4));
    world.stall(secs(10));
    world.run(secs(4));
    assert_eq!(verdicts(&world), []);
}

#[test]
fn a_backend_that_refuses_or_may_be_overloaded_is_not_dead() {
    for (reply, connections) in [(Reply::Refuse, 1), (Reply::Nothing, 1), (Reply::Nothing, 0)] {
        let (mut world, web) = cluster(3, &["n2"]);
        (world.pod(web).process, world.pod(web).connections) = (reply, connections);
        world.run_with_flows(secs(60), web, ms(40));
        assert!(
            !world.evictions.is_empty() && world.deaths.is_empty(),
            "{reply:?}"
        );
    }
}

#[test]
fn a_removed_backend_is_probed_only_if_it_has_connections_and_for_as_long() {
    for connections in [0, 1] {
        let (mut world, web) = cluster(3, &["n2"]);
        world.pod(web).connections = connections;
        world.monitor.unlist(&web, world.now);
        world.dead_nodes.insert("n1".into());
        world.run(secs(12));
        assert_eq!(verdicts(&world), [RESET].repeat(connections));
        world.pod(web).connections = 0;
        world.run(secs(31));
        assert!(!world.monitor.is_tracking_node("n1"));
    }
}

#[test]
fn an_apiserver_on_this_host_is_no_contact_with_others() {
    let (mut world, _) = cluster(3, &["n2"]);
    let apiserver = world.add(tcp("172.16.0.0", 6443), HERE);
    world
        .monitor
        .track(apiserver, Placement::default(), world.now);
    world.dead_nodes.extend(["n1".into(), "n2".into()]);
    world.run(secs(60));
    assert_eq!(verdicts(&world), []);
}

#[test]
fn a_run_of_short_cuts_is_no_death() {
    let (mut world, web) = cluster(3, &["n2"]);
    for _ in 0..10 {
        world.dead_nodes.insert("n1".into());
        world.run_with_flows(ms(3500), web, ms(40));
        world.dead_nodes.clear();
        world.run(secs(2));
    }
    assert_eq!(verdicts(&world), []);
}

#[test]
fn when_a_node_returns_its_first_backend_saves_the_others() {
    let (mut world, web) = cluster(3, &["n2"]);
    let sibling = world.add(tcp("10.1.0.2", 80), "n1");
    world.run(secs(5));
    world.dead_nodes.insert("n1".into());
    world.run(secs(10));
    assert_eq!(world.condemned.len(), 2);
    world.pod(sibling).policy = Some(Reply::Nothing);
    world.dead_nodes.clear();
    world.within(secs(3), |world| !world.condemned.contains(&web));
    assert_eq!(world.condemned.len(), 0);
}

#[test]
fn a_pod_that_refuses_and_then_vanishes_is_dead() {
    let (mut world, _) = cluster(3, &["n2"]);
    let local = world.add(tcp("10.0.0.1", 80), HERE);
    world.run(secs(5));
    (world.pod(local).process, world.pod(local).connections) = (Reply::Refuse, 1);
    world.run(secs(5));
    world.pod(local).is_gone = true;
    world.run(secs(12));
    assert_eq!(verdicts(&world), [RESET]);
}

#[test]
fn a_pod_that_is_removed_while_on_trial_is_declared_dead_again() {
    let (mut world, web) = cluster(3, &["n2"]);
    world.pod(web).is_gone = true;
    world.within(secs(20), |world| world.state(web) == State::OnTrial);
    world.monitor.unlist(&web, world.now);
    world.run(secs(60));
    assert_eq!(verdicts(&world), [RESET; 2]);
    assert!(world.condemned.contains(&web));
}

#[test]
fn a_removed_backend_that_has_no_route_is_not_forgotten() {
    let (mut world, web) = cluster(3, &["n2"]);
    world.monitor.unlist(&web, world.now);
    world.dead_nodes.insert("n1".into());
    world.can_send = false;
    world.run(secs(12));
    assert_eq!(verdicts(&world), [RESET]);
}
