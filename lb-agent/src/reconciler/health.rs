//! Feeding the health monitor, and acting on what it finds.

use super::{Effect, Reconciler, Tally, Urgency};
use crate::{
    health::{Event, Mode, Moment, Monitor, Observer, Outcome, Probe, State},
    model::{Backend, Change, Name},
};

impl Reconciler {
    pub fn mode(&self) -> Mode {
        self.switched_mode.unwrap_or(self.config.health_mode)
    }

    /// `None` returns to what the flag says.
    pub fn switch_mode(&mut self, switched: Option<Mode>, now: Moment) {
        let old = self.mode();
        self.switched_mode = switched;
        let new = self.mode();
        tracing::warn!("health is switched from {} to {}", old.name(), new.name());
        if (old == Mode::Off) != (new == Mode::Off) {
            self.monitor = Monitor::new(self.config.health.clone(), self.node.name.clone());
            self.monitor.set_node_count(self.cluster.node_count());
            for (backend, placement, judged) in self.router.backends() {
                if judged && new != Mode::Off {
                    self.monitor.track(*backend, placement.clone(), now);
                }
            }
        }
        self.effects
            .push_back(Effect::SetRetry(new == Mode::Enforce));
        self.router.touch_all();
        self.saving.mark(Urgency::AtOnce);
    }

    /// The datapath has asked us to look at a backend.
    pub fn on_signal(&mut self, backend: &Backend, now: Moment, observer: &impl Observer) {
        self.monitor.on_signal(backend, now, observer);
    }

    pub fn on_outcome(
        &mut self,
        probe: &Probe,
        outcome: Outcome,
        now: Moment,
        observer: &impl Observer,
    ) {
        self.effects.push_back(Effect::Count(Tally::Probe(outcome)));
        self.monitor.on_outcome(probe, outcome, now, observer);
    }

    /// One of this node's uplinks has come back up.
    pub fn on_link_restored(&mut self, now: Moment) {
        self.monitor.on_link_restored(now);
    }

    pub(super) fn send_probe(&mut self, probe: Probe, now: Moment, observer: &impl Observer) {
        if self.router.service_at(&probe.target).is_some() {
            // It would be balanced, here or on the target's node, and might reach another.
            self.on_outcome(&probe, Outcome::Inconclusive, now, observer);
        } else {
            self.effects.push_back(Effect::Probe(probe));
        }
    }

    pub(super) fn tell_monitor_of(&mut self, node: &str, now: Moment, observer: &impl Observer) {
        if let Some(node) = self.cluster.node(node) {
            self.monitor.on_node(node, now, observer);
        }
    }

    pub(super) fn on_health_event(&mut self, event: Event, now: Moment, observer: &impl Observer) {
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
                self.tell_monitor_of(&node, now, observer);
                if node != self.node.name {
                    self.effects.push_back(Effect::FetchNode(node));
                }
            }
            Event::DoneWithNode(node) => {
                if self.config.fetches_nodes
                    && node != self.node.name
                    && !self.monitor.is_tracking_node(&node)
                {
                    self.cluster.apply(Change::Node(node, None), &mut |_| {});
                }
            }
        }
    }

    fn on_verdict(&mut self, backend: &Backend, from: State, to: State, evidence: &str) {
        let services: Vec<_> = self
            .router
            .users_of(backend)
            .iter()
            .map(Name::as_str)
            .collect();
        let services = services.join(",");
        let verb = if self.mode() == Mode::Enforce {
            "evicted"
        } else {
            "would evict"
        };
        match (from, to) {
            (State::Evicted(_), State::Evicted(cause)) => {
                tracing::info!(
                    services,
                    reason = cause.name(),
                    "{backend} stays out: {evidence}"
                );
            }
            (_, State::Evicted(cause)) => {
                tracing::warn!(
                    services,
                    reason = cause.name(),
                    "{verb} {backend}: {evidence}"
                );
                self.effects
                    .push_back(Effect::Count(Tally::Eviction(cause)));
            }
            (State::Evicted(_), _) => {
                tracing::info!(
                    services,
                    state = to.name(),
                    "restored {backend}: {evidence}"
                );
                self.effects.push_back(Effect::Count(Tally::Restoration));
            }
            _ => return tracing::info!(services, "{backend} is {}: {evidence}", to.name()),
        }
        self.maps.verdicts += 1;
        self.effects
            .push_back(Effect::SetVerdicts(self.maps.verdicts));
        self.router.touch_users_of(backend);
        self.saving.mark(Urgency::Prompt);
    }
}
