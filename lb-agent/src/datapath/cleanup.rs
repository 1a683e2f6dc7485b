//! Removing all that an agent has left in the kernel.

use std::{fs, path::Path};

use anyhow::Result;

use super::{
    leftovers::{self, Leftover},
    link, lock, maps, network,
    pins::Pins,
    preflight,
};
use crate::problem::Problem;

pub struct Removed {
    pub pins: usize,
    /// Another agent has pins for this node, and keeps what the two had in common.
    pub is_shared: bool,
    /// What other agents have left, in other folders.
    pub remaining: Vec<Problem>,
}

/// It goes by names alone, so it works on any layout, and leaves whatever else is in the folder.
pub async fn cleanup(bpffs: &Path) -> Result<Removed> {
    preflight::check_privileges()?;
    let others = leftovers::find(bpffs);
    let is_shared = lock::take(bpffs)?.is_err() || !others.is_empty();
    let idle = others
        .iter()
        .filter(|other| other.running_agent().is_none());
    Ok(Removed {
        pins: if bpffs.exists() {
            remove(bpffs, is_shared).await?
        } else {
            0
        },
        is_shared,
        remaining: idle.filter_map(Leftover::problem).collect(),
    })
}

async fn remove(bpffs: &Path, is_shared: bool) -> Result<usize> {
    let pins = Pins::create(bpffs)?;
    let before = pins.names()?.len();
    pins.remove_drafts()?;
    // Ingress first, as the reverse of attaching: no new flow opens that could not be answered.
    let mut links: Vec<_> = pins
        .names()?
        .into_iter()
        .filter(|name| name.starts_with(link::PIN_PREFIX))
        .collect();
    links.sort_by_key(|name| name.contains("egress"));
    links
        .iter()
        .try_for_each(|name| link::remove(name, &pins))?;
    if is_shared {
        // Its filters have taken the place of these.
        network::forget_filters(&pins)?;
    } else {
        network::detach_all(&pins).await?;
        network::remove_host_link().await?;
        network::leave_groups().await?;
    }
    pins.names()?
        .iter()
        .filter(|name| name.starts_with(maps::PIN_PREFIX))
        .try_for_each(|name| pins.remove(name))?;
    let left = pins.names()?.len();
    // It fails if the folder is the mount itself, or holds something of someone else's.
    let _ = fs::remove_dir(bpffs);
    Ok(before - left)
}
