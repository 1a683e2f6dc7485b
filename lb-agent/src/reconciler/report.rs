//! What the reconciler knows, for the commands and the metrics.

use std::collections::BTreeMap;

use super::{Basis, CHECK_FAILED, Reconciler};
use crate::{
    health::{Cause, Mode, Moment, Monitor, Observer, State},
    model::{Backend, Endpoint, FrontendKind, Name, Node, Protocol, SocketAddress},
    problem::Problem,
    routing::{self, Evictions, Router},
    view,
};

impl Reconciler {
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Those that have been fetched.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.cluster.nodes()
    }

    pub fn router(&self) -> &Router {
        &self.router
    }

    pub fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    /// Whether the maps have ever held a complete set of Services.
    pub fn is_synced(&self) -> bool {
        self.maps.is_synced
    }

    pub fn is_listed(&self) -> bool {
        self.basis == Basis::Listing
    }

    pub fn services(&self) -> usize {
        self.cluster.services().len()
    }

    pub fn overflowing_frontends(&self) -> usize {
        self.maps.overflows.len()
    }

    pub fn fail_open_frontends(&self) -> usize {
        self.maps.failing_open.len()
    }

    pub fn health_switch(&self) -> view::HealthSwitch {
        view::HealthSwitch {
            mode: self.mode(),
            configured: self.config.health_mode,
            switched: self.switched_mode.is_some(),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.overflow_problems(|_| true)
            .chain(self.saving.problem().cloned())
    }

    fn overflow_problems(&self, wanted: impl Fn(&Name) -> bool) -> impl Iterator<Item = Problem> {
        let overflows = self.maps.overflows.iter();
        overflows
            .filter(move |(_, (service, _))| wanted(service))
            .map(|(address, (service, overflow))| overflow.problem(service, address))
    }

    fn evictions(&self) -> &dyn Evictions {
        self.monitor.evictions_in(self.mode())
    }

    pub fn frontends(&self) -> Vec<view::Frontend> {
        self.router
            .frontends(&self.cluster, &self.node, self.evictions())
            .map(|(service, frontend)| view::Frontend::new(service, frontend))
            .collect()
    }

    pub fn backends(&self, now: Moment, observer: &impl Observer) -> Vec<view::Backend> {
        let listed = self
            .router
            .backends()
            .map(|(backend, placement, _)| (backend, placement));
        let backends = listed
            .chain(self.monitor.lingering())
            .map(|(backend, placement)| {
                let services = self.router.users_of(backend);
                view::Backend {
                    address: *backend,
                    node: placement.node.clone(),
                    health: self.health_of(backend, services, now, observer),
                    services: services.to_vec(),
                }
            });
        backends.collect()
    }

    /// A failed application probe of one of `services` shows, unless the backend is out for all.
    fn health_of(
        &self,
        backend: &Backend,
        services: &[Name],
        now: Moment,
        observer: &impl Observer,
    ) -> view::Health {
        let Some(report) = self.monitor.report(backend, now, observer) else {
            let evidence = if self.router.users_of(backend).is_empty() {
                "not judged, as this node does not use it"
            } else {
                "not judged, as health is off for it"
            };
            return view::Health {
                state: State::Unknown.name().to_owned(),
                reason: None,
                dead: false,
                evidence: evidence.to_owned(),
                seconds_in_state: None,
            };
        };
        let failure = |service| {
            Some((
                service,
                self.monitor.failed_check(service, backend.address)?,
            ))
        };
        if let Some((service, (complaint, since))) = services.iter().find_map(failure)
            && !matches!(report.state, State::Evicted(_))
        {
            return view::Health {
                state: State::Evicted(Cause::Sick).name().to_owned(),
                reason: Some(CHECK_FAILED.to_owned()),
                dead: false,
                evidence: format!(
                    "the application probe of {service} {complaint}; {}",
                    report.evidence
                ),
                seconds_in_state: Some(now.since(since).as_secs_f64()),
            };
        }
        view::Health {
            dead: report.is_dead,
            state: report.state.name().to_owned(),
            reason: match report.state {
                State::Evicted(cause) => Some(cause.name().to_owned()),
                _ => None,
            },
            evidence: report.evidence,
            seconds_in_state: Some(report.age.as_secs_f64()),
        }
    }

    /// `read_backends` gives a frontend's backends as the kernel has them.
    pub fn explain(
        &self,
        name: &Name,
        read_backends: impl Fn(&SocketAddress) -> Vec<Backend>,
        now: Moment,
        observer: &impl Observer,
    ) -> Option<view::Explanation> {
        let (service, slices) = (self.cluster.service(name)?, self.cluster.slices(name));
        let routes = (self.router).route(name, &self.cluster, &self.node, self.evictions());
        let mut frontends = routes.frontends;
        frontends.retain(|frontend| self.router.owner(&frontend.address) == Some(name));
        let mut in_maps = BTreeMap::<Backend, Vec<SocketAddress>>::new();
        for frontend in &frontends {
            for backend in read_backends(&frontend.address) {
                in_maps.entry(backend).or_default().push(frontend.address);
            }
        }
        in_maps.values_mut().for_each(Vec::dedup);

        // Whatever is in the maps is shown, even if the apiserver has never heard of it.
        let mut endpoints: BTreeMap<_, _> =
            in_maps.keys().map(|backend| (*backend, None)).collect();
        let listed = routing::endpoints_of(service, slices).into_iter();
        endpoints.extend(listed.map(|(backend, endpoint)| (backend, Some(endpoint))));
        let backends = endpoints
            .into_iter()
            .map(|(backend, endpoint)| view::ExplainedBackend {
                address: backend,
                node: endpoint.and_then(|endpoint| endpoint.node.clone()),
                apiserver: condition(endpoint).to_owned(),
                health: self.health_of(&backend, std::slice::from_ref(name), now, observer),
                in_maps: in_maps.remove(&backend).unwrap_or_default(),
                direct_return: None,
            });

        let conflicts = self
            .router
            .conflicts()
            .filter(|conflict| [&conflict.winner, &conflict.loser].contains(&name));
        let ceded = routes.ceded.iter().map(|frontend| {
            format!("{frontend} is left to what listens on this node, which holds that address")
        });
        let sctp = frontends.iter().find(|frontend| {
            frontend.address.protocol == Protocol::Sctp && frontend.kind != FrontendKind::ClusterIp
        });
        let sctp = sctp.map(|_| "the node's own SCTP sockets reach only its ClusterIPs, and only through the host link".to_owned());
        let overflows = self.overflow_problems(|service| service == name);
        Some(view::Explanation {
            service: name.clone(),
            health_mode: if service.health_off {
                Mode::Off
            } else {
                self.mode()
            },
            backends: backends.collect(),
            frontends: frontends
                .into_iter()
                .map(|frontend| view::Frontend::new(name, frontend))
                .collect(),
            announced: Vec::new(),
            problems: (conflicts.map(|conflict| conflict.to_string()))
                .chain(ceded)
                .chain(sctp)
                .chain(overflows.map(|problem| problem.to_string()))
                .collect(),
        })
    }
}

fn condition(endpoint: Option<&Endpoint>) -> &'static str {
    match endpoint {
        None => "absent",
        Some(endpoint) if endpoint.ready => "ready",
        Some(endpoint) if endpoint.serving && endpoint.terminating => "terminating",
        Some(_) => "not_ready",
    }
}
