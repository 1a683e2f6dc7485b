//! A whole flow: both directions and its state.
//!
//! The table of young flows stores this form, and the slow path works on it. The hash maps store
//! the same flow as two [`Flow`] entries, which the fast path can use as they are.

use bytemuck::{Pod, Zeroable};

use crate::{
    Address, Family, Flow, FlowFlags, FlowKey, Hook, Ipv4, Phase, Tuple,
    lifecycle::{FlowState, Status},
    protocol,
};

#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Record<A> {
    /// The tuple that requests arrive with.
    pub from: Tuple<A>,
    /// The tuple that they leave with.
    pub to: Tuple<A>,
    /// Those of [`FlowFlags::PATH`], and [`FlowFlags::OPENED_AT_EGRESS`].
    pub flags: FlowFlags,
    pub protocol: u8,
    pub retries: u8,
    /// The epoch in which a UDP flow's backend was last found to serve.
    pub checked: u32,
    /// Where `lb_replies*` points to this record.
    pub reply_position: u32,
    pub state: FlowState,
}

/// The facts that the reply entry of a hash map keeps for the whole flow.
const SHARED_FACTS: [(Status, FlowFlags); 4] = [
    (Status::HAS_FALLBACK, FlowFlags::HAS_FALLBACK),
    (Status::CLASHED, FlowFlags::CLASHED),
    (Status::AWAITS_REPLY, FlowFlags::AWAITS_REPLY),
    (Status::RESET_IN_DOUBT, FlowFlags::RESET_IN_DOUBT),
];

impl<A: Family> Record<A> {
    /// Whether all of `flags` are set.
    #[inline(always)]
    pub fn is(&self, flags: FlowFlags) -> bool {
        self.flags.contains(flags)
    }

    /// The [`Hook`] at which requests are translated.
    #[inline(always)]
    pub fn request_hook(&self) -> u8 {
        u8::from(self.is(FlowFlags::OPENED_AT_EGRESS))
    }

    #[inline(always)]
    pub fn reply_hook(&self) -> u8 {
        u8::from(self.flags.bits & (FlowFlags::OPENED_AT_EGRESS | FlowFlags::DIRECT).bits == 0)
    }

    #[inline(always)]
    pub fn is_request(&self, key: &FlowKey<A>) -> bool {
        (key.protocol, key.hook) == (self.protocol, self.request_hook()) && key.tuple == self.from
    }

    #[inline(always)]
    pub fn is_reply(&self, key: &FlowKey<A>) -> bool {
        (key.protocol, key.hook) == (self.protocol, self.reply_hook())
            && key.tuple.is_reverse_of(&self.to)
    }
}

impl Status {
    /// What the two entries of a flow in a hash map say of it.
    #[inline(always)]
    pub fn of_entries<A>(protocol: u8, request: &Flow<A>, reply: &Flow<A>) -> Self {
        let phase = request.phase.max(reply.phase);
        let mut status = Self::NONE
            .with(Self::DATAGRAMS, protocol == protocol::UDP)
            .with(Self::ANSWERED, phase >= Phase::ANSWERED)
            .with(Self::ESTABLISHED, phase >= Phase::ESTABLISHED)
            .with(Self::CLOSED, phase == Phase::CLOSED)
            .with(Self::CLIENT_FIN, request.is(FlowFlags::FINISHED))
            .with(Self::SERVER_FIN, reply.is(FlowFlags::FINISHED));
        for (fact, flag) in SHARED_FACTS {
            status = status.with(fact, reply.is(flag));
        }
        status
    }

    /// The flags that stand for this status in one of those entries.
    #[inline(always)]
    pub fn entry_flags(self, is_reply: bool) -> FlowFlags {
        if !is_reply {
            return FlowFlags::FINISHED.when(self.has(Self::CLIENT_FIN));
        }
        let mut flags = FlowFlags::REPLY | FlowFlags::FINISHED.when(self.has(Self::SERVER_FIN));
        for (fact, flag) in SHARED_FACTS {
            flags = flags | flag.when(self.has(fact));
        }
        flags
    }
}

// SAFETY: `repr(C)` over `Pod` fields; the sizes asserted below leave no room for padding.
unsafe impl<A: Family> Pod for Record<A> {}

const _: () = {
    assert!(size_of::<Record<Ipv4>>() == 64 && size_of::<Record<Address>>() == 112);
    assert!(Hook::INGRESS == 0 && Hook::EGRESS == 1);
};
