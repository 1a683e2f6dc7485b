//! `lb_suspects`: the backends whose every packet the programs note, and whose connections they may
//! reset.

use std::collections::BTreeSet;

use anyhow::Result;
use bytemuck::Zeroable;
use lb_common::{Backend, Suspect, maps};

use super::maps::{
    Maps,
    table::{Map, Table},
};

pub struct Suspects {
    table: Table<Backend, Suspect>,
    wanted: BTreeSet<Backend>,
    /// Some flows of a new suspect may still be on the fast path.
    has_grown: bool,
}

impl Suspects {
    /// An earlier agent's suspicions are dropped, since their evidence is gone.
    pub fn new(maps: &Maps) -> Result<Self> {
        let suspects = Self {
            table: maps.table(maps::SUSPECTS),
            wanted: BTreeSet::new(),
            has_grown: false,
        };
        suspects.audit()?;
        Ok(suspects)
    }

    pub fn get(&self, backend: &Backend) -> Option<Suspect> {
        self.wanted
            .get(backend)
            .and_then(|backend| self.table.get(backend))
    }

    /// If a write fails, the audit tries again.
    pub fn add(&mut self, backend: Backend, resets: bool) {
        let old = self.get(&backend).unwrap_or_else(Suspect::zeroed);
        self.has_grown |= self.wanted.insert(backend);
        let resets = resets.into();
        let _ = self.table.put(&backend, &Suspect { resets, ..old });
    }

    pub fn remove(&mut self, backend: &Backend) {
        if self.wanted.remove(backend) {
            let _ = self.table.delete(backend);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty()
    }

    pub fn take_growth(&mut self) -> bool {
        std::mem::take(&mut self.has_grown)
    }

    /// Returns how many entries had to be repaired.
    pub fn audit(&self) -> Result<u64> {
        let mut found = BTreeSet::new();
        self.table.scan(&mut |key, _| _ = found.insert(key))?;
        for stray in found.difference(&self.wanted) {
            self.table.delete(stray)?;
        }
        for missing in self.wanted.difference(&found) {
            self.table.put_new(missing, &Suspect::zeroed())?;
        }
        Ok(found.symmetric_difference(&self.wanted).count() as u64)
    }
}
