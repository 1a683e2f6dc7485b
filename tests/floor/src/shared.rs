//! What the benchmarks and their kernel programs both know. Both compile this file.

use bytemuck::{Pod, Zeroable};

/// Packets between two readings of the clock.
pub const BLOCK: u32 = 1024;
/// The most blocks in one run.
pub const BLOCKS: u32 = 4096;

/// Frames are padded to these lengths.
pub const FRAME_V4: usize = 64;
pub const FRAME_V6: usize = 80;
/// Where the transport header starts.
pub const TRANSPORT_V4: usize = 34;
pub const TRANSPORT_V6: usize = 54;

/// That of the benchmarks' frames once a node has sent them on, and of none of the node's own.
pub const FORWARDED_TTL: u8 = 63;

/// What to replay, and how far that has come.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Script {
    /// Its source port, the last two bytes of its source address, its IPv4 id, its window and its
    /// urgent pointer are zero.
    pub frame: [u64; FRAME_V6 / 8],
    pub first_flow: u32,
    /// How many flows to draw from. With 0, every packet is of a flow of its own.
    pub flows: u32,
    /// The state of an xorshift generator; never 0.
    pub random: u32,
    pub sent: u32,
}

/// The last two bytes of a flow's source address, and its source port.
#[inline(always)]
pub fn source_of(flow: u32) -> (u16, u16) {
    ((flow >> 15) as u16 + 1, flow as u16 | 0x8000)
}

/// Addresses and ports as they lie in a packet, and the protocol.
pub type FloorKey = [u32; 4];

/// In network byte order.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FloorFlow {
    pub address: u32,
    pub port: u16,
    /// What the rewrite adds to each checksum.
    pub ip_delta: u16,
    pub tcp_delta: u16,
    pub spare: u16,
}

/// The packets that count as delivered, and how many there were.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sink {
    /// The last four bytes of the destination address, in network byte order.
    pub address: u32,
    /// In network byte order. Zero stands for every IPv4 TCP segment with [`FORWARDED_TTL`].
    pub port: u16,
    pub is_v6: u16,
    pub packets: u64,
}
