//! Subtracting health's verdicts from what the apiserver allows.

use std::net::IpAddr;

use crate::model::{Backend, Name, Pool, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// It is dead, or its UDP port is closed. Its sessions move too.
    Gone,
    /// It refuses, or nothing at all is heard of it.
    Certain,
    /// It lives but does not serve, which may be overload: evicting more would add to that. The
    /// lowest `rank` goes first.
    Doubtful { rank: u64 },
    /// It answers again, and stays out only to show that it will go on doing so.
    Resting,
}

pub trait Evictions {
    fn eviction(&self, backend: &Backend) -> Option<Eviction>;

    /// What follows from the Service's own application probe.
    fn check_eviction(&self, _service: &Name, _address: IpAddr) -> Option<Eviction> {
        None
    }
}

pub struct NoEvictions;

impl Evictions for NoEvictions {
    fn eviction(&self, _: &Backend) -> Option<Eviction> {
        None
    }
}

/// The verdicts as they bear on one Service, with those of its own application probe.
pub struct OfService<'a>(pub Option<&'a Service>, pub &'a dyn Evictions);

impl Evictions for OfService<'_> {
    fn eviction(&self, backend: &Backend) -> Option<Eviction> {
        let Self(service, health) = *self;
        let by_check = service
            .filter(|service| service.check.is_some())
            .and_then(|service| health.check_eviction(&service.name, backend.address));
        match health.eviction(backend) {
            _ if service.is_some_and(|service| service.health_off) => None,
            own @ Some(Eviction::Gone | Eviction::Certain) => own,
            own => by_check.or(own),
        }
    }
}

/// Whether a load balancer may count on a backend. A 503 for overload would move that elsewhere.
pub fn may_serve(eviction: Option<Eviction>) -> bool {
    !matches!(eviction, Some(Eviction::Gone | Eviction::Certain))
}

/// The pool for the sorted backends `all`: the narrowest preferred subset that has a backend left.
/// Those of the sorted `serving` that are neither in it nor evicted are draining.
pub fn pool(
    all: Vec<Backend>,
    preferred: &[Vec<Backend>],
    serving: impl Iterator<Item = Backend>,
    health: &dyn Evictions,
) -> Pool {
    let mut verdicts: Vec<_> = all
        .iter()
        .filter_map(|backend| Some((*backend, health.eviction(backend)?)))
        .collect();
    if verdicts.len() == all.len() {
        // New flows are never confined to backends that do not answer while one does.
        verdicts.retain(|(_, eviction)| *eviction != Eviction::Resting);
    }
    let answers = |backend: &Backend| {
        verdicts
            .binary_search_by_key(backend, |(backend, _)| *backend)
            .is_err()
    };
    let evicted = evicted(all.len(), &verdicts);
    let tiers = || preferred.iter().chain([&all]);
    let survivors = |tier: &Vec<Backend>| {
        Vec::from_iter(
            tier.iter()
                .filter(|backend| evicted.binary_search(backend).is_err())
                .copied(),
        )
    };
    let left = tiers()
        .enumerate()
        .find(|(_, tier)| tier.iter().any(answers))
        .map(|(rank, tier)| {
            // The cap keeps none of a narrower subset in which nothing answers.
            let is_passed_over = |backend: &Backend| {
                preferred[..rank]
                    .iter()
                    .any(|tier| tier.binary_search(backend).is_ok())
            };
            Vec::from_iter(
                survivors(tier)
                    .into_iter()
                    .filter(|backend| !is_passed_over(backend)),
            )
        });
    let left = left.or_else(|| tiers().map(survivors).find(|backends| !backends.is_empty()));
    let fail_open = left.is_none() && !all.is_empty();
    // With nothing left our own view is the likelier fault, so do what kube-proxy would.
    let backends = left.or_else(|| tiers().next().cloned()).unwrap_or_default();

    let (mut draining, mut suspended) = (Vec::new(), Vec::new());
    for backend in serving
        .chain(verdicts.iter().map(|(backend, _)| *backend))
        .filter(|backend| backends.binary_search(backend).is_err())
    {
        match health.eviction(&backend) {
            None => draining.push(backend),
            Some(Eviction::Gone) => {}
            Some(_) => suspended.push(backend),
        }
    }
    suspended.sort_unstable();
    suspended.dedup();
    Pool {
        backends,
        draining,
        suspended,
        fail_open,
        drop_when_empty: false,
    }
}

/// The backends to leave out, sorted. The doubtful ones take at most half of those that are left.
fn evicted(count: usize, verdicts: &[(Backend, Eviction)]) -> Vec<Backend> {
    let (mut evicted, mut doubtful) = (Vec::new(), Vec::new());
    for &(backend, eviction) in verdicts {
        match eviction {
            Eviction::Doubtful { rank } => doubtful.push((rank, backend)),
            _ => evicted.push(backend),
        }
    }
    doubtful.sort_unstable();
    doubtful.truncate((count - evicted.len()) / 2);
    evicted.extend(doubtful.into_iter().map(|(_, backend)| backend));
    evicted.sort_unstable();
    evicted
}
