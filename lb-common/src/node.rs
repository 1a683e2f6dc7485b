//! What the programs know of the node they run on.

use bytemuck::{Pod, Zeroable};

use crate::Address;

/// The one value of `lb_state`. Fields of one byte are booleans.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct State {
    /// Grows when routes or neighbours change; flows then look up their next hop again.
    pub route_epoch: u32,
    /// Grows when a UDP frontend changes; UDP flows then check that their backend still serves.
    pub udp_epoch: u32,
    /// The socket hooks act only in this network namespace.
    pub netns_cookie: u64,
    /// How many updates of the source the maps reflect. A snapshot with a lower count is stale.
    pub revision: u64,
    /// How many of health's verdicts they reflect, to be compared in the same way.
    pub verdicts: u64,
    /// Makes each node spread the same clients differently.
    pub seed: u32,
    /// Flows from outside to another node may bypass the stack.
    pub direct: u8,
    pub retry: u8,
    pub tracing: u8,
    /// The maps have held a complete set of Services.
    pub synced: u8,
    /// The cluster CIDRs, IPv4 then IPv6. Without one, its mask is zero.
    pub pod_networks: [Address; 2],
    pub pod_masks: [Address; 2],
}

/// Value of `lb_interfaces`, keyed by ifindex.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Interface {
    /// The addresses to masquerade with, IPv4 then IPv6; all zeros where the node has none.
    pub addresses: [Address; 2],
    pub mtu: u32,
    pub mac: [u8; 6],
    /// A [`Role`].
    pub role: u8,
    /// Direct flows may use the device: plain Ethernet, and no port of a bridge.
    pub direct: u8,
    /// Our XDP program is attached, so the driver is ready for redirected frames.
    pub xdp: u8,
    pub spare: [u8; 3],
}

/// What lies behind an interface.
pub enum Role {}

impl Role {
    pub const OTHER: u8 = 0;
    pub const POD: u8 = 1;
    pub const UPLINK: u8 = 2;
    pub const TUNNEL: u8 = 3;
}

/// Value of `lb_addresses`, which holds every address of the node: who reaches NodePorts on it.
pub enum NodePorts {}

impl NodePorts {
    pub const NOBODY: u32 = 0;
    /// Only the node's own sockets, as befits a loopback address.
    pub const SOCKETS: u32 = 1;
    pub const ANYONE: u32 = 2;
}
