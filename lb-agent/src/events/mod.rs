//! Kubernetes Events on Services: what a node has to tell, and when it may. It has no I/O.

mod notice;
mod queue;
mod record;

pub use self::{
    notice::{Notice, Reason},
    queue::{Queue, Summary},
    record::{Details, Record},
};
