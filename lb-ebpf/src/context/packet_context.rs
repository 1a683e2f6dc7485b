//! A packet on the slow path, and what each stage makes of it.

use lb_common::{Counter, Ticks};

use super::header::Header;
use crate::{
    maps::{
        declared::{self, Ip},
        helpers,
    },
    packet::access::Verdict,
};

/// Epochs also turn with time, every 4,096 jiffies (4 to 41 s). So next hops follow the routing
/// table even while the agent is down, and the fast path need not note when it saw a flow.
const EPOCH_SHIFT: u32 = 12;

pub struct PacketContext<'a, P, A> {
    pub packet: &'a P,
    pub header: &'a Header<A>,
    pub now: Ticks,
    /// A flow that was checked in another epoch must be checked again.
    pub epoch: u32,
}

/// What is left to do for a packet after a stage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// It goes on unchanged. From XDP, that is to TC, which comes to the same decisions.
    Pass,
    Drop,
    /// Answer it with a reset, or with "port unreachable".
    Refuse,
    /// It is a segment of a connection that has no flow here.
    Stray,
    /// The node has sent it to a ClusterIP by another way than the host link.
    Misrouted,
    /// It has no flow, and may open one.
    Select,
    /// It has a flow, which may need another backend.
    Reselect,
    /// It has no flow, and is not bound for a frontend.
    NoFrontend,
    /// A backend has been selected. How the flow travels there is still to be decided.
    Plan,
    /// `Scratch::flow` is ready to be stored.
    Open,
    /// Its new flow has been handed to another node.
    Handed,
    /// Translate it by `Scratch::flow`.
    Translate,
}

#[inline(always)]
pub fn epoch<A: Ip>(header: &Header<A>) -> u32 {
    let changes = declared::state().map_or(0, |state| {
        state
            .route_epoch
            .wrapping_add(if header.is_udp() { state.udp_epoch } else { 0 })
    });
    changes.wrapping_add((helpers::jiffies() >> EPOCH_SHIFT) as u32)
}

#[inline(always)]
pub fn drop_as(reason: Counter) -> Verdict {
    declared::count(reason);
    Verdict::Drop
}
