//! The datapath's part of `doctor`: looks, and attaches and pins nothing.

use std::{
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use aya_obj::generated::bpf_attach_type::BPF_CGROUP_INET4_CONNECT;

use super::{
    leftovers, link, load, network,
    preflight::open_cgroup,
    sys::{self, LinkInfo},
};
pub use super::{
    network::{Links, needed_sysctls, network_listings},
    pins::check_bpffs as bpffs,
    preflight::check_privileges as privileges,
};
use crate::problem::Problem;

/// Has the kernel verify every program, over small maps of their own. True if it has TCX.
pub fn load_programs() -> Result<bool> {
    network::has_tcx(&load::load_all_detached()?)
}

/// The cgroup that the socket hooks would be attached to, if they would do their job there.
pub fn cgroup(given: Option<&Path>) -> Result<PathBuf> {
    let cgroup = open_cgroup(given)?;
    match cgroup.problem() {
        Some(problem) => bail!(problem),
        None => Ok(cgroup.path),
    }
}

/// What agents with another `--bpffs` have left attached.
pub fn leftovers(bpffs: &Path) -> Vec<Problem> {
    let others = leftovers::find(bpffs).into_iter();
    others
        .filter_map(|other| other.running_agent().or_else(|| other.problem()))
        .collect()
}

/// Programs other than ours that run on `connect` in the cgroup: their ids and, where we may read
/// them, their names.
pub fn foreign_connect_hooks(bpffs: &Path, cgroup: Option<&Path>) -> Result<Vec<String>> {
    let ours = sys::open_pin(&bpffs.join(format!("{}connect4", link::PIN_PREFIX)))
        .and_then(|link| sys::info::<LinkInfo>(link.as_fd()));
    let mut ids = sys::effective_programs(
        open_cgroup(cgroup)?.folder.as_fd(),
        BPF_CGROUP_INET4_CONNECT,
    )?;
    ids.retain(|&id| !ours.as_ref().is_ok_and(|ours| ours.program_id == id));
    let describe = |id| match aya::programs::loaded_programs()
        .flatten()
        .find(|program| program.id() == id)
    {
        Some(program) => format!("{} (id {id})", program.name_as_str().unwrap_or_default()),
        None => format!("id {id}"),
    };
    Ok(ids.into_iter().map(describe).collect())
}
