//! Every object that the source has given us.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Name, Node, NodeName, Service, Slice};

/// What a source reports. `None` means that the object is gone, or no longer concerns a proxy.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Service(Name, Option<Service>),
    Slice(Name, Option<Slice>),
    Node(NodeName, Option<Node>),
    NodeCount(usize),
    /// All Services and slices at once, so that nothing is pruned on the strength of half a list.
    Listed(Listing),
    /// Changes to Services and slices between which nothing is to be routed.
    Together(Vec<Change>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub services: Vec<Service>,
    pub slices: Vec<Slice>,
}

type Touched<'a> = dyn FnMut(&Name, Option<Slice>) + 'a;

#[derive(Debug, Default)]
pub struct Cluster {
    /// Shared with the snapshot while that is written.
    services: BTreeMap<Name, Arc<Service>>,
    /// By Service, whether or not that exists yet, and sorted by name.
    slices: BTreeMap<Name, SmallVec<[Slice; 1]>>,
    service_of_slice: BTreeMap<Name, Name>,
    nodes: BTreeMap<NodeName, Node>,
    node_count: usize,
}

impl Cluster {
    /// Applies a change, and calls `touched` with each Service that it really affects. If it only
    /// edits one of the Service's slices, `touched` also gets that slice as it was.
    pub fn apply(&mut self, change: Change, touched: &mut Touched) {
        match change {
            Change::Service(name, service) => self.set_service(name, service, touched),
            Change::Slice(name, slice) => self.set_slice(name, slice, touched),
            Change::Node(name, Some(node)) => _ = self.nodes.insert(name, node),
            Change::Node(name, None) => _ = self.nodes.remove(&name),
            Change::NodeCount(count) => self.node_count = count,
            Change::Listed(listing) => self.replace(listing, touched),
            Change::Together(changes) => {
                for change in changes {
                    self.apply(change, touched);
                }
            }
        }
    }

    fn set_service(&mut self, name: Name, service: Option<Service>, touched: &mut Touched) {
        if self.service(&name) == service.as_ref() {
            return;
        }
        touched(&name, None);
        match service {
            Some(service) => self.services.insert(name, service.into()),
            None => self.services.remove(&name),
        };
    }

    fn set_slice(&mut self, name: Name, slice: Option<Slice>, touched: &mut Touched) {
        let owner = self.service_of_slice.get(&name);
        let siblings = owner.and_then(|owner| self.slices.get_mut(owner));
        let held = siblings.and_then(|all| all.iter_mut().find(|slice| slice.name == name));
        if held.as_deref() == slice.as_ref() {
            return;
        }
        if let (Some(held), Some(slice)) = (held, &slice)
            && held.service == slice.service
        {
            let former = held.clone();
            (held.ports, held.endpoints) = (slice.ports.clone(), slice.endpoints.clone());
            return touched(&held.service, Some(former));
        }
        // A slice's label can change, so it may be leaving another Service.
        if let Some(owner) = self.service_of_slice.remove(&name)
            && let Some(siblings) = self.slices.get_mut(&owner)
        {
            siblings.retain(|sibling| sibling.name != name);
            if siblings.is_empty() {
                self.slices.remove(&owner);
            }
            touched(&owner, None);
        }
        if let Some(mut slice) = slice {
            // One allocation for the Service's name, however many places hold it.
            if let Some((shared, _)) = self.services.get_key_value(&slice.service) {
                slice.service = shared.clone();
            }
            touched(&slice.service, None);
            self.service_of_slice.insert(name, slice.service.clone());
            let siblings = self.slices.entry(slice.service.clone()).or_default();
            siblings.insert(
                siblings.partition_point(|sibling| sibling.name < slice.name),
                slice,
            );
        }
    }

    fn replace(&mut self, listing: Listing, touched: &mut Touched) {
        fn unlisted<'a>(
            known: impl Iterator<Item = &'a Name>,
            listed: impl Iterator<Item = &'a Name>,
        ) -> Vec<Name> {
            let listed: HashSet<_> = listed.collect();
            known
                .filter(|name| !listed.contains(name))
                .cloned()
                .collect()
        }
        for name in unlisted(
            self.services.keys(),
            listing.services.iter().map(|service| &service.name),
        ) {
            self.set_service(name, None, touched);
        }
        for name in unlisted(
            self.service_of_slice.keys(),
            listing.slices.iter().map(|slice| &slice.name),
        ) {
            self.set_slice(name, None, touched);
        }
        for service in listing.services {
            self.set_service(service.name.clone(), Some(service), touched);
        }
        for slice in listing.slices {
            self.set_slice(slice.name.clone(), Some(slice), touched);
        }
        pack(&mut self.services);
        pack(&mut self.slices);
        pack(&mut self.service_of_slice);
    }

    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name).map(Arc::as_ref)
    }

    /// Sorted by name.
    pub fn services(&self) -> impl ExactSizeIterator<Item = &Arc<Service>> {
        self.services.values()
    }

    pub fn slices(&self, service: &Name) -> &[Slice] {
        self.slices.get(service).map_or(&[], |slices| slices)
    }

    pub fn all_slices(&self) -> impl Iterator<Item = &Slice> {
        self.slices.values().flatten()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    /// The Nodes that have been fetched, which need not be all.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn node_count(&self) -> usize {
        self.node_count.max(self.nodes.len())
    }
}

/// Lists come sorted, and inserting in order leaves a B-tree's nodes half empty.
fn pack<V>(map: &mut BTreeMap<Name, V>) {
    *map = std::mem::take(map).into_iter().collect();
}
