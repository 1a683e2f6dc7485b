//! What must hold before anything is loaded, with the cure when it does not.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

use super::sys;

const CAP_NET_ADMIN: u32 = 12;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;
/// Every cgroup v2 folder has it.
const CGROUP2_FILE: &str = "cgroup.controllers";

pub fn check_privileges() -> Result<()> {
    let status = fs::read_to_string("/proc/self/status")
        .context("cannot read /proc/self/status; mount /proc")?;
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let has = |capability: u32| effective.unwrap_or(0) >> capability & 1 == 1;
    let needed = [
        ("CAP_BPF", has(CAP_BPF) || has(CAP_SYS_ADMIN)),
        ("CAP_NET_ADMIN", has(CAP_NET_ADMIN)),
        ("CAP_PERFMON", has(CAP_PERFMON) || has(CAP_SYS_ADMIN)),
    ];
    let missing: Vec<_> = needed
        .iter()
        .filter(|(_, held)| !held)
        .map(|(name, _)| *name)
        .collect();
    ensure!(
        missing.is_empty(),
        "missing privileges: {}; run as root, or grant these capabilities",
        missing.join(", ")
    );
    check_bpf_call()
}

/// Asks for a pin that cannot exist, to tell a call that fails from one that is never made.
fn check_bpf_call() -> Result<()> {
    match sys::open_pin(Path::new("")) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => bail!(
            "cannot use the bpf system call: {error}; Holdfast needs a kernel with CONFIG_BPF_SYSCALL, and a seccomp profile that allows it"
        ),
        _ => Ok(()),
    }
}

pub struct Cgroup {
    pub path: PathBuf,
    pub folder: File,
}

pub fn open_cgroup(given: Option<&Path>) -> Result<Cgroup> {
    let path = match given {
        // In the hybrid layout the usual mount point is a tmpfs, with cgroup v2 below it.
        Some(path)
            if !path.join(CGROUP2_FILE).exists()
                && path.join("unified").join(CGROUP2_FILE).exists() =>
        {
            path.join("unified")
        }
        Some(path) => path.to_owned(),
        None => cgroup2_mount().context(
            "no cgroup v2 file system is mounted; mount one and pass it as --cgroup-root",
        )?,
    };
    let folder = File::open(&path).with_context(|| {
        format!(
            "cannot open the cgroup {}; check --cgroup-root",
            path.display()
        )
    })?;
    ensure!(
        fstatfs(&folder)?.filesystem_type() == CGROUP2_SUPER_MAGIC && folder.metadata()?.is_dir(),
        "{} is not a cgroup v2 folder; check --cgroup-root",
        path.display()
    );
    Ok(Cgroup { path, folder })
}

fn cgroup2_mount() -> Option<PathBuf> {
    fs::read_to_string("/proc/self/mounts")
        .ok()?
        .lines()
        .find_map(|line| {
            let mut fields = line.split(' ').skip(1);
            let (path, kind) = (fields.next()?, fields.next()?);
            (kind == "cgroup2").then(|| path.into())
        })
}

impl Cgroup {
    /// Why hooks on this cgroup would miss the node's processes. The agent is one of those, so it
    /// must be inside; but a container's own cgroup, which holds nothing else, will not do.
    pub fn problem(&self) -> Option<String> {
        // Every cgroup but the machine's root has this file.
        if !self.path.join("cgroup.type").exists() {
            return None;
        }
        let path = self.path.display();
        if !holds_us_below(&self.path) {
            return Some(format!(
                "the cgroup {path} does not hold the node's processes, not even this agent; set --cgroup-root to the node's root cgroup"
            ));
        }
        let is_namespace_root = fs::read_to_string("/proc/self/cgroup")
            .is_ok_and(|own| own.lines().any(|line| line == "0::/"));
        (is_namespace_root && holds_us(&self.path))
            .then(|| format!("the cgroup {path} is this container's own; mount the node's cgroup v2 root and pass it as --cgroup-root"))
    }
}

fn holds_us(cgroup: &Path) -> bool {
    let pid = std::process::id().to_string();
    fs::read_to_string(cgroup.join("cgroup.procs"))
        .is_ok_and(|pids| pids.lines().any(|line| line == pid))
}

fn holds_us_below(cgroup: &Path) -> bool {
    let children = fs::read_dir(cgroup).into_iter().flatten().flatten();
    holds_us(cgroup)
        || children
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .any(|child| holds_us_below(&child.path()))
}
