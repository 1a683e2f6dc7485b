//! What health carries across a restart.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Cause, Moment};
use crate::{
    model::{Backend, NodeName},
    routing::{Eviction, Evictions},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// Backends that have answered before.
    pub(super) proven: BTreeSet<Backend>,
    pub(super) evicted: Vec<SavedEviction>,
    /// Nodes that have answered before, and whether each is silent now.
    pub(super) nodes: BTreeMap<NodeName, bool>,
}

/// Sorted by backend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedEviction {
    pub backend: Backend,
    pub cause: Cause,
    pub confirmed: bool,
    /// Zero if only probes can bring it back.
    pub readmit_in_seconds: u32,
}

impl Memory {
    pub(super) fn saved_eviction(&self, backend: &Backend) -> Option<&SavedEviction> {
        Some(
            &self.evicted[self
                .evicted
                .binary_search_by_key(backend, |saved| saved.backend)
                .ok()?],
        )
    }
}

impl Evictions for Memory {
    fn eviction(&self, backend: &Backend) -> Option<Eviction> {
        Some(
            self.saved_eviction(backend)?
                .cause
                .eviction(Moment::LONG_AGO),
        )
    }
}
