//! Which endpoints kube-proxy would use for one port of a Service.

use std::net::IpAddr;

use crate::model::{Backend, Endpoint, Hints, Node, Protocol, Service, ServicePort, Slice};

pub type Member<'a> = (Backend, &'a Endpoint);

/// The endpoints of `port` in the family of `cluster_ip`, sorted, each backend once.
pub fn members<'a>(slices: &'a [Slice], port: &ServicePort, cluster_ip: IpAddr) -> Vec<Member<'a>> {
    let mut members = Vec::new();
    for slice in slices {
        let targets = slice
            .ports
            .iter()
            .filter(|target| target.name == port.name && target.protocol == port.protocol);
        for target in targets {
            let endpoints = slice
                .endpoints
                .iter()
                .filter(|endpoint| endpoint.address.is_ipv6() == cluster_ip.is_ipv6());
            members.extend(endpoints.map(|endpoint| {
                (
                    Backend::new(endpoint.address, target.port, port.protocol),
                    endpoint,
                )
            }));
        }
    }
    // An endpoint that is moving between slices, or whose address has passed to a new pod, is
    // listed twice for a while. The livelier entry counts.
    members.sort_by_key(|(backend, endpoint)| (*backend, endpoint.terminating, !endpoint.ready));
    members.dedup_by_key(|(backend, _)| *backend);
    members
}

/// The [`members`] of each of the Service's ports, in each of its families.
pub fn by_port<'s, 'a>(
    service: &'s Service,
    slices: &'a [Slice],
) -> impl Iterator<Item = (&'s ServicePort, IpAddr, Vec<Member<'a>>)> {
    service.ports.iter().flat_map(move |port| {
        let cluster_ips = service.cluster_ips.iter();
        cluster_ips.map(move |&cluster_ip| (port, cluster_ip, members(slices, port, cluster_ip)))
    })
}

/// The endpoints that may serve under one traffic policy.
pub struct Candidates<'a> {
    pub all: Vec<Member<'a>>,
    /// Subsets that topology hints prefer, the narrowest first.
    pub preferred: Vec<Vec<Backend>>,
    /// For UDP, every endpoint under the policy that serves, even if it gets no new flows.
    pub serving: Vec<Member<'a>>,
}

impl<'a> Candidates<'a> {
    pub fn cluster(members: &[Member<'a>], node: &Node) -> Self {
        let all = usable(members.iter());
        let by_node = hinted(&all, Some(&node.name), |hints| &hints.nodes);
        let by_zone = hinted(&all, node.zone.as_deref(), |hints| &hints.zones);
        Self {
            all,
            preferred: by_node.into_iter().chain(by_zone).collect(),
            serving: serving_udp(members.iter()),
        }
    }

    pub fn local(members: &[Member<'a>], node: &Node) -> Self {
        let local = members.iter().filter(|(_, endpoint)| is_on(endpoint, node));
        Self {
            all: usable(local.clone()),
            preferred: Vec::new(),
            serving: serving_udp(local),
        }
    }
}

pub fn is_on(endpoint: &Endpoint, node: &Node) -> bool {
    endpoint.node.as_ref() == Some(&node.name)
}

/// The ready endpoints or, with none, those that still serve while they terminate.
pub fn usable<'a: 'b, 'b>(
    members: impl Iterator<Item = &'b Member<'a>> + Clone,
) -> Vec<Member<'a>> {
    let ready: Vec<_> = members
        .clone()
        .filter(|(_, endpoint)| endpoint.ready)
        .copied()
        .collect();
    if !ready.is_empty() {
        return ready;
    }
    members
        .filter(|(_, endpoint)| endpoint.serving && endpoint.terminating)
        .copied()
        .collect()
}

fn serving_udp<'a: 'b, 'b>(members: impl Iterator<Item = &'b Member<'a>>) -> Vec<Member<'a>> {
    members
        .filter(|(backend, endpoint)| backend.protocol == Protocol::Udp && endpoint.serving)
        .copied()
        .collect()
}

/// Hints count only if every endpoint is ready and has one, and one of them names `place`.
fn hinted(
    all: &[Member],
    place: Option<&str>,
    places: impl Fn(&Hints) -> &[Box<str>],
) -> Option<Vec<Backend>> {
    let place = place?;
    let mut hinted = Vec::new();
    for (backend, endpoint) in all {
        let places = places(endpoint.hints.as_ref()?);
        if !endpoint.ready || places.is_empty() {
            return None;
        }
        if places.iter().any(|hint| **hint == *place) {
            hinted.push(*backend);
        }
    }
    (!hinted.is_empty()).then_some(hinted)
}
