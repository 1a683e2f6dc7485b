//! Feeding the health monitor, and acting on what it finds.

use std::{collections::BTreeMap, time::Duration};

use super::{Effect, Reconciler, Tally, Urgency};
use crate::{
    datapath::Switch,
    events::Reason,
    health::{
        Complaint, Errand, Event, Found, Life, Mode, Moment, Monitor, Observer, Outcome, Probe,
        State, Survey,
    },
    model::{Backend, Change, Name},
};

/// The reason of an eviction by an application probe.
pub const CHECK_FAILED: &str = "check_failed";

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
            let cleared = self
                .monitor
                .suspects()
                .map(|backend| Effect::SetSuspect(*backend, None));
            self.effects.extend(cleared);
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

    fn resets(&self) -> bool {
        self.config.health.resets == Switch::On
    }

    pub(super) fn poll_survey(&mut self, now: Moment) -> Option<Survey> {
        let mut survey = self.monitor.poll_survey(now)?;
        if !(self.resets() && self.mode() == Mode::Enforce) {
            let waking = survey
                .values_mut()
                .filter(|errand| **errand == Errand::Wake);
            waking.for_each(|errand| *errand = Errand::CountResettable);
        }
        Some(survey)
    }

    /// Tells what an [`Effect::Survey`] has found and how long it took, or `None` if it has failed.
    pub fn on_survey(
        &mut self,
        result: Option<(BTreeMap<Backend, Found>, Duration)>,
        now: Moment,
        observer: &impl Observer,
    ) {
        match result {
            Some((found, cost)) => self.monitor.on_survey(&found, cost, now, observer),
            None => self.monitor.on_survey_failed(now),
        }
    }

    pub(super) fn set_check_targets(&mut self, service: &Name, targets: Vec<Backend>, now: Moment) {
        let is_allowed =
            self.config.health.application_probes == Switch::On && self.mode() != Mode::Off;
        let check = self
            .cluster
            .service(service)
            .and_then(|service| service.check.clone());
        self.monitor.set_checks(
            service,
            check.filter(|_| is_allowed).map(|check| (check, targets)),
            now,
        );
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
            Event::Regraded(backend) => {
                self.router.touch_users_of(&backend);
                self.count_verdict();
            }
            Event::Suspect(backend, life) => self.on_suspect(backend, life, now, observer),
            Event::Cleared(backend) => {
                self.maps.is_uncommitted = true;
                self.effects.push_back(Effect::SetSuspect(backend, None));
            }
            Event::Woke(backend, connections) if self.resets() => {
                let verb = if self.mode() == Mode::Enforce {
                    "resetting"
                } else {
                    "would reset"
                };
                tracing::info!(connections, "{verb} the connections to {backend}");
                self.record_action(&backend, Reason::ConnectionsReset, None);
            }
            Event::Woke(..) => {}
            Event::NeedSiblings(backend) => {
                let siblings = self.router.siblings_of(&backend).collect();
                self.monitor.set_siblings(&backend, siblings);
            }
            Event::CheckVerdict {
                service,
                target,
                complaint,
            } => self.on_check_verdict(&service, &target, complaint),
            Event::CheckRegraded(service) => {
                self.router.touch(&service);
                self.count_verdict();
            }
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
                    self.cluster.apply(Change::Node(node, None), &mut |_, _| {});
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
        let verb = self.eviction_verb();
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
                    .push_back(Effect::Count(Tally::Eviction(cause.name())));
                self.record_action(backend, Reason::BackendEvicted, Some(cause.name()));
            }
            (State::Evicted(_), _) => {
                tracing::info!(
                    services,
                    state = to.name(),
                    "restored {backend}: {evidence}"
                );
                self.effects.push_back(Effect::Count(Tally::Restoration));
                self.record_action(backend, Reason::BackendRestored, None);
            }
            _ => tracing::info!(services, "{backend} is {}: {evidence}", to.name()),
        }
    }

    /// Tells each Service that health has acted for. It has not while it only observes.
    fn record_action(&mut self, backend: &Backend, reason: Reason, cause: Option<&str>) {
        if self.mode() != Mode::Enforce {
            return;
        }
        let node = (self.router.placement(backend)).and_then(|it| it.node.as_ref());
        let place = node.map(|node| format!(" on {node}")).unwrap_or_default();
        let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
        for service in self.router.users_of(backend).to_vec() {
            if self
                .cluster
                .service(&service)
                .is_some_and(|it| !it.health_off)
            {
                self.record(&service, reason, format!("{backend}{place}{cause}"));
            }
        }
    }

    fn eviction_verb(&self) -> &'static str {
        if self.mode() == Mode::Enforce {
            "evicted"
        } else {
            "would evict"
        }
    }

    fn on_suspect(&mut self, backend: Backend, life: Life, now: Moment, observer: &impl Observer) {
        if let Some(report) = self
            .monitor
            .report(&backend, now, observer)
            .filter(|_| life != Life::Possible)
        {
            tracing::warn!("{backend} is dead: {}", report.evidence);
            self.effects.push_back(Effect::Count(Tally::Death));
        }
        // The programs themselves hold back while health only observes.
        let resets = life == Life::Dead { may_reset: true } && self.resets();
        self.maps.is_uncommitted = true;
        self.effects
            .push_back(Effect::SetSuspect(backend, Some(resets)));
    }

    fn on_check_verdict(&mut self, service: &Name, target: &Backend, complaint: Option<Complaint>) {
        let (services, address) = (service.as_str(), target.address);
        let (tally, reason, detail) = if let Some(complaint) = complaint {
            tracing::warn!(
                services,
                reason = CHECK_FAILED,
                "{} {address}: the application probe {complaint}",
                self.eviction_verb()
            );
            let detail = format!("{address} ({CHECK_FAILED})");
            (
                Tally::Eviction(CHECK_FAILED),
                Reason::BackendEvicted,
                detail,
            )
        } else {
            tracing::info!(
                services,
                "restored {address}: the application probe no longer fails"
            );
            (
                Tally::Restoration,
                Reason::BackendRestored,
                address.to_string(),
            )
        };
        if self.mode() == Mode::Enforce {
            self.record(service, reason, detail);
        }
        self.effects.push_back(Effect::Count(tally));
        self.router.touch(service);
        self.count_verdict();
    }

    fn count_verdict(&mut self) {
        self.maps.verdicts += 1;
        self.effects
            .push_back(Effect::SetVerdicts(self.maps.verdicts));
        self.saving.mark(Urgency::Prompt);
    }
}
