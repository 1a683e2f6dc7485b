//! Health in virtual time.

mod budget;
mod properties;
mod verdicts;
mod world;
