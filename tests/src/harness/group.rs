//! Tests that run as one piece of work, and the rule that each of them gets exactly one verdict.

use std::sync::Mutex;
use std::thread;

/// How a test ended. The error says why it failed.
pub(crate) type Verdict = Result<(), String>;
/// For each test of a group, in order, its full name if it is to run.
pub(crate) type Selection<'a> = &'a [Option<&'a str>];
/// Takes the verdict on the test with this full name.
pub(crate) type Report<'a> = &'a (dyn Fn(&str, Verdict) + Sync);

type Work = Box<dyn FnOnce(Selection, Report) + Send>;

/// The tests that share one lab or guest. If none of them is selected, nothing is started.
pub struct Group {
    names: Vec<String>,
    work: Work,
}

impl Group {
    pub(crate) fn new(
        names: Vec<String>,
        work: impl FnOnce(Selection, Report) + Send + 'static,
    ) -> Self {
        let work = Box::new(work);
        Self { names, work }
    }

    /// One test, which makes whatever it needs itself.
    pub fn single(name: &str, test: fn()) -> Self {
        Self::new(vec![name.to_owned()], move |selection, report| {
            let name = selection[0].expect("a group runs only if a test is selected");
            report(name, on_thread(name, test));
        })
    }

    /// Puts `prefix::` before the name of each test.
    pub fn named(mut self, prefix: &str) -> Self {
        for name in &mut self.names {
            *name = format!("{prefix}::{name}");
        }
        self
    }

    pub(crate) fn names(&self) -> &[String] {
        &self.names
    }

    /// Runs the tests whose names `is_selected` accepts.
    pub(crate) fn run_those(self, is_selected: impl Fn(&str) -> bool, report: Report) {
        let names = self.names.clone();
        let selection = names
            .iter()
            .map(|name| is_selected(name).then_some(name.as_str()));
        self.run(&Vec::from_iter(selection), report);
    }

    /// Does the work on a new thread. If it panics or ends early, the tests that have no verdict yet
    /// fail. The last verdict is held back until the work has ended, so that a failure to take the
    /// lab down fails a test too.
    pub(crate) fn run(self, selection: Selection, report: Report) {
        let pending = Vec::from_iter(selection.iter().flatten().copied());
        let Some(&first) = pending.first() else {
            return;
        };
        let state = Mutex::new((pending, None));
        let record = |name: &str, verdict| {
            let (pending, last) = &mut *state.lock().expect("no panic under this lock");
            let Some(position) = pending.iter().position(|pending| *pending == name) else {
                return;
            };
            let name = pending.remove(position);
            match pending.is_empty() {
                true => *last = Some((name, verdict)),
                false => report(name, verdict),
            }
        };
        let work = self.work;
        let outcome = on_thread(first, || work(selection, &record));

        let (pending, last) = state.into_inner().expect("no panic under this lock");
        // The panic has printed its whole message, which can hold a log.
        let cause = outcome.as_ref().err().and_then(|why| why.lines().next());
        let cause = cause.unwrap_or("it ended early");
        let failure = || Err(format!("its lab or guest failed: {cause}"));
        for name in pending {
            report(name, failure());
        }
        if let Some((name, verdict)) = last {
            report(name, verdict.and(outcome.clone().or_else(|_| failure())));
        }
    }
}

/// Runs `work` on a thread with this name, which the message of a panic then shows.
pub(super) fn on_thread(name: &str, work: impl FnOnce() + Send) -> Verdict {
    thread::scope(|scope| {
        let thread = thread::Builder::new().name(name.to_owned());
        let thread = thread.spawn_scoped(scope, work);
        let thread = thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        thread.join().map_err(|panic| {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or(panic.downcast_ref::<&str>().copied());
            message.unwrap_or("it panicked").to_owned()
        })
    })
}
