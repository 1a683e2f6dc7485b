//! Working memory for one packet, too large for the 512-byte stack.
//!
//! Stages also hand each other their results here. The verifier knows nothing of a value that it
//! reads from a map, so it need not check a later stage once for each result of an earlier one.

use lb_common::{
    Address, CachedRoute, Counter, Flow, FlowFlags, FlowKey, Frontend, Handoff, Interface, Mac,
    MemberKey, Record, Settings, Ticks,
    lifecycle::{Action, FlowState},
    young::{Name, SweepRequest, Tag, WAYS},
};

use super::header::Header;
use crate::{
    maps::declared::{self, Ip, ScratchUser},
    packet::access::FibQuery,
};

#[repr(C)]
pub struct Workspace<A> {
    pub header: Header<A>,
    pub scratch: Scratch<A>,
}

#[repr(C)]
pub struct Scratch<A> {
    pub settings: Settings,
    pub hint: Hint,
    /// What the packet does to its flow.
    pub action: Action,
    /// Whether the MAC address of the next hop in `route` is known.
    pub is_resolved: bool,
    /// The flow's next packet in this direction is to take the slow path too.
    pub stays_slow: bool,
    /// Where `flow` is stored.
    pub place: Place,
    /// A copy of the packet's flow, or the flow that is being opened.
    pub flow: Record<A>,
    /// The state of `flow` as it was read.
    pub before: FlowState,
    /// The key that is being looked up or claimed.
    pub key: FlowKey<A>,
    /// One direction of `flow`. In the end it is the one that the packet is translated by.
    pub entry: Flow<A>,
    pub opening: Opening,
    pub choice: Choice,
    pub selection: Selection,
    /// The device that the packet is at.
    pub interface: Interface,
    pub route: CachedRoute<A>,
    pub fib: FibQuery,
    /// The packet that an ICMP error quotes.
    pub quoted: Header<A>,
    pub sweep: Sweep,
    pub direct: Direct<A>,
}

/// What the fast path found in the current hash map.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hint {
    /// Nothing, or the packet is of a kind that it does not look up.
    Absent,
    /// The packet is a SYN or SCTP, and the look-up is left to the slow path.
    Deferred,
    Present,
    Contested,
}

impl Hint {
    #[inline(always)]
    pub fn of<A>(entry: &Flow<A>) -> Self {
        if entry.is(FlowFlags::CONTESTED) {
            Self::Contested
        } else {
            Self::Present
        }
    }
}

#[repr(C)]
pub struct Place {
    /// For a young flow: its tag as it was read, and its bucket and way as one number.
    pub tag: Tag,
    pub slot: u32,
    pub is_young: bool,
    /// Whether the packet is one of the flow's replies.
    pub is_reply: bool,
    /// Whether an established flow and a young one have the packet's key.
    pub is_contested: bool,
    /// Whether another node owns the flow, and this one only has it in its cache.
    pub is_handed: bool,
    /// Whether another CPU removed the flow before this packet's change could be stored.
    pub is_gone: bool,
}

/// A flow on its way into the table.
#[repr(C)]
pub struct Opening {
    pub name: Name,
    /// Those of its bucket, as they were when it chose a way.
    pub tags: [Tag; WAYS],
    /// The slot of the flow that holds the reply key which was just tried.
    pub rival_slot: u32,
    /// Where the index points to the flow that made way, if `has_victim`.
    pub victim_position: u32,
    pub has_victim: bool,
    pub source_port: SourcePort,
    pub has_reply_key: bool,
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SourcePort {
    /// The client's own, unless that is taken.
    Preferred,
    Any,
    /// The one that the flow has already.
    Required,
}

/// A choice of backend in progress.
#[repr(C)]
pub struct Choice {
    pub frontend: Frontend,
    pub client: Address,
    /// The frontend's key as it is in the map, and the backend once one is chosen.
    pub member: MemberKey,
    /// The client's own backend is suspended, and this one stands in for it.
    pub is_lent: bool,
}

/// What governs a new flow, besides its backend.
#[repr(C)]
pub struct Selection {
    pub decision: Counter,
    /// Whether the packet has a flow already.
    pub has_flow: bool,
    pub retries: u8,
    pub masquerades: bool,
    pub has_fallback: bool,
}

/// What direct return makes of the packet.
#[repr(C)]
pub struct Direct<A> {
    pub arrival: Arrival,
    pub duty: Duty,
    /// The source of the packet's frame.
    pub sender: Mac,
    pub key: FlowKey<A>,
    pub handoff: Handoff<A>,
    pub ranking: Ranking,
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// Not on the segment's link, or with no frontend at either end.
    Elsewhere,
    /// For another host. A switch floods the frames for a dead one.
    Flooded,
    FromClient,
    FromPeer,
}

/// This node's part in a new flow.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    /// The flow does not use direct return.
    None,
    Entry,
    Owner,
}

/// The search for the backend that ranks first for a client.
#[repr(C)]
pub struct Ranking {
    pub client: u64,
    pub best_score: u64,
    pub best_slot: u32,
}

/// A pass over a part of the young flows' table.
#[repr(C)]
pub struct Sweep {
    pub request: SweepRequest,
    pub now: Ticks,
    pub unfinished: u32,
}

impl<A: Ip> Workspace<A> {
    #[inline(always)]
    pub fn get() -> Option<&'static mut Self> {
        Self::of(ScratchUser::Packets)
    }

    #[inline(always)]
    pub fn of(user: ScratchUser) -> Option<&'static mut Self> {
        // SAFETY: every field is plain data, or an enum or boolean that is valid as zero and is
        // written before it is read.
        unsafe { declared::scratch(user) }
    }
}
