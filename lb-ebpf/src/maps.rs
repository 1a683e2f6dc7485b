//! The maps, and the only code that dereferences pointers into them.
//!
//! Other CPUs and the agent write to the same values. Every field is plain data that is valid in
//! any state, and the verifier keeps each access within its value, so a race can give a stale
//! answer but never an unsafe one. The sizes given here are placeholders where the agent sets them.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC, BPF_NOEXIST},
    btf_maps::{
        Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerCpuHashMap, RingBuf, lpm_trie::Key,
    },
    helpers::{bpf_jiffies64, bpf_ktime_get_coarse_ns},
    macros::btf_map,
};
use lb_common::{
    Address, Affinity, AffinityKey, Backend, Caller, Connection, Counter, DatagramKey, Failure,
    Family, Flow, FlowKey, FragmentKey, Frontend, FrontendKey, Interface, Ipv4, MemberKey, Ports,
    SlotKey, SourceKey, State, Ticks, Trace, Traffic, Usage,
};

use crate::{balance::Selection, parse::Header, route::FibQuery, select::Choice};

/// A hash map that takes memory only for the entries it holds.
pub type Hash<K, V> = HashMap<K, V, 1024, { BPF_F_NO_PREALLOC as usize }>;
pub type Lru<K, V, const ENTRIES: usize = 1024> = LruHashMap<K, V, ENTRIES>;

// Written by the agent.

#[btf_map(name = "lb_state")]
static STATE: Array<State, 1> = Array::new();

#[btf_map(name = "lb_layout")]
static LAYOUT: Array<u32, 1> = Array::new();

#[btf_map(name = "lb_frontends")]
pub static FRONTENDS: Hash<FrontendKey, Frontend> = Hash::new();

#[btf_map(name = "lb_backends")]
pub static BACKENDS: Hash<SlotKey, Backend> = Hash::new();

#[btf_map(name = "lb_members")]
pub static MEMBERS: Hash<MemberKey, u32> = Hash::new();

#[btf_map(name = "lb_sources")]
static SOURCES: LpmTrie<SourceKey, u32, 1024> = LpmTrie::new();

#[btf_map(name = "lb_interfaces")]
pub static INTERFACES: Hash<u32, Interface> = Hash::new();

#[btf_map(name = "lb_addresses")]
pub static ADDRESSES: Hash<Address, u32> = Hash::new();

// Written by the programs.

#[btf_map(name = "lb_flows4")]
static FLOWS4: Hash<FlowKey<Ipv4>, Flow<Ipv4>> = Hash::new();

#[btf_map(name = "lb_flows6")]
static FLOWS6: Hash<FlowKey<Address>, Flow<Address>> = Hash::new();

#[btf_map(name = "lb_recent4")]
static RECENT4: Lru<FlowKey<Ipv4>, Flow<Ipv4>> = Lru::new();

#[btf_map(name = "lb_recent6")]
static RECENT6: Lru<FlowKey<Address>, Flow<Address>> = Lru::new();

pub const SIEVE_BITS: u32 = 18;
/// Bytes rather than bits, so that setting one needs no atomic operation.
type Sieve = [u8; 1 << SIEVE_BITS];

#[btf_map(name = "lb_sieve")]
static SIEVE: Array<Sieve, 1> = Array::new();

#[btf_map(name = "lb_fragments")]
pub static FRAGMENTS: Lru<FragmentKey, Ports, 4096> = Lru::new();

#[btf_map(name = "lb_affinity")]
pub static AFFINITY: Lru<AffinityKey, Affinity> = Lru::new();

#[btf_map(name = "lb_connected")]
pub static CONNECTED: Lru<u64, Connection> = Lru::new();

#[btf_map(name = "lb_datagrams")]
pub static DATAGRAMS: Lru<DatagramKey, Backend> = Lru::new();

#[btf_map(name = "lb_traffic")]
pub static TRAFFIC: Hash<Backend, Traffic> = Hash::new();

#[btf_map(name = "lb_failures")]
pub static FAILURES: Lru<Caller, Failure, 4096> = Lru::new();

#[btf_map(name = "lb_counters")]
static COUNTERS: PerCpuArray<u64, { Counter::SLOTS }> = PerCpuArray::new();

#[btf_map(name = "lb_usage")]
pub static USAGE: PerCpuHashMap<Backend, Usage, 1, { BPF_F_NO_PREALLOC as usize }> =
    PerCpuHashMap::new();

#[btf_map(name = "lb_signals")]
pub static SIGNALS: RingBuf<Backend, { 1 << 17 }> = RingBuf::new();

#[btf_map(name = "lb_trace")]
pub static TRACE: RingBuf<Trace, { 1 << 18 }> = RingBuf::new();

#[btf_map(name = "lb_scratch4")]
static SCRATCH4: PerCpuArray<Workspace<Ipv4>, 1> = PerCpuArray::new();

#[btf_map(name = "lb_scratch6")]
static SCRATCH6: PerCpuArray<Workspace<Address>, 1> = PerCpuArray::new();

/// Working memory for one packet, too large for the 512-byte stack. TC and XDP run with soft
/// interrupts off, so nothing else on the CPU can use it meanwhile; the socket hooks must not.
#[repr(C)]
pub struct Workspace<A> {
    pub header: Header<A>,
    pub scratch: Scratch<A>,
}

#[repr(C)]
pub struct Scratch<A> {
    /// The half of a flow that the packet is to be translated by.
    pub flow: Flow<A>,
    /// The other half, while a flow is being opened.
    pub reply: Flow<A>,
    pub reply_key: FlowKey<A>,
    /// Whether the flow being opened should keep its source port, if that is free.
    pub keep_port: bool,
    pub choice: Choice,
    pub selection: Selection,
    pub fib: FibQuery,
    /// The packet that an ICMP error quotes.
    pub quoted: Header<A>,
}

/// An address family, with the maps that exist once for each.
pub trait Ip: Family {
    fn established() -> &'static Hash<FlowKey<Self>, Flow<Self>>;
    fn recent() -> &'static Lru<FlowKey<Self>, Flow<Self>>;
    fn workspaces() -> &'static PerCpuArray<Workspace<Self>, 1>;

    /// Index into the arrays that have an element for each family.
    const INDEX: usize = Self::IS_V6 as usize;

    #[inline(always)]
    fn workspace() -> Option<&'static mut Workspace<Self>> {
        value(Self::workspaces().get_ptr_mut(0))
    }
}

macro_rules! family_maps {
    ($family:ty, $established:ident, $recent:ident, $scratch:ident) => {
        impl Ip for $family {
            #[inline(always)]
            fn established() -> &'static Hash<FlowKey<Self>, Flow<Self>> {
                &$established
            }

            #[inline(always)]
            fn recent() -> &'static Lru<FlowKey<Self>, Flow<Self>> {
                &$recent
            }

            #[inline(always)]
            fn workspaces() -> &'static PerCpuArray<Workspace<Self>, 1> {
                &$scratch
            }
        }
    };
}

family_maps!(Ipv4, FLOWS4, RECENT4, SCRATCH4);
family_maps!(Address, FLOWS6, RECENT6, SCRATCH6);

/// The operations of every kind of hash map.
pub trait Table<K, V> {
    fn find(&self, key: &K) -> Option<&'static mut V>;
    /// Inserts or replaces; false if the map is full.
    fn put(&self, key: &K, value: &V) -> bool;
    /// Inserts; false if the key is taken or the map is full.
    fn put_new(&self, key: &K, value: &V) -> bool;
    fn delete(&self, key: &K);
}

/// An LRU map counts only look-ups as use. Among entries that all have been looked up, a new one
/// would be the first to go, so it is looked up at once.
macro_rules! table {
    ($map:ident, is_lru: $is_lru:literal) => {
        impl<K, V: 'static, const ENTRIES: usize, const FLAGS: usize> Table<K, V>
            for $map<K, V, ENTRIES, FLAGS>
        {
            #[inline(always)]
            fn find(&self, key: &K) -> Option<&'static mut V> {
                value(self.get_ptr_mut(key))
            }

            #[inline(always)]
            fn put(&self, key: &K, value: &V) -> bool {
                self.insert(key, value, BPF_ANY.into()).is_ok()
                    && (!$is_lru || self.find(key).is_some())
            }

            #[inline(always)]
            fn put_new(&self, key: &K, value: &V) -> bool {
                self.insert(key, value, BPF_NOEXIST.into()).is_ok()
                    && (!$is_lru || self.find(key).is_some())
            }

            #[inline(always)]
            fn delete(&self, key: &K) {
                // A key that is already gone is no failure.
                let _ = self.remove(key);
            }
        }
    };
}

table!(HashMap, is_lru: false);
table!(LruHashMap, is_lru: true);
table!(PerCpuHashMap, is_lru: false);

#[inline(always)]
fn value<V>(pointer: Option<*mut V>) -> Option<&'static mut V> {
    // SAFETY: a map's value stays allocated until the program returns; see the module's note on races.
    pointer.map(|pointer| unsafe { &mut *pointer })
}

/// Copies word by word. Where the two might overlap, an assignment goes through the stack or calls
/// `memmove`, a byte-wise loop that is slow to run and slower to verify.
#[inline(always)]
pub fn copy<T: Copy>(to: &mut T, from: &T) {
    const { assert!(align_of::<T>() >= 4) };
    let (to, from) = (
        core::ptr::from_mut(to).cast::<u32>(),
        core::ptr::from_ref(from).cast::<u32>(),
    );
    for word in 0..size_of::<T>() / 4 {
        // SAFETY: both are aligned and in bounds, and no type that is copied has padding.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
    }
}

#[inline(always)]
pub fn state() -> Option<&'static State> {
    STATE.get(0)
}

#[inline(always)]
pub fn sieve() -> Option<&'static mut Sieve> {
    value(SIEVE.get_ptr_mut(0))
}

#[inline(always)]
pub fn count(counter: Counter) {
    if let Some(total) = value(COUNTERS.get_ptr_mut(counter as u32)) {
        *total += 1;
    }
}

#[inline(never)]
pub fn is_source_admitted(frontend: &FrontendKey, source: &Address) -> bool {
    /// `Key` is packed, and unaligned copies go byte by byte.
    #[repr(align(4))]
    struct Aligned(Key<SourceKey>);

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

#[inline(always)]
pub fn now() -> Ticks {
    // SAFETY: the helper takes no arguments and cannot fail.
    Ticks::from_nanos(unsafe { bpf_ktime_get_coarse_ns() })
}

/// A single load, where the clock above is a chain of calls.
#[inline(always)]
pub fn jiffies() -> u64 {
    // SAFETY: the helper takes no arguments and cannot fail.
    unsafe { bpf_jiffies64() }
}
