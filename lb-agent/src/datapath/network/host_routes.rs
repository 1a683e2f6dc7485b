//! The routes that lead ClusterIPs to the host link, and `lb_cluster_ips`, which tells the socket
//! hooks to stand aside where there is one.
//!
//! A route is added before the hooks stand aside. It stays while its address is a ClusterIP, even
//! if the hooks take over again, since a connected UDP socket passes no hook. After that it stays while
//! a connection needs it, since a TCP connection outlives its Service.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use rtnetlink::{
    Handle, RouteMessageBuilder,
    packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteScope},
};

use super::{
    host_link::{PROTOCOL, TABLE, ignoring, io_error},
    rules, topology,
};
use crate::datapath::{cluster_ips::ClusterIps, flows::SharedReport};

/// Routes added in one go. Between two batches, the kernel's events are read and pods are attached.
const BATCH: usize = 64;
/// By then, a connection that was opening is in the hash map, where a census finds it.
const SETTLING_TIME: Duration = Duration::from_secs(5);

/// Where routes can lead now.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Path {
    pub ifindex: u32,
    pub mtu: u32,
    /// The source address for IPv4 and for IPv6. Without one, that family stays on the hooks.
    pub sources: [Option<IpAddr>; 2],
}

pub struct HostRoutes {
    netlink: Handle,
    cluster_ips: ClusterIps,
    /// The routes that the kernel has, each with whether it follows `path`.
    routes: BTreeMap<IpAddr, bool>,
    /// Addresses whose route or entry may have to change.
    pending: BTreeSet<IpAddr>,
    /// The routes of addresses that are no longer ClusterIPs, and since when.
    unused: BTreeMap<IpAddr, Instant>,
    has_rule: [bool; 2],
    path: Path,
    is_stale: bool,
}

impl HostRoutes {
    pub fn new(netlink: Handle, cluster_ips: ClusterIps) -> Self {
        Self {
            netlink,
            cluster_ips,
            routes: BTreeMap::new(),
            pending: BTreeSet::new(),
            unused: BTreeMap::new(),
            has_rule: [false; 2],
            path: Path::default(),
            is_stale: true,
        }
    }

    /// How many ClusterIPs are routed, and how many there are.
    pub fn counts(&self) -> (usize, usize) {
        self.cluster_ips.counts()
    }

    pub fn has_routes(&self) -> bool {
        self.is_stale || !self.routes.is_empty()
    }

    pub fn has_work(&self) -> bool {
        self.is_stale || !self.pending.is_empty()
    }

    /// Something else may have changed our routes or rules.
    pub fn suspect(&mut self) {
        self.is_stale = true;
    }

    /// Our rule may be gone, or no longer the first.
    pub fn suspect_rules(&mut self) {
        self.has_rule = [false; 2];
        // Settling any one route of a family puts its rule in place.
        let ends = [self.routes.keys().next(), self.routes.keys().next_back()];
        self.pending.extend(ends.into_iter().flatten());
    }

    pub fn set_path(&mut self, path: Path) {
        self.is_stale |= std::mem::replace(&mut self.path, path) != path;
    }

    /// These addresses have become ClusterIPs, or have ceased to be.
    pub fn review(&mut self, addresses: Vec<IpAddr>) {
        self.pending.extend(addresses);
    }

    /// Does a batch of what is pending. What fails is tried again after [`Self::suspect`].
    pub async fn work(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_stale) {
            self.has_rule = [false; 2];
            self.pending.extend(self.cluster_ips.all());
            self.routes.clear();
            self.read_routes().await?;
            self.pending.extend(self.routes.keys());
        }
        let mut result = Ok(());
        for _ in 0..BATCH {
            if let Some(address) = self.pending.pop_first() {
                result = result.and(self.settle(address).await);
            }
        }
        result
    }

    async fn read_routes(&mut self) -> Result<()> {
        let mut routes = topology::routes(&self.netlink, TABLE);
        while let Some(route) = routes.try_next().await? {
            let (mut destination, mut source, mut has_mtu) = (None, None, false);
            for attribute in &route.attributes {
                match attribute {
                    RouteAttribute::Destination(address) => destination = ip_address(address),
                    RouteAttribute::PrefSource(address) => source = ip_address(address),
                    RouteAttribute::Metrics(metrics) => {
                        has_mtu = metrics.contains(&RouteMetric::Mtu(self.path.mtu))
                    }
                    _ => {}
                }
            }
            if let Some(destination) = destination {
                let has_source = source == self.path.sources[usize::from(destination.is_ipv6())];
                self.routes.insert(destination, has_source && has_mtu);
            }
        }
        Ok(())
    }

    async fn settle(&mut self, address: IpAddr) -> Result<()> {
        let is_cluster_ip = self.cluster_ips.contains(&address);
        let source = self.path.sources[usize::from(address.is_ipv6())];
        let routed = match source {
            Some(source) if is_cluster_ip || self.routes.contains_key(&address) => {
                self.add_route(address, source).await.map(|()| true)
            }
            _ => Ok(false),
        };
        let is_in_use = is_cluster_ip && matches!(routed, Ok(true));
        if is_cluster_ip || !self.routes.contains_key(&address) {
            self.unused.remove(&address);
        } else {
            self.unused.entry(address).or_insert_with(Instant::now);
        }
        self.cluster_ips.set_routed(address, is_in_use)?;
        routed.map(drop)
    }

    async fn add_route(&mut self, address: IpAddr, source: IpAddr) -> Result<()> {
        let has_rule = &mut self.has_rule[usize::from(address.is_ipv6())];
        if !*has_rule {
            rules::place(&self.netlink, address.is_ipv6()).await?;
            *has_rule = true;
        }
        if self.routes.get(&address) != Some(&true) {
            let mut route = route_to(address)?
                .pref_source(source)?
                .output_interface(self.path.ifindex);
            let mtu = RouteAttribute::Metrics(vec![RouteMetric::Mtu(self.path.mtu)]);
            route.get_mut().attributes.push(mtu);
            let added = self.netlink.route().add(route.build()).replace().execute();
            added
                .await
                .map_err(io_error)
                .context("cannot add a route")?;
            self.routes.insert(address, true);
        }
        Ok(())
    }

    /// Removes the unused routes to which the last census of flows found no connection.
    pub async fn prune(&mut self, flows: &SharedReport) -> Result<()> {
        let is_needless = |address: &IpAddr, since: &mut Instant| {
            let report = flows.lock();
            report.census_at > Some(*since + SETTLING_TIME)
                && !report.host_destinations.contains(address)
        };
        let needless: Vec<_> = self
            .unused
            .extract_if(.., is_needless)
            .take(BATCH)
            .collect();
        for (address, _) in needless {
            let removed = self
                .netlink
                .route()
                .del(route_to(address)?.build())
                .execute();
            ignoring(libc::ESRCH, removed.await).context("cannot remove a route")?;
            self.routes.remove(&address);
        }
        Ok(())
    }

    /// Whether the removal of this route is someone else's doing.
    pub fn misses(&self, route: &RouteMessage) -> bool {
        route.attributes.iter().any(|attribute| {
            matches!(attribute, RouteAttribute::Destination(address)
                if ip_address(address).is_some_and(|address| self.routes.contains_key(&address)))
        })
    }

    /// Returns how many entries of the map had to be repaired.
    pub fn audit(&self) -> io::Result<u64> {
        self.cluster_ips.audit()
    }
}

fn route_to(address: IpAddr) -> Result<RouteMessageBuilder<IpAddr>> {
    let length = if address.is_ipv6() { 128 } else { 32 };
    Ok(RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(address, length)?
        .table_id(TABLE)
        .scope(RouteScope::Link)
        .protocol(PROTOCOL))
}

fn ip_address(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}
