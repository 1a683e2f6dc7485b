//! Waiting for a condition, with a deadline.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// Time enough for a change to reach every node of a busy lab. It bounds a hang; it is not a
/// figure that a proxy is held to.
pub const SETTLE: Duration = Duration::from_secs(20);

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// What a check may return to [`eventually`].
pub trait Condition {
    /// What the check yields once it holds.
    type Value;

    /// The value, or why there is none yet.
    fn met(self) -> Result<Self::Value, String>;
}

impl Condition for bool {
    type Value = ();

    fn met(self) -> Result<(), String> {
        self.then_some(()).met()
    }
}

impl<T> Condition for Option<T> {
    type Value = T;

    fn met(self) -> Result<T, String> {
        self.ok_or_else(|| "not yet".to_owned())
    }
}

impl<T, E: Debug> Condition for Result<T, E> {
    type Value = T;

    fn met(self) -> Result<T, String> {
        self.map_err(|error| format!("{error:?}"))
    }
}

/// Repeats `check` until it holds, and panics with its last result if `deadline` passes first.
#[track_caller]
pub fn eventually<C: Condition>(
    what: &str,
    deadline: Duration,
    mut check: impl FnMut() -> C,
) -> C::Value {
    let (start, deadline) = (Instant::now(), crate::guest::patience(deadline));
    let mut pause = FIRST_PAUSE;
    loop {
        match check().met() {
            Ok(value) => return value,
            Err(last) if start.elapsed() >= deadline => {
                panic!("waited {deadline:?} until {what}: {last}")
            }
            Err(_) => thread::sleep(pause),
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
