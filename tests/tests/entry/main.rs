//! Load-balancer addresses that outlive the node which their traffic enters by.

mod announcement;
mod direct_return;
mod hazards;
mod holders;
mod owners;
mod peers;
mod routed;
mod stories;
