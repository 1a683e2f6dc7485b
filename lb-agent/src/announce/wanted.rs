//! Which addresses the Services want announced, and which nodes could serve each. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use crate::{
    model::{AddressRange, Cluster, Name, Node, NodeName, Service},
    routing::{self, Evictions},
};

/// What the flags ask to have announced.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub ranges: Vec<AddressRange>,
    /// The `loadBalancerClass` that is ours.
    pub class: Option<String>,
}

/// All that the election needs of the cluster's objects.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wanted {
    pub(super) addresses: BTreeMap<IpAddr, Demand>,
    /// False while some Services may be missing, so that their addresses are not given up.
    pub(super) is_complete: bool,
    /// This node is labelled to take no outside traffic, or is being deleted.
    pub(super) is_excluded: bool,
    /// Those addresses of the known Nodes that lie in the ranges.
    pub(super) node_addresses: BTreeSet<IpAddr>,
}

/// What the Services that share an address ask of its holder.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Demand {
    pub services: Vec<Name>,
    /// Under a `Local` policy, the nodes that have an endpoint of each of the Services.
    pub hosts: Option<BTreeSet<NodeName>>,
    /// This node is one of those, but health has evicted its backends.
    pub is_evicted: bool,
}

impl Demand {
    pub fn admits(&self, node: &str) -> bool {
        self.hosts.as_ref().is_none_or(|hosts| hosts.contains(node))
    }

    fn join(&mut self, other: &Self) {
        self.services.extend_from_slice(&other.services);
        self.is_evicted |= other.is_evicted;
        self.hosts = match (self.hosts.take(), &other.hosts) {
            (Some(own), Some(others)) => Some(&own & others),
            (own, others) => own.or_else(|| others.clone()),
        };
    }
}

/// Follows the Services as they are routed. Without ranges it costs nothing.
#[derive(Debug, Default)]
pub struct Catalogue {
    scope: Scope,
    services: BTreeMap<Name, Vec<(IpAddr, Demand)>>,
    has_news: bool,
}

impl Scope {
    pub(super) fn covers(&self, address: &IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(address))
    }

    /// An address of a family that the Service lacks has no frontend, and is left out.
    fn addresses_of(&self, service: &Service) -> BTreeSet<IpAddr> {
        let is_ours = service.load_balancer_class.as_deref() == self.class.as_deref();
        let balanced = service.load_balancer_ips.iter().filter(|_| is_ours);
        let is_served = |address: &IpAddr| {
            (service.cluster_ips.iter()).any(|own| own.is_ipv6() == address.is_ipv6())
        };
        (balanced.chain(&service.external_ips).copied())
            .filter(|address| self.covers(address) && is_served(address))
            .collect()
    }
}

impl Catalogue {
    pub fn new(scope: Scope) -> Self {
        Self {
            has_news: true,
            scope,
            ..Self::default()
        }
    }

    /// Takes in a Service that has changed or gone, or whose backends' health has changed.
    pub fn review(&mut self, name: &Name, cluster: &Cluster, node: &Node, health: &dyn Evictions) {
        if self.scope.ranges.is_empty() {
            return;
        }
        let demands = cluster.service(name).map_or(Vec::new(), |service| {
            let demand = |address: IpAddr| {
                let local = service
                    .external_local
                    .then(|| routing::hosts(service, cluster.slices(name), address, node, health));
                let demand = Demand {
                    services: vec![name.clone()],
                    is_evicted: local.as_ref().is_some_and(|local| local.is_evicted),
                    hosts: local.map(|local| local.nodes),
                };
                (address, demand)
            };
            let addresses = self.scope.addresses_of(service);
            addresses.into_iter().map(demand).collect()
        });
        self.has_news |= self.services.remove(name).unwrap_or_default() != demands;
        if !demands.is_empty() {
            self.services.insert(name.clone(), demands);
        }
    }

    /// A Node has changed, or the set of Services has become complete.
    pub fn touch(&mut self) {
        self.has_news = true;
    }

    /// What is wanted now, if that may have changed since the last call.
    pub fn poll(&mut self, cluster: &Cluster, node: &Node, is_complete: bool) -> Option<Wanted> {
        if !std::mem::take(&mut self.has_news) || self.scope.ranges.is_empty() {
            return None;
        }
        let mut addresses = BTreeMap::<_, Demand>::new();
        for (address, demand) in self.services.values().flatten() {
            addresses.entry(*address).or_default().join(demand);
        }
        let of_nodes = (cluster.nodes().chain([node])).flat_map(|node| &node.addresses);
        Some(Wanted {
            addresses,
            is_complete,
            is_excluded: node.is_excluded || node.leaving,
            node_addresses: of_nodes
                .filter(|address| self.scope.covers(address))
                .copied()
                .collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{
            Backend, Change, Endpoint,
            fixtures::{endpoint, ip, service, slice},
        },
        routing::{Eviction, NoEvictions},
    };

    fn wanted(
        class: Option<&str>,
        objects: Vec<(Service, Vec<Endpoint>)>,
        health: &dyn Evictions,
    ) -> BTreeMap<IpAddr, Demand> {
        let mut catalogue = Catalogue::new(Scope {
            ranges: ["192.0.2.0/24", "2001:db8::/64"]
                .map(|range| range.parse().unwrap())
                .into(),
            class: class.map(Into::into),
        });
        let (mut cluster, node) = (Cluster::default(), Node::named("a"));
        for (service, endpoints) in objects {
            let name = service.name.clone();
            let slice = slice(name.parts().1, endpoints);
            cluster.apply(Change::Slice(name.clone(), Some(slice)), &mut |_, _| {});
            cluster.apply(Change::Service(name.clone(), Some(service)), &mut |_, _| {});
            catalogue.review(&name, &cluster, &node, health);
        }
        catalogue.poll(&cluster, &node, true).unwrap().addresses
    }

    fn local(name: &str) -> Service {
        Service {
            load_balancer_ips: [ip("192.0.2.1")].into(),
            external_local: true,
            ..service(name, "10.96.0.1")
        }
    }

    #[test]
    fn only_served_addresses_of_our_ranges_and_our_class_are_wanted() {
        let plain = Service {
            load_balancer_ips: ["192.0.2.1", "198.51.100.1", "2001:db8::1"].map(ip).into(),
            ..service("plain", "10.96.0.1")
        };
        let classy = Service {
            load_balancer_ips: [ip("192.0.2.2")].into(),
            external_ips: [ip("192.0.2.3")].into(),
            load_balancer_class: Some("ours".into()),
            ..service("classy", "10.96.0.2")
        };
        let under = |class| {
            let objects = vec![(plain.clone(), vec![]), (classy.clone(), vec![])];
            Vec::from_iter(wanted(class, objects, &NoEvictions).into_keys())
        };
        assert_eq!(under(None), ["192.0.2.1", "192.0.2.3"].map(ip));
        assert_eq!(under(Some("ours")), ["192.0.2.2", "192.0.2.3"].map(ip));
        assert_eq!(under(Some("other")), [ip("192.0.2.3")]);
    }

    #[test]
    fn a_shared_local_address_needs_an_endpoint_of_each_service() {
        let web = vec![endpoint("10.244.0.1", "a"), endpoint("10.244.1.1", "b")];
        let dns = vec![endpoint("10.244.1.2", "b"), endpoint("10.244.2.2", "c")];
        let objects = vec![(local("web"), web), (local("dns"), dns)];
        let demand = &wanted(None, objects, &NoEvictions)[&ip("192.0.2.1")];
        assert_eq!(demand.hosts, Some(["b".into()].into()));
    }

    #[test]
    fn a_terminating_endpoint_counts_only_while_no_node_has_a_ready_one() {
        let terminating = Endpoint {
            ready: false,
            terminating: true,
            ..endpoint("10.244.0.1", "a")
        };
        let hosts = |endpoints| {
            let mut all = wanted(None, vec![(local("web"), endpoints)], &NoEvictions);
            all.pop_first().unwrap().1.hosts.unwrap()
        };
        assert_eq!(hosts(vec![terminating.clone()]), ["a".into()].into());
        let both = vec![terminating, endpoint("10.244.1.1", "b")];
        assert_eq!(hosts(both), ["b".into()].into());
    }

    #[test]
    fn a_node_whose_backends_are_all_evicted_cannot_serve() {
        struct Refusing;
        impl Evictions for Refusing {
            fn eviction(&self, backend: &Backend) -> Option<Eviction> {
                (backend.address == ip("10.244.0.1")).then_some(Eviction::Certain)
            }
        }
        let is_evicted = |own: &[&str]| {
            let endpoints = own.iter().map(|address| endpoint(address, "a")).collect();
            wanted(None, vec![(local("web"), endpoints)], &Refusing)[&ip("192.0.2.1")].is_evicted
        };
        assert!(is_evicted(&["10.244.0.1"]));
        assert!(!is_evicted(&["10.244.0.1", "10.244.0.2"]));
    }
}
