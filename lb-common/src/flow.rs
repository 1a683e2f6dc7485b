//! Flows as the hash maps hold them.
//!
//! There a flow is a pair of entries, one for each direction. Each says: a packet with this tuple,
//! at this hook, leaves with that tuple. Reversing an entry's target gives the other entry's key.

use core::ops::BitOr;

use bytemuck::{Pod, Zeroable};

use crate::{Address, Family, Ipv4, Ticks};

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
    pub fn is_reverse_of(&self, other: &Self) -> bool {
        (self.ports.source, self.ports.destination) == (other.ports.destination, other.ports.source)
            && self.source == other.destination
            && self.destination == other.source
    }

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
    /// The key of the other entry of `flow`, which is stored under this key.
    #[inline(always)]
    pub fn reverse_key(&self, flow: &Flow<A>) -> Self {
        Self {
            tuple: flow.to.reversed(),
            hook: self.reverse_hook(flow),
            ..*self
        }
    }

    #[inline(always)]
    pub fn reverse_hook(&self, flow: &Flow<A>) -> u8 {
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
    /// A [`Phase`], equal in both entries.
    pub phase: u8,
    pub retries: u8,
    /// For an established flow, noted only once in each epoch.
    pub seen_at: Ticks,
    /// The epoch in which the next hop, and a UDP flow's backend, were last found valid.
    pub checked: u32,
    /// Set for direct flows, and for replies that change their device.
    pub next_hop: NextHop,
    /// What the rewrite does to checksums: the folded `Delta`s of the addresses and of the ports.
    pub address_delta: u16,
    pub port_delta: u16,
    /// TCP: this direction's initial sequence number.
    pub isn: u32,
    pub opened_at: Ticks,
    /// TCP: this direction's latest acknowledgement number, or zero if that is not known. The
    /// field keeps the name that it has in layout 1.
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
    /// This entry carries packets from the backend to the client.
    pub const REPLY: Self = Self { bits: 1 << 0 };
    /// The flow turns a frontend into a backend. Others only change, or reserve, a source.
    pub const SERVICE: Self = Self { bits: 1 << 1 };
    /// Both directions are translated at ingress and bypass the node's stack.
    pub const DIRECT: Self = Self { bits: 1 << 2 };
    /// A direct flow from a pod to itself.
    pub const HAIRPIN: Self = Self { bits: 1 << 3 };
    /// With `SERVICE`, the source is to be replaced where the flow leaves the node. Without, this
    /// is the flow that replaces it.
    pub const MASQUERADE: Self = Self { bits: 1 << 4 };
    /// Another backend is there to try, so a refusal is kept from the client.
    pub const HAS_FALLBACK: Self = Self { bits: 1 << 5 };
    /// Someone else's connection turned out to use the reply tuple.
    pub const CLASHED: Self = Self { bits: 1 << 6 };
    /// This direction has sent its FIN.
    pub const FINISHED: Self = Self { bits: 1 << 8 };
    /// The kernel is to find the next hop's MAC address for each packet. On a reply of a flow that
    /// is not direct, it means that the packet is to leave by another device than it was routed to.
    pub const UNRESOLVED: Self = Self { bits: 1 << 9 };
    /// The next hop's device takes frames from XDP.
    pub const XDP_TARGET: Self = Self { bits: 1 << 10 };
    /// A direct flow of one of the node's own sockets.
    pub const HOST: Self = Self { bits: 1 << 11 };
    /// A young flow has the same request key, and replaces this one if its handshake completes.
    pub const CONTESTED: Self = Self { bits: 1 << 12 };
    /// These two stand for the facts of the same names in `Status`.
    pub const AWAITS_REPLY: Self = Self { bits: 1 << 13 };
    pub const RESET_IN_DOUBT: Self = Self { bits: 1 << 14 };
    /// Requests are translated at egress. Only a `Record` needs this, as it has no key.
    pub const OPENED_AT_EGRESS: Self = Self { bits: 1 << 15 };

    /// The flags that say how a flow travels, which never change.
    pub const PATH: Self = Self {
        bits: Self::SERVICE.bits
            | Self::DIRECT.bits
            | Self::HAIRPIN.bits
            | Self::MASQUERADE.bits
            | Self::HOST.bits,
    };

    /// Whether all of `flags` are set.
    #[inline(always)]
    pub const fn contains(self, flags: Self) -> bool {
        self.bits & flags.bits == flags.bits
    }

    /// Those that are among `flags` too.
    #[inline(always)]
    pub const fn only(self, flags: Self) -> Self {
        Self {
            bits: self.bits & flags.bits,
        }
    }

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

impl<A> Flow<A> {
    /// Whether all of `flags` are set.
    #[inline(always)]
    pub fn is(&self, flags: FlowFlags) -> bool {
        self.flags.contains(flags)
    }

    #[inline(always)]
    pub fn set(&mut self, flags: FlowFlags, on: bool) {
        self.flags.bits = self.flags.bits & !flags.bits | flags.when(on).bits;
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
