//! Typed access to a map.

use std::{io, marker::PhantomData, sync::Arc};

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

/// Makes `map` hold exactly the `count` entries that `all` lists, and returns how many differed.
/// `wanted` gives the value for one key. When nothing differs this costs one scan.
pub fn reconcile<K: Pod, V: Pod + PartialEq>(
    map: &(impl Map<K, V> + ?Sized),
    count: usize,
    wanted: impl Fn(&K) -> Option<V>,
    all: impl Iterator<Item = (K, V)>,
) -> io::Result<u64> {
    let (mut right, mut strays) = (0, Vec::new());
    map.scan(&mut |key, value| match wanted(&key) {
        Some(wanted) => right += usize::from(wanted == value),
        None => strays.push(key),
    })?;
    // Strays first: they may be what fills the map.
    strays.iter().try_for_each(|key| map.delete(key))?;
    if right < count {
        // Written whether or not they differ, as a prefix trie has no exact look-up to ask.
        all.into_iter()
            .try_for_each(|(key, value)| map.put(&key, &value))?;
    }
    Ok((strays.len() + count.saturating_sub(right)) as u64)
}
