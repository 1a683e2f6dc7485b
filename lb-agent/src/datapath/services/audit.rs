//! Reading the Service maps back: to adopt them at start, and to find what others have changed.

use std::{
    collections::{BTreeMap, HashSet},
    io,
};

use lb_common::{Audience, FrontendKey, protocol};

use super::{ServiceMaps, entry::Entry};
use crate::datapath::table::reconcile;

impl ServiceMaps {
    /// Makes the copy say what the maps do, less whatever a crash or a hand left dangling.
    pub(super) fn read_back(&mut self) -> io::Result<()> {
        let mut found = BTreeMap::new();
        self.frontends.scan(&mut |key, value| {
            if matches!(key.protocol, protocol::TCP | protocol::UDP)
                && key.audience <= Audience::INSIDE
            {
                found.insert(key, (value, Vec::new(), Vec::new()));
            }
        })?;
        self.backends.scan(&mut |key, backend| {
            if let Some((_, slots, _)) = found
                .get_mut(&key.frontend)
                .filter(|(value, ..)| key.slot < value.backends)
            {
                slots.push((key.slot, backend));
            }
        })?;
        self.sources.scan(&mut |key, _| {
            if let Some((_, _, ranges)) = found.get_mut(&key.range.frontend) {
                ranges.push(key);
            }
        })?;
        for (key, (mut value, mut slots, mut ranges)) in found {
            let main = FrontendKey {
                audience: Audience::ANYONE,
                ..key
            };
            if key != main
                && self
                    .wanted
                    .get(&main)
                    .is_none_or(|main| main.value.has_inside == 0)
            {
                continue;
            }
            slots.sort_unstable();
            let mut seen = HashSet::new();
            slots.retain(|(_, backend)| seen.insert(*backend));
            ranges.sort_unstable();
            value.backends = slots.len() as u32;
            let entry = Entry {
                value,
                slots: slots.into_iter().map(|(_, backend)| backend).collect(),
                ranges: ranges.into(),
            };
            self.used.add(&key, &entry);
            self.wanted.insert(key, entry);
        }
        self.audit().map(drop)
    }

    /// Returns how many entries had to be repaired. Frontends come last, as in any write.
    pub fn audit(&self) -> io::Result<u64> {
        let entry = |key: &FrontendKey| self.wanted.get(key);
        let all = || self.wanted.iter();
        let backends = reconcile(
            &*self.backends,
            self.used.backends,
            |key| entry(&key.frontend)?.slots.get(key.slot as usize).copied(),
            all().flat_map(|(key, entry)| entry.slots(key)),
        )?;
        let members = reconcile(
            &*self.members,
            self.used.members,
            |key| {
                let entry =
                    entry(&key.frontend).filter(|entry| entry.has_members(&key.frontend))?;
                // The stored slot spares a search of a long list, unless it is what is wrong.
                let stored = || {
                    self.members
                        .get(key)
                        .filter(|&slot| entry.slots.get(slot as usize) == Some(&key.backend))
                };
                let search = || {
                    entry
                        .slots
                        .iter()
                        .position(|backend| *backend == key.backend)
                        .map(|slot| slot as u32)
                };
                if entry.slots.len() > LONG_LIST {
                    stored().or_else(search)
                } else {
                    search()
                }
            },
            all().flat_map(|(key, entry)| entry.members(key)),
        )?;
        let sources = reconcile(
            &*self.sources,
            self.used.sources,
            |key| {
                entry(&key.range.frontend)?
                    .ranges
                    .binary_search(key)
                    .ok()
                    .map(|_| 0)
            },
            all().flat_map(|(_, entry)| entry.ranges.iter().map(|range| (*range, 0))),
        )?;
        let frontends = reconcile(
            &*self.frontends,
            self.wanted.len(),
            |key| Some(entry(key)?.value),
            all().map(|(key, entry)| (*key, entry.value)),
        )?;
        Ok(backends + members + sources + frontends)
    }
}

/// Searching a list of this length costs about as much as a system call.
const LONG_LIST: usize = 256;
