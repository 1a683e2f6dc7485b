//! Removing all that an agent has left in the kernel.

use std::{fs, path::Path};

use anyhow::Result;

use super::{link, maps, network, pins::Pins, preflight};

/// Returns how many pins it removed. It goes by names alone, so it works on any layout, and leaves
/// whatever else is in the folder.
pub async fn cleanup(bpffs: &Path) -> Result<usize> {
    preflight::check_privileges()?;
    if !bpffs.exists() {
        return Ok(0);
    }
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
    network::detach_all(&pins).await?;
    network::remove_host_link().await?;
    pins.names()?
        .iter()
        .filter(|name| name.starts_with(maps::PIN_PREFIX))
        .try_for_each(|name| pins.remove(name))?;
    let left = pins.names()?.len();
    // It fails if the folder is the mount itself, or holds something of someone else's.
    let _ = fs::remove_dir(bpffs);
    Ok(before - left)
}
