//! Routing frontends that were found in the maps, and are newer than what is known of their Service.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    eviction::{self, Evictions, NoEvictions, OfService},
    service::{HealthCheck, Routes, check_targets, endpoints_of},
};
use crate::model::{Backend, Endpoint, Frontend, Placement, Pool, Service, Slice};

/// The frontends keep their backends, less those that are evicted. The older `service` and `slices`
/// tell what the maps do not hold: the health-check port, and where each backend runs.
pub fn route(
    frontends: &[Frontend],
    service: Option<&Service>,
    slices: &[Slice],
    health: &dyn Evictions,
) -> Routes {
    let of_service = OfService(service, health);
    let health: &dyn Evictions = if is_judged(frontends) {
        &of_service
    } else {
        &NoEvictions
    };
    let known: BTreeMap<_, _> = service
        .into_iter()
        .flat_map(|service| endpoints_of(service, slices))
        .collect();
    let subtract = |pool: &Pool| {
        // A suspended one returns unless it is still evicted.
        let listed: BTreeSet<_> = pool
            .backends
            .iter()
            .chain(&pool.suspended)
            .copied()
            .collect();
        Pool {
            drop_when_empty: pool.drop_when_empty,
            ..eviction::pool(
                listed.into_iter().collect(),
                &[],
                pool.draining.iter().copied(),
                health,
            )
        }
    };
    let pools = frontends.iter().flat_map(Frontend::pools);
    let all: BTreeSet<_> = pools
        .flat_map(|pool| {
            pool.backends
                .iter()
                .chain(&pool.draining)
                .chain(&pool.suspended)
        })
        .collect();
    let place = |backend: &Backend| match known.get(backend) {
        Some(endpoint) => Placement::of(endpoint),
        // This is the case in which probes prove least.
        None => Placement {
            node: None,
            is_pod: true,
        },
    };
    let backends: Vec<_> = all
        .into_iter()
        .map(|backend| (*backend, place(backend)))
        .collect();
    Routes {
        frontends: (frontends.iter())
            .map(|frontend| {
                Frontend {
                    pool: subtract(&frontend.pool),
                    inside: frontend.inside.as_ref().map(subtract),
                    own: frontend.own.as_deref().map(subtract).map(Box::new),
                    ..frontend.clone()
                }
                .without_needless_members()
            })
            .collect(),
        check_targets: service.map_or(Vec::new(), |service| {
            check_targets(service, slices, &backends)
        }),
        backends,
        health_check: service.and_then(|service| health_check(service, frontends, &known, health)),
        ceded: Vec::new(),
    }
}

pub fn is_judged(frontends: &[Frontend]) -> bool {
    frontends.iter().any(|frontend| frontend.retry)
}

/// A frontend has a pool for inside only under an external `Local` policy, and then its other pool
/// holds the local endpoints.
fn health_check(
    service: &Service,
    frontends: &[Frontend],
    known: &BTreeMap<Backend, &Endpoint>,
    health: &dyn Evictions,
) -> Option<HealthCheck> {
    let port = service.health_check_node_port?;
    let count = |v6: bool| {
        let is_local = |frontend: &&Frontend| {
            frontend.inside.is_some() && frontend.address.address.is_ipv6() == v6
        };
        let mut local = frontends.iter().filter(is_local).peekable();
        local.peek()?;
        let backends = local.flat_map(|frontend| &frontend.pool.backends);
        let ready = backends.filter(|backend| {
            eviction::may_serve(health.eviction(backend))
                && known
                    .get(backend)
                    .is_none_or(|endpoint| !endpoint.terminating)
        });
        Some(
            ready
                .map(|backend| backend.address)
                .collect::<BTreeSet<_>>()
                .len(),
        )
    };
    let local_endpoints = [count(false), count(true)];
    (local_endpoints != [None; 2]).then_some(HealthCheck {
        port,
        local_endpoints,
        load_balancer_ips: service.load_balancer_ips.to_vec(),
    })
}
