//! Subtracting health's verdicts from what the apiserver allows.

use crate::model::{Backend, Pool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// It refuses, or its node is dead.
    Certain,
    /// It timed out on a node that answers, which may be overload: evicting more would add to
    /// that. The lowest `rank` goes first.
    Doubtful { rank: u64 },
}

pub trait Evictions {
    fn eviction(&self, backend: &Backend) -> Option<Eviction>;
}

pub struct NoEvictions;

impl Evictions for NoEvictions {
    fn eviction(&self, _: &Backend) -> Option<Eviction> {
        None
    }
}

/// The pool for the sorted backends `all`: the narrowest preferred subset that has a backend left.
/// Those of the sorted `serving` that are neither in it nor evicted are draining.
pub fn pool(
    all: Vec<Backend>,
    preferred: &[Vec<Backend>],
    serving: impl Iterator<Item = Backend>,
    health: &dyn Evictions,
) -> Pool {
    let evicted = evicted(&all, health);
    let tiers = || preferred.iter().chain([&all]);
    let survivors = |tier: &Vec<Backend>| {
        tier.iter()
            .filter(|backend| evicted.binary_search(backend).is_err())
            .copied()
            .collect::<Vec<_>>()
    };
    let left = tiers().map(survivors).find(|backends| !backends.is_empty());
    let fail_open = left.is_none() && !all.is_empty();
    // With nothing left our own view is the likelier fault, so do what kube-proxy would.
    let backends = left.or_else(|| tiers().next().cloned()).unwrap_or_default();
    let draining = serving
        .filter(|backend| {
            backends.binary_search(backend).is_err() && health.eviction(backend).is_none()
        })
        .collect();
    Pool {
        backends,
        draining,
        fail_open,
        drop_when_empty: false,
    }
}

/// The backends to leave out, sorted: the certain ones, and at most half of the others.
fn evicted(all: &[Backend], health: &dyn Evictions) -> Vec<Backend> {
    let (mut evicted, mut doubtful) = (Vec::new(), Vec::new());
    for backend in all {
        match health.eviction(backend) {
            Some(Eviction::Certain) => evicted.push(*backend),
            Some(Eviction::Doubtful { rank }) => doubtful.push((rank, *backend)),
            None => {}
        }
    }
    doubtful.sort_unstable();
    doubtful.truncate((all.len() - evicted.len()) / 2);
    evicted.extend(doubtful.into_iter().map(|(_, backend)| backend));
    evicted.sort_unstable();
    evicted
}
