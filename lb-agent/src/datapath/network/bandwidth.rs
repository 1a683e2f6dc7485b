//! Sharing a pod's link with the CNI's bandwidth plugin, on kernels without TCX.
//!
//! The plugin adds an `ingress` qdisc, with one filter that leads to its shaper. That qdisc and
//! `clsact` rule each other out, and only `clsact` has an egress hook. So the plugin goes first, and
//! its filter is then moved to a `clsact`, behind ours.

use anyhow::{Context, Result};
use aya::programs::tc::qdisc_add_clsact;
use futures_util::TryStreamExt;
use rtnetlink::{
    Handle,
    packet_route::tc::{
        TcActionAttribute, TcActionMirrorOption, TcActionOption, TcAttribute, TcFilterU32Option,
        TcHandle, TcMessage, TcOption,
    },
};

use super::topology::{SHAPER_PREFIX, name_of};

/// Just behind ours.
const PRIORITY: u16 = 2;

pub async fn has_ingress_qdisc(index: u32, netlink: &Handle) -> Result<bool> {
    let qdiscs: Vec<_> = netlink.qdisc().get().execute().try_collect().await?;
    let ingress = TcAttribute::Kind("ingress".to_owned());
    Ok(qdiscs
        .iter()
        .any(|qdisc| qdisc.header.index as u32 == index && qdisc.attributes.contains(&ingress)))
}

/// The device that the plugin's filter leads to, if that is the link's only ingress filter.
pub async fn shaper(index: u32, netlink: &Handle) -> Option<u32> {
    let request = netlink.traffic_filter(index as i32).get().ingress();
    let filters: Vec<TcMessage> = request.execute().try_collect().await.ok()?;
    let is_u32 = |filter: &TcMessage| filter.attributes.contains(&TcAttribute::Kind("u32".into()));
    // A `u32` filter is listed with its priority and its hash table, as three messages.
    let [_, _, filter] = &filters[..] else {
        return None;
    };
    // Any other target may be a mirror's, whose filter must not become a redirect.
    let target = redirect_target(filter).filter(|_| filters.iter().all(is_u32))?;
    (name_of(target)?.starts_with(SHAPER_PREFIX)).then_some(target)
}

fn redirect_target(filter: &TcMessage) -> Option<u32> {
    let options = filter
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            TcAttribute::Options(options) => Some(options),
            _ => None,
        })?;
    let action = options.iter().find_map(|option| match option {
        TcOption::U32(TcFilterU32Option::Action(actions)) => actions.first(),
        _ => None,
    })?;
    let options = action
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            TcActionAttribute::Options(options) => Some(options),
            _ => None,
        })?;
    options.iter().find_map(|option| match option {
        TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror)) => Some(mirror.ifindex),
        _ => None,
    })
}

/// Replaces the link's ingress qdisc by a `clsact` that does the same.
pub async fn move_to_clsact(index: u32, device: &str, netlink: &Handle) -> Result<()> {
    let shaper = shaper(index, netlink).await.context(
        "it has an ingress qdisc that is not the bandwidth plugin's, which rules out clsact; TCX in Linux 6.6 works beside it",
    )?;
    let mut removal = netlink.qdisc().del(index as i32);
    removal.message_mut().header.parent = TcHandle::INGRESS;
    removal.execute().await?;
    qdisc_add_clsact(device)?;
    let filter = netlink.traffic_filter(index as i32).add().ingress();
    let filter = filter
        .priority(PRIORITY)
        .protocol((libc::ETH_P_ALL as u16).to_be());
    Ok(filter.redirect(shaper)?.execute().await?)
}
