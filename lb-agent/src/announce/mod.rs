//! Answering ARP and NDP for load-balancer addresses, each from one node.
//!
//! `wanted` says which addresses there are, and `election` which of them this node holds. Both are
//! pure. `task` is the I/O around the election, and the programs do the answering.

mod election;
mod frames;
mod offer;
mod task;
mod wanted;

pub use self::{
    election::Reason,
    offer::Offer,
    task::{Announcer, Channels},
    wanted::{Catalogue, Scope, Wanted},
};
