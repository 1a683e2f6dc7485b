//! Reading the Service maps back: to adopt them at start, and to find what others have changed.

use std::{
    collections::{BTreeMap, HashSet},
    io,
};

use lb_common::{Audience, Backend, Frontend, FrontendKey, MemberKey, protocol};

use super::{
    ServiceMaps,
    entry::{Entry, RangeKey},
};
use crate::datapath::maps::table::reconcile;

impl ServiceMaps {
    /// Makes the copy say what the maps do, less whatever a crash or a hand left dangling.
    pub(super) fn read_back(&mut self) -> io::Result<()> {
        for key in self.read()? {
            // The audit would remove the last slots while the count still covers them.
            self.frontends.put(&key, &self.wanted[&key].value)?;
        }
        self.audit().map(drop)
    }

    /// Returns the frontends whose count covers more slots than are filled.
    pub(super) fn read(&mut self) -> io::Result<Vec<FrontendKey>> {
        let (mut found, mut overcounted) = (BTreeMap::new(), Vec::new());
        self.frontends.scan(&mut |key, value| {
            if matches!(key.protocol, protocol::TCP | protocol::UDP | protocol::SCTP)
                && key.audience <= Audience::PEER
            {
                found.insert(
                    key,
                    Found {
                        value,
                        ..Found::default()
                    },
                );
            }
        })?;
        self.backends.scan(&mut |key, backend| {
            if let Some(found) = found
                .get_mut(&key.frontend)
                .filter(|found| key.slot < found.value.backends)
            {
                found.slots.push((key.slot, backend));
            }
        })?;
        self.members.scan(&mut |key, slot| {
            if let Some(found) = found
                .get_mut(&key.frontend)
                .filter(|_| matches!(slot, MemberKey::NO_SLOT | MemberKey::SUSPENDED))
            {
                found.draining.push((key.backend, slot));
            }
        })?;
        self.sources.scan(&mut |key, _| {
            found
                .get_mut(&key.range.frontend)
                .into_iter()
                .for_each(|found| found.ranges.push(key))
        })?;
        for (key, found) in found {
            let main = FrontendKey {
                audience: Audience::ANYONE,
                ..key
            };
            if key == main
                || self.wanted.get(&main).is_some_and(|main| {
                    main.value.has_inside != 0 || key.audience == Audience::PEER
                })
            {
                let (count, entry) = (found.value.backends, found.into_entry());
                overcounted.extend((entry.value.backends < count).then_some(key));
                self.used.add(&entry);
                self.wanted.insert(key, entry);
            }
        }
        Ok(overcounted)
    }

    /// Returns how many entries had to be repaired. Frontends come last, as in any write.
    pub fn audit(&self) -> io::Result<u64> {
        let all = || self.wanted.iter();
        let backends = reconcile(&*self.backends, || {
            all().flat_map(|(key, entry)| entry.slots(key))
        })?;
        let members = reconcile(&*self.members, || {
            all().flat_map(|(key, entry)| entry.members(key))
        })?;
        let sources = reconcile(&*self.sources, || {
            all().flat_map(|(_, entry)| entry.ranges.iter().map(|range| (*range, 0)))
        })?;
        let frontends = reconcile(&*self.frontends, || {
            all().map(|(key, entry)| (*key, entry.value))
        })?;
        Ok(backends + members + sources + frontends)
    }
}

/// The pieces of one entry, in the order that the maps gave them.
#[derive(Default)]
struct Found {
    value: Frontend,
    slots: Vec<(u32, Backend)>,
    draining: Vec<(Backend, u32)>,
    ranges: Vec<RangeKey>,
}

impl Found {
    fn into_entry(mut self) -> Entry {
        self.slots.sort_unstable();
        self.draining.sort_unstable();
        self.ranges.sort_unstable();
        // A crash in mid-move leaves a backend in two places.
        let mut seen = HashSet::new();
        let slots: Box<[_]> = self
            .slots
            .into_iter()
            .map(|(_, backend)| backend)
            .filter(|backend| seen.insert(*backend))
            .collect();
        Entry {
            value: Frontend {
                backends: slots.len() as u32,
                ..self.value
            },
            slots,
            draining: self
                .draining
                .into_iter()
                .filter(|(backend, _)| seen.insert(*backend))
                .collect(),
            ranges: self.ranges.into(),
        }
    }
}
