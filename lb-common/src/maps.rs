//! The one table that declares every map.
//!
//! The kernel programs expand it into their map definitions. This module expands it into a typed
//! [`Id`] for each map and the list [`ALL`], from which the agent sizes, pins and migrates them.

use core::marker::PhantomData;

use crate::hash::FILTER_BITS;

/// Calls the macro `$expand` with a row for each map:
/// `NAME = "pin": Kind<Key, Value>, Writer, Size, the layout version that brought it;`
///
/// The types of keys and values must be in scope, as must those of this module.
#[macro_export]
macro_rules! with_maps {
    ($expand:ident) => {
        $expand! {
            LAYOUT = "lb_layout": Array<u32, u32>, Agent, Fixed(1), 1;
            STATE = "lb_state": Array<u32, State>, Agent, Fixed(1), 1;
            SETTINGS = "lb_settings": Array<u32, Settings>, Agent, Fixed(1), 2;

            FRONTENDS = "lb_frontends": Hash<FrontendKey, Frontend>, Agent, Frontends, 1;
            BACKENDS = "lb_backends": Hash<SlotKey, Backend>, Agent, Backends, 1;
            MEMBERS = "lb_members": Hash<MemberKey, u32>, Agent, Backends, 1;
            SOURCES = "lb_sources": Trie<SourceKey, u32>, Agent, SourceRanges, 1;
            VIP_FILTER = "lb_vip_filter": Array<u32, FilterBlock>, Agent, Fixed(FILTER_BLOCKS), 2;
            CLUSTER_IPS = "lb_cluster_ips": Hash<Address, u32>, Agent, Frontends, 2;
            INTERFACES = "lb_interfaces": Hash<u32, Interface>, Agent, Interfaces, 1;
            ADDRESSES = "lb_addresses": Hash<Address, u32>, Agent, Interfaces, 1;
            SUBNETS = "lb_subnets": Trie<SubnetKey, Address>, Agent, Fixed(4096), 2;

            FLOWS4 = "lb_flows4": Hash<FlowKey<Ipv4>, Flow<Ipv4>>, Programs, FlowEntries, 1;
            FLOWS6 = "lb_flows6": Hash<FlowKey<Address>, Flow<Address>>, Programs, FlowEntries, 1;
            YOUNG4 = "lb_young4": AlignedArray<u32, Bucket<Ipv4>>, Programs, Buckets, 2;
            YOUNG6 = "lb_young6": AlignedArray<u32, Bucket<Address>>, Programs, Buckets, 2;
            REPLIES4 = "lb_replies4": AlignedArray<u32, ReplyLine>, Programs, ReplyLines, 2;
            REPLIES6 = "lb_replies6": AlignedArray<u32, ReplyLine>, Programs, ReplyLines, 2;
            RECENT4 = "lb_recent4": Lru<FlowKey<Ipv4>, Flow<Ipv4>>, Programs, Retired, 1;
            RECENT6 = "lb_recent6": Lru<FlowKey<Address>, Flow<Address>>, Programs, Retired, 1;
            FLOW_FILTER = "lb_sieve": Array<u32, FlowFilter>, Programs, Fixed(1), 1;
            PORT_CURSORS = "lb_cursors": Array<u32, u64>, Programs, Fixed(CURSORS), 2;
            FRAGMENTS = "lb_fragments": FixedLru<FragmentKey, Ports>, Programs, Fixed(4096), 1;
            AFFINITY = "lb_affinity": Lru<AffinityKey, Affinity>, Programs, Affinities, 1;
            CONNECTED = "lb_connected": Lru<u64, Connection>, Programs, Sockets, 1;
            DATAGRAMS = "lb_datagrams": Lru<DatagramKey, L4Address>, Programs, Sockets, 1;

            PEERS = "lb_peers": Hash<Mac, Peer>, Agent, Interfaces, 2;
            OWNERS = "lb_owners": Hash<NodeId, Mac>, Agent, Interfaces, 2;
            PLACEMENTS = "lb_placements": Hash<Address, NodeId>, Agent, Backends, 2;
            HANDOFFS4 = "lb_handoffs4": Lru<FlowKey<Ipv4>, Handoff<Ipv4>>, Programs, Handoffs, 2;
            HANDOFFS6 = "lb_handoffs6": Lru<FlowKey<Address>, Handoff<Address>>, Programs, Handoffs, 2;
            INQUIRIES = "lb_inquiries": Ring<(), Inquiry>, Programs, Fixed(1 << 16), 2;

            TRAFFIC = "lb_traffic": Hash<Backend, Traffic>, Agent, Backends, 1;
            FAILURES = "lb_failures": FixedLru<ClientKey, Failure>, Programs, Fixed(4096), 1;
            SUSPECTS = "lb_suspects": Hash<Backend, Suspect>, Agent, Backends, 2;
            EXCHANGES = "lb_exchanges": FixedLru<Backend, Exchanges>, Programs, Fixed(4096), 2;
            SIGNALS = "lb_signals": Ring<(), Backend>, Programs, Fixed(1 << 17), 1;
            COUNTERS = "lb_counters": PerCpuArray<u32, u64>, Programs, Fixed(Counter::SLOTS), 1;
            USAGE = "lb_usage": PerCpuHash<L4Address, Usage>, OneBuild, MeteredFrontends, 1;
            TRACE = "lb_trace": Ring<(), Trace>, Programs, Fixed(1 << 18), 1;

            ANNOUNCER = "lb_announcer": Array<u32, Announcer>, Agent, Fixed(1), 2;
            ANNOUNCED = "lb_announced": Hash<Address, u32>, Agent, Frontends, 2;
            SIGHTINGS = "lb_sightings": Ring<(), Sighting>, Programs, Fixed(1 << 17), 2;

            ROUTES4 = "lb_routes4": PerCpuArray<u32, CachedRoute<Ipv4>>, OneBuild, Fixed(ROUTES), 2;
            ROUTES6 = "lb_routes6": PerCpuArray<u32, CachedRoute<Address>>, OneBuild, Fixed(ROUTES), 2;
            SCRATCH = "lb_scratch": PerCpuArray<u32, ScratchMemory>, OneBuild, Fixed(2), 2;
        }
    };
}

/// Bytes rather than bits, so that setting one needs no atomic operation.
pub type FlowFilter = [u8; 1 << FILTER_BITS];
/// The agent writes `lb_vip_filter` in blocks of this many words.
pub type FilterBlock = [u64; 64];
pub const FILTER_BLOCK_BITS: usize = 8 * size_of::<FilterBlock>();
pub const FILTER_BLOCKS: usize = (1 << FILTER_BITS) / FILTER_BLOCK_BITS;
/// Backends whose hashes collide share a cursor, and come round to a port that much sooner.
pub const CURSORS: usize = 1 << 14;
pub const ROUTES: usize = 512;
pub type ScratchMemory = [u64; 192];

/// The programs reach a resizable map through an array of maps, named with this suffix.
#[macro_export]
macro_rules! reference_name {
    ($name:literal) => {
        concat!($name, "_ref")
    };
}
/// The slot of that array which holds the map.
pub const CURRENT: u32 = 0;
/// The slot which holds the map that it replaces, until all entries have been copied.
pub const PREVIOUS: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Array,
    /// An array whose values start on a cache line.
    AlignedArray,
    PerCpuArray,
    /// A resizable hash map, which takes memory only for its buckets and the entries it holds.
    Hash,
    /// A resizable hash map from which the least recently used entry makes way.
    Lru,
    FixedLru,
    PerCpuHash,
    Trie,
    Ring,
}

/// Who adds and removes a map's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Agent,
    /// The programs, of whichever builds are attached.
    Programs,
    /// The programs that one agent loaded. The next agent makes a new map.
    OneBuild,
}

/// What decides the most entries that a map can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Fixed(usize),
    Interfaces,
    Frontends,
    /// As `Frontends` if traffic is counted for each Service, and else one.
    MeteredFrontends,
    Backends,
    SourceRanges,
    FlowEntries,
    Buckets,
    ReplyLines,
    Affinities,
    Sockets,
    /// One until direct return is in use.
    Handoffs,
    /// Only an older layout has the map. It is read until its entries have been copied.
    Retired,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Spec {
    pub name: &'static str,
    reference: &'static str,
    pub kind: Kind,
    pub key_size: usize,
    pub value_size: usize,
    pub writer: Writer,
    pub size: Size,
    pub since: u32,
}

impl Spec {
    /// The name of the array through which programs reach the map, if it is resizable.
    pub fn reference(&self) -> Option<&'static str> {
        matches!(self.kind, Kind::Hash | Kind::Lru).then_some(self.reference)
    }
}

/// Names a map together with the types of its keys and values.
pub struct Id<K, V> {
    pub spec: &'static Spec,
    types: PhantomData<fn(K) -> V>,
}

macro_rules! describe {
    ($($id:ident = $name:literal: $kind:ident<$key:ty, $value:ty>,
        $writer:ident, $size:ident$(($entries:expr))?, $since:literal;)+) => {
        $(pub const $id: Id<$key, $value> = Id {
            spec: &Spec {
                name: $name,
                reference: reference_name!($name),
                kind: Kind::$kind,
                key_size: size_of::<$key>(),
                value_size: size_of::<$value>(),
                writer: Writer::$writer,
                size: Size::$size$(($entries))?,
                since: $since,
            },
            types: PhantomData,
        };)+

        /// Every map, with `lb_layout` first.
        pub const ALL: &[&Spec] = &[$($id.spec),+];
    };
}

pub use self::ids::*;

mod ids {
    use super::*;
    use crate::{young::*, *};

    with_maps!(describe);
}
