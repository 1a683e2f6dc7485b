//! How far a flow has come.

use core::ops::BitOr;

use bytemuck::{Pod, Zeroable};

use crate::Phase;

const SECOND: u64 = 1000;

/// Facts about a flow, one bit each. Two CPUs that change different facts at once can merge their
/// changes, which they could not if the phase were a number.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Status {
    pub bits: u32,
}

impl Status {
    pub const NONE: Self = Self { bits: 0 };
    /// The backend has answered.
    pub const ANSWERED: Self = Self { bits: 1 << 0 };
    /// The client has acknowledged that answer, or a UDP exchange has gone on for a while.
    pub const ESTABLISHED: Self = Self { bits: 1 << 1 };
    pub const CLOSED: Self = Self { bits: 1 << 2 };
    pub const CLIENT_FIN: Self = Self { bits: 1 << 3 };
    pub const SERVER_FIN: Self = Self { bits: 1 << 4 };
    /// The reset that closed it may have been ignored by its receiver.
    pub const RESET_IN_DOUBT: Self = Self { bits: 1 << 5 };
    /// Another connection turned out to use the reply tuple.
    pub const CLASHED: Self = Self { bits: 1 << 6 };
    /// Another backend is there to try, so a refusal is kept from the client.
    pub const HAS_FALLBACK: Self = Self { bits: 1 << 7 };
    /// The last SYN, or a datagram, has had no reply.
    pub const AWAITS_REPLY: Self = Self { bits: 1 << 8 };
    pub const AWAITS_SECOND_REPLY: Self = Self { bits: 1 << 9 };
    /// It has carried more datagrams than one round of questions and answers.
    pub const STREAM: Self = Self { bits: 1 << 10 };
    /// It is UDP.
    pub const DATAGRAMS: Self = Self { bits: 1 << 11 };
    /// How many bits are in use.
    pub const WIDTH: u32 = 12;

    /// Whether all of `facts` hold.
    #[inline(always)]
    pub const fn has(self, facts: Self) -> bool {
        self.bits & facts.bits == facts.bits
    }

    #[inline(always)]
    pub const fn has_any(self, facts: Self) -> bool {
        self.bits & facts.bits != 0
    }

    #[inline(always)]
    #[must_use]
    pub const fn with(self, facts: Self, hold: bool) -> Self {
        Self {
            bits: self.bits & !facts.bits | if hold { facts.bits } else { 0 },
        }
    }

    /// Applies the change from `old` to `new`, and keeps every other fact.
    #[inline(always)]
    #[must_use]
    pub const fn merge(self, old: Self, new: Self) -> Self {
        let changed = old.bits ^ new.bits;
        Self {
            bits: self.bits & !changed | new.bits & changed,
        }
    }

    /// Whether it is established and has not closed.
    #[inline(always)]
    pub const fn is_established(self) -> bool {
        self.bits & (Self::ESTABLISHED.bits | Self::CLOSED.bits) == Self::ESTABLISHED.bits
    }

    #[inline(always)]
    pub const fn is_closed(self) -> bool {
        self.has(Self::CLOSED)
    }

    /// Whether no further packet is expected: it has closed, or its UDP questions are answered.
    #[inline(always)]
    pub const fn is_finished(self) -> bool {
        let expects_more = Self::AWAITS_REPLY.bits | Self::STREAM.bits | Self::ESTABLISHED.bits;
        self.bits & (Self::CLOSED.bits | Self::RESET_IN_DOUBT.bits) == Self::CLOSED.bits
            || self.bits & (Self::DATAGRAMS.bits | expects_more) == Self::DATAGRAMS.bits
    }

    #[inline(always)]
    pub const fn phase(self) -> u8 {
        if self.has(Self::CLOSED) {
            Phase::CLOSED
        } else if self.has(Self::ESTABLISHED) {
            Phase::ESTABLISHED
        } else {
            (self.bits & Self::ANSWERED.bits) as u8
        }
    }

    /// How long the flow may idle. These are netfilter's time-outs as kube-proxy configures them.
    #[inline(always)]
    pub const fn timeout_millis(self) -> u64 {
        let is_half_closed = self.bits & (Self::CLIENT_FIN.bits | Self::SERVER_FIN.bits) != 0;
        match (self.has(Self::DATAGRAMS), self.is_established()) {
            (false, true) if is_half_closed => 3600 * SECOND,
            (false, true) => 86_400 * SECOND,
            (false, false) => 120 * SECOND,
            // Netfilter's 120 s, and room for the longest epoch.
            (true, true) => 180 * SECOND,
            (true, false) => 30 * SECOND,
        }
    }
}

impl BitOr for Status {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self {
            bits: self.bits | other.bits,
        }
    }
}
