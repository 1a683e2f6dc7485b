//! Health: dead backends leave and return, healthy ones stay, and the operator is in charge.
//!
//! Each test has a small lab of its own and mostly waits, so more run at once than there are cores.

mod blind_spots;
mod checks;
mod eviction;
mod limits;
mod operator;
mod policy;
mod probes;
mod resets;
mod retry;
mod sickness;
mod strain;
mod world;

use std::process::ExitCode;

use lb_tests::{harness, tests};

const AT_ONCE: usize = 6;

fn main() -> ExitCode {
    let modules = [
        probes::tests(),
        resets::tests(),
        sickness::tests(),
        blind_spots::tests(),
        checks::tests(),
        policy::tests(),
        strain::tests(),
        operator::tests(),
        eviction::tests(),
        retry::tests(),
        limits::tests(),
    ];
    // One of each module in turn, the longest first, so that the busiest labs do not coincide.
    let numbered = modules.map(|tests| tests.into_iter().enumerate());
    let mut tests = Vec::from_iter(numbered.into_iter().flatten());
    tests.sort_by_key(|&(turn, _)| turn);
    harness::run_at_once(AT_ONCE, tests.into_iter().map(|(_, test)| test))
}
