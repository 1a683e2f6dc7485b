//! Time as health keeps it: small to store, and as easy to make up as to read from a clock.

use std::{
    ops::{Add, Sub},
    time::{Duration, Instant},
};

/// Microseconds since long ago.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

impl Moment {
    /// Stands for "never": anything that asks how recent it is gets an answer of years.
    pub const LONG_AGO: Self = Self(0);
    /// Where clocks start.
    pub const START: Self = Self(1 << 48);

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(micros(duration)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(micros(duration)))
    }
}

#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Moment {
        Moment::START + self.0.elapsed()
    }

    pub fn instant(self, moment: Moment) -> Instant {
        self.0 + moment.since(Moment::START)
    }
}
