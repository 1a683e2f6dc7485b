//! Which backends this node finds dead, with or without an apiserver.
//!
//! All but [`prober`] and `check` is pure: the caller passes in the time, inputs are `on_*` and outputs
//! `poll_*`. The rules are in [`verdict`], [`outlier`] and [`silence`].

mod check;
mod monitor;
mod outlier;
mod probe;
pub mod prober;
mod saved;
mod schedule;
mod series;
mod settings;
mod silence;
mod time;
mod verdict;

pub use monitor::{Errand, Event, Found, Monitor, Observer, Survey};
pub use outlier::Exchanges;
pub use probe::{Complaint, Outcome, Probe};
pub use saved::SavedHealth;
pub use settings::{Mode, Settings};
pub use silence::Life;
pub use time::{Clock, Moment};
pub use verdict::{Cause, State, Traffic};

#[cfg(test)]
pub mod tests;
