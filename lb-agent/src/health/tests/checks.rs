//! The verdicts of application probes.

use super::world::{Notes, World, ms, secs};
use crate::{
    health::{Complaint, Outcome},
    model::{
        Check, CheckKind,
        fixtures::{name, tcp},
    },
};

/// Whether a backend is evicted once its application probes have had these outcomes.
fn is_evicted_after(outcomes: &[Outcome]) -> bool {
    let World {
        mut monitor,
        mut now,
        ..
    } = World::new();
    let (service, target, notes) = (name("web"), tcp("10.0.0.1", 80), Notes::default());
    let check = Check {
        kind: CheckKind::Http,
        port: None,
        path: "/".into(),
        host: None,
        statuses: [(200, 200)].into(),
    };
    monitor.set_checks(&service, Some((check.into(), vec![target])), now);
    for &outcome in outcomes {
        now = now + secs(5);
        let probe = monitor.poll_probe(now, &notes).expect("a probe is due");
        monitor.on_outcome(&probe, outcome, now, &notes);
    }
    monitor.failed_check(&service, target.address).is_some()
}

#[test]
fn a_stall_of_the_agent_neither_counts_nor_breaks_a_row_of_outcomes() {
    let (pass, fail, stall) = (
        Outcome::Passed(ms(1)),
        Outcome::Rejected(Complaint::NoAnswer),
        Outcome::Inconclusive,
    );
    assert!(!is_evicted_after(&[fail, fail, pass, fail]));
    assert!(!is_evicted_after(&[fail, stall, fail, stall]));
    assert!(is_evicted_after(&[fail, stall, fail, stall, fail]));
    assert!(is_evicted_after(&[fail, fail, fail, pass, stall]));
    assert!(!is_evicted_after(&[fail, fail, fail, pass, stall, pass]));
}
