//! Feeding the health monitor, and acting on what it finds.

use tokio::sync::mpsc;

use super::Agent;
use crate::{
    health::{Event, Mode, Monitor, Outcome, Probe, State, prober::Outcomes},
    model::{Backend, Change},
};

impl Agent {
    pub(super) fn mode(&self) -> Mode {
        self.switched_mode.unwrap_or(self.configured_mode)
    }

    /// `None` returns to what the flag says.
    pub(super) fn switch_mode(&mut self, switched: Option<Mode>) {
        let old = self.mode();
        self.switched_mode = switched;
        let new = self.mode();
        tracing::warn!("health is switched from {} to {}", old.name(), new.name());
        if (old == Mode::Off) != (new == Mode::Off) {
            self.monitor = Monitor::new(self.health_settings.clone(), self.node.name.clone());
            self.monitor.set_node_count(self.cluster.node_count());
            for (backend, placement, _) in self
                .router
                .backends()
                .filter(|(_, _, judged)| *judged && new != Mode::Off)
            {
                self.monitor
                    .track(*backend, placement.clone(), self.clock.now());
            }
        }
        self.datapath.set_retry(new == Mode::Enforce);
        self.router.touch_all();
        self.reroute();
        self.saver.mark();
    }

    pub(super) fn on_signals(&mut self, backends: impl Iterator<Item = Backend>) {
        for backend in backends {
            self.monitor
                .on_signal(&backend, self.clock.now(), self.datapath.traffic());
        }
    }

    pub(super) fn on_outcomes(
        &mut self,
        first: Outcomes,
        more: &mut mpsc::UnboundedReceiver<Outcomes>,
    ) {
        let more = std::iter::from_fn(|| more.try_recv().ok()).flatten();
        for (probe, outcome) in first.into_iter().chain(more) {
            self.on_outcome(&probe, outcome);
        }
    }

    fn on_outcome(&mut self, probe: &Probe, outcome: Outcome) {
        self.metrics.probes.with(outcome.name()).inc();
        self.monitor
            .on_outcome(probe, outcome, self.clock.now(), self.datapath.traffic());
    }

    pub(super) fn send_probes(&mut self) {
        while let Some(probe) = self
            .monitor
            .poll_probe(self.clock.now(), self.datapath.traffic())
        {
            if self.router.service_at(&probe.target).is_some() {
                // It would be balanced, here or on the target's node, and might reach another.
                self.on_outcome(&probe, Outcome::Inconclusive);
            } else {
                // If the prober has stopped, its outcomes' channel says so.
                let _ = self.probes.send(probe);
            }
        }
    }

    pub(super) fn tell_monitor_of(&mut self, node: &str) {
        if let Some(node) = self.cluster.node(node) {
            self.monitor
                .on_node(node, self.clock.now(), self.datapath.traffic());
        }
    }

    pub(super) fn take_health_events(&mut self) {
        while let Some(event) = self.monitor.poll_event() {
            match event {
                Event::Verdict {
                    backend,
                    from,
                    to,
                    evidence,
                } => self.on_verdict(&backend, from, to, &evidence),
                Event::NodeVerdict {
                    node,
                    is_silent: true,
                } => tracing::warn!("the node {node} has gone silent"),
                Event::NodeVerdict {
                    node,
                    is_silent: false,
                } => tracing::info!("the node {node} is no longer silent"),
                Event::NeedNode(node) => {
                    self.tell_monitor_of(&node);
                    self.apiserver
                        .iter()
                        .filter(|_| node != self.node.name)
                        .for_each(|source| source.fetch_node(node.clone()));
                }
                // A fetched Node can be fetched again; one from a file cannot.
                Event::DoneWithNode(node)
                    if self.apiserver.is_some()
                        && node != self.node.name
                        && !self.monitor.is_tracking_node(&node) =>
                {
                    self.cluster.apply(Change::Node(node, None), &mut |_| {});
                }
                Event::DoneWithNode(_) => {}
            }
        }
    }

    fn on_verdict(&mut self, backend: &Backend, from: State, to: State, evidence: &str) {
        let services = self
            .router
            .users_of(backend)
            .iter()
            .map(|service| service.as_str())
            .collect::<Vec<_>>()
            .join(",");
        let verb = if self.mode() == Mode::Enforce {
            "evicted"
        } else {
            "would evict"
        };
        match (from, to) {
            (State::Evicted(_), State::Evicted(cause)) => tracing::info!(
                services,
                reason = cause.name(),
                "{backend} stays out: {evidence}"
            ),
            (_, State::Evicted(cause)) => {
                tracing::warn!(
                    services,
                    reason = cause.name(),
                    "{verb} {backend}: {evidence}"
                );
                self.metrics.evictions.with(cause.name()).inc();
            }
            (State::Evicted(_), _) => {
                tracing::info!(
                    services,
                    state = to.name(),
                    "restored {backend}: {evidence}"
                );
                self.metrics.restorations.inc();
            }
            _ => return tracing::info!(services, "{backend} is {}: {evidence}", to.name()),
        }
        self.datapath.set_verdicts(self.datapath.verdicts() + 1);
        self.router.touch_users_of(backend);
        self.saver.mark();
    }
}
