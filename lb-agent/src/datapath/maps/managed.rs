//! A map with its pins, which can be replaced by one of another size while packets use it.
//!
//! A map that the agent writes is copied and then swapped. A map that the programs write is swapped
//! first and then *drained*: its entries are copied while look-ups fall back on it. The pins always
//! change before the slots do, so an agent that starts after a crash can go by the pins.

use std::{
    io,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use anyhow::{Context, Result};
use aya_obj::generated::BPF_NOEXIST;
use lb_common::maps::{CURRENT, PREVIOUS, Size, Spec, Writer};

use super::{layout::previous_name, reference::Reference, sizes};
use crate::datapath::{Repairs, pins::Pins, sys::RawMap};

pub struct ManagedMap {
    pub spec: &'static Spec,
    /// The most entries that it may grow to hold.
    pub limit: u32,
    reference: Option<Reference>,
    slots: RwLock<Slots>,
    pins: Pins,
}

pub struct Slots {
    /// A retired map has none.
    pub current: Option<Arc<RawMap>>,
    pub previous: Option<Arc<RawMap>>,
}

impl ManagedMap {
    pub(super) fn new(
        spec: &'static Spec,
        limit: u32,
        reference: Option<Reference>,
        slots: Slots,
        pins: Pins,
    ) -> Self {
        Self {
            spec,
            limit,
            reference,
            slots: RwLock::new(slots),
            pins,
        }
    }

    fn read(&self) -> RwLockReadGuard<'_, Slots> {
        self.slots.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Slots> {
        self.slots.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// The map is not replaced while `access` runs.
    pub fn with<T>(&self, access: impl FnOnce(&RawMap) -> io::Result<T>) -> io::Result<T> {
        access(
            self.read()
                .current
                .as_ref()
                .ok_or(io::ErrorKind::NotFound)?,
        )
    }

    /// How many entries it can hold without growing.
    pub fn size(&self) -> u32 {
        self.with(|map| Ok(map.info().max_entries)).unwrap_or(0)
    }

    pub fn current(&self) -> Option<Arc<RawMap>> {
        self.read().current.clone()
    }

    pub fn previous(&self) -> Option<Arc<RawMap>> {
        self.read().previous.clone()
    }

    fn previous_pin(&self) -> String {
        match self.spec.size {
            Size::Retired => self.spec.name.to_owned(),
            _ => previous_name(self.spec),
        }
    }

    /// Makes the pins name these maps. An audit restores only the pins that are missing.
    pub(super) fn pin(&self, is_audit: bool) -> Result<Repairs> {
        let slots = self.read();
        let mut repairs = Repairs::default();
        let mut pin = |name: &str, map: &RawMap| {
            if is_audit {
                self.pins
                    .restore(name, map.fd())
                    .map(|pins| repairs.pins += pins)
            } else {
                self.pins.put(name, map.fd())
            }
        };
        match &slots.previous {
            Some(previous) => pin(&self.previous_pin(), previous)?,
            None if !is_audit => self.pins.remove(&self.previous_pin())?,
            None => {}
        }
        if let Some(current) = &slots.current {
            pin(self.spec.name, current)?;
        }
        if let (Some(reference), Some(_)) = (&self.reference, &slots.current) {
            pin(reference.name, &reference.array)?;
        }
        Ok(repairs)
    }

    /// Lets the programs reach it, and returns how many slots held something else.
    pub(super) fn refer(&self) -> Result<u64> {
        let (slots, mut wrong) = (self.read(), 0);
        if let Some(reference) = &self.reference {
            for (slot, map) in [(PREVIOUS, &slots.previous), (CURRENT, &slots.current)] {
                wrong += u64::from(reference.set(slot, map.as_ref())?);
            }
        }
        Ok(wrong)
    }

    /// The size that suits it when it holds `entries`.
    pub fn fitting_size(&self, entries: usize) -> u32 {
        sizes::fitting(self.spec, self.limit, entries)
    }

    /// Replaces the map by one of `size`. If the programs write it, it must be drained next.
    pub fn resize(&self, size: u32) -> Result<()> {
        let name = self.spec.name;
        let resize = || {
            let reference = self.reference.as_ref().context("it has a fixed size")?;
            let new = Arc::new(reference.create(name, size)?);
            let mut slots = self.write();
            let old = slots.current.clone().context("it is retired")?;
            if self.spec.writer == Writer::Agent {
                old.copy_to(&new)?;
            } else {
                self.pins.put(&self.previous_pin(), old.fd())?;
                reference.set(PREVIOUS, Some(&old))?;
                slots.previous = Some(old);
            }
            self.pins.put(name, new.fd())?;
            reference.set(CURRENT, Some(slots.current.insert(new)))?;
            anyhow::Ok(())
        };
        resize().with_context(|| format!("cannot resize {name} to {size} entries"))?;
        tracing::debug!("{name} now has room for {size} entries");
        Ok(())
    }

    /// Copies the entries of the previous map that `is_wanted` selects to `target`, and lets go of
    /// the previous map. If that fails, look-ups go on falling back on it.
    pub fn drain_into(
        &self,
        target: &Self,
        is_wanted: impl Fn(&[u8], &[u8]) -> bool,
    ) -> Result<()> {
        let (Some(reference), Some(previous)) = (&self.reference, self.previous()) else {
            return Ok(());
        };
        // From here on, no program can still be adding to it.
        reference.set_and_wait(PREVIOUS, &previous)?;
        let mut result = Ok(());
        previous.scan(|key, value| {
            if result.is_ok() && is_wanted(key, value) {
                result = target.with(|target| copy_entry(&previous, target, key, value));
            }
        })?;
        result.with_context(|| format!("cannot copy the old entries of {}", self.spec.name))?;
        // A program that missed an entry in the target just before its copy came is still looking.
        reference.set_and_wait(PREVIOUS, &previous)?;
        let mut slots = self.write();
        self.pins.remove(&self.previous_pin())?;
        slots.previous = None;
        Ok(reference.set(PREVIOUS, None).map(drop)?)
    }
}

/// A program may have written a newer entry to the target, or may delete this one at any moment.
fn copy_entry(from: &RawMap, to: &RawMap, key: &[u8], value: &[u8]) -> io::Result<()> {
    match to.put(key, value, BPF_NOEXIST.into()) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
        result => result?,
    }
    let mut found = value.to_vec();
    if from.get(key, &mut found).is_err() && to.get(key, &mut found).is_ok() && found == value {
        // It fails if the program has got there first.
        let _ = to.delete(key);
    }
    Ok(())
}
