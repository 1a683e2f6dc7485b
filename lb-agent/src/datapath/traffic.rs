//! What the programs have noted of each backend's traffic.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use bytemuck::Zeroable;
use lb_common::{Ticks, maps};

use super::{
    encode,
    maps::{
        Maps,
        table::{Map, SetDigest, Table},
    },
    suspects::Suspects,
};
use crate::{
    health::{Exchanges, Moment, Observer, Traffic},
    model::{Backend, Protocol},
};

/// `lb_traffic`. The keys are ours; the values are the programs'.
pub struct TrafficNotes {
    table: Table<lb_common::Backend, lb_common::Traffic>,
    exchanges: Table<lb_common::Backend, lb_common::Exchanges>,
    pub(super) suspects: Suspects,
    wanted: BTreeSet<lb_common::Backend>,
    /// Those of `wanted` that are written at the next commit, so that no frontend waits for them.
    unwritten: Vec<lb_common::Backend>,
    /// Backends for which there is no room, here or in `lb_backends`. Probes alone judge them.
    waiting: BTreeSet<lb_common::Backend>,
}

impl TrafficNotes {
    pub(super) fn new(maps: &Maps) -> Result<Self> {
        Ok(Self {
            exchanges: maps.table(maps::EXCHANGES),
            suspects: Suspects::new(maps)?,
            table: maps.table(maps::TRAFFIC),
            wanted: BTreeSet::new(),
            unwritten: Vec::new(),
            waiting: BTreeSet::new(),
        })
    }

    pub fn watch(&mut self, backend: &Backend) {
        self.add(encode::backend(backend));
    }

    pub fn unwatch(&mut self, backend: &Backend) {
        let key = encode::backend(backend);
        self.remove(&key);
        self.waiting.remove(&key);
    }

    fn add(&mut self, key: lb_common::Backend) {
        if self.wanted.len() < self.table.capacity() && self.wanted.insert(key) {
            self.waiting.remove(&key);
            self.unwritten.push(key);
        } else if !self.wanted.contains(&key) {
            self.waiting.insert(key);
        }
    }

    fn remove(&mut self, key: &lb_common::Backend) {
        if self.wanted.remove(key) {
            let _ = self.table.delete(key);
        }
    }

    pub(super) fn commit(&mut self) {
        let unwritten = std::mem::take(&mut self.unwritten);
        for key in unwritten.iter().filter(|key| self.wanted.contains(key)) {
            // If this fails, the audit tries again.
            let _ = self.table.put_new(key, &Zeroable::zeroed());
        }
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Of a frontend's backends, only those that got a slot are to take up room here.
    pub(super) fn make_room<'a>(
        &mut self,
        backends: impl Iterator<Item = &'a Backend>,
        in_slots: &BTreeSet<lb_common::Backend>,
    ) {
        for key in backends
            .map(encode::backend)
            .filter(|key| !in_slots.contains(key))
        {
            self.remove(&key);
            self.waiting.insert(key);
        }
        in_slots.iter().for_each(|key| self.add(*key));
    }

    pub(super) fn audit(&self) -> Result<u64> {
        let mut digest = SetDigest::default();
        self.wanted.iter().for_each(|key| digest.add(key, &()));
        self.table.scan(&mut |key, _| digest.subtract(&key, &()))?;
        if digest.is_even() {
            return Ok(0);
        }
        let (mut present, mut strays) = (0, Vec::new());
        self.table.scan(&mut |key, _| {
            if self.wanted.contains(&key) {
                present += 1
            } else {
                strays.push(key)
            }
        })?;
        strays.iter().try_for_each(|key| self.table.delete(key))?;
        if present < self.wanted.len() {
            self.wanted
                .iter()
                .try_for_each(|key| self.table.put_new(key, &Zeroable::zeroed()))?;
        }
        Ok((strays.len() + self.wanted.len().saturating_sub(present)) as u64)
    }
}

impl Observer for TrafficNotes {
    fn traffic(&self, backend: &Backend, now: Moment) -> Traffic {
        let key = encode::backend(backend);
        let notes = self.table.get(&key).unwrap_or_else(Zeroable::zeroed);
        let exchanges = self.exchanges.get(&key).unwrap_or_else(Zeroable::zeroed);
        let heard_at = self
            .suspects
            .get(&key)
            .map_or(Ticks::NEVER, |suspect| suspect.heard_at);
        let ticks = encode::now();
        let moment = |at: Ticks| now - Duration::from_millis(ticks.millis_since(at));
        // A UDP backend has no other way to answer than to go on with its streams.
        let streamed_at = if backend.protocol == Protocol::Udp {
            heard_at
        } else {
            Ticks::NEVER
        };
        Traffic {
            heard_at: moment(heard_at),
            exchanges: Exchanges {
                asked: exchanges.asked,
                served: exchanges.served,
            },
            unanswered: exchanges.unanswered,
            witness: notes.witness,
            used_at: moment(notes.used_at),
            answered_at: moment(notes.answered_at).max(moment(streamed_at)),
            refused_at: moment(notes.refused_at),
            stalled_at: moment(notes.stalled_at),
            witnessed_at: moment(notes.witnessed_at),
            witnesses: notes.witnesses,
            vouched_at: moment(notes.vouched_at),
        }
    }
}
