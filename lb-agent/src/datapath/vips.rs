//! The frontends' addresses, or VIPs: the filter that spares other packets `lb_frontends`, and which
//! of them are ClusterIPs and nothing else.

use std::{collections::BTreeSet, io, net::IpAddr};

use lb_common::{
    hash,
    maps::{self, FILTER_BLOCK_BITS, FILTER_BLOCKS, FilterBlock},
};

use super::{
    cluster_ips::ClusterIps,
    maps::{
        Maps,
        table::{Map, Table, reconcile},
    },
    services::ServiceMaps,
};
use crate::model::{Frontend, FrontendKind, SocketAddress};

pub struct Vips {
    cluster_ips: ClusterIps,
    filter: Table<u32, FilterBlock>,
    /// What the filter should hold. A bit stays set until the next start.
    blocks: Vec<FilterBlock>,
    /// The frontends that are no ClusterIP's.
    others: BTreeSet<SocketAddress>,
    /// Addresses that may have become or ceased to be ClusterIPs.
    changed: BTreeSet<IpAddr>,
}

impl Vips {
    /// Fills the filter for the frontends that an earlier agent left.
    pub fn adopt(maps: &Maps, services: &ServiceMaps, cluster_ips: ClusterIps) -> io::Result<Self> {
        let mut vips = Self {
            cluster_ips,
            filter: maps.table(maps::VIP_FILTER),
            blocks: vec![[0; _]; FILTER_BLOCKS],
            others: BTreeSet::new(),
            changed: BTreeSet::new(),
        };
        for frontend in services.addresses() {
            vips.set_bit(frontend.address);
            if !vips.cluster_ips.contains(&frontend.address) {
                vips.others.insert(frontend);
            }
        }
        // A crash may have come between a frontend's removal and that of its ClusterIP.
        let cluster_ips = vips.cluster_ips.all().into_iter();
        (vips.changed).extend(cluster_ips.filter(|address| !services.has_address(*address)));
        vips.audit()?;
        Ok(vips)
    }

    /// Call it before the frontend is written.
    pub fn add(&mut self, frontend: &Frontend, services: &ServiceMaps) {
        let address = frontend.address.address;
        if let Some(block) = self.set_bit(address) {
            // If this fails, the audit tries again.
            let _ = self.filter.put(&(block as u32), &self.blocks[block]);
        }
        let key = frontend.address;
        let is_changed = match frontend.kind {
            FrontendKind::Adopted => false,
            FrontendKind::ClusterIp => self.others.remove(&key) || !services.has_address(address),
            _ => self.others.insert(key),
        };
        if is_changed {
            self.changed.insert(address);
        }
    }

    pub fn remove(&mut self, frontend: &SocketAddress) {
        self.others.remove(frontend);
        self.changed.insert(frontend.address);
    }

    pub fn has_others(&self, is_v6: bool) -> bool {
        let ends = [self.others.first(), self.others.last()];
        ends.iter()
            .flatten()
            .any(|end| end.address.is_ipv6() == is_v6)
    }

    /// Returns the number of the block, if that has changed.
    fn set_bit(&mut self, address: IpAddr) -> Option<usize> {
        let bit = hash::vip_filter(&address.into()) as usize;
        let (block, mask) = (bit / FILTER_BLOCK_BITS, 1 << (bit % 64));
        let word = &mut self.blocks[block][bit % FILTER_BLOCK_BITS / 64];
        (std::mem::replace(word, *word | mask) & mask == 0).then_some(block)
    }

    /// Notes which addresses are ClusterIPs and nothing else, and returns those that have changed.
    pub fn commit(&mut self, services: &ServiceMaps) -> Vec<IpAddr> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let is_cluster_ip = |address| {
            let mut frontends = services.addresses_at(address).peekable();
            frontends.peek().is_some() && frontends.all(|frontend| !self.others.contains(&frontend))
        };
        changed
            .filter(|&address| self.cluster_ips.set(address, is_cluster_ip(address)))
            .collect()
    }

    pub fn audit(&self) -> io::Result<u64> {
        reconcile(&self.filter, || (0..).zip(self.blocks.iter().copied()))
    }
}
