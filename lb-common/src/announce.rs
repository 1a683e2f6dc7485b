//! What the programs need to answer ARP and NDP for load-balancer addresses, and what they hear.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Ticks};

/// The one value of `lb_announcer`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Announcer {
    /// The device on the segment. Zero if this node announces nothing.
    pub ifindex: u32,
    /// When the agent last showed that it runs.
    pub heartbeat: Ticks,
    pub mac: [u8; 6],
    pub spare: [u8; 2],
}

impl Announcer {
    /// After this long without a heartbeat, the programs give up an address that a rival claims.
    pub const HEARTBEAT_MILLIS: u64 = 1000;
}

/// Value of `lb_announced`, which holds every address that the segment's nodes are to announce.
pub enum Stance {}

impl Stance {
    /// The programs only tell the agent who else speaks for it.
    pub const LISTENING: u32 = 0;
    /// They also answer for it.
    pub const HOLDING: u32 = 1;
}

/// A record of `lb_sightings`: another host has spoken for an address of `lb_announced`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sighting {
    pub address: Address,
    pub mac: [u8; 6],
    /// A [`Voice`].
    pub voice: u8,
    pub spare: u8,
}

/// How a host has spoken for an address.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Voice {
    Answer = 0,
    /// An answer to a probe, in the form that only these programs give.
    Datapath = 1,
    /// It spoke unasked, which on a node takes a running agent.
    Claim = 2,
}

impl Sighting {
    pub fn voice(&self) -> Option<Voice> {
        let mut voices = [Voice::Answer, Voice::Datapath, Voice::Claim].into_iter();
        voices.find(|voice| *voice as u8 == self.voice)
    }
}
