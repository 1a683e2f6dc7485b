//! Which backends this node finds dead, with or without an apiserver.
//!
//! All but [`prober`] is pure: the caller passes in the time, inputs are `on_*` and outputs
//! `poll_*`. The rules are in [`verdict`].

mod monitor;
mod probe;
pub mod prober;
mod saved;
mod schedule;
mod series;
mod settings;
mod time;
mod verdict;

pub use monitor::{Event, Monitor, Observer};
pub use probe::{Outcome, Probe};
pub use saved::SavedHealth;
pub use settings::{Mode, Settings};
pub use time::{Clock, Moment};
pub use verdict::{Cause, State, Traffic};

#[cfg(test)]
pub mod tests;
