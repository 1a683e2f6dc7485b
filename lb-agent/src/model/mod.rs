//! The agent's picture of the cluster, in small plain types.
//!
//! *Services* and *endpoints* are the apiserver's. A *frontend* is an address, port and protocol
//! that we capture, and a *backend* is where it can go.
//!
//! The snapshot stores these types as JSON, so a new field needs a default.

mod address;
mod cluster;
mod frontend;
mod objects;
mod range;

pub use address::{Backend, Protocol, SocketAddress};
pub use cluster::{Change, Cluster, Listing};
pub use frontend::{
    Affinity, Frontend, FrontendKind, Masquerade, Overflow, Placement, Pool, Replaces, SourceFilter,
};
pub use objects::{
    Check, CheckKind, Endpoint, Hints, Name, Node, NodeName, Service, ServicePort, Slice, SlicePort,
};
pub use range::AddressRange;

#[cfg(test)]
pub mod fixtures;

/// For `skip_serializing_if`.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
