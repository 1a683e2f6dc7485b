//! Health in virtual time.

mod budget;
mod checks;
mod deaths;
mod outliers;
mod properties;
mod verdicts;
pub mod world;
