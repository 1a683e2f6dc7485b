//! `lb_placements`: the node of each backend of the Services that use direct return.

use std::{collections::BTreeMap, io, net::IpAddr};

use lb_common::{Address, NodeId, hash};

use super::maps::table::{Map, Table, reconcile};
use crate::model::{Name, NodeName};

pub struct Placements {
    map: Table<Address, NodeId>,
    of_services: BTreeMap<Name, Vec<IpAddr>>,
    /// Each with the number of Services that have it.
    wanted: BTreeMap<IpAddr, (NodeId, usize)>,
    /// For each node that has any, the exclusive or of its addresses' hashes.
    pub digests: BTreeMap<NodeId, u64>,
}

impl Placements {
    pub fn new(map: Table<Address, NodeId>) -> Self {
        Self {
            map,
            of_services: BTreeMap::new(),
            wanted: BTreeMap::new(),
            digests: BTreeMap::new(),
        }
    }

    /// `None` stands for this node. If a write fails, the audit tries again.
    pub fn set(&mut self, service: Name, backends: Vec<(IpAddr, Option<NodeName>)>) {
        for (address, node) in &backends {
            let id = node.as_deref().map_or(NodeId::THIS_NODE, NodeId::of);
            let (old, users) = self.wanted.get(address).copied().unzip();
            self.wanted.insert(*address, (id, users.unwrap_or(0) + 1));
            if old != Some(id) {
                let _ = self.map.put(&(*address).into(), &id);
                old.into_iter()
                    .chain([id])
                    .for_each(|id| self.toggle(id, *address));
            }
        }
        for address in self.of_services.remove(&service).into_iter().flatten() {
            match self.wanted.remove(&address) {
                Some((id, users @ 2..)) => _ = self.wanted.insert(address, (id, users - 1)),
                Some((id, _)) => {
                    let _ = self.map.delete(&address.into());
                    self.toggle(id, address);
                }
                None => {}
            }
        }
        if !backends.is_empty() {
            let addresses = backends.into_iter().map(|(address, _)| address);
            self.of_services.insert(service, addresses.collect());
        }
    }

    fn toggle(&mut self, node: NodeId, address: IpAddr) {
        let hash = hash::mix(hash::address(1, &Address::from(address)), 0);
        let digest = self.digests.remove(&node).unwrap_or(0) ^ hash;
        self.digests.extend((digest != 0).then_some((node, digest)));
    }

    pub fn audit(&self) -> io::Result<u64> {
        reconcile(&self.map, || {
            (self.wanted.iter()).map(|(address, (id, _))| (Address::from(*address), *id))
        })
    }
}
