//! One look at the node's devices, for what may be in the way of Services.

use std::{net::IpAddr, path::Path, time::Duration};

use anyhow::Result;
use aya_obj::generated::bpf_attach_type::{BPF_TCX_EGRESS, BPF_TCX_INGRESS};
use futures_util::TryStreamExt;
use rtnetlink::packet_route::tc::{TcHandle, TcMessage};

use super::{
    clsact, ipsec, roles,
    topology::{self, IPVS_LINK},
};
use crate::{
    datapath::{leftovers, link::PIN_PREFIX, sys},
    source::printable,
};

/// One of our programs that has just been attached has its pin after this long.
const PINNING_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Links {
    /// A pod's link on which another BPF program runs.
    pub filtered_pod_link: Option<String>,
    pub has_tunnel: bool,
    pub has_ipsec: bool,
    pub has_ipvs: bool,
    /// The addresses of the devices with a default route that may be floating ones.
    pub further_addresses: Vec<IpAddr>,
}

impl Links {
    /// The pins in `bpffs` tell our own programs from others.
    pub async fn read(bpffs: &Path) -> Result<Self> {
        let netlink = topology::connect()?;
        let topology = topology::read(&netlink).await?;
        let qdiscs: Vec<TcMessage> = netlink.qdisc().get().execute().try_collect().await?;
        let mut filtered_pod_link = None;
        for (&index, link) in &topology.links {
            if link.kind != "veth" || topology.default_routes.contains(&index) {
                continue;
            }
            let can_have_filters = qdiscs.iter().any(|qdisc| {
                (qdisc.header.index as u32, qdisc.header.parent) == (index, TcHandle::CLSACT)
            });
            let has_others = |&(side, hook): &_| {
                let is_pinned = || bpffs.join(format!("{PIN_PREFIX}{side}_{index}")).exists();
                sys::attached_programs(index, hook).is_ok_and(|ids| ids.len() > is_pinned().into())
            };
            // The second look is at the same hook, as we may be attaching to the other by then.
            let hooks = [("ingress", BPF_TCX_INGRESS), ("egress", BPF_TCX_EGRESS)];
            let suspect = hooks.into_iter().find(has_others);
            let is_filtered = async || {
                suspect.iter().any(has_others)
                    || (can_have_filters && clsact::has_other_programs(index, &netlink).await)
            };
            if is_filtered().await {
                tokio::time::sleep(PINNING_TIME).await;
                // The programs that another agent has left are reported as such.
                if is_filtered().await && leftovers::find(bpffs).is_empty() {
                    filtered_pod_link = Some(printable(&link.name));
                }
                break;
            }
        }
        let on_uplinks = (topology.addresses.iter())
            .filter(|address| address.is_global && topology.default_routes.contains(&address.link));
        let further =
            on_uplinks.filter(|own| own.is_secondary || own.is_deprecated || own.is_alone());
        Ok(Self {
            filtered_pod_link,
            has_tunnel: (topology.links.values())
                .any(|link| link.is_up && !link.is_loopback && roles::is_tunnel(link)),
            has_ipsec: ipsec::has_policies(),
            has_ipvs: topology.named(IPVS_LINK).is_some(),
            further_addresses: further.map(|address| address.address).collect(),
        })
    }
}
