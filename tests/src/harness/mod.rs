//! The harness of the suites that plain `#[test]` does not fit, on `libtest-mimic`.
//!
//! A suite is a list of [`Group`]s, and a group is the tests that share one lab or guest. A few
//! groups run at once, each on a thread of its own, because a lab is visible only to the thread
//! that starts it and to that thread's descendants. `libtest-mimic` reads the command line, lists,
//! filters and reports. Its trials do no work: each waits for a verdict from its group.

mod fixture;
mod group;

use std::collections::HashMap;
use std::process::ExitCode;
use std::sync::{Mutex, mpsc};
use std::{env, thread};

use libtest_mimic::{Arguments, Trial};

pub use self::fixture::Test;
pub use self::group::Group;
pub(crate) use self::group::{Report, Selection, Verdict};
use crate::guest;

/// Defines `tests()`, which makes a [`Group`] of each function, or call of one, that is listed.
#[macro_export]
macro_rules! tests {
    ($($name:ident $(($($argument:expr),+))?),+ $(,)?) => {
        pub fn tests() -> Vec<$crate::harness::Group> {
            let (_suite, module) = module_path!().split_once("::").expect("a module of a suite");
            vec![$(
                $crate::harness::Group::single(
                    concat!(stringify!($name) $($(, "::", stringify!($argument))+)?),
                    || $name($($($argument),+)?),
                )
                .named(module)
            ),+]
        }
    };
}

/// A suite's `main`. It starts the groups in their order, as many at once as there are cores.
pub fn run(groups: impl IntoIterator<Item = Group>) -> ExitCode {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    run_at_once(cores, groups)
}

/// Like [`run`], with another number of groups at once. `--test-threads` and `RUST_TEST_THREADS`
/// override it.
pub fn run_at_once(at_once: usize, groups: impl IntoIterator<Item = Group>) -> ExitCode {
    let groups = Vec::from_iter(groups);
    if guest::is_inside() {
        guest::run_for_host(groups);
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    let at_once = (arguments.test_threads)
        .or_else(|| env::var("RUST_TEST_THREADS").ok()?.parse().ok())
        .map_or(at_once, |given| given.max(1));

    let mut trials = Vec::new();
    let mut selected = HashMap::new();
    for name in groups.iter().flat_map(Group::names) {
        let (sender, receiver) = mpsc::channel::<Verdict>();
        let trial = Trial::test(name, move || Ok(receiver.recv()??));
        if !(arguments.list || arguments.is_filtered_out(&trial) || arguments.is_ignored(&trial)) {
            let earlier = selected.insert(name.clone(), sender);
            assert!(earlier.is_none(), "two tests are named {name}");
        }
        trials.push(trial);
    }

    // With a thread for each test of the running groups, every verdict is printed as it comes. With
    // a single thread, `libtest-mimic` would leave a line unfinished while its test runs.
    let largest = groups.iter().map(|group| group.names().len()).max();
    let waiting = at_once.saturating_mul(largest.unwrap_or(0));
    arguments.test_threads = Some(waiting.min(selected.len()).max(2));

    let queue = Mutex::new(groups.into_iter());
    let next = || queue.lock().expect("no panic under this lock").next();
    let report = |name: &str, verdict| selected[name].send(verdict).expect("its trial waits");
    thread::scope(|scope| {
        for _ in 0..at_once {
            scope.spawn(|| {
                while let Some(group) = next() {
                    group.run_those(|name| selected.contains_key(name), &report);
                }
            });
        }
        libtest_mimic::run(&arguments, trials).exit_code()
    })
}
