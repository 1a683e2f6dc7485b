//! Giving addresses from a pool to Services of type `LoadBalancer`. It runs apart from the node
//! agent, as `lb-agent allocate`, and is the only part of Holdfast that writes to the apiserver.
//!
//! A Service's status is the only record of its addresses. [`plan`] decides what to write there,
//! and [`outbox`] when to try each write. Both are pure, and [`session`] is their shell.
//!
//! # Why no address is given twice
//!
//! Electing a leader would not be enough, because a leader that stalls can still write after its
//! term. So every status is first recorded as a *reservation* in one Lease, and no clock is trusted.
//!
//! 1. An allocator reads the Lease, and only then lists the Services.
//! 2. It adds its reservations on the condition that the Lease has not changed. If it has, the
//!    allocator starts again at 1.
//! 3. It writes each status on the condition that the Service has not changed.
//! 4. A reservation binds every allocator for as long as its Service has not changed, and any of
//!    them may carry it out. Once the Service has changed, the write is either in its status or can
//!    never succeed.

mod api;
mod objects;
mod outbox;
mod plan;
mod session;
#[cfg(test)]
mod tests;
mod wire;

pub use plan::Policy;
pub use session::run;
