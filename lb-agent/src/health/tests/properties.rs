//! What holds whatever happens, in whatever order.

use proptest::{collection::vec, prelude::*};

use super::world::{Reply, World, ms, secs};
use crate::model::{
    Backend, Protocol,
    fixtures::{seeded, tcp, udp},
};

#[derive(Clone, Debug)]
enum Step {
    Process(usize, Reply),
    Policy(usize, Option<Reply>),
    NodePower(u8, bool),
    Flow(usize, bool),
    Stall(u64),
    Restart,
}

fn backends() -> [(Backend, &'static str); 6] {
    [
        (tcp("10.0.0.1", 80), "n0"),
        (tcp("10.1.0.1", 80), "n1"),
        (udp("10.1.0.1", 8125), "n1"),
        (udp("10.1.0.2", 53), "n1"),
        (tcp("10.2.0.1", 80), "n2"),
        (udp("10.2.0.2", 8125), "n2"),
    ]
}

fn harmless() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..6usize, any::<bool>()).prop_map(|(backend, sibling)| Step::Flow(backend, sibling)),
        1 => (0..10_000u64).prop_map(Step::Stall),
        1 => Just(Step::Restart),
    ]
}

fn anything() -> impl Strategy<Value = Step> {
    let reply = || {
        prop_oneof![
            Just(Reply::Answer),
            Just(Reply::Refuse),
            Just(Reply::Nothing)
        ]
    };
    prop_oneof![
        harmless(),
        (0..6usize, reply()).prop_map(|(backend, reply)| Step::Process(backend, reply)),
        // No policy hides a pod from its own node.
        (1..6usize, reply()).prop_map(|(backend, reply)| Step::Policy(
            backend,
            Some(reply).filter(|reply| *reply != Reply::Answer)
        )),
        (1..3u8, any::<bool>()).prop_map(|(node, on)| Step::NodePower(node, on)),
    ]
}

/// Each step comes with the milliseconds until the next.
fn play(steps: Vec<(Step, u64)>) -> World {
    let mut world = World::new();
    let backends = backends().map(|(backend, node)| world.add(backend, node));
    for backend in backends
        .iter()
        .filter(|backend| backend.protocol == Protocol::Tcp)
    {
        world.pod(*backend).connections = 1;
    }
    world.run(secs(2));
    let mut powered_at = [world.now; 3];
    for (step, pause) in steps {
        match step {
            Step::Process(backend, reply) => world.pod(backends[backend]).process = reply,
            Step::Policy(backend, policy) => world.pod(backends[backend]).policy = policy,
            Step::NodePower(node, true) => _ = world.dead_nodes.remove(format!("n{node}").as_str()),
            Step::NodePower(node, false) => _ = world.dead_nodes.insert(format!("n{node}").into()),
            Step::Flow(backend, has_sibling) => world.flow(backends[backend], has_sibling),
            Step::Stall(millis) => world.stall(ms(millis)),
            Step::Restart => world.restart(),
        }
        let start = world.now;
        world.run(ms(pause));
        // While it has power, each answers its connections' keep-alives, whatever else it does.
        for (node, powered_at) in powered_at.iter_mut().enumerate() {
            if !world.dead_nodes.contains(format!("n{node}").as_str()) {
                *powered_at = world.now;
            }
        }
        for (at, backend, _) in world.deaths.iter().filter(|(at, ..)| *at > start) {
            let node = lb_common::Address::from(backend.address).octets[13];
            // A backend that was evicted before its node died is asked only once a second.
            assert!(
                at.since(powered_at[usize::from(node)]) >= secs(4),
                "{backend} is called dead"
            );
        }
    }
    world
}

fn pause() -> impl Strategy<Value = u64> {
    prop_oneof![0..200u64, 0..5000u64]
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_cluster_without_faults_sees_no_eviction(steps in vec((harmless(), pause()), 0..40)) {
        prop_assert_eq!(play(steps).evictions, []);
    }

    #[test]
    fn no_living_backend_stays_evicted_even_behind_a_policy(steps in vec((anything(), pause()), 0..40)) {
        let mut world = play(steps);
        world.dead_nodes.clear();
        world.pods.values_mut().for_each(|pod| pod.process = Reply::Answer);
        // The longest delay that the judge gives.
        world.run(secs(660));
        for (backend, _) in backends() {
            prop_assert!(!world.is_evicted(backend), "{backend} is {:?}", world.state(backend));
        }
    }

    #[test]
    fn a_backend_that_still_answers_anything_is_never_dead(mut steps in vec((anything(), pause()), 0..60)) {
        steps.retain(|(step, _)| !matches!(step, Step::NodePower(..)));
        prop_assert_eq!(play(steps).deaths, []);
    }

    #[test]
    fn a_dead_node_is_found_whatever_came_before(steps in vec((anything(), pause()), 0..40)) {
        let mut world = play(steps);
        world.dead_nodes.clear();
        world.run(secs(3));
        world.dead_nodes.insert("n1".into());
        world.run(secs(3));
        for (backend, _) in backends().into_iter().filter(|(_, node)| *node == "n1") {
            prop_assert!(world.is_evicted(backend), "{backend} is {:?}", world.state(backend));
        }
    }
}

#[test]
fn an_hour_of_two_percent_loss_evicts_nothing_that_is_in_use() {
    let mut world = World::new();
    let web = world.add(tcp("10.1.0.1", 80), "n1");
    // Both ways.
    world.loss = 0.04;
    world.run_with_flows(secs(3600), web, ms(100));
    assert_eq!(world.evictions, []);
}
