//! A small map, and what it should hold.

use std::collections::BTreeMap;

use bytemuck::Pod;

use crate::datapath::maps::table::{Map, Table, reconcile};

pub struct Mirror<K, V> {
    table: Table<K, V>,
    wanted: BTreeMap<K, V>,
}

impl<K: Pod + Ord, V: Pod + PartialEq> Mirror<K, V> {
    pub fn new(table: Table<K, V>) -> Self {
        Self {
            table,
            wanted: BTreeMap::new(),
        }
    }

    /// Returns whether anything has changed. A write that fails is left to the audit, which
    /// reports it.
    pub fn set(&mut self, wanted: BTreeMap<K, V>) -> bool {
        for (key, value) in wanted
            .iter()
            .filter(|(key, value)| self.wanted.get(key) != Some(value))
        {
            let _ = self.table.put(key, value);
        }
        for key in self.wanted.keys().filter(|key| !wanted.contains_key(key)) {
            let _ = self.table.delete(key);
        }
        std::mem::replace(&mut self.wanted, wanted) != self.wanted
    }

    pub fn audit(&self) -> std::io::Result<u64> {
        reconcile(&self.table, || {
            self.wanted.iter().map(|(key, value)| (*key, *value))
        })
    }
}
