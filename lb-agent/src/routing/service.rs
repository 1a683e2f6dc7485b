//! The frontends of one Service.

use std::{collections::BTreeSet, net::IpAddr};

use super::{
    candidates::{self, Candidates, Member},
    eviction::{self, Evictions, OfService},
};
use crate::model::{
    Affinity, Backend, Endpoint, Frontend, FrontendKind, Masquerade, Node, Placement, Pool,
    Protocol, Service, ServicePort, Slice, SocketAddress, SourceFilter,
};

#[derive(Debug, Default)]
pub struct Routes {
    /// Sorted, each address once.
    pub frontends: Vec<Frontend>,
    /// Every backend that a frontend uses or could fall back on. Sorted, each once.
    pub backends: Vec<(Backend, Placement)>,
    pub health_check: Option<HealthCheck>,
    /// Where the Service's application probe goes.
    pub check_targets: Vec<Backend>,
    /// Frontends that are left to whatever listens on the node.
    pub ceded: Vec<SocketAddress>,
}

impl Routes {
    pub fn has_evictions(&self, health: &dyn Evictions) -> bool {
        (self.backends.iter()).any(|(backend, _)| health.eviction(backend).is_some())
    }
}

/// What a Service's health-check node port reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub port: u16,
    /// Ready local endpoints, IPv4 then IPv6; `None` for a family that the Service lacks.
    pub local_endpoints: [Option<usize>; 2],
    /// Some clouds send their checks to these.
    pub load_balancer_ips: Vec<IpAddr>,
}

pub fn route(service: &Service, slices: &[Slice], node: &Node, health: &dyn Evictions) -> Routes {
    let health = &OfService(Some(service), health);
    let mut routes = Routes {
        health_check: service
            .health_check_node_port
            .map(|port| health_check(port, service, slices, node, health)),
        ..Routes::default()
    };
    for (port, cluster_ip, members) in candidates::by_port(service, slices) {
        PortRouter {
            service,
            port,
            cluster_ip,
            node,
            health,
        }
        .route(&members, &mut routes);
    }
    routes
        .frontends
        .sort_by_key(|frontend| (frontend.address, frontend.kind));
    routes.frontends.dedup_by_key(|frontend| frontend.address);
    routes.backends.sort();
    routes.backends.dedup_by_key(|(backend, _)| *backend);
    routes.check_targets = check_targets(service, slices, &routes.backends);
    routes
}

/// One for each address of the sorted `backends`.
pub fn check_targets(
    service: &Service,
    slices: &[Slice],
    backends: &[(Backend, Placement)],
) -> Vec<Backend> {
    let Some(check) = service.check.as_ref().filter(|_| !service.health_off) else {
        return Vec::new();
    };
    let mut targets: Vec<_> = backends.iter().map(|(backend, _)| *backend).collect();
    match check.port {
        Some(port) => targets
            .iter_mut()
            .for_each(|target| *target = Backend::new(target.address, port, Protocol::Tcp)),
        None => {
            let first = service
                .ports
                .iter()
                .find(|port| port.protocol == Protocol::Tcp);
            let members = |port| {
                service
                    .cluster_ips
                    .iter()
                    .flat_map(move |&ip| candidates::members(slices, port, ip))
            };
            let wanted: BTreeSet<_> = first
                .into_iter()
                .flat_map(members)
                .map(|(backend, _)| backend)
                .collect();
            targets.retain(|target| wanted.contains(target));
        }
    }
    targets.dedup_by_key(|target| target.address);
    targets
}

/// Every endpoint of the Service as a backend, whether or not it may serve. Sorted, each once.
pub fn endpoints_of<'a>(service: &Service, slices: &'a [Slice]) -> Vec<(Backend, &'a Endpoint)> {
    let ports = candidates::by_port(service, slices);
    let mut all = Vec::from_iter(ports.flat_map(|(.., members)| members));
    all.sort_by_key(|(backend, _)| *backend);
    all.dedup_by_key(|(backend, _)| *backend);
    all
}

fn health_check(
    port: u16,
    service: &Service,
    slices: &[Slice],
    node: &Node,
    health: &dyn Evictions,
) -> HealthCheck {
    let mut addresses: Vec<_> = endpoints_of(service, slices)
        .into_iter()
        .filter(|(backend, endpoint)| {
            endpoint.ready
                && candidates::is_on(endpoint, node)
                && eviction::may_serve(health.eviction(backend))
        })
        .map(|(backend, _)| backend.address)
        .collect();
    addresses.dedup();
    let count = |v6: bool| {
        let has_family = service
            .cluster_ips
            .iter()
            .any(|address| address.is_ipv6() == v6);
        has_family.then(|| {
            addresses
                .iter()
                .filter(|address| address.is_ipv6() == v6)
                .count()
        })
    };
    HealthCheck {
        port,
        local_endpoints: [count(false), count(true)],
        load_balancer_ips: service.load_balancer_ips.to_vec(),
    }
}

/// One port of a Service, in one family.
struct PortRouter<'a> {
    service: &'a Service,
    port: &'a ServicePort,
    cluster_ip: IpAddr,
    node: &'a Node,
    health: &'a dyn Evictions,
}

impl PortRouter<'_> {
    fn route(&self, members: &[Member], routes: &mut Routes) {
        let service = self.service;
        let external = self.external_addresses();
        let uses_cluster = !service.internal_local || !external.is_empty();
        let uses_local = service.internal_local || (service.external_local && !external.is_empty());

        let cluster = Candidates::cluster(members, self.node);
        let has_endpoints = !cluster.all.is_empty();
        let cluster = if uses_cluster {
            self.pool(cluster, routes)
        } else {
            Pool::default()
        };
        let mut local = Pool::default();
        if uses_local {
            local = self.pool(Candidates::local(members, self.node), routes);
            local.drop_when_empty = has_endpoints && local.backends.is_empty();
        }
        let pool = |is_local| {
            if is_local {
                local.clone()
            } else {
                cluster.clone()
            }
        };

        let base = |kind, address, port, pool| Frontend {
            address: SocketAddress::new(address, port, self.port.protocol),
            kind,
            masquerade: Masquerade::OffCluster,
            affinity: service.affinity_seconds.map(|seconds| Affinity {
                group: self.affinity_group(),
                seconds,
            }),
            sources: None,
            retry: !service.health_off,
            resets_off: service.resets_off,
            pool,
            inside: None,
            own: None,
        };
        routes.frontends.push(
            base(
                FrontendKind::ClusterIp,
                self.cluster_ip,
                self.port.port,
                pool(service.internal_local),
            )
            .without_needless_members(),
        );
        routes
            .frontends
            .extend(external.into_iter().map(|(kind, address, port)| {
                Frontend {
                    masquerade: if service.external_local {
                        Masquerade::Never
                    } else {
                        Masquerade::Always
                    },
                    sources: if kind == FrontendKind::LoadBalancer {
                        self.source_filter()
                    } else {
                        None
                    },
                    inside: service.external_local.then(|| cluster.clone()),
                    ..base(kind, address, port, pool(service.external_local))
                }
                .without_needless_members()
            }));
    }

    fn is_our_family(&self, address: &IpAddr) -> bool {
        address.is_ipv6() == self.cluster_ip.is_ipv6()
    }

    /// The frontends that the external traffic policy governs.
    fn external_addresses(&self) -> Vec<(FrontendKind, IpAddr, u16)> {
        let any = SocketAddress::new(self.cluster_ip, 0, self.port.protocol)
            .as_node_port()
            .address;
        let node_port = self
            .port
            .node_port
            .map(|port| (FrontendKind::NodePort, any, port));
        let load_balancers = self
            .service
            .load_balancer_ips
            .iter()
            .map(|&ip| (FrontendKind::LoadBalancer, ip, self.port.port));
        let external_ips = self
            .service
            .external_ips
            .iter()
            .map(|&ip| (FrontendKind::ExternalIp, ip, self.port.port));
        node_port
            .into_iter()
            .chain(load_balancers)
            .chain(external_ips)
            .filter(|(_, ip, _)| self.is_our_family(ip))
            .collect()
    }

    fn pool(&self, candidates: Candidates, routes: &mut Routes) -> Pool {
        let placed = candidates
            .all
            .iter()
            .chain(&candidates.serving)
            .map(|(backend, endpoint)| (*backend, Placement::of(endpoint)));
        routes.backends.extend(placed);
        let all = candidates.all.iter().map(|(backend, _)| *backend).collect();
        eviction::pool(
            all,
            &candidates.preferred,
            candidates.serving.iter().map(|(backend, _)| *backend),
            self.health,
        )
    }

    /// As in kube-proxy, ranges bind only their own family: one with none listed is open to all.
    fn source_filter(&self) -> Option<SourceFilter> {
        let mut ranges: Vec<_> = self
            .service
            .source_ranges
            .iter()
            .filter(|range| self.is_our_family(&range.addr()))
            .copied()
            .collect();
        ranges.sort_unstable();
        ranges.dedup();
        let admits_node = ranges.iter().any(|range| {
            range.prefix_len() == 0
                || self
                    .node
                    .primary_addresses()
                    .any(|address| range.contains(&address))
        });
        (!ranges.is_empty()).then_some(SourceFilter {
            ranges,
            admits_node,
        })
    }

    /// FNV-1a, because the group is stored in the maps and must be the same in every release.
    fn affinity_group(&self) -> u64 {
        let identity = format!(
            "{}:{}/{}",
            self.service.name, self.port.port, self.port.protocol
        );
        identity.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    }
}
