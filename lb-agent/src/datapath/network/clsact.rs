//! Attaching through a clsact qdisc, on kernels without TCX.
//!
//! Filters outlive the agent by themselves but cannot be pinned, so marks among the pins say which
//! devices have ours, and whose qdisc we added.

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{
        Link, SchedClassifier,
        tc::{
            NlOptions, SchedClassifierLink, TcAttachOptions, TcAttachType, TcHandle,
            qdisc_add_clsact,
        },
    },
};
use futures_util::TryStreamExt;
use rtnetlink::{Handle, packet_route::tc};

use super::{bandwidth, topology};
use crate::datapath::pins::Pins;

/// Ahead of any filter that was added without a priority.
const PRIORITY: u16 = 1;
/// "HF", to tell ours from other filters of that priority.
const HANDLE: u16 = 0x4846;
const SIDES: [TcAttachType; 2] = [TcAttachType::Egress, TcAttachType::Ingress];

const FILTERS_MARK: &str = "clsact_filters_";
const QDISC_MARK: &str = "clsact_qdisc_";

pub fn is_marked(index: u32, pins: &Pins) -> bool {
    pins.has(&format!("{FILTERS_MARK}{index}"))
}

/// Adds the egress and ingress programs, or swaps them into the filters that are there.
pub async fn attach(
    index: u32,
    ebpf: &mut Ebpf,
    programs: [&str; 2],
    netlink: &Handle,
    pins: &Pins,
) -> Result<()> {
    let device =
        topology::name_of(index).context("the device is gone, or its name is not UTF-8")?;
    // It would take the filters of both sides, and run them all on ingress.
    if bandwidth::has_ingress_qdisc(index, netlink).await? {
        bandwidth::move_to_clsact(index, &device, netlink).await?;
    }
    pins.mark(&format!("{FILTERS_MARK}{index}"))?;
    // It fails if there is one already.
    if qdisc_add_clsact(&device).is_ok() {
        pins.mark(&format!("{QDISC_MARK}{index}"))?;
    }
    let present = filters(index, netlink).await.unwrap_or_default();
    for ((side, name), present) in SIDES.into_iter().zip(programs).zip(present) {
        // Within one priority, the filter that was added last runs first.
        if present.iter().any(is_ours) && !is_led_by_ours(&present) {
            filter(&device, side)?.detach()?;
        }
        let program: &mut SchedClassifier = ebpf
            .program_mut(name)
            .with_context(|| format!("there is no program {name}"))?
            .try_into()?;
        let options = NlOptions {
            priority: PRIORITY,
            handle: TcHandle::new(0, HANDLE),
            classid: None,
        };
        let id = match program.attach_with_options(&device, side, TcAttachOptions::Netlink(options))
        {
            Ok(id) => id,
            Err(_) => program
                .attach_to_link(filter(&device, side)?)
                .context("clsact refuses; the kernel needs sch_ingress and cls_bpf")?,
        };
        // Dropping the link would delete the filter.
        std::mem::forget(program.take_link(id)?);
    }
    Ok(())
}

fn filter(device: &str, side: TcAttachType) -> std::io::Result<SchedClassifierLink> {
    SchedClassifierLink::attached(device, side, PRIORITY, TcHandle::new(0, HANDLE), None)
}

/// The filters on the device, egress then ingress.
async fn filters(index: u32, netlink: &Handle) -> Result<[Vec<tc::TcMessage>; 2]> {
    let request = || netlink.traffic_filter(index as i32).get();
    Ok([
        request().egress().execute().try_collect().await?,
        request().ingress().execute().try_collect().await?,
    ])
}

fn is_ours(filter: &tc::TcMessage) -> bool {
    u32::from(filter.header.handle) == u32::from(HANDLE)
}

/// Each priority is listed too, as a message with no handle.
fn is_filter(message: &&tc::TcMessage) -> bool {
    u32::from(message.header.handle) != 0
}

fn is_led_by_ours(filters: &[tc::TcMessage]) -> bool {
    filters.iter().find(is_filter).is_some_and(is_ours)
}

pub async fn is_intact(index: u32, netlink: &Handle) -> bool {
    filters(index, netlink)
        .await
        .is_ok_and(|sides| sides.iter().all(|filters| filters.iter().any(is_ours)))
}

/// Whether our filters are there, and no other could keep a packet from them.
pub async fn is_first(index: u32, netlink: &Handle) -> bool {
    let sides = filters(index, netlink).await;
    sides.is_ok_and(|sides| sides.iter().all(|filters| is_led_by_ours(filters)))
}

pub async fn has_other_programs(index: u32, netlink: &Handle) -> bool {
    let sides = filters(index, netlink).await.unwrap_or_default();
    let bpf = tc::TcAttribute::Kind("bpf".to_owned());
    let mut all = sides.iter().flatten().filter(is_filter);
    all.any(|filter| filter.attributes.contains(&bpf) && !is_ours(filter))
}

/// Removes our filters, and the qdisc if we added it and nobody else has come to use it.
pub async fn detach(index: u32, netlink: &Handle, pins: &Pins) -> Result<()> {
    let qdisc_mark = format!("{QDISC_MARK}{index}");
    if is_marked(index, pins)
        && let Some(device) = topology::name_of(index)
    {
        for side in SIDES.into_iter().rev() {
            // It fails if the filter or the device is gone already.
            let _ = filter(&device, side).map(Link::detach);
        }
        if pins.has(&qdisc_mark) && filters(index, netlink).await?.iter().all(Vec::is_empty) {
            let mut request = netlink.qdisc().del(index as i32);
            request.message_mut().header.parent = tc::TcHandle::CLSACT;
            let _ = request.execute().await;
        }
    }
    pins.remove(&qdisc_mark)?;
    pins.remove(&format!("{FILTERS_MARK}{index}"))
}

pub async fn detach_all(pins: &Pins) -> Result<()> {
    let netlink = topology::connect()?;
    for name in pins.names()? {
        if let Some(index) = name
            .strip_prefix(FILTERS_MARK)
            .and_then(|index| index.parse().ok())
        {
            detach(index, &netlink, pins).await?;
        }
    }
    Ok(())
}

/// Removes the marks, and leaves the filters.
pub fn forget_filters(pins: &Pins) -> Result<()> {
    let is_mark = |name: &&String| name.starts_with(FILTERS_MARK) || name.starts_with(QDISC_MARK);
    pins.names()?
        .iter()
        .filter(is_mark)
        .try_for_each(|name| pins.remove(name))
}
