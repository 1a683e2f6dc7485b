//! The cases. The suites `old_kernel` and `machines` run them too.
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

use std::sync::Once;

use lb_tests::Family;
use lb_tests::harness::{Group, Test};

use self::rig::{Hooks, Rig};

type Case = (&'static str, fn(&Rig, &Hooks, Family));

/// A table of cases, each named after its function.
macro_rules! cases {
    ($($case:ident),+ $(,)?) => {
        &[$((stringify!($case), $case)),+]
    };
}
use cases;

/// Every case in each family, named like `packets::the_newest_flow_never_makes_way::IPv6`.
pub fn group() -> Group {
    let first = [
        translation::CASES,
        forwarding::CASES,
        retry::CASES,
        icmp::CASES,
        properties::CASES,
        flows::CASES,
        ports::CASES,
        races::CASES,
    ];
    let last = [
        forwarding::WITH_DIRECT_FORWARDING_OFF,
        races::WITH_TWO_BUCKETS,
    ];
    let tests = tests(first.concat(), |_| ()).chain(tests(last.concat(), restart_agent));
    Group::sharing(Rig::start, tests).named("packets")
}

/// Gives the agent the flags that the last cases need, unless an earlier one of them has.
fn restart_agent(rig: &Rig) {
    static RESTART: Once = Once::new();
    RESTART.call_once(|| {
        rig.node().proxy().stop();
        rig.start_agent(&["--direct-forwarding=off", "--max-recent-flows=16"]);
    });
}

fn tests(cases: Vec<Case>, prepare: fn(&Rig)) -> impl Iterator<Item = Test<Rig>> {
    cases.into_iter().flat_map(move |(name, case)| {
        Family::BOTH.map(|family| {
            Test::new(format!("{name}::{}", family.name()), move |rig: &Rig| {
                prepare(rig);
                rig.node().enter(|| case(rig, &rig.hooks(), family));
            })
        })
    })
}
