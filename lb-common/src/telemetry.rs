//! What the programs count and trace, for metrics and `lb-agent trace`.

use bytemuck::{Pod, Zeroable};

use crate::{Backend, ClientKey};

/// Value of `lb_usage`, keyed by the address that clients dialled: requests, then replies.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Usage {
    pub packets: [u64; 2],
    /// Of the IP payload.
    pub bytes: [u64; 2],
}

/// Record of `lb_trace`: one decision about one flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Trace {
    pub caller: ClientKey,
    /// All zeros if none was chosen.
    pub backend: Backend,
    pub client_port: u16,
    /// A [`Counter`].
    pub decision: u16,
}

/// Index into `lb_counters`. New ones go at the end.
#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    PacketXdp,
    PacketTcDirect,
    PacketTc,
    Selected,
    SocketSelected,
    Retried,
    Moved,
    Refused,
    DropNoLocalBackend,
    DropSourceRange,
    DropRefusal,
    DropPortsExhausted,
    DropNoAddress,
    DropNoRoute,
    DropTtl,
    DropRewrite,
    PortClash,
    FlowTableFull,
    /// A packet for a port that a ClusterIP does not have.
    RefusedPort,
    /// A segment for a frontend, of a connection that nobody here knows.
    ResetStray,
    /// A reply whose Service flow is gone, which would have reached the client untranslated.
    DropOrphanReply,
    /// A new flow found only established ones in its bucket.
    DropNoRoom,
    /// A young flow had to make way while it was still waiting for a packet.
    EvictedWaiting,
    /// A flow entered a hash map. The agent goes by this to see when one must grow.
    Promoted,
    /// Two CPUs opened one flow at the same moment, and both gave way.
    DropOpeningRace,
    /// A connection to a dead backend was reset.
    ResetDead,
    /// A client's affinity is to an evicted backend, so its flow went to a sibling.
    Lent,
    /// Packets that an entry node passed on unchanged.
    PacketXdpHanded,
    PacketTcHanded,
    /// A segment of a connection whose owner is being asked for.
    DropOwnerUnknown,
    /// An answer from a node that the connection has been taken from.
    DropStaleAnswer,
}

impl Counter {
    /// The size of `lb_counters`, with room to grow.
    pub const SLOTS: usize = 64;
}
