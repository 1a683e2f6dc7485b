//! Each rule of the judge, as a story.

use super::world::{HERE, Reply, World, ms, secs};
use crate::{
    health::{Cause, State, probe::Subject},
    model::{
        Backend,
        fixtures::{tcp, udp},
    },
};

/// A remote pod that has been healthy for a while.
fn healthy() -> (World, Backend) {
    let mut world = World::new();
    let web = world.add(tcp("10.1.0.1", 80), "n1");
    world.run(secs(3));
    assert_eq!(world.state(web), State::Healthy);
    (world, web)
}

#[test]
fn traffic_finds_a_dead_node_at_any_point_of_the_probe_cycle() {
    let flows_lost = |offset| {
        let (mut world, web) = healthy();
        world.run(ms(offset));
        world.flow(web, true);
        world.dead_nodes.insert("n1".into());
        (1..100).find(|_| {
            world.run_with_flows(ms(40), web, ms(40));
            world.is_evicted(web)
        })
    };
    let mut lost: Vec<_> = (0..1000)
        .step_by(25)
        .map(|offset| flows_lost(offset).unwrap())
        .collect();
    lost.sort_unstable();
    assert!(
        lost[lost.len() / 2] <= 4 && lost[lost.len() - 1] <= 7,
        "{lost:?}"
    );
}

#[test]
fn a_repeated_syn_does_not_delay_the_next_eviction() {
    for is_returning in [false, true] {
        for lossy in (100..1000).step_by(50) {
            let mut world = World::new();
            let web = world.add(tcp("10.1.0.1", 80), "n1");
            if is_returning {
                world.run(secs(3));
                world.dead_nodes.insert("n1".into());
                world.run(secs(3));
                world.dead_nodes.clear();
            }
            world.repeated_until = world.now + ms(lossy);
            world.run(secs(3));
            assert_eq!(world.state(web), State::Healthy);

            world.dead_nodes.insert("n1".into());
            world.within(secs(1), |world| world.is_evicted(web));
        }
    }
}

#[test]
fn a_distant_backend_is_given_time_also_after_an_outage() {
    let mut world = World::new();
    world.round_trip = ms(300);
    let web = world.add(tcp("10.1.0.1", 80), "n1");
    world.run(secs(30));
    assert_eq!(world.evictions, []);

    world.dead_nodes.insert("n1".into());
    world.run(secs(5));
    world.dead_nodes.clear();
    world.run(secs(60));
    assert_eq!(world.state(web), State::Healthy);
    assert_eq!(world.evictions.len(), 1);
}

#[test]
fn a_dead_node_takes_all_its_backends_and_brings_them_back() {
    let mut world = World::new();
    for n in 0..100 {
        let address = format!("10.1.0.{n}");
        let backend = world.add(
            [tcp(&address, 80), udp(&address, 53), udp(&address, 8125)][n % 3],
            "n1",
        );
        world.pod(backend).policy = (n % 5 == 0).then_some(Reply::Nothing);
    }
    world.run(secs(10));
    assert_eq!(world.evictions, []);

    world.dead_nodes.insert("n1".into());
    world.within(secs(1), |world| {
        world.pods.keys().all(|backend| world.is_evicted(*backend))
    });
    world.run(secs(600));
    assert!(
        world
            .pods
            .keys()
            .all(|backend| world.state(*backend) == State::Evicted(Cause::NodeSilent))
    );

    world.dead_nodes.clear();
    world.within(secs(3), |world| {
        !world.pods.keys().any(|backend| world.is_evicted(*backend))
    });
}

#[test]
fn an_idle_backend_that_dies_is_found_and_so_is_its_return() {
    for (death, cause) in [
        (Reply::Refuse, Cause::Refused),
        (Reply::Nothing, Cause::TimedOut),
    ] {
        let (mut world, web) = healthy();
        world.pod(web).process = death;
        world.within(ms(1500), |world| world.state(web) == State::Evicted(cause));
        world.pod(web).process = Reply::Answer;
        world.within(ms(1500), |world| world.state(web) == State::Healthy);
    }
}

#[test]
fn a_witness_overrules_a_recent_answer() {
    let (mut world, web) = healthy();
    world.flow(web, true);
    world.pod(web).process = Reply::Refuse;
    world.run(ms(40));
    world.run_with_flows(ms(120), web, ms(40));
    assert_eq!(world.state(web), State::Evicted(Cause::Refused));
}

#[test]
fn probes_that_never_passed_evict_nothing() {
    let mut world = World::new();
    let web = world.add(tcp("10.1.0.1", 80), "n1");
    world.pod(web).policy = Some(Reply::Refuse);
    world.run(secs(60));
    assert_eq!(
        (world.state(web), &world.evictions[..]),
        (State::Unprobeable, &[][..])
    );
}

#[test]
fn a_flow_that_is_answered_before_the_first_probe_is_no_passed_probe() {
    let mut world = World::new();
    let web = world.add(tcp("10.1.0.1", 80), "n1");
    world.pod(web).policy = Some(Reply::Nothing);
    world.flow(web, true);
    world.run(secs(60));
    assert_eq!(
        (world.state(web), &world.evictions[..]),
        (State::Unprobeable, &[][..])
    );
}

#[test]
fn a_new_policy_evicts_nothing_while_traffic_flows() {
    for (policy, gap) in [
        (Reply::Nothing, ms(20)),
        (Reply::Refuse, ms(20)),
        (Reply::Nothing, ms(1500)),
        (Reply::Refuse, ms(1500)),
    ] {
        let (mut world, web) = healthy();
        world.flow(web, true);
        world.pod(web).policy = Some(policy);
        world.run_with_flows(secs(30), web, gap);
        world.run(secs(60));
        assert_eq!(
            (world.state(web), &world.evictions[..]),
            (State::Unprobeable, &[][..]),
            "{policy:?} {gap:?}"
        );
    }
}

#[test]
fn an_idle_backend_behind_a_new_policy_is_readmitted_and_stays() {
    let (mut world, web) = healthy();
    world.pod(web).policy = Some(Reply::Nothing);
    world.within(secs(2), |world| world.is_evicted(web));
    world.within(secs(11), |world| world.state(web) == State::OnTrial);
    world.run(secs(300));
    world.run_with_flows(secs(3), web, ms(100));
    assert_eq!(
        (world.state(web), world.evictions.len()),
        (State::Unprobeable, 1)
    );
}

#[test]
fn a_dead_backend_fails_its_trials_at_growing_intervals() {
    let (mut world, web) = healthy();
    world.pod(web).process = Reply::Refuse;
    let mut absences = Vec::new();
    for _ in 0..3 {
        world.within(secs(2), |world| world.is_evicted(web));
        absences.push(
            world
                .within(secs(60), |world| !world.is_evicted(web))
                .as_secs_f64()
                .round(),
        );
        world.run(ms(50));
        world.flow(web, false);
    }
    assert_eq!(absences, [10.0, 20.0, 40.0]);
}

#[test]
fn a_local_backend_needs_no_witness_and_gets_no_trial() {
    let mut world = World::new();
    let web = world.add(tcp("10.0.0.1", 80), HERE);
    world.run(secs(2));
    world.flow(web, false);
    world.pod(web).process = Reply::Refuse;
    world.within(ms(1200), |world| world.is_evicted(web));
    world.run(secs(600));
    assert_eq!(
        (world.state(web), world.evictions.len()),
        (State::Evicted(Cause::Refused), 1)
    );
}

#[test]
fn a_hidden_backend_is_evicted_by_witnesses_alone() {
    let mut world = World::new();
    let web = world.add(tcp("10.1.0.1", 80), "n1");
    world.pod(web).policy = Some(Reply::Nothing);
    world.run(secs(5));
    world.pod(web).process = Reply::Refuse;
    world.run_with_flows(ms(120), web, ms(40));
    assert!(world.is_evicted(web));
    world.within(secs(11), |world| world.state(web) == State::Unprobeable);
}

#[test]
fn a_client_that_is_denied_everywhere_evicts_nothing() {
    for policy in [None, Some(Reply::Refuse)] {
        let mut world = World::new();
        let web = world.add(tcp("10.1.0.1", 80), "n1");
        world.pod(web).policy = policy;
        for _ in 0..1000 {
            world.note(web, Reply::Refuse, false);
            world.run(ms(50));
        }
        assert_eq!(world.evictions, []);
    }
}

#[test]
fn a_client_that_is_denied_here_alone_evicts_nothing_for_the_others() {
    for flows_between_answers in [5, 30, 200] {
        let (mut world, web) = healthy();
        world.flow(web, true);
        world.pod(web).policy = Some(Reply::Refuse);
        // The first answer under the policy shows that the probes are what is stopped.
        for flows in [5].into_iter().chain([flows_between_answers; 10]) {
            for _ in 0..flows {
                world.stranger_fails(web);
                world.run(ms(50));
            }
            world.flow(web, true);
        }
        assert_eq!(world.evictions, []);
    }
}

#[test]
fn a_firewall_on_the_kubelet_port_is_not_a_dead_node() {
    let (mut world, web) = healthy();
    let statsd = world.add(udp("10.1.0.2", 8125), "n1");
    world.firewalled_nodes.insert("n1".into());
    world.run(secs(60));
    assert_eq!(
        (world.state(web), world.state(statsd)),
        (State::Healthy, State::Unprobeable)
    );
    assert_eq!(world.evictions, []);
}

#[test]
fn plain_udp_is_never_probed_and_goes_when_its_port_closes() {
    let mut world = World::new();
    let statsd = world.add(udp("10.1.0.1", 8125), "n1");
    world.pod(statsd).process = Reply::Nothing;
    world.run_with_flows(secs(30), statsd, ms(50));
    assert_eq!(world.evictions, []);
    assert!(!world.probes_sent.contains_key(&Subject::Backend(statsd)));

    world.note(statsd, Reply::Refuse, false);
    assert_eq!(world.state(statsd), State::Evicted(Cause::PortClosed));
    world.within(secs(3), |world| !world.is_evicted(statsd));
}

#[test]
fn plain_udp_shares_the_fate_of_its_pod() {
    let mut world = World::new();
    let (web, statsd) = (
        world.add(tcp("10.0.0.1", 80), HERE),
        world.add(udp("10.0.0.1", 8125), HERE),
    );
    world.run(secs(2));
    world.pod(web).process = Reply::Nothing;
    world.within(secs(2), |world| {
        world.state(statsd) == State::Evicted(Cause::PodSilent)
    });
    world.pod(web).process = Reply::Refuse;
    world.within(secs(3), |world| !world.is_evicted(statsd));
}

#[test]
fn a_backend_that_flaps_stays_out_for_longer() {
    let (mut world, web) = healthy();
    let mut absences = Vec::new();
    for _ in 0..5 {
        world.pod(web).process = Reply::Refuse;
        world.within(secs(2), |world| world.is_evicted(web));
        world.pod(web).process = Reply::Answer;
        absences.push(world.within(secs(30), |world| !world.is_evicted(web)));
    }
    assert!(
        absences[0] < secs(2) && absences[4] >= secs(15),
        "{absences:?}"
    );
}

#[test]
fn a_stall_of_the_agent_accuses_nobody() {
    let (mut world, _) = healthy();
    for offset in 0..50 {
        world.run(ms(offset * 20));
        world.stall(secs(5));
    }
    world.run(secs(5));
    assert_eq!(world.evictions, []);
}

#[test]
fn backends_return_at_once_with_our_own_link() {
    let (mut world, web) = healthy();
    for _ in 0..5 {
        world.dead_nodes.insert("n1".into());
        world.run(secs(10));
        world.dead_nodes.clear();
        world.monitor.on_link_restored(world.now);
        world.within(ms(500), |world| world.state(web) == State::Healthy);
    }
}

#[test]
fn a_restart_keeps_evictions_and_what_has_answered() {
    let (mut world, web) = healthy();
    let (statsd, other) = (
        world.add(udp("10.1.0.2", 8125), "n1"),
        world.add(tcp("10.2.0.1", 80), "n2"),
    );
    world.run(secs(2));
    world.dead_nodes.insert("n1".into());
    world.run(secs(2));

    // The second node dies while no agent runs, so it never answers the new one.
    world.dead_nodes.insert("n2".into());
    world.restart();
    world.evictions.clear();
    assert!(world.is_evicted(web) && world.is_evicted(statsd));
    world.within(secs(3), |world| world.is_evicted(other));
    world.run(secs(60));
    assert_eq!(world.evictions.len(), 1);

    world.dead_nodes.clear();
    world.within(secs(3), |world| {
        [web, statsd, other]
            .iter()
            .all(|backend| !world.is_evicted(*backend))
    });
}
