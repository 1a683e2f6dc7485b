//! The stages of the slow path, and the socket hooks, which share the choice of a backend.

pub mod announce;
mod choose;
pub mod entry;
mod evidence;
pub mod forward;
pub mod fragments;
pub mod icmp;
mod inquiry;
pub mod liveness;
mod nat;
pub mod nudge;
pub mod owner;
pub mod plan;
pub mod refuse;
mod rendezvous;
pub mod report;
mod retry;
mod route;
pub mod sctp;
pub mod select;
pub mod snat;
pub mod socket;
pub mod track;
