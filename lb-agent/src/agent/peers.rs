//! Starting the task that talks to the other nodes, and showing what it knows.

use lb_common::NodeId;
use strum::IntoEnumIterator;

use super::Agent;
use crate::{
    peers::{Census, Outcome, Presence, Rejection},
    serve::metrics::set_total,
    view,
};

impl Agent {
    pub(super) fn review_peers(&mut self) {
        if !self.peers.is_running() {
            let has_direct_return = self.datapath.has_direct_return();
            if let Err(error) = self
                .peers
                .review(has_direct_return, self.reconciler.is_listed())
            {
                tracing::error!("cannot set up direct return: {error:#}");
            }
            self.tell_peers_of_nodes();
        }
        if self.peers.is_running() {
            let silent = self.reconciler.monitor().silent_nodes();
            self.peers.set_census(Census {
                backends: self.datapath.placement_digests().clone(),
                silent: silent.map(|name| NodeId::of(name)).collect(),
            });
        }
    }

    pub(super) fn tell_peers_of_nodes(&self) {
        if self.peers.is_running() && !self.peers.has_secret_key {
            let nodes = self.reconciler.nodes();
            let nodes = nodes.map(|node| (node.name.clone(), node.addresses.clone()));
            self.peers.set_nodes(nodes.collect());
        }
    }

    pub(super) fn segment(&self) -> Option<view::Segment> {
        let segment = self.peers.segment.borrow().clone();
        let (link, report) = (segment.link?, self.peers.report.borrow().clone());
        let peers = segment.members.into_iter().map(|member| view::Peer {
            takes_flows: report.obstacles.get(&member.name) == Some(&None)
                && self.datapath.forwards_directly(),
            has_answered_probe: report.answered.contains(&member.name),
            node: member.name,
            address: member.address,
            mac: member.mac.to_string(),
            presence: member.presence,
        });
        Some(view::Segment {
            interface: link.name,
            address: link.address,
            has_key: self.peers.has_secret_key,
            peers: peers.collect(),
        })
    }

    pub(super) fn explain_direct_return(&self, explanation: &mut view::Explanation) {
        let frontends = explanation.frontends.iter();
        let direct = Vec::from_iter(frontends.filter(|frontend| frontend.direct_return));
        let (own, may_bypass) = (
            &self.reconciler.node().name,
            self.datapath.forwards_directly(),
        );
        for backend in &mut explanation.backends {
            let address = backend.address.socket_addr();
            let is_used = direct.iter().any(|frontend| {
                frontend.address.protocol == backend.address.protocol
                    && frontend.pool.backends.contains(&address)
            });
            backend.direct_return =
                is_used.then(|| self.peers.explain(own, backend.node.as_ref(), may_bypass));
        }
    }

    pub(super) fn measure_peers(&self, segment: Option<&view::Segment>) {
        let (metrics, report) = (&self.metrics, self.peers.report.borrow());
        for presence in Presence::iter() {
            let peers = segment.iter().flat_map(|segment| &segment.peers);
            let count = peers.filter(|peer| peer.presence == presence).count();
            metrics.peers.with(presence.into()).set(count as i64);
        }
        for outcome in Outcome::iter() {
            let total = report.outcomes.get(&outcome).copied().unwrap_or(0);
            set_total(&metrics.owner_searches.with(outcome.into()), total);
        }
        for reason in Rejection::iter() {
            let total = report.rejections.get(&reason).copied().unwrap_or(0);
            set_total(&metrics.rejected_messages.with(reason.into()), total);
        }
    }
}
