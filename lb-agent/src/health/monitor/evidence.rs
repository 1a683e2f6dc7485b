//! Gathering what bears on a backend: its probes, its node, and its pod's other ports.

use super::{Listing, Monitor, Record, nodes::NodeRecord};
use crate::{
    health::{
        Cause, Moment, State, Traffic, probe::can_probe, silence::Silence, verdict::Evidence,
    },
    model::{Backend, Protocol},
};

impl Monitor {
    pub(super) fn evidence<'a>(
        &self,
        backend: &Backend,
        record: &'a Record,
        traffic: Traffic,
    ) -> Evidence<'a> {
        let node = self.node_of(record);
        Evidence {
            probes: can_probe(backend).then_some(&record.probes),
            traffic,
            node_silent_since: node.and_then(NodeRecord::silent_since),
            node_back_at: node.map_or(Moment::LONG_AGO, |node| node.back_at),
            is_pod_silent: !can_probe(backend)
                && !self.is_on_host_network(backend, record)
                && self.is_pod_silent(backend),
            may_be_shielded: !self.is_on_host_network(backend, record) && !self.is_local(record),
            is_listed: record.listing == Listing::Listed,
            awaits_verdict: (self.suspects.silence(backend)).is_some_and(Silence::awaits_verdict),
        }
    }

    pub(super) fn node_of(&self, record: &Record) -> Option<&NodeRecord> {
        self.nodes.get(record.placement.node.as_ref()?)
    }

    pub(super) fn is_local(&self, record: &Record) -> bool {
        record.placement.node.as_ref() == Some(&self.own_node)
    }

    pub(super) fn is_on_host_network(&self, backend: &Backend, record: &Record) -> bool {
        let node = self.node_of(record);
        !record.placement.is_pod
            || node.is_some_and(|node| node.addresses.contains(&backend.address))
    }

    /// A refusal shows that the pod lives, and a doubtful eviction shows nothing.
    fn is_pod_silent(&self, backend: &Backend) -> bool {
        let mut probed = self
            .ports_of_pod(backend)
            .filter(|(port, record)| can_probe(port) && record.listing == Listing::Listed)
            .map(|(_, record)| record.standing)
            .peekable();
        probed.peek().is_some()
            && probed.all(|standing| {
                standing.is_confirmed
                    && matches!(
                        standing.state,
                        State::Evicted(Cause::TimedOut | Cause::Unreachable)
                    )
            })
    }

    pub(super) fn ports_of_pod(
        &self,
        backend: &Backend,
    ) -> impl Iterator<Item = (&Backend, &Box<Record>)> {
        self.backends.range(
            Backend::new(backend.address, 0, Protocol::Tcp)
                ..=Backend::new(backend.address, u16::MAX, Protocol::Sctp),
        )
    }
}
