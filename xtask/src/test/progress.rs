//! Announcing the steps of a test run, and summing them up.

use std::fmt::{self, Display};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::plan::Step;
use crate::shell;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    /// The filter matches none of its tests.
    Unmatched,
    Running,
    Passed(Duration),
    Failed(Duration),
}

/// The planned steps, and what has become of each. It displays as the summary.
pub struct Progress {
    start: Instant,
    steps: Mutex<Vec<(Step, State)>>,
}

impl Progress {
    pub fn new(steps: Vec<Step>) -> Self {
        let steps = steps.into_iter().map(|step| (step, State::Waiting));
        Self {
            start: Instant::now(),
            steps: Mutex::new(steps.collect()),
        }
    }

    /// Whether a step is planned and has yet to run.
    pub fn awaits(&self, step: &Step) -> bool {
        self.steps().contains(&(step.clone(), State::Waiting))
    }

    /// Announces a step, does its work and records the result.
    pub fn run<T>(&self, step: &Step, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (number, total) = self.set(step, State::Running);
        let so_far = clock(self.start.elapsed());
        shell::step(format_args!("[{number}/{total}] {step} ({so_far} so far)"));
        let start = Instant::now();
        let result = work();
        match result {
            Ok(_) => self.set(step, State::Passed(start.elapsed())),
            Err(_) => self.set(step, State::Failed(start.elapsed())),
        };
        result
    }

    /// Runs a step, if it is planned. Its failure ends the run.
    pub fn require(&self, step: &Step, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.awaits(step) {
            self.run(step, work)?;
        }
        Ok(())
    }

    /// Runs a step, if it is planned. After a failure the run goes on, and fails in the end.
    pub fn attempt(&self, step: &Step, work: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.require(step, work) {
            eprintln!("error: {error:#}");
        }
    }

    pub fn set_unmatched(&self, step: &Step) {
        self.set(step, State::Unmatched);
    }

    /// The names of the steps that have failed.
    pub fn failures(&self) -> Vec<String> {
        let steps = self.steps();
        let failed = steps.iter().filter(|it| matches!(it.1, State::Failed(_)));
        failed.map(|(step, _)| step.to_string()).collect()
    }

    /// Returns how many steps no longer wait, and how many there are.
    fn set(&self, step: &Step, state: State) -> (usize, usize) {
        let mut steps = self.steps();
        let planned = steps.iter_mut().find(|(planned, _)| planned == step);
        planned.expect("a planned step").1 = state;
        let begun = steps.iter().filter(|(_, state)| *state != State::Waiting);
        (begun.count(), steps.len())
    }

    fn steps(&self) -> MutexGuard<'_, Vec<(Step, State)>> {
        self.steps.lock().expect("no panic")
    }
}

impl Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut row = |name: &str, result: &str, time: Option<Duration>| {
            let time = time.map(clock).unwrap_or_default();
            let line = format!("    {name:<28}{result:<9}{time:>6}");
            writeln!(f, "{}", line.trim_end())
        };
        for (step, state) in self.steps().iter() {
            let (result, time) = match *state {
                State::Waiting | State::Running => ("not run", None),
                State::Unmatched => ("no match", None),
                State::Passed(time) => ("ok", Some(time)),
                State::Failed(time) => ("FAILED", Some(time)),
            };
            row(&step.to_string(), result, time)?;
        }
        row("In all", "", Some(self.start.elapsed()))
    }
}

/// Minutes and seconds, as in `5:26`.
fn clock(time: Duration) -> String {
    format!("{}:{:02}", time.as_secs() / 60, time.as_secs() % 60)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn the_summary_has_every_planned_step_whatever_became_of_it() {
        let suite = |name: &str| Step::Suite(name.into());
        let progress = Progress::new(["good", "bad", "other", "late"].map(suite).into());
        progress.set_unmatched(&suite("other"));
        progress.attempt(&suite("bad"), || bail!("on purpose"));
        for name in ["good", "other", "unplanned"] {
            progress.attempt(&suite(name), || Ok(()));
        }
        assert_eq!(progress.failures(), ["Suite bad"]);

        let summary = progress.to_string();
        let words = summary.split_whitespace().filter(|it| !it.contains(':'));
        assert_eq!(
            Vec::from_iter(words).join(" "),
            "Suite good ok Suite bad FAILED Suite other no match Suite late not run In all"
        );
    }
}
