//! `lb_cluster_ips`, which two threads write.
//!
//! An entry makes its address refuse other ports, so it comes and goes with the frontends, however
//! busy the interface task is. That task only says whether the address has its route.

use std::{
    collections::BTreeMap,
    io,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use lb_common::{Address, ClusterIp};

use super::maps::table::{Map, Table, reconcile};

#[derive(Clone)]
pub struct ClusterIps {
    map: Table<Address, u32>,
    wanted: Arc<Mutex<BTreeMap<IpAddr, u32>>>,
}

impl ClusterIps {
    pub fn adopt(map: Table<Address, u32>) -> io::Result<Self> {
        let mut wanted = BTreeMap::new();
        map.scan(&mut |address, value| _ = wanted.insert(address.into(), value))?;
        let wanted = Arc::new(Mutex::new(wanted));
        Ok(Self { map, wanted })
    }

    fn wanted(&self) -> MutexGuard<'_, BTreeMap<IpAddr, u32>> {
        self.wanted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn contains(&self, address: &IpAddr) -> bool {
        self.wanted().contains_key(address)
    }

    pub fn all(&self) -> Vec<IpAddr> {
        self.wanted().keys().copied().collect()
    }

    /// How many are routed, and how many there are.
    pub fn counts(&self) -> (usize, usize) {
        let wanted = self.wanted();
        let routed = wanted.values().filter(|value| **value == ClusterIp::ROUTED);
        (routed.count(), wanted.len())
    }

    /// Returns whether that is a change. An address that does not fit stays on the socket hooks.
    pub fn set(&self, address: IpAddr, is_cluster_ip: bool) -> bool {
        let mut wanted = self.wanted();
        if wanted.contains_key(&address) == is_cluster_ip {
            return false;
        }
        if !is_cluster_ip {
            wanted.remove(&address);
            // If this fails, the audit tries again.
            let _ = self.map.delete(&address.into());
            return true;
        }
        let fits = self.map.put(&address.into(), &ClusterIp::UNROUTED).is_ok();
        if fits {
            wanted.insert(address, ClusterIp::UNROUTED);
        }
        fits
    }

    /// Does nothing if the address has ceased to be a ClusterIP.
    pub fn set_routed(&self, address: IpAddr, is_routed: bool) -> io::Result<()> {
        let new = if is_routed {
            ClusterIp::ROUTED
        } else {
            ClusterIp::UNROUTED
        };
        if let Some(value) = self.wanted().get_mut(&address).filter(|old| **old != new) {
            self.map.put(&address.into(), &new)?;
            *value = new;
        }
        Ok(())
    }

    /// Returns how many entries had to be repaired.
    pub fn audit(&self) -> io::Result<u64> {
        let wanted = self.wanted();
        reconcile(&self.map, || {
            (wanted.iter()).map(|(address, value)| (Address::from(*address), *value))
        })
    }
}
