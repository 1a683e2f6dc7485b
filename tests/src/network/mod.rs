//! The lab's wiring and its address plan.

mod addresses;
pub(crate) mod cni;
mod device;
mod fabric;
mod firewall;
mod habitat;
mod readiness;
mod tunnel;

pub use addresses::*;
pub use cni::Shape;
pub(crate) use fabric::Fabric;
pub use habitat::in_both;
pub(crate) use tunnel::Tunnel;

/// What `ethtool` is told to make a device compute and verify checksums in software.
const NO_OFFLOAD: &str = "tx off rx off";
