//! What the virtual machines of the suites `old_kernel` and `machines` boot: Debian's kernels and
//! programs, in QEMU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::architecture::Architecture::{self, Amd64, Arm64};
use crate::cargo::{self, Artifact};
use crate::debian::{self, BareMachine};
use crate::{kubelet, shell, tools};

/// What the lab runs in any guest.
const BASE: &[&str] = &[
    "busybox-static",
    "dash",
    "kmod",
    "iproute2",
    "nftables",
    "ethtool",
    "bpftool",
];
/// What else may be on a node.
const NEIGHBOURS: &[&str] = &[
    "conntrack",
    "containernetworking-plugins",
    "dbus-daemon",
    "firewalld",
    "ipset",
    "iptables",
    "wireguard-tools",
];

pub fn prepare() -> Result<()> {
    kernel("6.1", Amd64)?;
    programs("guest-amd64", Amd64, BASE)?;
    programs("emulator-amd64", Amd64, &["qemu-system-x86"])?;
    kubelet::link_from_debian("busybox", &["busybox-static"])
}

pub fn prepare_longer_tier() -> Result<()> {
    kernel("6.12", Amd64)?;
    programs("neighbours-amd64", Amd64, NEIGHBOURS)?;
    kernel("6.1", Arm64)?;
    programs("guest-arm64", Arm64, BASE)?;
    programs("emulator-arm64", Amd64, &["qemu-system-arm"])
}

/// Puts what was built for arm64 where the lab finds it.
pub fn provide_arm64(arm64: &[Artifact]) -> Result<()> {
    let folder = tools::cache()?.join("programs-arm64");
    fs::create_dir_all(&folder)?;
    for name in ["lb-agent", "lab-sockets", "machines"] {
        fs::copy(cargo::find(arm64, name)?, folder.join(name))?;
    }
    tools::link(&folder)
}

/// Unpacks packages, with all that they need, as the tool `debian-<name>`.
pub fn programs(name: &str, architecture: Architecture, packages: &[&str]) -> Result<()> {
    provide(name, |folder| {
        BareMachine::new(architecture)?.unpack_with_dependencies(packages, folder)
    })
    .map(drop)
}

/// Debian withdraws old builds, so none can be pinned.
fn kernel(series: &str, architecture: Architecture) -> Result<()> {
    let root = provide(
        &format!("linux-{series}-{}", architecture.name()),
        |folder| {
            let machine = BareMachine::new(architecture)?;
            let names = machine.names_starting_with(&format!("linux-image-{series}."))?;
            let suffix = format!("-cloud-{}", architecture.name());
            let cloud = names.lines().filter(|name| name.ends_with(&suffix));
            let newest = cloud
                .max_by_key(|name| (name.len(), *name))
                .with_context(|| {
                    format!("apt has no Linux {series}; add Debian 12 (bookworm) to its sources")
                })?;
            machine.unpack(newest, folder)
        },
    )?;
    index_modules(&root)
}

/// So that the guest loads modules on first use, as a real node does.
fn index_modules(root: &Path) -> Result<()> {
    for version in fs::read_dir(root.join("lib/modules"))? {
        let version = version?;
        if !version.path().join("modules.dep").exists() {
            let mut depmod = Command::new("/sbin/depmod");
            shell::run(depmod.arg("-b").arg(root).arg(version.file_name()))?;
        }
    }
    Ok(())
}

/// Links a folder of the cache, which `make` is to create if it is missing.
fn provide(name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = debian::folder(name)?;
    if !folder.exists() {
        shell::step(format_args!("Fetching {name}"));
        make(&folder).with_context(|| format!("cannot fetch {name} with apt"))?;
    }
    tools::link(&folder).map(|()| folder)
}
