//! What health carries across a restart.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Cause, Moment};
use crate::{
    model::{Backend, Name, NodeName},
    routing::{Eviction, Evictions, Verdicts},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedHealth {
    /// Backends that have answered before.
    pub(super) proven: BTreeSet<Backend>,
    pub(super) evicted: Vec<SavedEviction>,
    /// Nodes that have answered before, and whether each is silent now.
    pub(super) nodes: BTreeMap<NodeName, bool>,
    /// Services, each with an address that fails its application probe.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) failed_checks: BTreeSet<(Name, IpAddr)>,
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

impl SavedHealth {
    /// The evidence for these evictions is lost, so they expire unless it is found again.
    pub fn amend(&mut self, verdicts: &Verdicts, readmit_after: Duration) {
        let Verdicts { serving, evicted } = verdicts;
        self.evicted
            .retain(|saved| !serving.contains(&saved.backend) && !evicted.contains(&saved.backend));
        self.evicted
            .extend(evicted.iter().map(|&backend| SavedEviction {
                backend,
                cause: Cause::Unreachable,
                confirmed: false,
                readmit_in_seconds: readmit_after.as_secs() as u32 + 1,
            }));
        self.evicted.sort_by_key(|saved| saved.backend);
    }

    /// Why the backend is evicted, if it is.
    pub fn cause_of(&self, backend: &Backend) -> Option<Cause> {
        self.saved_eviction(backend).map(|saved| saved.cause)
    }

    pub(super) fn saved_eviction(&self, backend: &Backend) -> Option<&SavedEviction> {
        Some(
            &self.evicted[self
                .evicted
                .binary_search_by_key(backend, |saved| saved.backend)
                .ok()?],
        )
    }
}

impl Evictions for SavedHealth {
    fn check_eviction(&self, service: &Name, address: IpAddr) -> Option<Eviction> {
        let has_failed = self.failed_checks.contains(&(service.clone(), address));
        has_failed.then(|| Cause::TimedOut.eviction(Moment::LONG_AGO))
    }

    fn eviction(&self, backend: &Backend) -> Option<Eviction> {
        Some(
            self.saved_eviction(backend)?
                .cause
                .eviction(Moment::LONG_AGO),
        )
    }
}
