//! Routing backwards: the verdicts that turned the same Services into other frontends.

use std::collections::{BTreeMap, BTreeSet};

use super::{Eviction, Evictions, route};
use crate::model::{Backend, Cluster, Frontend, Name, Node, SocketAddress};

/// Amendments to the saved evictions. Being evicted outweighs serving.
#[derive(Debug, Default, PartialEq)]
pub struct Verdicts {
    pub serving: BTreeSet<Backend>,
    pub evicted: BTreeSet<Backend>,
}

/// What must have happened since `saved` for routing to have come to the frontends `held`.
pub fn recover_verdicts(
    cluster: &Cluster,
    node: &Node,
    saved: &dyn Evictions,
    held: &BTreeMap<SocketAddress, Frontend>,
) -> Verdicts {
    // These first: a preferred backend that returns displaces others, which are not evicted.
    let mut verdicts = Verdicts {
        serving: compare(cluster, node, saved, held).serving,
        evicted: BTreeSet::new(),
    };
    // Each round may widen a preference, and so show more.
    loop {
        let missing = compare(cluster, node, &Amended(saved, &verdicts), held).evicted;
        if missing.is_subset(&verdicts.evicted) {
            return verdicts;
        }
        verdicts.evicted.extend(missing);
    }
}

/// Of the pools that differ, what they hold and what they lack.
fn compare(
    cluster: &Cluster,
    node: &Node,
    health: &dyn Evictions,
    held: &BTreeMap<SocketAddress, Frontend>,
) -> Verdicts {
    let mut verdicts = Verdicts::default();
    for service in cluster.services().filter(|service| !service.health_off) {
        let routes = route(service, cluster.slices(&service.name), node, health);
        let own: BTreeSet<_> = routes.backends.iter().map(|(backend, _)| backend).collect();
        for wanted in &routes.frontends {
            let held = held
                .get(&wanted.address)
                .into_iter()
                .flat_map(Frontend::pools);
            for (held, wanted) in held.zip(wanted.pools()) {
                let (held, wanted) = (&held.backends, &wanted.backends);
                // Health never empties a pool, and another Service may have won the address.
                if held != wanted
                    && !held.is_empty()
                    && held.iter().all(|backend| own.contains(backend))
                {
                    verdicts.serving.extend(held);
                    let is_missing = |backend: &&Backend| held.binary_search(backend).is_err();
                    verdicts.evicted.extend(wanted.iter().filter(is_missing));
                }
            }
        }
    }
    verdicts
}

struct Amended<'a>(&'a dyn Evictions, &'a Verdicts);

impl Evictions for Amended<'_> {
    fn eviction(&self, backend: &Backend) -> Option<Eviction> {
        let Self(saved, verdicts) = self;
        if verdicts.evicted.contains(backend) {
            return Some(Eviction::Certain);
        }
        saved
            .eviction(backend)
            .filter(|_| !verdicts.serving.contains(backend))
    }

    fn check_eviction(&self, service: &Name, address: std::net::IpAddr) -> Option<Eviction> {
        self.0.check_eviction(service, address)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*};

    use super::*;
    use crate::model::{Change, Hints, Listing, fixtures::*};

    /// Pods 1 to 6, of which this node prefers the first, and then the first three if `hinted`.
    fn cluster(hinted: bool) -> Cluster {
        let endpoints = (1..=6).map(|n| {
            let node = if n == 1 { "here" } else { "there" };
            let mut endpoint = endpoint(&format!("10.0.0.{n}"), node);
            endpoint.hints = hinted.then(|| {
                Box::new(Hints {
                    nodes: [node.into()].into(),
                    zones: [if n <= 3 { "a" } else { "b" }.into()].into(),
                })
            });
            endpoint
        });
        let listing = Listing {
            services: vec![service("web", "10.96.0.1")],
            slices: vec![slice("web", endpoints)],
        };
        let mut cluster = Cluster::default();
        cluster.apply(Change::Listed(listing), &mut |_, _| {});
        cluster
    }

    fn evictions() -> impl Strategy<Value = BTreeMap<Backend, Eviction>> {
        let backend = (1..=6).prop_map(|n| tcp(&format!("10.0.0.{n}"), 8080));
        let doubtful = (0..9u64).prop_map(|rank| Eviction::Doubtful { rank });
        btree_map(
            backend,
            prop_oneof![Just(Eviction::Certain), doubtful],
            0..=6,
        )
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn what_is_recovered_keeps_the_backends_and_blames_none_that_was_not_evicted(
            hinted: bool,
            saved in evictions(),
            lost in evictions(),
        ) {
            let cluster = cluster(hinted);
            let node = Node { zone: Some("a".into()), ..Node::named("here") };
            let frontend = |health: &dyn Evictions| {
                let web = cluster.service(&name("web")).unwrap();
                route(web, cluster.slices(&web.name), &node, health).frontends.remove(0)
            };
            let held = frontend(&lost);

            let verdicts = recover_verdicts(&cluster, &node, &saved, &[(held.address, held.clone())].into());
            prop_assert_eq!(frontend(&Amended(&saved, &verdicts)).pool.backends, held.pool.backends);
            prop_assert!(verdicts.evicted.iter().all(|backend| lost.contains_key(backend)));
        }
    }
}
