//! `lb_placements`: the node of each backend of the Services that use direct return.

use std::{collections::BTreeMap, io, net::IpAddr};

use lb_common::{Address, NodeId};

use super::maps::table::{Map, Table, reconcile};
use crate::model::{Name, NodeName};

pub struct Placements {
    map: Table<Address, NodeId>,
    of_services: BTreeMap<Name, Vec<IpAddr>>,
    /// Each with the number of Services that have it.
    wanted: BTreeMap<IpAddr, (NodeId, usize)>,
}

impl Placements {
    pub fn new(map: Table<Address, NodeId>) -> Self {
        Self {
            map,
            of_services: BTreeMap::new(),
            wanted: BTreeMap::new(),
        }
    }

    /// `None` stands for this node. If a write fails, the audit tries again.
    pub fn set(&mut self, service: Name, backends: Vec<(IpAddr, Option<NodeName>)>) {
        for (address, node) in &backends {
            let id = node.as_deref().map_or(NodeId::THIS_NODE, NodeId::of);
            let (old, users) = self.wanted.entry(*address).or_insert((id, 0));
            if std::mem::replace(old, id) != id || *users == 0 {
                let _ = self.map.put(&(*address).into(), &id);
            }
            *users += 1;
        }
        for address in self.of_services.remove(&service).into_iter().flatten() {
            if let Some((_, users)) = self.wanted.get_mut(&address) {
                *users -= 1;
                if *users == 0 {
                    self.wanted.remove(&address);
                    let _ = self.map.delete(&address.into());
                }
            }
        }
        if !backends.is_empty() {
            let addresses = backends.into_iter().map(|(address, _)| address);
            self.of_services.insert(service, addresses.collect());
        }
    }

    pub fn audit(&self) -> io::Result<u64> {
        reconcile(&self.map, || {
            (self.wanted.iter()).map(|(address, (id, _))| (Address::from(*address), *id))
        })
    }
}
