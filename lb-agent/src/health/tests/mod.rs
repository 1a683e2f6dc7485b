//! Health in virtual time.

mod budget;
mod deaths;
mod outliers;
mod properties;
mod verdicts;
pub mod world;
