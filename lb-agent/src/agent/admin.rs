//! Answering the admin socket.

use std::{collections::BTreeMap, time::SystemTime};

use super::Agent;
use crate::{
    datapath::Decision,
    health::{Mode, State},
    model::{Backend, Endpoint, Name, SocketAddress},
    routing::{self, Evictions},
    serve::admin::{Filter, HealthCommand, Request, Responder},
    view,
};

impl Agent {
    pub(super) fn on_request(&mut self, request: Request, responder: Responder) {
        match request {
            Request::Status => responder.send(&self.status()),
            Request::Services => responder.send(&self.frontends().collect::<Vec<_>>()),
            Request::Backends => responder.send(&self.backends()),
            Request::Explain(service) => match self.explain(&service) {
                Some(explanation) => responder.send(&explanation),
                None => responder.fail(format!("this node proxies no Service {service}; `lb-agent services` lists those it does")),
            },
            Request::Health(command) => {
                match command {
                    HealthCommand::Show => {}
                    HealthCommand::Switch(mode) => self.switch_mode(Some(mode)),
                    HealthCommand::Reset => self.switch_mode(None),
                }
                responder.send(&view::HealthSwitch { mode: self.mode(), configured: self.configured_mode, switched: self.switched_mode.is_some() });
            }
            Request::Flows(filter) => self.list_flows(filter, responder),
            Request::Trace(filter) => {
                self.tracers.push((filter, responder));
                self.datapath.set_tracing(true);
            }
        }
    }

    fn evictions(&self) -> &dyn Evictions {
        self.monitor.evictions_in(self.mode())
    }

    fn frontends(&self) -> impl Iterator<Item = view::Frontend> {
        self.router
            .frontends(&self.cluster, &self.node, self.evictions())
            .map(|(service, frontend)| view::Frontend::new(service, frontend))
    }

    fn backends(&self) -> Vec<view::Backend> {
        let backends = self
            .router
            .backends()
            .map(|(backend, placement, _)| view::Backend {
                address: *backend,
                node: placement.node.clone(),
                health: self.health_of(backend),
                services: self.router.users_of(backend).to_vec(),
            });
        backends.collect()
    }

    fn health_of(&self, backend: &Backend) -> view::Health {
        let Some(report) = self
            .monitor
            .report(backend, self.clock.now(), self.datapath.traffic())
        else {
            let evidence = if self.router.users_of(backend).is_empty() {
                "not judged, as this node does not use it"
            } else {
                "not judged, as health is off for it"
            };
            return view::Health {
                state: State::Unknown.name().to_owned(),
                reason: None,
                evidence: evidence.to_owned(),
                seconds_in_state: None,
            };
        };
        view::Health {
            state: report.state.name().to_owned(),
            reason: if let State::Evicted(cause) = report.state {
                Some(cause.name().to_owned())
            } else {
                None
            },
            evidence: report.evidence,
            seconds_in_state: Some(report.age.as_secs_f64()),
        }
    }

    fn explain(&self, name: &Name) -> Option<view::Explanation> {
        let (service, slices) = (self.cluster.service(name)?, self.cluster.slices(name));
        let mut frontends = routing::route(service, slices, &self.node, self.evictions()).frontends;
        frontends.retain(|frontend| self.router.owner(&frontend.address) == Some(name));
        let mut in_maps = BTreeMap::<Backend, Vec<SocketAddress>>::new();
        for frontend in &frontends {
            self.datapath
                .read_backends(&frontend.address)
                .into_iter()
                .for_each(|backend| in_maps.entry(backend).or_default().push(frontend.address));
        }
        in_maps.values_mut().for_each(Vec::dedup);

        // Whatever is in the maps is shown, even if the apiserver has never heard of it.
        let mut endpoints: BTreeMap<Backend, Option<&Endpoint>> =
            in_maps.keys().map(|backend| (*backend, None)).collect();
        endpoints.extend(
            routing::endpoints_of(service, slices)
                .into_iter()
                .map(|(backend, endpoint)| (backend, Some(endpoint))),
        );
        let backends = endpoints
            .into_iter()
            .map(|(backend, endpoint)| view::ExplainedBackend {
                address: backend,
                node: endpoint.and_then(|endpoint| endpoint.node.clone()),
                apiserver: match endpoint {
                    None => "absent",
                    Some(Endpoint { ready: true, .. }) => "ready",
                    Some(Endpoint {
                        serving: true,
                        terminating: true,
                        ..
                    }) => "terminating",
                    Some(_) => "not_ready",
                }
                .to_owned(),
                health: self.health_of(&backend),
                in_maps: in_maps.remove(&backend).unwrap_or_default(),
            });

        let conflicts = self
            .router
            .conflicts()
            .filter(|conflict| [&conflict.winner, &conflict.loser].contains(&name));
        let unsupported = self
            .router
            .unsupported()
            .filter(|(service, _)| *service == name)
            .map(view::Unsupported::new);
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
            problems: (conflicts.map(|conflict| conflict.to_string()))
                .chain(unsupported.map(|port| port.to_string()))
                .chain(self.overflow_problems(|service| service == name))
                .collect(),
        })
    }

    fn overflow_problems(&self, wanted: impl Fn(&Name) -> bool) -> impl Iterator<Item = String> {
        let overflows = self
            .overflows
            .iter()
            .filter(move |(_, (service, _))| wanted(service));
        overflows.map(|(address, (service, overflow))| {
            format!("Service {service}: {address} {overflow}")
        })
    }

    pub(super) fn status(&self) -> view::Status {
        let source = self.source_status.get();
        let not_ready_reason = self.readiness.borrow().not_ready_reason.clone();
        let mut backends: BTreeMap<_, _> = State::NAMES
            .iter()
            .map(|name| (name.to_string(), 0))
            .collect();
        self.monitor.states().for_each(|state| {
            backends
                .get_mut(state.name())
                .into_iter()
                .for_each(|count| *count += 1)
        });
        let interface_problems = self.network.interfaces.iter().filter_map(|interface| {
            Some(format!(
                "{}: {}",
                interface.name,
                interface.problem.as_ref()?
            ))
        });
        view::Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: self.node.name.clone(),
            ready: not_ready_reason.is_none(),
            problems: (not_ready_reason
                .into_iter()
                .chain(self.network.problems.iter().cloned())
                .chain(interface_problems))
            .chain(self.overflow_problems(|_| true))
            .chain(self.datapath.flow_problems())
            .chain(self.saver.error().map(str::to_owned))
            .chain(self.audit_error.clone())
            .collect(),
            health_mode: self.mode(),
            source: view::Source {
                location: source.location,
                listed: self.is_listed,
                seconds_since_contact: source
                    .contact
                    .map(|contact| contact.elapsed().as_secs_f64()),
                error: source.error,
            },
            services: self.cluster.services().len(),
            backends,
            node_port_addresses: self.network.node_port_addresses.clone(),
            node_sockets: self.network.node_sockets.clone(),
            interfaces: self.network.interfaces.clone(),
            maps: (self
                .datapath
                .fill()
                .iter()
                .chain(&self.datapath.flow_fill()))
            .map(|fill| view::MapFill {
                name: fill.map.to_owned(),
                entries: fill.entries,
                capacity: fill.capacity,
            })
            .collect(),
            unsupported: self
                .router
                .unsupported()
                .map(view::Unsupported::new)
                .collect(),
            conflicts: self.router.conflicts().collect(),
        }
    }

    fn list_flows(&self, filter: Filter, responder: Responder) {
        let owners: BTreeMap<_, _> = self
            .router
            .owners()
            .map(|(address, service)| (*address, service.clone()))
            .collect();
        let flows = self.datapath.flows().clone();
        tokio::task::spawn_blocking(move || {
            let listed = flows.list(&mut |flow| {
                let service = owners
                    .get(&flow.original_destination)
                    .or_else(|| owners.get(&flow.original_destination.as_node_port()));
                if filter.admits(service, Some(flow.client.ip()), Some(flow.backend.address)) {
                    responder.send_blocking(&view::Flow {
                        service: service.cloned(),
                        protocol: flow.original_destination.protocol,
                        client: flow.client,
                        frontend: flow.original_destination.socket_addr(),
                        backend: flow.backend.socket_addr(),
                        state: flow.phase.to_owned(),
                        path: flow.path.to_owned(),
                        retries: flow.retries,
                        idle_seconds: flow.idle.as_secs_f64(),
                    });
                }
            });
            if let Err(error) = listed {
                responder.fail(format!("cannot read the flow tables: {error}"));
            }
        });
    }

    pub(super) fn on_decisions(&mut self, decisions: impl Iterator<Item = Decision>) {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        for decision in decisions {
            if let Some(client) = decision.client {
                tracing::debug!(
                    "{} for a flow from port {} to {}",
                    decision.name,
                    client.port(),
                    decision.original_destination
                );
            }
            let service = self.router.service_at(&decision.original_destination);
            let trace = view::Trace {
                time: time.clone(),
                service: service.cloned(),
                protocol: decision.original_destination.protocol,
                client: decision.client,
                frontend: decision.original_destination.socket_addr(),
                backend: decision.backend.map(|backend| backend.socket_addr()),
                decision: decision.name.to_owned(),
                dropped: decision.is_drop,
            };
            let (client, backend) = (
                trace.client.map(|client| client.ip()),
                trace.backend.map(|backend| backend.ip()),
            );
            self.tracers
                .iter()
                .filter(|(filter, _)| filter.admits(service, client, backend))
                .for_each(|(_, responder)| responder.send(&trace));
        }
    }

    pub(super) fn drop_gone_tracers(&mut self) {
        let had_any = !self.tracers.is_empty();
        self.tracers.retain(|(_, responder)| !responder.is_gone());
        if had_any && self.tracers.is_empty() {
            self.datapath.set_tracing(false);
        }
    }
}
