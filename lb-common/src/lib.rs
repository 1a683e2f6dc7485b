//! What the agent and the kernel programs agree on: the keys and values of every map, and
//! checksum arithmetic.
//!
//! The maps are pinned and outlive the agent, so these types are a stored format. A change that an
//! older build would misread needs a new [`LAYOUT_VERSION`]. Ports are in host byte order
//! everywhere, so that `bpftool` prints them as numbers.

#![cfg_attr(not(test), no_std)]

mod address;
mod checksum;
mod flow;
mod node;
mod observe;
mod service;
mod socket;
mod time;

pub use address::{Address, Family, Ipv4};
pub use checksum::Delta;
pub use flow::{Flow, FlowFlags, FlowKey, FragmentKey, Hook, NextHop, Phase, Ports, Tuple};
pub use node::{Interface, NodePorts, Role, State};
pub use observe::{Caller, Counter, Failure, Trace, Traffic, Usage};
pub use service::{
    Affinity, AffinityKey, Audience, Backend, Frontend, FrontendKey, Masquerade, MemberKey,
    SlotKey, SourceKey,
};
pub use socket::{Connection, DatagramKey};
pub use time::Ticks;

/// The version of the pinned maps' layout, kept in `lb_layout`.
pub const LAYOUT_VERSION: u32 = 1;

/// IP protocol numbers.
pub mod protocol {
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
}
