//! Which frontends use direct return, and this node's own backends for them.

use std::net::IpAddr;

use super::{
    candidates::{self, Candidates, Member},
    eviction::{self, Evictions, OfService},
    service::Routes,
};
use crate::model::{
    AddressRange, Backend, Frontend, FrontendKind, Node, NodeName, Pool, Protocol, Service, Slice,
};

/// The node of each backend, which may own its flows. `None` stands for this one.
pub type Placements = Vec<(IpAddr, Option<NodeName>)>;

/// What holds for a Service that does not say.
#[derive(Clone, Debug, Default)]
pub struct DirectReturn {
    pub is_default: bool,
    /// The ranges whose addresses are announced.
    pub announced: Vec<AddressRange>,
}

impl DirectReturn {
    fn covers(&self, service: &Service, address: &IpAddr) -> bool {
        let is_announced = || self.announced.iter().any(|range| range.contains(address));
        (service.direct_return).unwrap_or_else(|| self.is_default || is_announced())
    }

    pub(super) fn concerns(&self, service: &Service) -> bool {
        let mut addresses = (service.load_balancer_ips.iter()).chain(&service.external_ips);
        addresses.any(|address| self.covers(service, address))
    }

    /// Gives the frontends that use direct return their own pools.
    pub fn apply(
        &self,
        routes: &mut Routes,
        service: &Service,
        slices: &[Slice],
        node: &Node,
        health: &dyn Evictions,
    ) {
        let is_direct = |frontend: &&mut Frontend| {
            matches!(
                frontend.kind,
                FrontendKind::LoadBalancer | FrontendKind::ExternalIp
            ) && frontend.address.protocol != Protocol::Sctp
                && self.covers(service, &frontend.address.address)
        };
        for frontend in routes.frontends.iter_mut().filter(is_direct) {
            let own = if service.external_local {
                frontend.pool.clone()
            } else {
                let health = &OfService(Some(service), health);
                own_pool(frontend, service, slices, node, health)
            };
            // The entry node tries another when it hears nothing.
            frontend.own = Some(Box::new(Pool {
                drop_when_empty: true,
                ..own
            }));
            frontend.drop_needless_members();
        }
    }
}

/// The entry node has applied the topology hints, which are for its own place.
fn own_pool(
    frontend: &Frontend,
    service: &Service,
    slices: &[Slice],
    node: &Node,
    health: &dyn Evictions,
) -> Pool {
    let dialled = frontend.address;
    let mut ports = service.ports.iter();
    let port = ports.find(|port| (port.port, port.protocol) == (dialled.port, dialled.protocol));
    let members = port.map_or(Vec::new(), |port| {
        candidates::members(slices, port, dialled.address)
    });
    let Candidates { all, serving, .. } = Candidates::cluster(&members, node);
    let here = |members: Vec<Member>| {
        let here = members
            .into_iter()
            .filter(|(_, it)| candidates::is_on(it, node));
        Vec::from_iter(here.map(|(backend, _)| backend))
    };
    eviction::pool(here(all), &[], here(serving).into_iter(), health)
}

/// A `Local` policy hands over no new flow, but its connections have owners all the same.
/// `source` is `None` for adopted frontends, which are newer than what is known of their Service.
pub fn placements(
    routes: &Routes,
    source: Option<(&Service, &[Slice])>,
    node: &Node,
) -> Placements {
    if (routes.frontends.iter()).all(|frontend| frontend.own.is_none()) {
        return Vec::new();
    }
    let place = |backend: &Backend, name: &Option<NodeName>| {
        let name = name.clone()?;
        Some((backend.address, (name != node.name).then_some(name)))
    };
    let mut placements: Placements = match source {
        Some((service, slices)) => (used_by_all_nodes(service, slices, node).iter())
            .filter_map(|(backend, endpoint)| place(backend, &endpoint.node))
            .collect(),
        None => (routes.backends.iter())
            .filter_map(|(backend, placement)| place(backend, &placement.node))
            .collect(),
    };
    placements.dedup_by_key(|(address, _)| *address);
    placements
}

/// The nodes compare their placements, so these leave out the draining backends that only their own
/// node falls back on. They are sorted.
fn used_by_all_nodes<'a>(service: &Service, slices: &'a [Slice], node: &Node) -> Vec<Member<'a>> {
    let mut used = Vec::new();
    for (.., members) in candidates::by_port(service, slices) {
        let Candidates { all, serving, .. } = Candidates::cluster(&members, node);
        used.extend(all.into_iter().chain(serving));
    }
    used.sort_by_key(|(backend, _)| *backend);
    used
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Endpoint, Hints, fixtures::*},
        routing::{NoEvictions, route},
    };

    /// The backends of the own pool at the load-balancer IP, if that has one.
    fn own(policy: &DirectReturn, annotation: Option<bool>) -> Option<Vec<IpAddr>> {
        let web = Service {
            load_balancer_ips: ["192.0.2.1".parse().unwrap()].into(),
            direct_return: annotation,
            ..service("web", "10.96.0.1")
        };
        // Each is meant for the other node's clients.
        let endpoints = [("10.0.0.1", "here", "there"), ("10.0.0.2", "there", "here")];
        let endpoints = endpoints.map(|(address, node, hint)| crate::model::Endpoint {
            hints: Some(Box::new(Hints {
                nodes: [hint.into()].into(),
                ..Hints::default()
            })),
            ..endpoint(address, node)
        });
        let (slices, node) = ([slice("web", endpoints)], Node::named("here"));
        let mut routes = route(&web, &slices, &node, &NoEvictions);
        policy.apply(&mut routes, &web, &slices, &node, &NoEvictions);
        let [cluster_ip, load_balancer] = &routes.frontends[..] else {
            panic!("{routes:?}");
        };
        assert_eq!(cluster_ip.own, None);
        assert_eq!(policy.concerns(&web), load_balancer.own.is_some());
        let backends = load_balancer.own.as_ref()?.backends.iter();
        Some(backends.map(|backend| backend.address).collect())
    }

    #[test]
    fn all_nodes_place_the_same_backends_and_only_those_that_all_of_them_use() {
        let web = Service {
            load_balancer_ips: [ip("192.0.2.1")].into(),
            direct_return: Some(true),
            external_local: true,
            ..service("web", "10.96.0.1")
        };
        let [mut draining, ready, mut unready] =
            [("10.0.0.1", "a"), ("10.0.0.2", "b"), ("10.0.0.3", "c")]
                .map(|(address, node)| endpoint(address, node));
        (draining.ready, draining.terminating) = (false, true);
        unready.ready = false;
        let seen_from = |name, endpoints: [&Endpoint; 3]| {
            let (node, slices) = (
                Node::named(name),
                [slice("web", endpoints.map(Clone::clone))],
            );
            let mut routes = route(&web, &slices, &node, &NoEvictions);
            DirectReturn::default().apply(&mut routes, &web, &slices, &node, &NoEvictions);
            placements(&routes, Some((&web, &slices)), &node)
        };

        let all = [&draining, &ready, &unready];
        assert_eq!(seen_from("a", all), [(ready.address, Some("b".into()))]);
        assert_eq!(seen_from("b", all), [(ready.address, None)]);
        let none_ready = [&draining, &unready, &unready];
        assert_eq!(seen_from("a", none_ready), [(draining.address, None)]);
        assert_eq!(
            seen_from("b", none_ready),
            [(draining.address, Some("a".into()))]
        );
    }

    #[test]
    fn the_annotation_outweighs_the_flags_and_the_own_pool_ignores_hints() {
        let policy = |is_default, range: &str| DirectReturn {
            is_default,
            announced: vec![range.parse().unwrap()],
        };
        let local = Some(vec!["10.0.0.1".parse().unwrap()]);
        let (elsewhere, announced) = ("198.51.100.0/24", "192.0.2.0/24");
        assert_eq!(own(&policy(false, elsewhere), None), None);
        assert_eq!(own(&policy(false, elsewhere), Some(true)), local);
        assert_eq!(own(&policy(true, elsewhere), None), local);
        assert_eq!(own(&policy(false, announced), None), local);
        assert_eq!(own(&policy(true, announced), Some(false)), None);
    }
}
