//! Load-balancer addresses that outlive the node which their traffic enters by.

mod direct_return;
mod owners;
mod peers;
mod routed;
mod announcement;
mod holders;
