//! Decides whether the node's own sockets can be translated per packet, and keeps the host link and
//! its routes accordingly. Wherever they cannot, the socket hooks serve.

use std::time::{Duration, Instant};

use anyhow::Result;
use rtnetlink::Handle;
use serde::{Deserialize, Serialize};

use super::{
    attach::Attacher,
    host_link::{self, HOOKED_END, ROUTED_END},
    host_routes::{HostRoutes, Path},
    ipsec, kube_proxy,
    roles::Plan,
    sysctls,
    topology::{IPVS_LINK, Topology},
};
use crate::datapath::flows::SharedReport;

const REVIEW_GAP: Duration = Duration::from_secs(5);
/// A review reads every entry of the map, so the more there are, the longer it waits.
const REVIEW_GAP_PER_ENTRY: Duration = Duration::from_millis(2);

/// How many ClusterIPs the node's own sockets reach in each way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeSockets {
    pub per_packet: usize,
    pub by_hooks: usize,
    /// Why some are left to the socket hooks.
    pub reason: Option<String>,
}

pub struct Host {
    pub routes: HostRoutes,
    netlink: Handle,
    is_enabled: bool,
    has_kube_proxy: bool,
    /// The link's packets would bypass it.
    has_ipsec: bool,
    next_review: Instant,
    reason: Option<&'static str>,
    error: Option<String>,
    counts: (usize, usize),
}

impl Host {
    pub fn new(netlink: Handle, routes: HostRoutes, is_enabled: bool) -> Self {
        Self {
            routes,
            netlink,
            is_enabled,
            has_kube_proxy: is_enabled && kube_proxy::may_have_rules(),
            has_ipsec: is_enabled && ipsec::has_policies(),
            next_review: Instant::now() + REVIEW_GAP,
            reason: None,
            error: None,
            counts: (0, 0),
        }
    }

    pub fn status(&self) -> NodeSockets {
        let (per_packet, all) = self.counts;
        let reason = self.error.clone().or(self.reason.map(str::to_owned));
        NodeSockets {
            per_packet,
            by_hooks: all - per_packet,
            reason: reason.filter(|_| per_packet < all),
        }
    }

    /// Brings the link in line with the node's other devices, and the routes' path with the link.
    pub async fn apply(&mut self, topology: &Topology, plan: &Plan, attacher: &Attacher) {
        let has_kube_proxy = self.has_kube_proxy || topology.named(IPVS_LINK).is_some();
        let is_wanted = self.is_enabled && !has_kube_proxy && !self.has_ipsec;
        let exists = topology.named(ROUTED_END).is_some();
        let result = if is_wanted || (exists && self.routes.has_routes()) {
            host_link::configure(&self.netlink, topology).await
        } else if exists {
            host_link::remove(&self.netlink, topology).await
        } else {
            Ok(())
        };
        self.note(result);

        let working = |name| topology.named(name).filter(|(_, link)| link.is_running);
        let link = working(ROUTED_END)
            .filter(|_| working(HOOKED_END).is_some_and(|(index, _)| attacher.has_tc(index)));
        let mut path = Path::default();
        self.reason = Some(match link {
            _ if !self.is_enabled => "--node-packet-nat is off",
            _ if self.has_ipsec => "the node has IPsec policies",
            _ if has_kube_proxy => {
                "kube-proxy's rules, or a NAT table of legacy iptables, are on the node"
            }
            None => "the host link is not ready",
            Some((index, _)) => {
                // The kernel looks up no route for a device that does not forward.
                let source = |v6| {
                    plan.primary[usize::from(v6)].filter(|_| sysctls::forwards(HOOKED_END, v6))
                };
                (path.ifindex, path.sources) = (index, [false, true].map(source));
                path.mtu = plan.smallest_mtu();
                "in their family, the node has no address or does not forward"
            }
        });
        self.routes.set_path(path);
    }

    pub async fn work(&mut self) {
        let result = self.routes.work().await;
        self.note(result);
        if !self.routes.has_work() {
            self.counts = self.routes.counts();
        }
    }

    /// Looks, now and then, at what sends no event. Returns how many entries had to be repaired,
    /// if it has looked. [`Self::apply`] is then to follow.
    pub async fn review(&mut self, flows: &SharedReport) -> Result<Option<u64>> {
        let pruned = self.routes.prune(flows).await;
        self.note(pruned);
        if Instant::now() < self.next_review {
            return Ok(None);
        }
        self.next_review =
            Instant::now() + REVIEW_GAP + REVIEW_GAP_PER_ENTRY * self.counts.1 as u32;
        self.has_kube_proxy = self.is_enabled && kube_proxy::may_have_rules();
        self.has_ipsec = self.is_enabled && ipsec::has_policies();
        if self.error.take().is_some() {
            self.routes.suspect();
        }
        Ok(Some(self.routes.audit()?))
    }

    fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            tracing::debug!("cannot keep the host link in order: {error:#}");
            self.error = Some(format!("{error:#}"));
        }
    }
}
