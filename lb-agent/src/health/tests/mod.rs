//! Health in virtual time.

mod budget;
mod properties;
mod verdicts;
pub mod world;
