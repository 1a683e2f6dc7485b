//! Kubernetes Events on Services: what a node has to tell, and when it may. It has no I/O.

mod notice;
mod queue;

pub use self::{
    notice::{Notice, Reason},
    queue::{Queue, Summary},
};
