//! What the programs note of backends, for health to judge by.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Backend, L4Address, Ticks};

/// Value of `lb_traffic`: how a backend treats new flows. The agent adds an entry for every
/// backend, evicted ones included, and the programs fill it in.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Traffic {
    pub used_at: Ticks,
    pub answered_at: Ticks,
    pub refused_at: Ticks,
    /// When a flow was last found to have waited too long.
    pub stalled_at: Ticks,
    /// When `waiter` opened a flow that has had no answer; never, if no flow waits.
    pub waiting_since: Ticks,
    /// When a client that failed here last succeeded at a sibling.
    pub witnessed_at: Ticks,
    /// How often that has happened since the last answer.
    pub witnesses: u32,
    /// If those were all one client: when some other client was last answered. A policy may be
    /// denying the one, and the other speaks for the backend.
    pub vouched_at: Ticks,
    /// Digests of the last witness and of the client last answered.
    pub witness: u32,
    pub answered: u32,
    /// When a client other than that one was last answered.
    pub other_answered_at: Ticks,
    /// When the agent was last told to look, through `lb_signals`.
    pub told_at: Ticks,
    pub waiter: ClientKey,
}

/// Value of `lb_suspects`, to which the agent adds the backends that may be dead.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Suspect {
    /// When it last sent a packet on any flow.
    pub heard_at: Ticks,
    /// When the agent was last told of that.
    pub told_at: Ticks,
    /// A boolean: it is dead, and its connections are to be reset. Any packet from it clears this.
    pub resets: u32,
}

/// Value of `lb_exchanges`: how a backend treats the TCP connections that it has accepted.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Exchanges {
    /// Connections that sent it data, or that it reset before they could. It wraps.
    pub asked: u32,
    /// Connections on which it sent data. It wraps.
    pub served: u32,
    /// How many have asked since one was last served.
    pub unanswered: u32,
    pub told_at: Ticks,
}

impl Exchanges {
    /// With this many `unanswered`, the agent is told to look.
    pub const SUSPICIOUS: u32 = 3;
}

/// A client and what it dialled. Key of `lb_failures`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ClientKey {
    pub client: Address,
    pub dialled: L4Address,
}

/// Value of `lb_failures`: where a client last got no answer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Failure {
    pub backend: Backend,
    pub at: Ticks,
}
