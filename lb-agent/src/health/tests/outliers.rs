//! When a backend that accepts connections is judged sick.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::world::{World, ms};
use crate::model::{Backend, fixtures::tcp};

/// The milliseconds that a backend takes to answer, if it does.
type Service = fn(usize, &mut Rng) -> Option<u64>;

/// A minute of requests, spread at random over three backends. Returns when each one that got no
/// answer was made.
fn play(gap_millis: u64, seed: u64, service: Service) -> (World, Vec<u64>) {
    let (mut world, mut rng) = (World::new(), Rng::with_seed(seed));
    let backends: [Backend; 3] =
        [1, 2, 3].map(|n| world.add(tcp(&format!("10.1.0.{n}"), 80), "n1"));
    let (mut answers, mut failures) = (BTreeSet::new(), Vec::new());
    for now in (0..60_000).step_by(gap_millis as usize) {
        let serving = Vec::from_iter((0..3).filter(|&n| !world.is_evicted(backends[n])));
        let chosen = rng.choice(serving).unwrap_or(0);
        world.exchange(backends[chosen], false);
        match service(chosen, &mut rng) {
            Some(millis) => _ = answers.insert((now + millis, now, chosen)),
            None => failures.push(now),
        }
        for (.., backend) in answers.extract_if(..(now + gap_millis, 0, 0), |_| true) {
            world.exchange(backends[backend], true);
        }
        world.run(ms(gap_millis));
    }
    (world, failures)
}

#[test]
fn one_that_never_answers_is_out_within_five_seconds_and_then_costs_a_flow_a_trial() {
    for (gap, seed) in [2, 20]
        .into_iter()
        .flat_map(|gap| (0..10).map(move |seed| (gap, seed)))
    {
        let (_, failures) = play(gap, seed, |backend, _| (backend != 0).then_some(0));
        assert_eq!(
            failures.iter().filter(|time| **time >= 5000).count(),
            2,
            "{gap} {seed}"
        );
    }
}

#[test]
fn one_that_fails_most_requests_is_out_too() {
    let (world, _) = play(20, 1, |backend, rng| {
        (backend != 0 || rng.u8(..10) == 0).then_some(0)
    });
    assert!(!world.evictions.is_empty());
}

#[test]
fn slowness_long_polls_and_common_failure_are_no_sickness() {
    let services: [Service; 6] = [
        |_, _| Some(2000),
        |backend, _| Some(if backend == 0 { 2000 } else { 100 }),
        |_, rng| Some(rng.u64(..30_000)),
        |_, rng| Some(if rng.bool() { 0 } else { 30_000 }),
        |_, _| None,
        |_, rng| rng.bool().then_some(0),
    ];
    for (case, service) in services.into_iter().enumerate() {
        for (gap, seed) in [5, 20, 100]
            .into_iter()
            .flat_map(|gap| (0..10).map(move |seed| (gap, seed)))
        {
            assert_eq!(
                play(gap, seed, service).0.evictions,
                [],
                "case {case}, {gap} ms, seed {seed}"
            );
        }
    }
}

#[test]
fn one_that_is_only_very_slow_comes_back_and_gets_more_patience() {
    let (world, _) = play(20, 1, |backend, _| {
        Some(if backend == 0 { 4500 } else { 0 })
    });
    assert_eq!(world.evictions.len(), 1);
    assert!(!world.is_evicted(world.evictions[0].1));
}
