//! Typed access to a map.

use std::{
    collections::BTreeMap, hash::BuildHasher, io, marker::PhantomData, num::Wrapping, sync::Arc,
};

use anyhow::{Result, ensure};
use aya_obj::generated::BPF_NOEXIST;
use bytemuck::{Pod, bytes_of, bytes_of_mut, pod_read_unaligned};

use super::sys::RawMap;

/// What the agent needs of a map. Tests put one in memory behind it, to look between two writes.
pub trait Map<K: Pod, V: Pod> {
    fn capacity(&self) -> usize;
    fn get(&self, key: &K) -> Option<V>;
    fn put(&self, key: &K, value: &V) -> io::Result<()>;
    /// A key that is absent is no error.
    fn delete(&self, key: &K) -> io::Result<()>;
    fn scan(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()>;
}

#[derive(Clone)]
pub struct Table<K, V> {
    map: Arc<RawMap>,
    types: PhantomData<fn(K) -> V>,
}

impl<K: Pod, V: Pod> Table<K, V> {
    pub fn new(name: &str, map: Arc<RawMap>) -> Result<Self> {
        let sizes = (map.info().key_size as usize, map.info().value_size as usize);
        ensure!(
            sizes == (size_of::<K>(), size_of::<V>()),
            "the map {name} does not hold the types it should"
        );
        Ok(Self {
            map,
            types: PhantomData,
        })
    }

    /// Leaves an existing entry as it is.
    pub fn put_new(&self, key: &K, value: &V) -> io::Result<()> {
        ignoring(
            io::ErrorKind::AlreadyExists,
            self.map
                .put(bytes_of(key), bytes_of(value), BPF_NOEXIST.into()),
        )
    }
}

impl<K: Pod, V: Pod> Map<K, V> for Table<K, V> {
    fn capacity(&self) -> usize {
        self.map.info().max_entries as usize
    }

    fn get(&self, key: &K) -> Option<V> {
        let mut value = V::zeroed();
        self.map
            .get(bytes_of(key), bytes_of_mut(&mut value))
            .ok()
            .map(|()| value)
    }

    fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.map.put(bytes_of(key), bytes_of(value), 0)
    }

    fn delete(&self, key: &K) -> io::Result<()> {
        ignoring(io::ErrorKind::NotFound, self.map.delete(bytes_of(key)))
    }

    fn scan(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()> {
        self.map
            .scan(|key, value| visit(pod_read_unaligned(key), pod_read_unaligned(value)))
    }
}

fn ignoring(kind: io::ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| {
        if error.kind() == kind {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// Makes `map` hold exactly the entries that `wanted` lists, and returns how many differed.
pub fn reconcile<K: Pod + Ord, V: Pod + PartialEq, Entries: Iterator<Item = (K, V)>>(
    map: &(impl Map<K, V> + ?Sized),
    wanted: impl Fn() -> Entries,
) -> io::Result<u64> {
    let mut balance = Balance::default();
    wanted().for_each(|(key, value)| balance.add(&key, &value));
    map.scan(&mut |key, value| balance.subtract(&key, &value))?;
    if balance.is_even() {
        return Ok(0);
    }
    let (mut missing, mut strays) = (BTreeMap::from_iter(wanted()), Vec::new());
    map.scan(&mut |key, value| match missing.get(&key) {
        Some(wanted) if *wanted == value => _ = missing.remove(&key),
        Some(_) => {}
        None => strays.push(key),
    })?;
    // Strays first: they may be what fills the map.
    strays.iter().try_for_each(|key| map.delete(key))?;
    missing
        .iter()
        .try_for_each(|(key, value)| map.put(key, value))?;
    Ok((strays.len() + missing.len()) as u64)
}

/// Tells whether two lists have the same entries, in any order, for far less than a look-up each.
/// The hash is seeded anew each time, so no difference can hide for long.
#[derive(Default)]
pub struct Balance {
    hasher: foldhash::quality::RandomState,
    sum: Wrapping<u64>,
}

impl Balance {
    pub fn add(&mut self, key: &impl Pod, value: &impl Pod) {
        self.sum += self.hasher.hash_one((bytes_of(key), bytes_of(value)));
    }

    pub fn subtract(&mut self, key: &impl Pod, value: &impl Pod) {
        self.sum -= self.hasher.hash_one((bytes_of(key), bytes_of(value)));
    }

    pub fn is_even(&self) -> bool {
        self.sum.0 == 0
    }
}
