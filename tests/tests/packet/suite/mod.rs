//! The cases. The suite `old_kernel` runs them too.
//!
//! Every case runs in both families. They share one agent, since verifying its programs takes far
//! longer than all the cases together.

mod flows;
mod forwarding;
mod hook;
mod icmp;
mod ports;
mod properties;
mod races;
mod retry;
mod rig;
mod translation;
mod wire;

use std::panic::{AssertUnwindSafe, catch_unwind};

use lb_tests::Family;

use self::rig::{Hooks, Rig};

type Case = (&'static str, fn(&Rig, &Hooks, Family));

/// A table of cases, each named after its function.
macro_rules! cases {
    ($($case:ident),+ $(,)?) => {
        &[$((stringify!($case), $case)),+]
    };
}
use cases;

pub fn run() {
    let rig = Rig::start();
    let tables = [
        translation::CASES,
        forwarding::CASES,
        retry::CASES,
        icmp::CASES,
        properties::CASES,
        flows::CASES,
        ports::CASES,
    ];
    let mut failures = run_cases(&rig, &tables.concat());

    rig.node().proxy().stop();
    rig.start_agent(&["--direct-forwarding=off", "--max-recent-flows=16"]);
    let tables = [
        forwarding::WITH_DIRECT_FORWARDING_OFF,
        races::WITH_TWO_BUCKETS,
    ];
    failures.extend(run_cases(&rig, &tables.concat()));
    assert!(failures.is_empty(), "failed: {failures:#?}");
}

/// Returns the names of the cases that failed.
fn run_cases(rig: &Rig, cases: &[Case]) -> Vec<String> {
    rig.node().enter(|| {
        let hooks = rig.hooks();
        let mut failures = Vec::new();
        for (name, case) in cases {
            for family in Family::BOTH {
                let name = format!("{name} ({})", family.name());
                let passed = catch_unwind(AssertUnwindSafe(|| case(rig, &hooks, family))).is_ok();
                println!("{:>6}  {name}", if passed { "ok" } else { "FAILED" });
                failures.extend((!passed).then_some(name));
            }
        }
        failures
    })
}
