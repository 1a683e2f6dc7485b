//! The stages of the slow path, and the socket hooks, which share the choice of a backend.

mod choose;
mod evidence;
pub mod forward;
pub mod fragments;
pub mod icmp;
pub mod liveness;
mod nat;
pub mod nudge;
pub mod plan;
pub mod refuse;
pub mod report;
mod retry;
mod route;
pub mod sctp;
pub mod select;
pub mod snat;
pub mod socket;
pub mod track;
