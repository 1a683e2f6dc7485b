//! Node probes. One covers all of a node's backends, even those that a policy hides from us.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use super::{Event, Monitor, Observer};
use crate::{
    health::{
        Moment, Outcome, Probe, Settings, Traffic,
        probe::{Subject, can_probe},
        schedule::Class,
        series::{Failure, Series},
    },
    model::{Backend, Node, NodeName, Protocol, SocketAddress},
};

/// In a larger cluster a Node is fetched only once one of its backends is used.
const SMALL_CLUSTER: u32 = 100;

#[derive(Default)]
pub struct NodeRecord {
    pub probes: Series,
    /// Empty until the Node has been fetched.
    pub addresses: Box<[IpAddr]>,
    pub is_silent: bool,
    silent_since: Moment,
    pub back_at: Moment,
    /// One of its backends has been declared dead since it last answered.
    pub has_dead: bool,
    port: u16,
    known_since: Moment,
    is_requested: bool,
    pub backends: BTreeSet<Backend>,
}

impl NodeRecord {
    pub fn silent_since(&self) -> Option<Moment> {
        self.is_silent.then_some(self.silent_since)
    }

    pub fn is_unprobeable(&self, settings: &Settings) -> bool {
        !self.probes.proven && self.probes.has_fallen(settings)
    }

    fn target(&self) -> Option<SocketAddress> {
        Some(SocketAddress::new(
            *self.addresses.first()?,
            self.port,
            Protocol::Tcp,
        ))
    }
}

impl Monitor {
    /// Returns the one copy of the name that all its backends share.
    pub(super) fn join_node(&mut self, name: NodeName, backend: Backend, now: Moment) -> NodeName {
        let name = self
            .nodes
            .get_key_value(&name)
            .map_or(name, |(shared, _)| shared.clone());
        let node = self.nodes.entry(name.clone()).or_insert_with(|| {
            let saved = self.remembered.nodes.get(&name).copied();
            let is_silent = saved == Some(true);
            let probes = Series::restored(
                saved.is_some(),
                is_silent.then_some(Failure::TimedOut),
                now,
                &self.settings,
            );
            NodeRecord {
                probes,
                is_silent,
                silent_since: now,
                ..NodeRecord::default()
            }
        });
        node.backends.insert(backend);
        if self.node_count <= SMALL_CLUSTER || node.probes.proven {
            self.request_node(&name);
        }
        name
    }

    pub(super) fn leave_node(&mut self, name: &NodeName, backend: &Backend) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        node.backends.remove(backend);
        if node.backends.is_empty() {
            self.schedule
                .book(&Subject::Node(name.clone()), &mut node.probes.ticket, None);
            self.nodes.remove(name);
            self.events.push_back(Event::DoneWithNode(name.clone()));
        }
    }

    fn request_node(&mut self, name: &NodeName) {
        if let Some(node) = self.nodes.get_mut(name)
            && !std::mem::replace(&mut node.is_requested, true)
        {
            self.events.push_back(Event::NeedNode(name.clone()));
        }
    }

    pub fn is_tracking_node(&self, name: &str) -> bool {
        self.nodes.contains_key(name)
    }

    /// A Node has been fetched.
    pub fn on_node(&mut self, fetched: &Node, now: Moment, observer: &impl Observer) {
        let Some(node) = self.nodes.get_mut(&fetched.name) else {
            return;
        };
        let old_target = node.target();
        (node.addresses, node.port) = (fetched.addresses.clone(), fetched.kubelet_port);
        if old_target == node.target() {
            return;
        }
        node.known_since = now;
        if old_target.is_some() {
            // What we knew was of another address.
            self.schedule.book(
                &Subject::Node(fetched.name.clone()),
                &mut node.probes.ticket,
                None,
            );
            node.probes = Series::default();
            self.set_silent(&fetched.name, false, now, observer);
        }
        self.book_node(&fetched.name);
    }

    pub(super) fn on_node_used(&mut self, name: &NodeName, is_troubled: bool, now: Moment) {
        self.request_node(name);
        if let Some(node) = self
            .nodes
            .get_mut(name)
            .filter(|node| is_troubled && node.probes.proven)
        {
            node.probes.alarm(now);
            self.book_node(name);
        }
    }

    pub(super) fn send_to_node(
        &mut self,
        name: &NodeName,
        now: Moment,
    ) -> Option<(SocketAddress, Duration)> {
        let node = self.nodes.get_mut(name)?;
        let probe = (
            node.target()?,
            node.probes.on_sent(now, None, &self.settings),
        );
        self.book_node(name);
        Some(probe)
    }

    pub(super) fn on_node_outcome(
        &mut self,
        name: &NodeName,
        probe: &Probe,
        outcome: Outcome,
        now: Moment,
        observer: &impl Observer,
    ) {
        let Some(node) = self
            .nodes
            .get_mut(name)
            .filter(|node| node.target() == Some(probe.target))
        else {
            return;
        };
        let (was_proven, failures_before) = (node.probes.proven, node.probes.failures);
        // Whether anything listens is beside the point: a reset shows a living kernel.
        let outcome = if let Outcome::Refused(round_trip) = outcome {
            Outcome::Passed(round_trip)
        } else {
            outcome
        };
        if matches!(outcome, Outcome::Passed(_)) {
            self.suspects.contact_at = self.suspects.contact_at.max(probe.sent_at);
        }
        node.probes.on_outcome(probe.sent_at, outcome);
        self.saved_version += u64::from(was_proven != node.probes.proven);

        let probes = &node.probes;
        let is_silent = if node.is_silent {
            probes.passes < self.settings.rise
        } else {
            probes.proven && probes.has_fallen(&self.settings)
        };
        let is_back = node.is_silent && probes.passes > 0;
        let is_doubt_new = (failures_before == 0) != (probes.failures == 0);
        // One step early, so that the backends' probes are back by the time the node's are.
        let warning = (self.settings.fall - 1).max(1);
        if probes.proven
            && !node.is_silent
            && failures_before < warning
            && probes.failures >= warning
        {
            self.alarm_backends(name, now);
        }
        if is_back {
            self.doubt_deaths_on(name, now);
        }
        self.set_silent(name, is_silent, now, observer);
        if is_doubt_new {
            self.listen_to_streams(name, now, observer);
        }
        self.book_node(name);
    }

    /// Plain UDP is never probed, so only its streams can speak for its node.
    fn listen_to_streams(&mut self, name: &NodeName, now: Moment, observer: &impl Observer) {
        let backends = self
            .nodes
            .get(name)
            .into_iter()
            .flat_map(|node| &node.backends);
        for backend in Vec::from_iter(backends.filter(|backend| !can_probe(backend)).copied()) {
            self.review_suspect(&backend, &observer.traffic(&backend, now), now);
        }
    }

    pub(super) fn probe_node_now(&mut self, name: &NodeName, now: Moment) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.probes.press(now);
            self.book_node(name);
        }
    }

    pub(super) fn probe_a_living_node(&mut self, now: Moment) {
        let living = self.nodes.iter().find(|(_, node)| node.probes.passes > 0);
        if let Some(name) = living.map(|(name, _)| name.clone()) {
            self.probe_node_now(&name, now);
        }
    }

    /// Those whose probes fail and have never passed, as when a firewall drops them.
    pub fn unprobeable_nodes(&self) -> impl Iterator<Item = &NodeName> {
        let nodes = self
            .nodes
            .iter()
            .filter(|(_, node)| node.is_unprobeable(&self.settings));
        nodes.map(|(name, _)| name)
    }

    /// A backend that answers while its node's probes fail shows that those prove nothing.
    pub(super) fn vouch_for_node(
        &mut self,
        name: &NodeName,
        passed_at: Moment,
        traffic: &Traffic,
        now: Moment,
        observer: &impl Observer,
    ) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        let since = node.probes.failing_since;
        let answered_at = if traffic.answered_after(since, now) {
            passed_at.max(traffic.answered_at)
        } else {
            passed_at
        };
        if node.probes.failures > 0 {
            node.probes.contradict(answered_at, &self.settings);
            if !node.probes.proven {
                self.set_silent(name, false, now, observer);
            }
            self.book_node(name);
        }
    }

    pub(super) fn recheck_silent_nodes(&mut self, now: Moment) {
        let silent: Vec<_> = self
            .nodes
            .iter()
            .filter(|(_, node)| node.is_silent)
            .map(|(name, _)| name.clone())
            .collect();
        for name in silent {
            self.probe_node_now(&name, now);
        }
    }

    fn set_silent(
        &mut self,
        name: &NodeName,
        is_silent: bool,
        now: Moment,
        observer: &impl Observer,
    ) {
        let Some(node) = self
            .nodes
            .get_mut(name)
            .filter(|node| node.is_silent != is_silent)
        else {
            return;
        };
        (node.is_silent, node.silent_since) = (is_silent, node.probes.failing_since);
        let backends = node.backends.clone();
        self.events.push_back(Event::NodeVerdict {
            node: name.clone(),
            is_silent,
        });
        self.saved_version += 1;
        if is_silent {
            self.events.push_back(Event::NeedNode(name.clone()));
        } else {
            node.back_at = now;
            self.alarm_backends(name, now);
        }
        for backend in &backends {
            self.review(backend, observer.traffic(backend, now), now);
            self.book_backend(backend, now);
        }
    }

    fn alarm_backends(&mut self, name: &NodeName, now: Moment) {
        for backend in self
            .nodes
            .get(name)
            .map(|node| node.backends.clone())
            .unwrap_or_default()
        {
            if let Some(record) = self
                .backends
                .get_mut(&backend)
                .filter(|record| record.probes.proven)
            {
                record.probes.press(now);
                self.book_backend(&backend, now);
            }
        }
    }

    fn book_node(&mut self, name: &NodeName) {
        let interval = self.pace(self.settings.interval / 2, 1);
        let first_delay = interval.mul_f64(self.stagger(name));
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        let mut ticket = node
            .probes
            .next((Class::Node, interval), node.is_silent, &self.settings);
        if node.probes.is_untried() && ticket.class != Class::Urgent {
            ticket.due = node.known_since + first_delay;
        }
        let is_probed = node.target().is_some() && *name != self.own_node;
        self.schedule.book(
            &Subject::Node(name.clone()),
            &mut node.probes.ticket,
            is_probed.then_some(ticket),
        );
    }
}
