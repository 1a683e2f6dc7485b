//! Properties of the whole way from changes to map writes, over maps in memory.

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

use proptest::{collection::vec, option, prelude::*};

use super::{
    fake::{Contents, Kernel},
    *,
};
use crate::{
    model::{
        Change, Cluster, Endpoint, Hints, Node, Protocol, Service, ServicePort, Slice, SlicePort,
        fixtures::*,
    },
    routing::{Eviction, NoEvictions, Router, Update},
};

struct Proxy {
    kernel: Kernel,
    maps: ServiceMaps,
    cluster: Cluster,
    router: Router,
    evicted: BTreeMap<model::Backend, Eviction>,
    tracked: BTreeSet<model::Backend>,
    overflows: Vec<(model::Name, Overflow)>,
}

impl Proxy {
    fn new(capacity: usize) -> Self {
        let kernel = Kernel::new(capacity);
        Self {
            maps: kernel.adopt(),
            kernel,
            cluster: Cluster::default(),
            router: Router::default(),
            evicted: BTreeMap::new(),
            tracked: BTreeSet::new(),
            overflows: Vec::new(),
        }
    }

    /// A fresh start on the same objects.
    fn afresh(&self) -> Self {
        let mut fresh = Self::new(ROOMY);
        fresh.evicted = self.evicted.clone();
        let (services, slices) = (
            self.cluster
                .services()
                .map(|service| (**service).clone())
                .collect(),
            self.cluster.all_slices().cloned().collect(),
        );
        fresh.apply(Change::Listed(model::Listing { services, slices }));
        fresh
    }

    fn apply(&mut self, change: Change) {
        self.cluster.apply(change, &mut |service, former| {
            self.router.on_change(service, former)
        });
        self.route();
    }

    fn route(&mut self) {
        while let Some((service, updates)) =
            self.router
                .poll(&self.cluster, &Node::named("n0"), &self.evicted)
        {
            for update in updates {
                match update {
                    Update::Program(frontend, replaces) => self.overflows.extend(
                        self.maps
                            .program(&frontend, &replaces)
                            .1
                            .map(|overflow| (service.clone(), overflow)),
                    ),
                    Update::Withdraw(address) => self.maps.withdraw(&address),
                    Update::Track { backend, .. } => _ = self.tracked.insert(backend),
                    Update::Forget(backend) => assert!(self.tracked.remove(&backend)),
                    _ => {}
                }
            }
        }
    }
}

const ROOMY: usize = 10_000;

fn protocol() -> impl Strategy<Value = Protocol> {
    prop_oneof![Just(Protocol::Tcp), Just(Protocol::Udp)]
}

prop_compose! {
    /// Few addresses and ports, so that Services often clash.
    fn any_service(n: u8)(
        protocol in protocol(),
        node_port in option::of(30_000..30_002u16),
        external in vec(0..5u8, 0..2),
        balancer in vec(3..6u8, 0..2),
        ranges in vec(0..4u8, 0..3),
        [internal_local, external_local, dual, affinity] in any::<[bool; 4]>(),
        created in 0..3u64,
    ) -> Service {
        let address = |n| ip(&format!("10.96.0.{n}"));
        Service {
            created,
            cluster_ips: [address(n)].into_iter().chain(dual.then(|| ip(&format!("fd00::{n}")))).collect(),
            ports: [ServicePort { name: "".into(), protocol, port: 80, node_port }].into(),
            external_ips: external.into_iter().map(address).collect(),
            load_balancer_ips: balancer.into_iter().map(address).collect(),
            source_ranges: ranges.into_iter().map(|n| format!("192.168.{n}.0/24").parse().unwrap()).collect(),
            internal_local,
            external_local,
            affinity_seconds: affinity.then_some(60),
            ..service(&format!("s{n}"), "10.96.0.1")
        }
    }
}

prop_compose! {
    fn any_slice(n: u8)(owner in 0..4u8, v6 in prop::bool::weighted(0.2), pods in vec((1..12u8, prop::bool::weighted(0.8), any::<bool>()), 0..8)) -> Slice {
        let endpoints = pods.into_iter().map(|(pod, ready, terminating)| {
            let address = if v6 { format!("fd01::{pod}") } else { format!("10.0.0.{pod}") };
            Endpoint { ready, terminating, ..endpoint(&address, &format!("n{}", pod % 3)) }
        });
        let ports = [Protocol::Tcp, Protocol::Udp].map(|protocol| SlicePort { name: "".into(), protocol, port: 8080 });
        Slice { name: name(&format!("e{n}")), ports: ports.into(), ..slice(&format!("s{owner}"), endpoints) }
    }
}

fn changes() -> impl Strategy<Value = Vec<Change>> {
    let service = (0..4u8).prop_flat_map(|n| {
        option::weighted(0.8, any_service(n))
            .prop_map(move |service| Change::Service(name(&format!("s{n}")), service))
    });
    let slice = (0..6u8).prop_flat_map(|n| {
        option::weighted(0.8, any_slice(n))
            .prop_map(move |slice| Change::Slice(name(&format!("e{n}")), slice))
    });
    vec(prop_oneof![service, slice], 1..30)
}

prop_compose! {
    /// Slice `n` of the Service `s0`. It is mostly one that can be routed apart from the others.
    fn part(n: u8)(
        pods in vec((0..6u8, prop::bool::weighted(0.03), prop::bool::weighted(0.7)), 1..4),
        has_hints in prop::bool::weighted(0.15),
    ) -> Change {
        let endpoints = pods.into_iter().map(|(pod, is_shared, ready)| {
            let node = format!("n{}", pod % 3);
            let hints = Hints { nodes: [node.as_str().into()].into(), ..Hints::default() };
            let address = if is_shared { "10.0.9.0".into() } else { format!("10.0.{n}.{pod}") };
            let hints = has_hints.then(|| hints.into());
            Endpoint { ready, terminating: !ready, hints, ..endpoint(&address, &node) }
        });
        let ports = [Protocol::Tcp, Protocol::Udp].map(|protocol| SlicePort { name: "".into(), protocol, port: 8080 });
        let name = name(&format!("e{n}"));
        Change::Slice(name.clone(), Some(Slice { name, ports: ports.into(), ..slice("s0", endpoints) }))
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn edits_of_slices_leave_the_maps_of_a_fresh_start(
        service in any_service(0),
        is_large in prop::bool::weighted(0.2),
        edits in vec(vec((0..2u8).prop_flat_map(part), 1..3).prop_map(Change::Together), 1..20),
        slow_pods in option::weighted(0.3, vec((0..2u8, 0..6u8), 1..8)),
    ) {
        let mut proxy = Proxy::new(ROOMY);
        proxy.evicted.extend(slow_pods.into_iter().flatten().map(|(n, pod)| {
            (tcp(&format!("10.0.{n}.{pod}"), 8080), Eviction::Doubtful { rank: 0 })
        }));
        proxy.apply(Change::Service(name("s0"), Some(service)));
        if is_large {
            let pods = (0..100).map(|pod| endpoint(&format!("10.0.5.{pod}"), "n1"));
            proxy.apply(Change::Slice(name("s0"), Some(slice("s0", pods))));
        }
        for edit in edits {
            proxy.apply(edit);
            let fresh = proxy.afresh();
            prop_assert_eq!(proxy.kernel.contents(), fresh.kernel.contents());
            prop_assert_eq!(&proxy.tracked, &fresh.tracked);
            prop_assert!(proxy.router.backends().eq(fresh.router.backends()));
        }
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_sequence_of_changes_leaves_the_maps_of_a_fresh_start(changes in changes()) {
        let mut proxy = Proxy::new(ROOMY);
        for change in changes {
            proxy.apply(change);
            let fresh = proxy.afresh();
            prop_assert_eq!(proxy.kernel.contents(), fresh.kernel.contents());
            prop_assert_eq!(&proxy.tracked, &fresh.tracked);
            prop_assert_eq!(proxy.maps.audit().unwrap(), 0);
        }
        proxy.apply(Change::Listed(model::Listing::default()));
        prop_assert_eq!(proxy.kernel.contents(), Contents::default());
        prop_assert!(proxy.tracked.is_empty() && proxy.router.owners().next().is_none());
    }

    #[test]
    fn between_any_two_writes_a_packet_finds_a_backend_from_before_or_after(changes in changes()) {
        let mut proxy = Proxy::new(ROOMY);
        for change in changes {
            let before = proxy.kernel.reachable();
            proxy.cluster.apply(change, &mut |service, former| proxy.router.on_change(service, former));
            let allowed = &before | &proxy.afresh().kernel.reachable();
            let kernel = proxy.kernel.clone();
            proxy.kernel.watch(Some(Box::new(move || assert!(kernel.reachable().is_subset(&allowed)))));
            proxy.route();
            proxy.kernel.watch(None);
        }
    }

    #[test]
    fn a_restart_reads_back_what_was_written(changes in changes()) {
        let mut proxy = Proxy::new(ROOMY);
        changes.into_iter().for_each(|change| proxy.apply(change));
        let before = proxy.kernel.contents();
        let adopted = proxy.kernel.adopt();
        prop_assert_eq!(&adopted.wanted, &proxy.maps.wanted);
        prop_assert_eq!(proxy.kernel.contents(), before);
        let node = Node::named("n0");
        let routed = proxy.router.frontends(&proxy.cluster, &node, &NoEvictions);
        let routed = routed.map(|(_, frontend)| (frontend.address, Frontend { kind: model::FrontendKind::Adopted, ..frontend }));
        prop_assert_eq!(adopted.frontends(), routed.collect());
    }

    #[test]
    fn small_maps_are_never_overfilled_or_left_inconsistent(changes in changes()) {
        let mut proxy = Proxy::new(6);
        for change in changes {
            proxy.apply(change);
            prop_assert_eq!(proxy.kernel.reachable().len(), proxy.maps.used.backends);
            prop_assert_eq!(proxy.maps.audit().unwrap(), 0);
        }
    }
}

fn set(proxy: &mut Proxy, n: u8, pods: std::ops::Range<u16>) {
    let service_name = format!("s{n}");
    let endpoints = pods.map(|pod| endpoint(&format!("10.{n}.{}.{}", pod / 256, pod % 256), "n1"));
    proxy.apply(Change::Slice(
        name(&service_name),
        Some(slice(&service_name, endpoints)),
    ));
    proxy.apply(Change::Service(
        name(&service_name),
        Some(service(&service_name, &format!("10.96.0.{n}"))),
    ));
}

#[test]
fn an_oversized_service_leaves_room_for_the_others() {
    let mut proxy = Proxy::new(64);
    set(&mut proxy, 1, 0..100);
    set(&mut proxy, 2, 0..8);
    assert_eq!(
        proxy.overflows,
        [(
            name("s1"),
            Overflow::Backends {
                served: 56,
                wanted: 100
            }
        )]
    );
    assert_eq!(proxy.maps.read_backends(&tcp("10.96.0.2", 80)).len(), 8);

    set(&mut proxy, 1, 90..100);
    assert_eq!((proxy.overflows.len(), proxy.maps.used.backends), (1, 18));
}

#[test]
fn replacing_one_backend_of_a_thousand_is_one_write() {
    let mut proxy = Proxy::new(ROOMY);
    set(&mut proxy, 1, 0..1000);
    let writes = Rc::new(RefCell::new(0));
    let counter = writes.clone();
    proxy
        .kernel
        .watch(Some(Box::new(move || *counter.borrow_mut() += 1)));
    set(&mut proxy, 1, 1..1001);
    assert_eq!(*writes.borrow(), 1);
}

#[test]
fn a_backend_that_a_new_slice_shares_outlasts_the_edit_of_an_older_one() {
    let mut proxy = Proxy::new(ROOMY);
    set(&mut proxy, 1, 0..100);
    let mut write = |slice_name: &str, pods: &[u8]| {
        let endpoints = (pods.iter()).map(|pod| endpoint(&format!("10.2.0.{pod}"), "n1"));
        let slice = Slice {
            name: name(slice_name),
            ..slice("s1", endpoints)
        };
        proxy.apply(Change::Slice(name(slice_name), Some(slice)));
    };
    write("older", &[1]);
    write("older", &[1, 2]);
    write("new", &[2]);
    write("older", &[1]);
    assert_eq!(proxy.maps.read_backends(&tcp("10.96.0.1", 80)).len(), 102);
}

#[test]
fn the_audit_undoes_a_deletion_a_change_and_an_addition() {
    let mut proxy = Proxy::new(ROOMY);
    set(&mut proxy, 1, 0..3);
    let before = proxy.kernel.contents();
    let [frontend, ..] = encode::frontend_keys(&tcp("10.96.0.1", 80));
    let stranger = encode::backend(&tcp("192.0.2.1", 1));
    proxy
        .kernel
        .backends
        .delete(&SlotKey { frontend, slot: 0 })
        .unwrap();
    proxy
        .kernel
        .backends
        .put(&SlotKey { frontend, slot: 1 }, &stranger)
        .unwrap();
    proxy
        .kernel
        .frontends
        .put(
            &FrontendKey {
                port: 81,
                ..frontend
            },
            &Value::default(),
        )
        .unwrap();
    assert_eq!(proxy.maps.audit().unwrap(), 3);
    assert_eq!(proxy.kernel.contents(), before);
}
