//! Passing the programs' decisions on to those who run `lb-agent trace`.

use std::time::SystemTime;

use crate::{
    datapath::Decision,
    routing::Router,
    serve::admin::{Filter, Responder},
    view,
};

#[derive(Default)]
pub struct Tracers(Vec<(Filter, Responder)>);

impl Tracers {
    pub fn add(&mut self, filter: Filter, responder: Responder) {
        self.0.push((filter, responder));
    }

    /// True if the last one has just gone.
    pub fn drop_gone(&mut self) -> bool {
        let had_any = !self.0.is_empty();
        self.0.retain(|(_, responder)| !responder.is_gone());
        had_any && self.0.is_empty()
    }

    pub fn show(&self, decisions: impl Iterator<Item = Decision>, router: &Router) {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        for decision in decisions {
            let (name, destination) = (decision.name, decision.original_destination);
            if let Some(client) = decision.client {
                tracing::debug!(
                    "{name} for a flow from port {} to {destination}",
                    client.port()
                );
            }
            let service = router.service_at(&destination);
            let trace = view::Trace {
                time: time.clone(),
                service: service.cloned(),
                protocol: destination.protocol,
                client: decision.client,
                frontend: destination.socket_addr(),
                backend: decision.backend.map(|backend| backend.socket_addr()),
                decision: name.to_owned(),
                dropped: decision.is_drop,
            };
            let [client, backend] =
                [trace.client, trace.backend].map(|end| end.map(|end| end.ip()));
            for (filter, responder) in &self.0 {
                if filter.admits(service, client, backend) {
                    responder.send(&trace);
                }
            }
        }
    }
}
