//! What the agent and the kernel programs agree on: the maps with their keys and values, the life
//! of a flow, and the arithmetic of checksums and hashes.
//!
//! The maps are pinned and outlive the agent, so these types are a stored format. A change that an
//! older build would misread needs a new [`LAYOUT_VERSION`]. Ports are in host byte order
//! everywhere, so that `bpftool` prints them as numbers.

#![cfg_attr(not(test), no_std)]

mod address;
mod announce;
mod checksum;
mod direct;
mod evidence;
mod flow;
#[cfg(test)]
mod golden;
pub mod hash;
pub mod lifecycle;
pub mod maps;
mod node;
mod record;
pub mod sctp;
mod service;
mod socket;
mod telemetry;
mod time;
pub mod young;

pub use address::{Address, Family, Ipv4};
pub use announce::{Announcer, Sighting, Stance, Voice};
pub use checksum::Delta;
pub use direct::{Handoff, Inquiry, Mac, NodeId, Peer};
pub use evidence::{ClientKey, Exchanges, Failure, Suspect, Traffic};
pub use flow::{Flow, FlowFlags, FlowKey, FragmentKey, Hook, NextHop, Phase, Ports, Tuple};
pub use node::{
    CachedRoute, ClusterIp, HOST_LINK_MAC, Interface, NodePorts, Role, RouteKey, Settings, State,
    SubnetKey,
};
pub use record::Record;
pub use service::{
    Affinity, AffinityKey, Audience, Backend, Frontend, FrontendKey, L4Address, Masquerade,
    MemberKey, SlotKey, SourceKey,
};
pub use socket::{Connection, DatagramKey};
pub use telemetry::{Counter, Trace, Usage};
pub use time::Ticks;

/// The version of the pinned maps' layout, kept in `lb_layout`.
pub const LAYOUT_VERSION: u32 = 2;

/// IP protocol numbers.
pub mod protocol {
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const SCTP: u8 = 132;
}

/// The flags of a TCP header.
pub mod tcp {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
}
