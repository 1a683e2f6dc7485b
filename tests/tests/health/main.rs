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

use libtest_mimic::{Arguments, Trial};

const AT_ONCE: usize = 6;

/// Lists functions, or calls of them, as tests.
macro_rules! tests {
    ($($name:ident $(($($argument:expr),+))?),+ $(,)?) => {
        pub const TESTS: &[(&str, fn())] = &[$((
            concat!(module_path!(), "::", stringify!($name) $($(, "::", stringify!($argument))+)?),
            || $name($($($argument),+)?),
        )),+];
    };
}
use tests;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(AT_ONCE);
    let modules = [
        probes::TESTS,
        resets::TESTS,
        sickness::TESTS,
        blind_spots::TESTS,
        checks::TESTS,
        policy::TESTS,
        strain::TESTS,
        operator::TESTS,
        eviction::TESTS,
        retry::TESTS,
        limits::TESTS,
    ];
    // One of each module in turn, the longest first, so that the busiest labs do not coincide.
    let turns = 0..modules.iter().map(|tests| tests.len()).max().unwrap_or(0);
    let tests = turns.flat_map(|turn| modules.iter().filter_map(move |tests| tests.get(turn)));
    let trials = tests.map(|&(name, test)| {
        Trial::test(name.trim_start_matches("health::"), move || {
            test();
            Ok(())
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
