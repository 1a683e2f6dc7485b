//! Taking in what the source reports.

use std::{collections::BTreeSet, net::IpAddr};

use super::{Basis, Effect, Milestone, Reconciler, Urgency};
use crate::{
    health::{Moment, Observer},
    model::{Change, Name, Node, NodeName},
};

impl Reconciler {
    /// Returns whether the change affects any Service.
    pub fn on_change(&mut self, change: Change, now: Moment, observer: &impl Observer) -> bool {
        let is_listing = matches!(change, Change::Listed(_));
        let node = match &change {
            Change::Node(name, node) if self.cluster.node(name) != node.as_ref() => {
                Some(name.clone())
            }
            _ => None,
        };
        let (mut is_news, mut has_apiserver_news) = (is_listing, false);
        self.cluster.apply(change, &mut |service, former| {
            // A frontend that did not fit lacks backends of other slices too.
            let former = former.filter(|_| self.maps.overflows.is_empty());
            self.router.on_change(service, former);
            is_news = true;
            has_apiserver_news |= service.parts() == APISERVER_SERVICE;
        });
        self.monitor.set_node_count(self.cluster.node_count());
        if let Some(name) = node {
            is_news |= self.on_node(&name, now, observer);
        }
        if has_apiserver_news {
            self.learn_apiservers();
        }
        if is_listing {
            self.router.release_adopted();
            (self.basis, self.milestone) = (Basis::Listing, Some(Milestone::Listed));
            self.saving.mark(Urgency::Prompt);
        }
        // One revision serves all the changes that are taken in before the next routing.
        if is_news
            && !self
                .effects
                .iter()
                .any(|effect| matches!(effect, Effect::SetRevision(_)))
        {
            self.maps.revision += 1;
            self.effects
                .push_front(Effect::SetRevision(self.maps.revision));
            self.saving.mark(Urgency::Routine);
        }
        is_news
    }

    /// Tells the addresses that the node's devices have.
    pub fn on_local_addresses(&mut self, addresses: &BTreeSet<IpAddr>) {
        self.router.set_local_addresses(addresses, &self.cluster);
    }

    /// A peer says that it is this Node.
    pub fn want_node(&mut self, name: NodeName) {
        if self.config.fetches_nodes {
            self.effects.push_back(Effect::FetchNode(name));
        }
    }

    /// True if routing may change.
    fn on_node(&mut self, name: &str, now: Moment, observer: &impl Observer) -> bool {
        self.saving.mark(Urgency::Routine);
        self.announced.touch();
        self.tell_monitor_of(name, now, observer);
        if *name != *self.node.name {
            return false;
        }
        self.saving.mark(Urgency::Prompt);
        // A Node that has been deleted is leaving, but its addresses and zone still hold.
        let node = self.cluster.node(name).cloned().unwrap_or_else(|| Node {
            leaving: true,
            ..self.node.clone()
        });
        let moved = (&node.zone, &node.addresses) != (&self.node.zone, &self.node.addresses);
        self.node = node;
        self.effects.push_back(Effect::ReviewReadiness);
        if moved {
            self.effects
                .push_back(Effect::SetNodeAddresses(self.node.addresses.clone()));
            self.router.touch_all();
        }
        moved
    }

    pub(super) fn learn_apiservers(&mut self) {
        let (namespace, name) = APISERVER_SERVICE;
        let mut servers = Vec::new();
        for slice in self.cluster.slices(&Name::new(namespace, name)) {
            for port in slice.ports.iter().filter(|port| &*port.name == "https") {
                let endpoints = slice.endpoints.iter();
                servers.extend(
                    endpoints
                        .map(|endpoint| std::net::SocketAddr::new(endpoint.address, port.port)),
                );
            }
        }
        // The last apiserver to shut down removes itself, and is still the best place to look.
        if !servers.is_empty() {
            self.effects.push_back(Effect::LearnApiservers(servers));
        }
    }
}

const APISERVER_SERVICE: (&str, &str) = ("default", "kubernetes");
