//! Answering the admin socket.

use std::collections::BTreeMap;

use super::Agent;
use crate::{
    serve::admin::{Filter, HealthCommand, Request, Responder},
    view,
};

impl Agent {
    pub(super) fn on_request(&mut self, request: Request, responder: Responder) {
        let (now, traffic) = (self.clock.now(), self.datapath.traffic());
        match request {
            Request::Status => responder.send(&self.status()),
            Request::Services => responder.send(&self.reconciler.frontends()),
            Request::Backends => responder.send(&self.reconciler.backends(now, traffic)),
            Request::Explain(service) => match self.explain(&service) {
                Some(explanation) => responder.send(&explanation),
                None => responder.fail(format!(
                    "this node proxies no Service {service}; `lb-agent services` lists those it does"
                )),
            },
            Request::Health(command) => {
                match command {
                    HealthCommand::Show => {}
                    HealthCommand::Switch(mode) => self.reconciler.switch_mode(Some(mode), now),
                    HealthCommand::Reset => self.reconciler.switch_mode(None, now),
                }
                self.settle();
                responder.send(&self.reconciler.health_switch());
            }
            Request::Flows(filter) => self.list_flows(filter, responder),
            Request::Trace(filter) => {
                self.tracers.add(filter, responder);
                self.datapath.set_tracing(true);
            }
        }
    }

    fn list_flows(&self, filter: Filter, responder: Responder) {
        let owners: BTreeMap<_, _> = self
            .reconciler
            .router()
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
                    responder.send_blocking(&view::Flow::new(service, &flow));
                }
            });
            if let Err(error) = listed {
                responder.fail(format!("cannot read the flow tables: {error}"));
            }
        });
    }
}
