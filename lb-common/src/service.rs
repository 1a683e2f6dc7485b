//! Frontends and their backends.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Ticks};

/// Key of `lb_frontends`. The unspecified address stands for every NodePort address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct FrontendKey {
    pub address: Address,
    pub port: u16,
    pub protocol: u8,
    /// An [`Audience`].
    pub audience: u8,
}

/// Which clients a frontend entry is for.
pub enum Audience {}

impl Audience {
    pub const ANYONE: u8 = 0;
    /// This node and its pods, which an external `Local` policy does not bind.
    pub const INSIDE: u8 = 1;
    /// The entry nodes that hand flows to this one. Only frontends with direct return have it.
    pub const PEER: u8 = 2;
}

/// Value of `lb_frontends`. Fields of one byte are booleans, except `masquerade`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Frontend {
    /// Slots `0..backends` of `lb_backends` are filled.
    pub backends: u32,
    /// Zero without session affinity.
    pub affinity_seconds: u32,
    /// Equal for the frontends of one Service port, which share their affinities.
    pub affinity_group: u64,
    /// A [`Masquerade`].
    pub masquerade: u8,
    /// There is a second entry, for [`Audience::INSIDE`].
    pub has_inside: u8,
    /// With no backends, drop instead of refusing.
    pub drop_when_empty: u8,
    /// Admit only the sources in `lb_sources`.
    pub source_ranges: u8,
    /// The source ranges exclude this node's own sockets.
    pub node_denied: u8,
    /// Unanswered connections may go to another backend.
    pub retry: u8,
    /// Every backend is evicted, so all are in use.
    pub fail_open: u8,
    /// Its connections are never reset. The field keeps the name that it has in layout 1.
    pub spare: u8,
}

impl Frontend {
    #[inline(always)]
    pub const fn allows_resets(&self) -> bool {
        self.retry != 0 && self.spare == 0
    }
}

/// When a frontend replaces the client's address with the node's.
pub enum Masquerade {}

impl Masquerade {
    pub const NEVER: u8 = 0;
    /// Unless the client is a pod.
    pub const OFF_CLUSTER: u8 = 1;
    pub const ALWAYS: u8 = 2;
}

/// Key of `lb_backends`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct SlotKey {
    pub frontend: FrontendKey,
    pub slot: u32,
}

/// Value of `lb_backends`, key of `lb_traffic` and record of `lb_signals`.
pub type Backend = L4Address;

/// An address, port and protocol.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct L4Address {
    pub address: Address,
    pub port: u16,
    pub protocol: u8,
    pub spare: u8,
}

impl L4Address {
    #[inline(always)]
    pub const fn new(address: Address, port: u16, protocol: u8) -> Self {
        Self {
            address,
            port,
            protocol,
            spare: 0,
        }
    }
}

/// Key of `lb_members`, which tells whether a remembered backend still serves a frontend. Only
/// frontends that remember backends have entries: those for UDP and those with affinity. The value
/// is the backend's slot, [`MemberKey::NO_SLOT`] or [`MemberKey::SUSPENDED`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct MemberKey {
    pub frontend: FrontendKey,
    pub backend: Backend,
}

impl MemberKey {
    /// The backend gets no new flows, but keeps the UDP flows that it has.
    pub const NO_SLOT: u32 = u32::MAX;
    /// The backend is evicted but may come back, so it keeps its affinities too.
    pub const SUSPENDED: u32 = u32::MAX - 1;

    /// Whether a UDP flow stays with a member that has this value. A resolver has no session to
    /// lose, and would ask a suspended backend again from the same socket.
    #[inline(always)]
    pub const fn keeps_flows(&self, value: u32) -> bool {
        const DNS: u16 = 53;
        value != Self::SUSPENDED || (self.frontend.port != DNS && self.backend.port != DNS)
    }
}

/// Key of `lb_sources`, a prefix trie, after its prefix length.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct SourceKey {
    pub frontend: FrontendKey,
    pub source: Address,
}

/// Key of `lb_affinity`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct AffinityKey {
    pub group: u64,
    pub client: Address,
}

/// Value of `lb_affinity`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Affinity {
    pub backend: Backend,
    pub used_at: Ticks,
}
