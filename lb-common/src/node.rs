//! What the programs know of the node they run on.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Family, NextHop};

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

/// The one value of `lb_settings`. Fields of one byte are booleans.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Settings {
    /// Keys the hashes of the young flows' table and the order of source ports.
    pub secret: u64,
    /// The device through which replies reach the node's own sockets.
    pub host_ifindex: u32,
    /// New flows go straight to the hash maps, because some attached programs have another table
    /// of young flows.
    pub opens_in_hash: u8,
    /// The agent is copying the flows of an older hash map. A program copies a flow itself before
    /// it changes it, so that the agent's copy cannot undo the change.
    pub is_draining: u8,
    /// `lb_suspects` is not empty.
    pub has_suspects: u8,
    /// `lb_subnets` is not empty.
    pub has_subnets: u8,
    /// Some routing rule selects by the source address.
    pub has_source_rules: u8,
    /// Pods are masqueraded on their way to a ClusterIP too.
    pub masquerades_all: u8,
    pub spare: [u8; 2],
    /// The device that the node shares with its peers, or zero if no frontend has direct return.
    pub segment_ifindex: u32,
}

/// Both ends of the node's own link have this address, so a frame is right in either direction.
pub const HOST_LINK_MAC: [u8; 6] = [0x02, b'h', b'o', b'l', b'd', 0];

/// Value of `lb_cluster_ips`, which holds the addresses that are ClusterIPs and nothing else.
pub enum ClusterIp {}

impl ClusterIp {
    /// The socket hooks serve the node's own sockets.
    pub const UNROUTED: u32 = 0;
    /// A route leads their packets to the programs, so the socket hooks stand aside.
    pub const ROUTED: u32 = 1;
}

/// What the routing table is asked. The client's port is left out, so its flows share an answer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct RouteKey<A> {
    pub source: A,
    pub destination: A,
    /// The device that the packet came in by.
    pub ifindex: u32,
    pub epoch: u32,
    pub server_port: u16,
    pub protocol: u8,
    pub is_reply: u8,
}

/// Value of `lb_routes*`: a recent answer of the routing table.
#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct CachedRoute<A> {
    pub key: RouteKey<A>,
    pub next_hop: NextHop,
    /// The next hop's device. All zeros if `lb_interfaces` lacks it.
    pub device: Interface,
}

// SAFETY: `repr(C)` over `Pod` fields, all in words of four bytes.
unsafe impl<A: Family> Pod for RouteKey<A> {}
// SAFETY: as above.
unsafe impl<A: Family> Pod for CachedRoute<A> {}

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

/// Key of `lb_subnets`, a prefix trie, after its prefix length. The value is the address to
/// masquerade with toward such next hops. Only devices with several subnets have entries.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct SubnetKey {
    pub ifindex: u32,
    pub next_hop: Address,
}

/// What lies behind an interface.
pub enum Role {}

impl Role {
    pub const OTHER: u8 = 0;
    pub const POD: u8 = 1;
    pub const UPLINK: u8 = 2;
    pub const TUNNEL: u8 = 3;
    /// The node's own sockets, which reach ClusterIPs through a link of the agent's making.
    pub const HOST: u8 = 4;
}

/// Value of `lb_addresses`, which holds every address of the node: who reaches NodePorts on it.
pub enum NodePorts {}

impl NodePorts {
    pub const NOBODY: u32 = 0;
    /// Only the node's own sockets, as befits a loopback address.
    pub const SOCKETS: u32 = 1;
    pub const ANYONE: u32 = 2;
}
