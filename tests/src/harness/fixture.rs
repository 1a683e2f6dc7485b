//! Tests that share a fixture, such as a lab.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use super::group::{Group, on_thread};

/// A test that is given a fixture of type `F`.
pub struct Test<F> {
    name: String,
    check: Box<dyn Fn(&F) + Send + Sync>,
    is_concurrent: bool,
}

impl<F> Test<F> {
    /// A test that has the fixture to itself while it runs.
    pub fn new(name: impl Into<String>, check: impl Fn(&F) + Send + Sync + 'static) -> Self {
        Self {
            name: name.into(),
            check: Box::new(check),
            is_concurrent: false,
        }
    }

    /// Lets it run at the same time as the group's other concurrent tests.
    pub fn concurrent(self) -> Self {
        Self {
            is_concurrent: true,
            ..self
        }
    }
}

impl Group {
    /// Tests that share what `start` makes. The concurrent ones run first, all at once. The others
    /// follow one by one, in their order.
    pub fn sharing<F: Sync + 'static>(
        start: impl FnOnce() -> F + Send + 'static,
        tests: impl IntoIterator<Item = Test<F>>,
    ) -> Self {
        let tests = Vec::from_iter(tests);
        let names = tests.iter().map(|test| test.name.clone()).collect();
        Self::new(names, move |selection, report| {
            let (concurrent, alone): (Vec<_>, Vec<_>) = (selection.iter().zip(&tests))
                .filter_map(|(name, test)| Some(((*name)?, test)))
                .partition(|(_, test)| test.is_concurrent);

            let fixture = start();
            let has_failed = AtomicBool::new(false);
            let run = |(name, test): (&str, &Test<F>)| {
                let verdict = on_thread(name, || (test.check)(&fixture));
                has_failed.fetch_or(verdict.is_err(), Relaxed);
                report(name, verdict);
            };
            thread::scope(|scope| {
                for test in concurrent {
                    scope.spawn(move || run(test));
                }
            });
            alone.into_iter().for_each(run);
            if has_failed.into_inner() {
                drop_in_panic(fixture);
            }
        })
    }
}

/// A lab prints its agents' logs and maps only if it is dropped during a panic.
fn drop_in_panic<F>(fixture: F) {
    let _ = catch_unwind(AssertUnwindSafe(move || {
        let _dropped = fixture;
        resume_unwind(Box::new(()))
    }));
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier, Mutex};

    use super::*;
    use crate::harness::Verdict;

    /// Runs every test but `skipped`, and returns the verdicts in the order of their reports.
    fn verdicts(group: Group) -> Vec<(String, Verdict)> {
        let verdicts = Mutex::new(Vec::new());
        let report = |name: &str, verdict| verdicts.lock().unwrap().push((name.into(), verdict));
        group.run_those(|name| name != "skipped", &report);
        verdicts.into_inner().unwrap()
    }

    fn passing<F>(name: &str) -> Test<F> {
        Test::new(name, |_| ())
    }

    /// A fixture that calls a function when it is dropped.
    struct OnDrop<D: Fn()>(D);

    impl<D: Fn()> Drop for OnDrop<D> {
        fn drop(&mut self) {
            self.0();
        }
    }

    #[test]
    fn nothing_starts_for_tests_that_are_not_selected() {
        static STARTED: AtomicBool = AtomicBool::new(false);
        let group = Group::sharing(|| STARTED.store(true, Relaxed), [passing("skipped")]);
        assert_eq!(verdicts(group), []);
        assert!(!STARTED.load(Relaxed));
    }

    #[test]
    fn concurrent_tests_meet_and_the_others_follow() {
        let meet = |name| Test::new(name, |barrier: &Barrier| _ = barrier.wait()).concurrent();
        let tests = [passing("alone"), meet("a"), meet("skipped"), meet("b")];
        let verdicts = verdicts(Group::sharing(|| Barrier::new(2), tests));
        assert_eq!(verdicts[2..], [("alone".into(), Ok(()))]);
    }

    #[test]
    fn a_failure_is_its_tests_alone_and_the_fixture_learns_of_it() {
        let saw_panic = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&saw_panic);
        let start = || OnDrop(move || flag.store(thread::panicking(), Relaxed));
        let tests = [Test::new("bad", |_| panic!("wrong")), passing("good")];
        assert_eq!(
            verdicts(Group::sharing(start, tests)),
            [("bad".into(), Err("wrong".into())), ("good".into(), Ok(()))]
        );
        assert!(saw_panic.load(Relaxed));
    }

    #[test]
    fn a_fixture_that_cannot_start_fails_every_test() {
        let group = Group::sharing::<()>(|| panic!("no root"), [passing("a"), passing("b")]);
        let failure = Err("its lab or guest failed: no root".to_owned());
        assert_eq!(
            verdicts(group),
            [("a".into(), failure.clone()), ("b".into(), failure)]
        );
    }

    #[test]
    fn a_fixture_that_cannot_stop_fails_the_last_test() {
        let group = Group::sharing(|| OnDrop(|| panic!("busy")), [passing("a"), passing("b")]);
        let failure = Err("its lab or guest failed: busy".to_owned());
        assert_eq!(
            verdicts(group),
            [("a".into(), Ok(())), ("b".into(), failure)]
        );
    }
}
