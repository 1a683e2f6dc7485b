//! The kinds of map, and the operations that they share.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_NOEXIST},
    btf_maps::{Array, ArrayOfMaps, HashMap, LruHashMap, PerCpuArray, PerCpuHashMap},
};
use lb_common::maps::{CURRENT, PREVIOUS};

/// Only an array that could be mapped starts on a page.
pub type AlignedArray<V> = Array<V, 1, { BPF_F_MMAPABLE as usize }>;
pub type PlainHash<K, V> = HashMap<K, V, 1, { BPF_F_NO_PREALLOC as usize }>;
pub type PerCpuHash<K, V> = PerCpuHashMap<K, V, 1, { BPF_F_NO_PREALLOC as usize }>;
/// The agent resizes a map by putting another in its place, for all programs at once.
pub type Resizable<M> = ArrayOfMaps<M, 2>;
pub type Hash<K, V> = Resizable<PlainHash<K, V>>;
pub type Lru<K, V> = Resizable<LruHashMap<K, V, 1>>;

pub trait Find<K, V> {
    fn find(&self, key: &K) -> Option<&'static mut V>;
}

pub trait Table<K, V>: Find<K, V> {
    /// Inserts or replaces; false if the map is full.
    fn put(&self, key: &K, value: &V) -> bool;
    /// Inserts; false if the key is taken or the map is full.
    fn put_new(&self, key: &K, value: &V) -> bool;
    fn delete(&self, key: &K);
}

macro_rules! array {
    ($map:ident) => {
        impl<V: 'static, const ENTRIES: usize, const FLAGS: usize> Find<u32, V>
            for $map<V, ENTRIES, FLAGS>
        {
            #[inline(always)]
            fn find(&self, index: &u32) -> Option<&'static mut V> {
                value(self.get_ptr_mut(*index))
            }
        }
    };
}

array!(Array);
array!(PerCpuArray);

/// An LRU map counts only look-ups as use. Among entries that all have been looked up, a new one
/// would be the first to go, so it is looked up at once.
macro_rules! table {
    ($map:ident, is_lru: $is_lru:literal) => {
        impl<K, V: 'static, const ENTRIES: usize, const FLAGS: usize> Find<K, V>
            for $map<K, V, ENTRIES, FLAGS>
        {
            #[inline(always)]
            fn find(&self, key: &K) -> Option<&'static mut V> {
                value(self.get_ptr_mut(key))
            }
        }

        impl<K, V: 'static, const ENTRIES: usize, const FLAGS: usize> Table<K, V>
            for $map<K, V, ENTRIES, FLAGS>
        {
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

/// The agent fills a map of its own before it puts that in place, so one look-up is enough.
impl<K, V: 'static> Find<K, V> for Hash<K, V> {
    #[inline(always)]
    fn find(&self, key: &K) -> Option<&'static mut V> {
        self.get(CURRENT)?.find(key)
    }
}

/// Programs write to these maps, so entries are copied only after the new map is in place.
impl<K, V: 'static> Find<K, V> for Lru<K, V> {
    #[inline(always)]
    fn find(&self, key: &K) -> Option<&'static mut V> {
        let find_in = |slot| self.get(slot)?.find(key);
        find_in(CURRENT).or_else(|| find_in(PREVIOUS))
    }
}

impl<K, V: 'static> Table<K, V> for Lru<K, V> {
    #[inline(always)]
    fn put(&self, key: &K, value: &V) -> bool {
        self.get(CURRENT).is_some_and(|map| map.put(key, value))
    }

    #[inline(always)]
    fn put_new(&self, key: &K, value: &V) -> bool {
        self.get(CURRENT).is_some_and(|map| map.put_new(key, value))
    }

    #[inline(always)]
    fn delete(&self, key: &K) {
        delete_everywhere(self, key);
    }
}

/// The previous map comes first, so that the agent cannot copy the entry back.
#[inline(always)]
pub fn delete_everywhere<K, V>(maps: &Resizable<impl Table<K, V>>, key: &K) {
    for slot in [PREVIOUS, CURRENT] {
        if let Some(map) = maps.get(slot) {
            map.delete(key);
        }
    }
}

#[inline(always)]
fn value<V>(pointer: Option<*mut V>) -> Option<&'static mut V> {
    // SAFETY: a map's value stays allocated until the program returns; see the note on races in
    // the parent module.
    pointer.map(|pointer| unsafe { &mut *pointer })
}
