//! The maps themselves, from the table in `lb-common`. The agent sets the sizes that are not fixed.

use aya_ebpf::btf_maps::{Array, LpmTrie, LruHashMap, PerCpuArray, RingBuf, lpm_trie::Key};
use lb_common::{maps::*, young::*, *};

use super::table::{AlignedArray, Find, Hash, Lru, PerCpuHash};

macro_rules! define {
    ($($id:ident = $name:literal: $kind:ident<$key:ty, $value:ty>,
        $writer:ident, $size:ident$(($entries:expr))?, $since:literal;)+) => {
        $(define!($kind $id $name $key, $value, { 1 $(* ($entries))? });)+
    };
    (Array $id:ident $name:literal $key:ty, $value:ty, $n:tt) => {
        define!(map $id $name, Array<$value, $n>);
    };
    (AlignedArray $id:ident $name:literal $key:ty, $value:ty, $n:tt) => {
        define!(map $id $name, AlignedArray<$value>);
    };
    (PerCpuArray $id:ident $name:literal $key:ty, $value:ty, $n:tt) => {
        define!(map $id $name, PerCpuArray<$value, $n>);
    };
    (Hash $id:ident $name:literal $key:ty, $value:ty, $n:tt) => {
        define!(map $id reference_name!($name), Hash<$key, $value>);
    };
    (Lru $id:ident $name:literal $key:ty, $value:ty, $n:tt) => {
        define!(map $id reference_name!($name), Lru<$key, $value>);
    };
    (FixedLru $id:ident $name:literal $key:ty, $value:ty, $n:tt) => {
        define!(map $id $name, LruHashMap<$key, $value, $n>);
    };
    (PerCpuHash $id:ident $name:literal $key:ty, $value:ty, $n:tt) => {
        define!(map $id $name, PerCpuHash<$key, $value>);
    };
    (Trie $id:ident $name:literal $key:ty, $value:ty, $n:tt) => {
        define!(map $id $name, LpmTrie<$key, $value, $n>);
    };
    (Ring $id:ident $name:literal $key:ty, $value:ty, $n:tt) => {
        define!(map $id $name, RingBuf<$value, $n>);
    };
    (map $id:ident $symbol:expr, $type:ty) => {
        #[unsafe(link_section = ".maps")]
        #[unsafe(export_name = $symbol)]
        pub static $id: $type = <$type>::new();
    };
}

with_maps!(define);

/// An address family, with the maps that exist once for each.
pub trait Ip: Family {
    /// Index into the arrays that have an element for each family.
    const INDEX: usize = Self::IS_V6 as usize;

    fn flows() -> &'static Hash<FlowKey<Self>, Flow<Self>>;
    fn recent() -> &'static Lru<FlowKey<Self>, Flow<Self>>;
    fn young() -> &'static AlignedArray<Bucket<Self>>;
    fn replies() -> &'static AlignedArray<ReplyLine>;
    fn routes() -> &'static PerCpuArray<CachedRoute<Self>, ROUTES>;
    fn handoffs() -> &'static Lru<FlowKey<Self>, Handoff<Self>>;
}

macro_rules! family_maps {
    ($family:ty: $($method:ident = $map:ident: $type:ty),+) => {
        impl Ip for $family {
            $(#[inline(always)]
            fn $method() -> &'static $type {
                &$map
            })+
        }
    };
    ($family:ty, $flows:ident, $recent:ident, $young:ident, $replies:ident, $routes:ident, $handoffs:ident) => {
        family_maps!($family:
            flows = $flows: Hash<FlowKey<Self>, Flow<Self>>,
            recent = $recent: Lru<FlowKey<Self>, Flow<Self>>,
            young = $young: AlignedArray<Bucket<Self>>,
            replies = $replies: AlignedArray<ReplyLine>,
            routes = $routes: PerCpuArray<CachedRoute<Self>, ROUTES>,
            handoffs = $handoffs: Lru<FlowKey<Self>, Handoff<Self>>
        );
    };
}

family_maps!(Ipv4, FLOWS4, RECENT4, YOUNG4, REPLIES4, ROUTES4, HANDOFFS4);
family_maps!(
    Address, FLOWS6, RECENT6, YOUNG6, REPLIES6, ROUTES6, HANDOFFS6
);

#[inline(always)]
pub fn state() -> Option<&'static State> {
    STATE.get(0)
}

#[inline(always)]
pub fn count(counter: Counter) {
    if let Some(total) = COUNTERS.find(&(counter as u32)) {
        *total += 1;
    }
}

/// False only if no frontend has this address. NodePorts do not count.
#[inline(always)]
pub fn may_be_vip(address: &Address) -> bool {
    let bit = hash::vip_filter(address) as usize;
    let block = VIP_FILTER.get((bit / FILTER_BLOCK_BITS) as u32);
    block.is_none_or(|words| words[bit % FILTER_BLOCK_BITS / 64] >> (bit % 64) & 1 != 0)
}

/// `Key` is packed, and unaligned copies go byte by byte.
#[repr(align(4))]
struct Aligned<K>(Key<K>);

#[inline(always)]
pub fn source_toward(ifindex: u32, next_hop: &Address) -> Option<&'static Address> {
    let (bits, next_hop) = (8 * size_of::<SubnetKey>() as u32, *next_hop);
    let key = Aligned(Key::new(bits, SubnetKey { ifindex, next_hop }));
    SUBNETS.get(&key.0)
}

#[inline(never)]
pub fn is_source_admitted(frontend: &FrontendKey, source: &Address) -> bool {
    let bits = 8 * size_of::<SourceKey>() as u32;
    let key = Aligned(Key::new(
        bits,
        SourceKey {
            frontend: *frontend,
            source: *source,
        },
    ));
    SOURCES.get(&key.0).is_some()
}

/// Who uses an element of `lb_scratch`.
#[derive(Clone, Copy)]
pub enum ScratchUser {
    /// TC and XDP run with soft interrupts off, so one packet never interrupts another.
    Packets,
    /// On Linux 6.1, packets do interrupt a program that the agent runs.
    Sweep,
}

/// This CPU's working memory. The socket hooks must not use it.
///
/// # Safety
///
/// A `T` must be valid when it is all zeros, and hold no padding that is read.
#[inline(always)]
pub unsafe fn scratch<T>(user: ScratchUser) -> Option<&'static mut T> {
    const { assert!(size_of::<T>() <= size_of::<ScratchMemory>() && align_of::<T>() <= 8) };
    // SAFETY: the size and the alignment fit, and the caller vouches for the contents.
    SCRATCH
        .get_ptr_mut(user as u32)
        .map(|memory| unsafe { &mut *memory.cast() })
}
