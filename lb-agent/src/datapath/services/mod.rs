//! The maps that describe Services, and the agent's copy of what they should hold.
//!
//! Packets read these maps while they are written, so the order of writes matters: at every
//! moment, each slot below a frontend's count holds a backend that was right before the change or
//! is right after it.

mod audit;
mod entry;
#[cfg(test)]
pub mod fake;
mod slots;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, io, net::IpAddr};

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use lb_common::{Audience, Backend, Frontend as Value, FrontendKey, MemberKey, SlotKey, maps};

use self::{
    entry::{Entry, RangeKey},
    slots::Layout,
};
use super::{
    Fill, encode,
    maps::{
        Maps,
        table::{Map, Table},
    },
};
use crate::model::{self, Frontend, Overflow, Replaces, SocketAddress};

/// A frontend that does not fit whole leaves this fraction of `lb_backends` to those that do.
const RESERVE_DIVISOR: usize = 8;

pub struct ServiceMaps {
    frontends: Box<dyn Map<FrontendKey, Value>>,
    backends: Box<dyn Map<SlotKey, Backend>>,
    members: Box<dyn Map<MemberKey, u32>>,
    sources: Box<dyn Map<RangeKey, u32>>,
    wanted: BTreeMap<FrontendKey, Entry>,
    used: Usage,
}

#[derive(Default)]
struct Usage {
    backends: usize,
    /// They count against the room for backends, so that `lb_members` never needs more.
    draining: usize,
    sources: usize,
}

impl ServiceMaps {
    /// Starts from what the maps hold.
    pub fn adopt(maps: &Maps) -> Result<Self> {
        let mut services = Self::empty(maps);
        services.read_back()?;
        Ok(services)
    }

    /// The same, but it repairs nothing.
    pub fn inspect(maps: &Maps) -> Result<Self> {
        let mut services = Self::empty(maps);
        services.read()?;
        Ok(services)
    }

    fn empty(maps: &Maps) -> Self {
        Self {
            frontends: Box::new(maps.table(maps::FRONTENDS)),
            backends: Box::new(maps.table(maps::BACKENDS)),
            members: Box::new(maps.table(maps::MEMBERS)),
            sources: Box::new(Table::new(maps.get(maps::SOURCES).clone())),
            wanted: BTreeMap::new(),
            used: Usage::default(),
        }
    }

    /// Returns whether anything changed, and what did not fit.
    pub fn program(
        &mut self,
        frontend: &Frontend,
        replaces: &Replaces,
    ) -> (bool, Option<Overflow>) {
        let [key, side_keys @ ..] = encode::frontend_keys(&frontend.address);
        let (entry, sides) = Entry::of(frontend);
        let (mut present, mut absent) = (Vec::new(), Vec::new());
        for (key, side) in side_keys.into_iter().zip(sides) {
            match side {
                Some(side) => present.push((key, side)),
                None => absent.push(key),
            }
        }
        let keys = present.iter().map(|(key, _)| key).chain([&key]);
        let needed = keys.filter(|key| !self.wanted.contains_key(key)).count();
        if self.wanted.len() + needed > self.frontends.capacity() {
            // Its old entry would go on sending to backends that may be gone.
            self.withdraw(&frontend.address);
            return (true, Some(Overflow::Frontends));
        }
        // The main entry leads to the others, so they come first and go last.
        let (mut changed, mut overflow) = (false, None);
        for (key, side) in present {
            changed |= self.set(key, side, &Replaces::All, &mut overflow);
        }
        changed |= self.set(key, entry, replaces, &mut overflow);
        for key in absent {
            changed |= self.remove(&key);
        }
        (changed, overflow)
    }

    pub fn withdraw(&mut self, address: &SocketAddress) {
        for key in encode::frontend_keys(address) {
            self.remove(&key);
        }
    }

    fn set(
        &mut self,
        key: FrontendKey,
        mut new: Entry,
        replaces: &Replaces,
        overflow: &mut Option<Overflow>,
    ) -> bool {
        let old = self.wanted.remove(&key);
        let exists = old.is_some();
        let old = old.unwrap_or_default();
        self.used.subtract(&old);
        let bits = |backend: &Backend| u128::from_ne_bytes(backend.address.octets);
        let leaving: Option<HashSet<_>> = match replaces {
            Replaces::All => None,
            Replaces::Only(pool) => {
                let backends = pool.backends.iter().chain(&pool.draining);
                Some(backends.map(|it| bits(&encode::backend(it))).collect())
            }
        };
        let stays =
            |backend: &_| (leaving.as_ref()).is_some_and(|set| !set.contains(&bits(backend)));
        let layout = Layout::new(&old.slots, stays, &new.slots);
        let room = self.room_for(&old, layout.wanted(), overflow);
        let (slots, changed_slots) = layout.fill(room);
        new.slots = slots;
        let draining = old.draining.iter().filter(|(backend, _)| stays(backend));
        new.draining = draining.chain(&new.draining).copied().collect();
        new.draining.sort_unstable();
        new.value.backends = new.slots.len() as u32;
        if !new.draining.is_empty() && new.slots.len() + new.draining.len() > self.free_backends() {
            new.draining = Box::default();
            overflow.get_or_insert(Overflow::Draining);
        }
        let room = self.sources.capacity().saturating_sub(self.used.sources);
        if new.ranges.len() > room {
            new.ranges = new.ranges[..room].into();
            *overflow = Some(Overflow::SourceRanges);
        }
        let changed = !exists || !changed_slots.is_empty() || new != old;
        if changed {
            log_failure(&key, self.write(&key, &old, &new, &changed_slots, exists));
        }
        self.used.add(&new);
        self.wanted.insert(key, new);
        changed
    }

    fn free_backends(&self) -> usize {
        self.backends
            .capacity()
            .saturating_sub(self.used.backends + self.used.draining)
    }

    /// How many backends the entry may have. `old` is not counted in `used`.
    fn room_for(&self, old: &Entry, wanted: usize, overflow: &mut Option<Overflow>) -> usize {
        let (capacity, free) = (self.backends.capacity(), self.free_backends());
        if wanted <= free {
            return wanted;
        }
        let served = free
            .saturating_sub(capacity / RESERVE_DIVISOR)
            .max(old.slots.len())
            .max(1)
            .min(free);
        *overflow = Some(Overflow::Backends { served, wanted });
        served
    }

    fn write(
        &self,
        key: &FrontendKey,
        old: &Entry,
        new: &Entry,
        changed_slots: &[usize],
        exists: bool,
    ) -> io::Result<()> {
        let [had, has] = [old, new].map(|entry| -> HashMap<_, _> {
            if old.has_members(key) == new.has_members(key) {
                entry
                    .members_in(key, changed_slots.iter().copied())
                    .collect()
            } else {
                entry.members(key).collect()
            }
        });
        // A remembered backend that is no member is chosen afresh, which is always safe, so the
        // members that leave can make room first.
        had.keys()
            .filter(|member| !has.contains_key(member))
            .try_for_each(|member| self.members.delete(member))?;
        for (member, slot) in has
            .iter()
            .filter(|(member, slot)| had.get(member) != Some(slot))
        {
            self.members.put(member, slot)?;
        }
        for range in new
            .ranges
            .iter()
            .filter(|range| old.ranges.binary_search(range).is_err())
        {
            self.sources.put(range, &0)?;
        }
        for (slot, backend) in changed_slots.iter().filter_map(|&slot| new.slot(key, slot)) {
            self.backends.put(&slot, &backend)?;
        }
        if !exists || new.value != old.value {
            self.frontends.put(key, &new.value)?;
        }
        self.delete_leftovers(key, old, new)
    }

    fn delete_leftovers(&self, key: &FrontendKey, old: &Entry, new: &Entry) -> io::Result<()> {
        // From the end: a packet that read the old count and misses falls back on slot 0.
        let leftovers = (new.slots.len()..old.slots.len()).rev();
        for (slot, _) in leftovers.filter_map(|slot| old.slot(key, slot)) {
            self.backends.delete(&slot)?;
        }
        old.ranges
            .iter()
            .filter(|range| new.ranges.binary_search(range).is_err())
            .try_for_each(|range| self.sources.delete(range))
    }

    fn remove(&mut self, key: &FrontendKey) -> bool {
        let Some(old) = self.wanted.remove(key) else {
            return false;
        };
        self.used.subtract(&old);
        let erase = || {
            self.frontends.delete(key)?;
            old.members(key)
                .try_for_each(|(member, _)| self.members.delete(&member))?;
            self.delete_leftovers(key, &old, &Entry::default())
        };
        log_failure(key, erase());
        true
    }

    pub fn serves(&self, key: &FrontendKey, backend: &Backend) -> bool {
        let member = MemberKey {
            frontend: *key,
            backend: *backend,
        };
        self.wanted.get(key).is_some_and(|entry| {
            entry.slots.contains(backend)
                || entry
                    .draining
                    .iter()
                    .any(|&(other, value)| other == *backend && member.keeps_flows(value))
                || (entry.slots.is_empty() && backend.port == 0)
        })
    }

    pub fn in_slots(&self, address: &SocketAddress) -> impl Iterator<Item = Backend> {
        encode::frontend_keys(address)
            .into_iter()
            .filter_map(|key| self.wanted.get(&key))
            .flat_map(|entry| entry.slots.iter().copied())
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddress> {
        self.wanted
            .keys()
            .filter(|key| key.audience == Audience::ANYONE)
            .map(encode::frontend_address)
    }

    /// The frontends on one IP address. Each comes once for each of its entries.
    pub fn addresses_at(&self, address: IpAddr) -> impl Iterator<Item = SocketAddress> {
        let first = FrontendKey {
            address: address.into(),
            ..bytemuck::Zeroable::zeroed()
        };
        self.wanted
            .range(first..)
            .take_while(move |(key, _)| key.address == first.address)
            .map(|(key, _)| encode::frontend_address(key))
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses_at(address).next().is_some()
    }

    pub fn frontends(&self) -> BTreeMap<SocketAddress, Frontend> {
        self.addresses()
            .filter_map(|address| Some((address, self.frontend(&address)?)))
            .collect()
    }

    fn frontend(&self, address: &SocketAddress) -> Option<Frontend> {
        let [key, side_keys @ ..] = encode::frontend_keys(address);
        Some(
            self.wanted
                .get(&key)?
                .to_frontend(*address, side_keys.map(|key| self.wanted.get(&key))),
        )
    }

    pub fn read_backends(&self, address: &SocketAddress) -> Vec<model::Backend> {
        let slots = encode::frontend_keys(address)
            .into_iter()
            .flat_map(|frontend| {
                let count = self
                    .frontends
                    .get(&frontend)
                    .map_or(0, |value| value.backends);
                (0..count).map_while(move |slot| self.backends.get(&SlotKey { frontend, slot }))
            });
        slots
            .map(|backend| encode::socket_address(&backend))
            .collect()
    }

    pub fn fill(&self) -> Vec<Fill> {
        vec![
            Fill {
                map: "lb_frontends",
                entries: self.wanted.len(),
                capacity: self.frontends.capacity(),
            },
            Fill {
                map: "lb_backends",
                entries: self.used.backends,
                capacity: self.backends.capacity(),
            },
            Fill {
                map: "lb_sources",
                entries: self.used.sources,
                capacity: self.sources.capacity(),
            },
        ]
    }
}

impl Usage {
    fn add(&mut self, entry: &Entry) {
        self.backends += entry.slots.len();
        self.draining += entry.draining.len();
        self.sources += entry.ranges.len();
    }

    fn subtract(&mut self, entry: &Entry) {
        self.backends -= entry.slots.len();
        self.draining -= entry.draining.len();
        self.sources -= entry.ranges.len();
    }
}

/// The copy already says what should be there, so the next audit finishes the job.
fn log_failure(key: &FrontendKey, result: io::Result<()>) {
    if let Err(error) = result {
        tracing::error!(
            "cannot write the frontend {}: {error}",
            encode::frontend_address(key)
        );
    }
}
