//! What must hold before anything is loaded, with the cure when it does not.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    statfs::{CGROUP2_SUPER_MAGIC, fstatfs},
};

use super::sys;
use crate::problem::Problem;

const CAP_NET_ADMIN: u32 = 12;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;
/// Every cgroup v2 folder has it.
const CGROUP2_FILE: &str = "cgroup.controllers";

pub fn check_privileges() -> Result<()> {
    let status = fs::read_to_string("/proc/self/status").map_err(|error| {
        Problem::new(
            format!("cannot read /proc/self/status: {error}"),
            "mount /proc",
        )
    })?;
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
        Problem::new(
            format!("missing privileges: {}", missing.join(", ")),
            "run as root, or grant these capabilities"
        )
    );
    check_bpf_call()
}

/// Asks for a pin that cannot exist, to tell a call that fails from one that is never made.
fn check_bpf_call() -> Result<()> {
    match sys::open_pin(Path::new("")) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => {
            bail!(Problem::new(
                format!("cannot use the bpf system call: {error}"),
                "Holdfast needs a kernel with CONFIG_BPF_SYSCALL, and a seccomp profile that allows it"
            ))
        }
        _ => Ok(()),
    }
}

/// Each pod takes two descriptors and each probe one, and systemd's soft limit is 1,024.
pub fn raise_descriptor_limit() -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).context("cannot raise the limit on open files")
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
        None => mounts("cgroup2").next().ok_or_else(|| {
            Problem::new(
                "no cgroup v2 file system is mounted",
                "mount one and pass it as --cgroup-root",
            )
        })?,
    };
    let problem = |finding| Problem::new(finding, "check --cgroup-root");
    let folder = File::open(&path).map_err(|error| {
        problem(format!(
            "cannot open the cgroup {}: {error}",
            path.display()
        ))
    })?;
    ensure!(
        fstatfs(&folder)?.filesystem_type() == CGROUP2_SUPER_MAGIC && folder.metadata()?.is_dir(),
        problem(format!("{} is not a cgroup v2 folder", path.display()))
    );
    Ok(Cgroup { path, folder })
}

/// Where file systems of one kind are mounted.
pub fn mounts(wanted: &str) -> impl Iterator<Item = PathBuf> {
    let table = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let paths = table.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        let (path, kind) = (fields.next()?, fields.next()?);
        (kind == wanted).then(|| path.into())
    });
    paths.collect::<Vec<_>>().into_iter()
}

impl Cgroup {
    /// Why hooks on this cgroup would miss the node's processes. The agent is one of those, so it
    /// must be inside; but a container's own cgroup, which holds nothing else, will not do.
    pub fn problem(&self) -> Option<Problem> {
        // Every cgroup but the machine's root has this file.
        if !self.path.join("cgroup.type").exists() {
            return None;
        }
        let path = self.path.display();
        if !holds_us_below(&self.path) {
            return Some(Problem::new(
                format!(
                    "the cgroup {path} does not hold the node's processes, not even this agent"
                ),
                "set --cgroup-root to the node's root cgroup",
            ));
        }
        let is_namespace_root = fs::read_to_string("/proc/self/cgroup")
            .is_ok_and(|own| own.lines().any(|line| line == "0::/"));
        (is_namespace_root && holds_us(&self.path)).then(|| {
            Problem::new(
                format!("the cgroup {path} is this container's own"),
                "mount the node's cgroup v2 root and pass it as --cgroup-root",
            )
        })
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
