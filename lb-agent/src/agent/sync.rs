//! From the source's changes and health's verdicts to the maps.

use std::time::Instant;

use tokio::sync::mpsc;

use super::{Agent, allocator};
use crate::{
    health::Mode,
    model::{Change, Frontend, Name, Node},
    routing::Update,
    view,
};

/// Changes taken in one go, so that a Service with many is routed once, yet probes go on.
const MAX_BATCH: usize = 256;

impl Agent {
    pub(super) fn on_changes(&mut self, first: Change, more: &mut mpsc::Receiver<Change>) {
        let started = Instant::now();
        let apiservers = apiserver_service();
        let (mut is_listing, mut is_news, mut has_apiserver_news) = (false, false, false);
        for change in std::iter::once(first)
            .chain(std::iter::from_fn(|| more.try_recv().ok()))
            .take(MAX_BATCH)
        {
            is_listing |= matches!(change, Change::Listed(_));
            let node = match &change {
                Change::Node(name, node) if self.cluster.node(name) != node.as_ref() => {
                    Some(name.clone())
                }
                _ => None,
            };
            self.cluster.apply(change, &mut |service| {
                self.router.touch(service);
                is_news = true;
                has_apiserver_news |= *service == apiservers;
            });
            if let Some(name) = node {
                is_news |= self.on_node(&name);
            }
        }
        self.monitor.set_node_count(self.cluster.node_count());
        if has_apiserver_news {
            self.learn_apiservers();
        }
        if is_news || is_listing {
            self.revision += 1;
            self.datapath.set_revision(self.revision);
            self.saver.mark();
            self.reroute();
        }
        if is_listing {
            self.finish_listing();
            self.metrics
                .sync_duration_seconds
                .observe(started.elapsed().as_secs_f64());
        } else if is_news {
            self.metrics
                .programming_duration_seconds
                .observe(started.elapsed().as_secs_f64());
        }
    }

    fn finish_listing(&mut self) {
        self.router.release_adopted();
        self.reroute();
        self.datapath.set_synced();
        self.is_complete = true;
        self.publish_readiness();
        if !std::mem::replace(&mut self.is_listed, true) {
            tracing::info!(
                services = self.cluster.services().len(),
                "the maps hold the first full list"
            );
        }
        allocator::release_free_memory();
    }

    /// True if routing may change.
    fn on_node(&mut self, name: &str) -> bool {
        self.saver.mark();
        self.tell_monitor_of(name);
        if *name != *self.node.name {
            return false;
        }
        // A Node that has been deleted is leaving, but its addresses and zone still hold.
        let node = self.cluster.node(name).cloned().unwrap_or_else(|| Node {
            leaving: true,
            ..self.node.clone()
        });
        let moved = (&node.zone, &node.addresses) != (&self.node.zone, &self.node.addresses);
        self.node = node;
        self.publish_readiness();
        if moved {
            self.datapath.set_node_addresses(&self.node.addresses);
            self.router.touch_all();
        }
        moved
    }

    pub(super) fn learn_apiservers(&self) {
        let Some(source) = &self.apiserver else {
            return;
        };
        let servers = self
            .cluster
            .slices(&apiserver_service())
            .iter()
            .flat_map(|slice| {
                let ports = slice.ports.iter().filter(|port| &*port.name == "https");
                ports.flat_map(|port| {
                    slice
                        .endpoints
                        .iter()
                        .map(|endpoint| (endpoint.address, port.port).into())
                })
            });
        let servers: Vec<_> = servers.collect();
        // The last apiserver to shut down removes itself, and is still the best place to look.
        if !servers.is_empty() {
            source.learn(servers);
        }
    }

    /// Routes every Service that was touched, by the source or by a verdict.
    pub(super) fn reroute(&mut self) {
        loop {
            self.take_health_events();
            let health = self.monitor.evictions_in(self.mode());
            let Some((service, updates)) = self.router.poll(&self.cluster, &self.node, health)
            else {
                break;
            };
            for update in updates {
                self.apply(&service, update);
            }
        }
        self.datapath.commit();
    }

    fn apply(&mut self, service: &Name, update: Update) {
        match update {
            Update::Track {
                backend,
                placement,
                judged,
            } => {
                self.datapath.traffic_mut().watch(&backend);
                if judged && self.mode() != Mode::Off {
                    self.monitor.track(backend, placement, self.clock.now());
                } else {
                    self.monitor.forget(&backend);
                }
            }
            Update::Forget(backend) => {
                self.datapath.traffic_mut().unwatch(&backend);
                self.monitor.forget(&backend);
            }
            Update::Program(frontend) => self.program(service, &frontend),
            Update::Withdraw(address) => {
                self.datapath.withdraw(&address);
                self.overflows.remove(&address);
                self.failing_open.remove(&address);
            }
            Update::HealthCheck(check) => self.health_checks.set(service, check),
            Update::Conflict(conflict) => tracing::warn!("{conflict}"),
            Update::Unsupported(port) => {
                tracing::warn!("{}", view::Unsupported::new((service, &port)))
            }
        }
    }

    fn program(&mut self, service: &Name, frontend: &Frontend) {
        let address = frontend.address;
        if let Some(overflow) = self.datapath.program(frontend) {
            if self
                .overflows
                .insert(address, (service.clone(), overflow))
                .is_none()
            {
                tracing::error!("Service {service}: {address} {overflow}");
            }
        } else if self.overflows.remove(&address).is_some() {
            tracing::info!("Service {service}: {address} fits the maps again");
        }
        if !frontend.pools().any(|pool| pool.fail_open) {
            self.failing_open.remove(&address);
        } else if self.failing_open.insert(address) {
            tracing::warn!(
                "Service {service}: every backend of {address} is evicted, so all are in use"
            );
        }
    }
}

fn apiserver_service() -> Name {
    Name::new("default", "kubernetes")
}
