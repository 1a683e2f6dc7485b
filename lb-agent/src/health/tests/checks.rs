//! The verdicts of application probes.

use super::world::{Notes, World, ms, secs};
use crate::{
    health::{Complaint, Outcome},
    model::fixtures::{http_check, ip, name, tcp},
};

const FAIL: Outcome = Outcome::Rejected(Complaint::NoAnswer);
const STALL: Outcome = Outcome::Inconclusive;

/// A world whose one application probe has just had the last of these outcomes.
fn after(outcomes: &[Outcome]) -> World {
    let (mut world, notes) = (World::new(), Notes::default());
    let World { monitor, now, .. } = &mut world;
    let wanted = (http_check().into(), vec![tcp("10.0.0.1", 80)]);
    monitor.set_checks(&name("web"), Some(wanted), *now);
    for &outcome in outcomes {
        *now = *now + secs(5);
        let probe = monitor.poll_probe(*now, &notes).expect("a probe is due");
        monitor.on_outcome(&probe, outcome, *now, &notes);
    }
    world
}

#[test]
fn a_stall_of_the_agent_neither_counts_nor_breaks_a_row_of_outcomes() {
    let is_evicted_after = |outcomes: &[Outcome]| {
        let monitor = after(outcomes).monitor;
        monitor.failed_check(&name("web"), ip("10.0.0.1")).is_some()
    };
    let pass = Outcome::Passed(ms(1));
    assert!(!is_evicted_after(&[FAIL, FAIL, pass, FAIL]));
    assert!(!is_evicted_after(&[FAIL, STALL, FAIL, STALL]));
    assert!(is_evicted_after(&[FAIL, STALL, FAIL, STALL, FAIL]));
    assert!(is_evicted_after(&[FAIL, FAIL, FAIL, pass, STALL]));
    assert!(!is_evicted_after(&[FAIL, FAIL, FAIL, pass, STALL, pass]));
}

#[test]
fn a_failure_is_confirmed_at_once_but_a_stall_waits_its_turn() {
    let probes_soon_after = |outcomes: &[Outcome]| {
        let mut world = after(outcomes);
        let soon = world.now + ms(300);
        world.monitor.poll_probe(soon, &Notes::default()).is_some()
    };
    assert!(probes_soon_after(&[FAIL]));
    assert!(!probes_soon_after(&[FAIL, STALL]));
}
