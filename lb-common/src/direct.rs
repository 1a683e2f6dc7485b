//! Direct return: the node that a packet enters by hands it to the backend's node, unchanged but
//! for its MAC addresses. That node *owns* the flow, and the *entry node* keeps only a cache.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Family, Ipv4, Record, Tuple};

/// A MAC address, padded so that it is copied and hashed in words.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Mac {
    pub octets: [u8; 6],
    pub spare: u16,
}

impl Mac {
    #[inline(always)]
    pub const fn new(octets: [u8; 6]) -> Self {
        Self { octets, spare: 0 }
    }

    #[inline(always)]
    pub fn is(&self, other: &Self) -> bool {
        let ([a, b], [c, d]) = (self.words(), other.words());
        (a ^ c) | (b ^ d) == 0
    }

    #[inline(always)]
    pub fn is_zero(&self) -> bool {
        self.words()[0] | self.words()[1] == 0
    }

    #[inline(always)]
    fn words(&self) -> &[u32; 2] {
        bytemuck::cast_ref(self)
    }
}

/// Value of `lb_peers`, which holds the other agents' nodes on the segment by their MAC addresses.
/// The programs ask only whether there is an entry. The rest is for the next agent.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Peer {
    pub address: Address,
    /// Padded with zeros.
    pub name: [u8; 256],
}

/// Value of `lb_placements`, by a backend's address, and key of `lb_owners`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct NodeId {
    pub id: u64,
}

impl NodeId {
    pub const THIS_NODE: Self = Self { id: 0 };

    pub fn of(name: &str) -> Self {
        let id = (name.bytes()).fold(0, |id, byte| crate::hash::mix(id, byte.into()));
        Self { id: id | 1 }
    }
}

/// Value of `lb_handoffs*`, by the key of a flow's requests.
///
/// At ingress, it says where an entry node has handed the flow. At egress, it says by which entry
/// node an owner has got it, and only `peer` counts.
#[repr(C)]
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Handoff<A> {
    /// Its backend is the one that the entry node chose, and the owner may have taken another. As
    /// the entry node sees no replies, it takes the client's last sequence number for what the
    /// backend has acknowledged.
    pub flow: Record<A>,
    /// All zeros if conntrack on this node has the connection.
    pub peer: Mac,
    /// Who delivered the client's packets.
    pub last_hop: Mac,
}

// SAFETY: `repr(C)` over `Pod` fields; the sizes asserted below leave no room for padding.
unsafe impl<A: Family> Pod for Handoff<A> {}

const _: () = assert!(size_of::<Handoff<Ipv4>>() == 80 && size_of::<Handoff<Address>>() == 128);

/// Record of `lb_inquiries`: a packet of a flow that another node may own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Inquiry {
    pub tuple: Tuple<Address>,
    pub sequence: u32,
    pub acknowledgement: u32,
    pub last_hop: Mac,
    pub protocol: u8,
    pub tcp_flags: u8,
    pub spare: u16,
}

impl Inquiry {
    /// These flags stand for an ICMP error about a reply. The sequence number that it quotes is in
    /// `acknowledgement`, and `sequence` is zero.
    pub const ERROR: u8 = 0;
}
