//! Typed access to a map.

use std::{
    collections::BTreeMap, hash::BuildHasher, io, marker::PhantomData, num::Wrapping, sync::Arc,
};

use aya_obj::generated::BPF_NOEXIST;
use bytemuck::{Pod, bytes_of, bytes_of_mut, pod_read_unaligned};

use lb_common::maps::Writer;

use super::ManagedMap;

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
    map: Arc<ManagedMap>,
    types: PhantomData<fn(K) -> V>,
}

impl<K: Pod, V: Pod> Table<K, V> {
    pub fn new(map: Arc<ManagedMap>) -> Self {
        Self {
            map,
            types: PhantomData,
        }
    }

    pub fn managed(&self) -> &ManagedMap {
        &self.map
    }

    /// Leaves an existing entry as it is.
    pub fn put_new(&self, key: &K, value: &V) -> io::Result<()> {
        ignoring(
            io::ErrorKind::AlreadyExists,
            self.update(key, value, BPF_NOEXIST.into()),
        )
    }

    /// Grows the map if it is full and below its limit.
    fn update(&self, key: &K, value: &V, flags: u64) -> io::Result<()> {
        let map = &self.map;
        let put = || map.with(|map| map.put(bytes_of(key), bytes_of(value), flags));
        match put() {
            Err(error)
                if error.raw_os_error() == Some(libc::E2BIG)
                    && map.spec.writer == Writer::Agent
                    && map.size() < map.limit =>
            {
                let grown = map.resize(map.fitting_size(map.size() as usize));
                grown.map_err(|error| io::Error::other(format!("{error:#}")))?;
                put()
            }
            result => result,
        }
    }
}

impl<K: Pod, V: Pod> Map<K, V> for Table<K, V> {
    fn capacity(&self) -> usize {
        self.map.limit as usize
    }

    fn get(&self, key: &K) -> Option<V> {
        let mut value = V::zeroed();
        let found = (self.map).with(|map| map.get(bytes_of(key), bytes_of_mut(&mut value)));
        found.ok().map(|()| value)
    }

    fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.update(key, value, 0)
    }

    fn delete(&self, key: &K) -> io::Result<()> {
        let deleted = self.map.with(|map| map.delete(bytes_of(key)));
        ignoring(io::ErrorKind::NotFound, deleted)
    }

    fn scan(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()> {
        // Without the lock, since `visit` may take long or use this map.
        let map = self.map.current().ok_or(io::ErrorKind::NotFound)?;
        map.scan(|key, value| visit(pod_read_unaligned(key), pod_read_unaligned(value)))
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
    let mut digest = SetDigest::default();
    wanted().for_each(|(key, value)| digest.add(&key, &value));
    map.scan(&mut |key, value| digest.subtract(&key, &value))?;
    if digest.is_even() {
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
pub struct SetDigest {
    hasher: foldhash::quality::RandomState,
    sum: Wrapping<u64>,
}

impl SetDigest {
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
