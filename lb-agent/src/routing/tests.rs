//! What health does to routing. The Service rules themselves are checked through `lb-agent plan`,
//! and against kube-proxy in the lab.

use std::collections::BTreeMap;

use super::*;
use crate::model::{fixtures::*, *};

impl Evictions for BTreeMap<Backend, Eviction> {
    fn eviction(&self, backend: &Backend) -> Option<Eviction> {
        self.get(backend).copied()
    }
}

/// Pod `n` is at 10.0.0.n. Pod 1 is on this node, the others elsewhere.
fn pods(count: u8) -> Vec<Endpoint> {
    (1..=count)
        .map(|n| {
            endpoint(
                &format!("10.0.0.{n}"),
                if n == 1 { "here" } else { "there" },
            )
        })
        .collect()
}

fn certain(n: u8) -> (Backend, Eviction) {
    (tcp(&format!("10.0.0.{n}"), 8080), Eviction::Certain)
}

fn doubtful(n: u8, rank: u64) -> (Backend, Eviction) {
    (certain(n).0, Eviction::Doubtful { rank })
}

fn routes(
    service: &Service,
    endpoints: Vec<Endpoint>,
    evicted: &[(Backend, Eviction)],
) -> service::Routes {
    let node = Node {
        zone: Some("a".into()),
        ..Node::named("here")
    };
    route(
        service,
        &[slice("web", endpoints)],
        &node,
        &BTreeMap::from_iter(evicted.iter().copied()),
    )
}

/// The pods that serve the first frontend, and whether it fails open.
fn serving(
    service: &Service,
    endpoints: Vec<Endpoint>,
    evicted: &[(Backend, Eviction)],
) -> (Vec<u8>, bool) {
    let pool = routes(service, endpoints, evicted).frontends.remove(0).pool;
    let number = |backend: &Backend| lb_common::Address::from(backend.address).octets[15];
    (pool.backends.iter().map(number).collect(), pool.fail_open)
}

fn web() -> Service {
    service("web", "10.96.0.1")
}

#[test]
fn certain_evictions_have_no_cap_short_of_all() {
    assert_eq!(
        serving(&web(), pods(4), &[certain(1), certain(2), certain(4)]),
        (vec![3], false)
    );
    assert_eq!(
        serving(&web(), pods(2), &[certain(1), certain(2)]),
        (vec![1, 2], true)
    );
}

#[test]
fn time_outs_evict_at_most_half_and_the_oldest_first() {
    let all = [
        doubtful(1, 40),
        doubtful(2, 10),
        doubtful(3, 30),
        doubtful(4, 20),
    ];
    assert_eq!(serving(&web(), pods(4), &all), (vec![1, 3], false));
    assert_eq!(serving(&web(), pods(1), &all), (vec![1], false));
}

#[test]
fn a_slow_backend_is_kept_rather_than_failing_open_onto_a_dead_one() {
    assert_eq!(
        serving(&web(), pods(2), &[certain(1), doubtful(2, 0)]),
        (vec![2], false)
    );
}

#[test]
fn a_resting_backend_serves_only_when_no_other_answers() {
    let resting = (certain(1).0, Eviction::Resting);
    assert_eq!(serving(&web(), pods(2), &[resting]), (vec![2], false));
    for other in [certain(2), doubtful(2, 0)] {
        assert_eq!(
            serving(&web(), pods(2), &[resting, other]),
            (vec![1], false)
        );
    }
}

#[test]
fn affinities_stay_with_a_backend_until_it_is_gone() {
    let sticky = Service {
        affinity_seconds: Some(60),
        ..web()
    };
    let suspended = |service, eviction| {
        routes(service, pods(2), &[(certain(1).0, eviction)])
            .frontends
            .remove(0)
            .pool
            .suspended
    };
    assert_eq!(suspended(&sticky, Eviction::Certain), [certain(1).0]);
    assert_eq!(suspended(&sticky, Eviction::Gone), []);
    assert_eq!(suspended(&web(), Eviction::Certain), []);
}

#[test]
fn hints_in_another_slice_do_not_stop_an_edited_one_from_being_routed_alone() {
    let [mut hinted, old, new]: [Endpoint; 3] = pods(3).try_into().unwrap();
    hinted.hints = Some(Box::new(Hints {
        nodes: ["here".into()].into(),
        ..Hints::default()
    }));
    let named = |slice_name, endpoint| Slice {
        name: name(slice_name),
        ..slice("web", [endpoint])
    };
    let mut edits = edits::Edits::default();
    edits.note(named("edited", old));
    let slices = [named("edited", new), named("other", hinted)];
    assert!(edits.separate(&web(), &slices, None).is_some());
}

#[test]
fn eviction_widens_a_preference_one_step_at_a_time() {
    let mut endpoints = pods(3);
    for (endpoint, zone) in endpoints.iter_mut().zip(["a", "a", "b"]) {
        let node = endpoint.node.as_deref().unwrap();
        endpoint.hints = Some(Box::new(Hints {
            nodes: [node.into()].into(),
            zones: [zone.into()].into(),
        }));
    }
    let with = |evicted: &[_]| serving(&web(), endpoints.clone(), evicted);
    assert_eq!(with(&[]), (vec![1], false));
    assert_eq!(with(&[doubtful(1, 0)]), (vec![2], false));
    assert_eq!(with(&[certain(1), certain(2)]), (vec![3], false));
    assert_eq!(with(&[certain(1), certain(2), certain(3)]), (vec![1], true));
}

#[test]
fn eviction_never_crosses_a_local_policy() {
    assert_eq!(
        serving(
            &Service {
                internal_local: true,
                ..web()
            },
            pods(3),
            &[certain(1)]
        ),
        (vec![1], true)
    );
}

#[test]
fn eviction_never_brings_in_a_terminating_endpoint() {
    let mut endpoints = pods(2);
    (endpoints[1].ready, endpoints[1].terminating) = (false, true);
    assert_eq!(serving(&web(), endpoints, &[certain(1)]), (vec![1], true));
}

#[test]
fn a_service_can_opt_out() {
    let service = Service {
        health_off: true,
        ..web()
    };
    assert_eq!(
        serving(&service, pods(2), &[certain(1)]),
        (vec![1, 2], false)
    );
    assert!(!routes(&service, pods(2), &[]).frontends[0].retry);
}

#[test]
fn the_health_check_port_counts_no_evicted_endpoint() {
    let service = Service {
        health_check_node_port: Some(30_100),
        external_local: true,
        ..web()
    };
    let count = |evicted: &[_]| {
        routes(&service, pods(2), evicted)
            .health_check
            .unwrap()
            .local_endpoints
    };
    assert_eq!(count(&[]), [Some(1), None]);
    assert_eq!(count(&[certain(1)]), [Some(0), None]);
}

fn drain(router: &mut Router, cluster: &Cluster) -> Vec<(Name, Vec<Update>)> {
    std::iter::from_fn(|| router.poll(cluster, &Node::named("here"), &NoEvictions)).collect()
}

#[test]
fn a_change_routes_only_its_own_service() {
    let (mut cluster, mut router) = (Cluster::default(), Router::default());
    let services: Vec<_> = (0..100)
        .map(|n| service(&format!("s{n}"), &format!("10.96.0.{n}")))
        .collect();
    let listing = |slices| {
        Change::Listed(Listing {
            services: services.clone(),
            slices,
        })
    };
    cluster.apply(listing(vec![]), &mut |name, former| {
        router.on_change(name, former)
    });
    assert_eq!(drain(&mut router, &cluster).len(), 100);

    cluster.apply(listing(vec![slice("s7", pods(2))]), &mut |name, former| {
        router.on_change(name, former)
    });
    let routed: Vec<_> = drain(&mut router, &cluster)
        .into_iter()
        .map(|(name, _)| name)
        .collect();
    assert_eq!(routed, [name("s7")]);
}

#[test]
fn an_edit_routes_only_its_own_slice() {
    let (mut cluster, mut router) = (Cluster::default(), Router::default());
    let mut apply = |change| {
        cluster.apply(change, &mut |name, former| router.on_change(name, former));
        drain(&mut router, &cluster).remove(0).1
    };
    let holding = |text, pod: usize| {
        let slice = Slice {
            name: name(text),
            ..slice("web", [pods(3).remove(pod - 1)])
        };
        Change::Slice(name(text), Some(slice))
    };
    apply(Change::Service(name("web"), Some(web())));
    apply(holding("first", 1));
    apply(holding("second", 2));

    let updates = apply(holding("second", 3));

    let [_, Update::Program(frontend, Replaces::Only(former)), _] = &updates[..] else {
        panic!("{updates:?}");
    };
    assert_eq!(former.backends, [certain(2).0]);
    assert_eq!(frontend.pool.backends, [certain(3).0]);
}

#[test]
fn a_backend_that_moves_from_a_deleted_service_is_not_forgotten_on_the_way() {
    let (mut cluster, mut router) = (Cluster::default(), Router::default());
    let mut list = |services, slices| {
        let listing = Change::Listed(Listing { services, slices });
        cluster.apply(listing, &mut |name, former| router.on_change(name, former));
        drain(&mut router, &cluster)
    };
    let slices = vec![slice("old", pods(2)), slice("web", pods(1))];
    list(vec![service("old", "10.96.0.2"), web()], slices);

    let routed = list(vec![web()], vec![slice("web", pods(2))]);

    let mut updates = routed.iter().flat_map(|(_, updates)| updates);
    assert!(
        !updates.any(|update| matches!(update, Update::Forget(_))),
        "{routed:?}"
    );
}

#[test]
fn a_service_takes_over_an_adopted_frontend_without_a_gap() {
    let (mut cluster, mut router) = (Cluster::default(), Router::default());
    let frontend = Frontend {
        kind: FrontendKind::Adopted,
        ..routes(&web(), pods(2), &[]).frontends.remove(0)
    };
    router.adopt(name("a-name-that-sorts-first"), vec![frontend]);
    drain(&mut router, &cluster);

    cluster.apply(
        Change::Listed(Listing {
            services: vec![web()],
            slices: vec![slice("web", pods(1))],
        }),
        &mut |name, former| router.on_change(name, former),
    );
    router.release_adopted();

    let updates: Vec<_> = drain(&mut router, &cluster)
        .into_iter()
        .flat_map(|(_, updates)| updates)
        .collect();
    assert!(
        !updates
            .iter()
            .any(|update| matches!(update, Update::Withdraw(_) | Update::Conflict(_))),
        "{updates:?}"
    );
    let forgotten: Vec<_> = updates
        .iter()
        .filter_map(|update| {
            if let Update::Forget(backend) = update {
                Some(*backend)
            } else {
                None
            }
        })
        .collect();
    assert_eq!(forgotten, [certain(2).0]);
}

#[test]
fn a_cluster_ip_that_is_left_to_the_node_is_not_anothers_to_take() {
    let (mut cluster, mut router) = (Cluster::default(), Router::default());
    let address = web().cluster_ips[0];
    let thief = Service {
        external_ips: [address].into_iter().collect(),
        ..service("thief", "10.96.0.2")
    };
    let listing = Listing {
        services: vec![web(), thief],
        slices: vec![slice("web", pods(1)), slice("thief", pods(2))],
    };
    cluster.apply(Change::Listed(listing), &mut |name, former| {
        router.on_change(name, former)
    });
    drain(&mut router, &cluster);

    router.set_local_addresses(&[address].into(), &cluster);

    let updates = drain(&mut router, &cluster);
    let last = (updates.iter().flat_map(|(_, updates)| updates)).rfind(|update| match update {
        Update::Program(frontend, _) => frontend.address.address == address,
        Update::Withdraw(frontend) => frontend.address == address,
        _ => false,
    });
    assert!(matches!(last, Some(Update::Withdraw(_))), "{updates:?}");
}
