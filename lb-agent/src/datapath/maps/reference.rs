//! The array of maps through which the programs reach a resizable map.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
    thread,
};

use anyhow::Result;
use aya::maps::MapData;

use crate::datapath::sys::RawMap;

pub struct Reference {
    pub name: &'static str,
    pub array: Arc<RawMap>,
    /// What the maps in its slots are like, apart from their size.
    pub definition: aya_obj::Map,
    /// The types of their keys and values.
    pub btf: Arc<OwnedFd>,
}

impl Reference {
    /// Makes an empty map that fits the slots.
    pub fn create(&self, name: &str, size: u32) -> Result<RawMap> {
        let mut definition = self.definition.clone();
        definition.set_max_entries(size);
        let map = MapData::create(definition, name, Some(self.btf.as_fd()))?;
        Ok(RawMap::new(map.fd().as_fd().try_clone_to_owned()?)?)
    }

    fn holds(&self, slot: u32, map: Option<&Arc<RawMap>>) -> bool {
        let mut id = [0; size_of::<u32>()];
        let id = self.array.get(&slot.to_ne_bytes(), &mut id).map(|()| id);
        id.ok().map(u32::from_ne_bytes) == map.map(|map| map.info().id)
    }

    /// Fills or empties a slot, and returns whether it held something else.
    ///
    /// The kernel makes the change at once, but then takes some 20 ms to wait for running programs
    /// to finish. That is left to another thread.
    pub fn set(&self, slot: u32, map: Option<&Arc<RawMap>>) -> io::Result<bool> {
        if self.holds(slot, map) {
            return Ok(false);
        }
        let (array, content) = (self.array.clone(), map.cloned());
        let update =
            thread::Builder::new().spawn(move || write(&array, slot, content.as_deref()))?;
        while !self.holds(slot, map) {
            if update.is_finished() {
                let result = update.join();
                result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                break;
            }
            thread::yield_now();
        }
        Ok(true)
    }

    /// Fills a slot, and returns once no running program can be using what it held before.
    pub fn set_and_wait(&self, slot: u32, map: &RawMap) -> io::Result<()> {
        write(&self.array, slot, Some(map))
    }
}

fn write(array: &RawMap, slot: u32, map: Option<&RawMap>) -> io::Result<()> {
    let key = slot.to_ne_bytes();
    match map {
        Some(map) => array.put(&key, &map.fd().as_raw_fd().to_ne_bytes(), 0),
        None => array.delete(&key),
    }
}
