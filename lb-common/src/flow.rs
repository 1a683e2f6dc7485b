//! Flows.
//!
//! A flow is a pair of entries, one for each direction. Each says: a packet with this tuple, at
//! this hook, leaves with that tuple. Reversing an entry's target gives its partner's key.

use core::ops::BitOr;

use bytemuck::{Pod, Zeroable};

use crate::{Address, Family, Ipv4, Ticks, protocol};

/// Where a packet meets the datapath, seen from the node.
pub enum Hook {}

impl Hook {
    pub const INGRESS: u8 = 0;
    pub const EGRESS: u8 = 1;
}

#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Ports {
    pub source: u16,
    pub destination: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable)]
pub struct Tuple<A> {
    pub source: A,
    pub destination: A,
    pub ports: Ports,
}

impl<A: Family> Tuple<A> {
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            ports: Ports {
                source: self.ports.destination,
                destination: self.ports.source,
            },
        }
    }
}

/// Key of the flow maps.
#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct FlowKey<A> {
    pub tuple: Tuple<A>,
    pub protocol: u8,
    /// A [`Hook`].
    pub hook: u8,
    pub spare: u16,
}

impl<A: Family> FlowKey<A> {
    /// The key of the other half of `flow`, which is stored under this key.
    #[inline(always)]
    pub fn partner(&self, flow: &Flow<A>) -> Self {
        Self {
            tuple: flow.to.reversed(),
            hook: self.partner_hook(flow),
            ..*self
        }
    }

    #[inline(always)]
    pub fn partner_hook(&self, flow: &Flow<A>) -> u8 {
        if flow.is(FlowFlags::DIRECT) {
            Hook::INGRESS
        } else {
            self.hook ^ 1
        }
    }
}

/// Value of the flow maps: one direction of a flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Flow<A> {
    /// The tuple that packets leave with.
    pub to: Tuple<A>,
    pub flags: FlowFlags,
    /// A [`Phase`], equal in both halves.
    pub phase: u8,
    pub retries: u8,
    /// For an established flow, noted only once in each epoch.
    pub seen_at: Ticks,
    /// The epoch in which the next hop, and a UDP flow's backend, were last found valid.
    pub checked: u32,
    /// Set for direct flows only.
    pub next_hop: NextHop,
    /// What the rewrite does to checksums: the folded `Delta`s of the addresses and of the ports.
    pub address_delta: u16,
    pub port_delta: u16,
    /// TCP: this direction's initial sequence number.
    pub isn: u32,
    pub opened_at: Ticks,
    /// Zero. Old and new programs share these maps during an upgrade, so the size cannot change.
    pub spare: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct NextHop {
    pub ifindex: u32,
    pub destination_mac: [u8; 6],
    pub source_mac: [u8; 6],
}

/// How far a flow has come.
pub enum Phase {}

impl Phase {
    pub const OPENING: u8 = 0;
    pub const ANSWERED: u8 = 1;
    /// Promoted to the map that floods cannot reach.
    pub const ESTABLISHED: u8 = 2;
    pub const CLOSED: u8 = 3;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowFlags {
    pub bits: u16,
}

impl FlowFlags {
    pub const NONE: Self = Self { bits: 0 };
    /// This half carries packets from the backend to the client.
    pub const REPLY: Self = Self { bits: 1 << 0 };
    /// The flow turns a frontend into a backend. Others only change, or reserve, a source.
    pub const SERVICE: Self = Self { bits: 1 << 1 };
    /// Both halves are found at ingress and bypass the node's stack.
    pub const DIRECT: Self = Self { bits: 1 << 2 };
    /// A direct flow from a pod to itself.
    pub const HAIRPIN: Self = Self { bits: 1 << 3 };
    /// The source is to be replaced where the flow leaves the node.
    pub const MASQUERADE: Self = Self { bits: 1 << 4 };
    /// Another backend is there to try, so a refusal is kept from the client.
    pub const HAS_FALLBACK: Self = Self { bits: 1 << 5 };
    /// Someone else's connection turned out to use the reply tuple.
    pub const CLASHED: Self = Self { bits: 1 << 6 };
    /// The reply tuple was taken over from a closed flow, so nobody else can be using it.
    pub const INHERITED: Self = Self { bits: 1 << 7 };
    /// This direction has sent its FIN.
    pub const FINISHED: Self = Self { bits: 1 << 8 };
    /// The next hop's MAC address is not known yet.
    pub const UNRESOLVED: Self = Self { bits: 1 << 9 };
    /// The next hop's device takes frames from XDP.
    pub const XDP_TARGET: Self = Self { bits: 1 << 10 };

    /// These flags if `condition` holds, else none.
    #[inline(always)]
    pub const fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }
}

impl BitOr for FlowFlags {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self {
            bits: self.bits | other.bits,
        }
    }
}

const SECOND: u64 = 1000;

impl<A> Flow<A> {
    /// Whether all of `flags` are set.
    #[inline(always)]
    pub fn is(&self, flags: FlowFlags) -> bool {
        self.flags.bits & flags.bits == flags.bits
    }

    #[inline(always)]
    pub fn set(&mut self, flags: FlowFlags, on: bool) {
        self.flags.bits = self.flags.bits & !flags.bits | flags.when(on).bits;
    }

    /// Whether this half has idled past its time-out. A flow is over when both halves have.
    ///
    /// The time-outs are those of netfilter as kube-proxy configures it.
    #[inline(always)]
    pub fn has_idled(&self, protocol: u8, now: Ticks) -> bool {
        let timeout = match (protocol, self.phase) {
            (protocol::TCP, Phase::ESTABLISHED) if self.is(FlowFlags::FINISHED) => 3600 * SECOND,
            (protocol::TCP, Phase::ESTABLISHED) => 86_400 * SECOND,
            (protocol::TCP, _) => 120 * SECOND,
            // Netfilter's 120 s, and room for the longest epoch.
            (_, Phase::ESTABLISHED) => 180 * SECOND,
            _ => 30 * SECOND,
        };
        now.millis_since(self.seen_at) > timeout
    }
}

/// Key of `lb_fragments`, whose values are the [`Ports`] of each datagram's first fragment.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FragmentKey {
    pub source: Address,
    pub destination: Address,
    pub id: u32,
    pub protocol: u8,
    pub hook: u8,
    pub spare: u16,
}

// SAFETY: `repr(C)` over `Pod` fields; the sizes asserted below leave no room for padding.
unsafe impl<A: Family> Pod for Tuple<A> {}
// SAFETY: as above.
unsafe impl<A: Family> Pod for FlowKey<A> {}
// SAFETY: as above.
unsafe impl<A: Family> Pod for Flow<A> {}

const _: () = {
    assert!(size_of::<FlowKey<Ipv4>>() == 16 && size_of::<FlowKey<Address>>() == 40);
    assert!(size_of::<Flow<Ipv4>>() == 56 && size_of::<Flow<Address>>() == 80);
};
