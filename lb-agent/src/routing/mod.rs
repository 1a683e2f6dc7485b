//! From Services, endpoints, this node and health to frontends and their backends. No I/O.

mod adopted;
mod candidates;
mod census;
mod claims;
mod direct;
mod edits;
mod eviction;
mod hosts;
mod recovery;
mod routed;
mod router;
mod service;

pub use claims::Conflict;
pub use direct::{DirectReturn, Placements};
pub use eviction::{Eviction, Evictions, NoEvictions};
pub use hosts::hosts;
pub use recovery::{Verdicts, recover_verdicts};
pub use router::{Router, Update};
pub use service::{HealthCheck, endpoints_of, route};

#[cfg(test)]
mod tests;
