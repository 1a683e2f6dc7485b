//! What the suite `old_kernel` boots: Debian's Linux 6.1, in QEMU.

use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{self, as_root};
use crate::{debian, kubelet, tools};

const KERNEL_PREFIX: &str = "linux-image-6.1.0-";
const KERNEL_SUFFIX: &str = "-cloud-amd64";
const QEMU: [&str; 4] = [
    "qemu-system-x86",
    "qemu-system-common",
    "qemu-system-data",
    "seabios",
];

pub fn prepare() -> Result<()> {
    provide("linux-6.1", newest_kernel)?;
    provide("qemu", qemu_with_libraries)?;
    kubelet::link_from_debian("busybox", &["busybox-static"])
}

/// Links the folder of some packages, which are worked out only if it is missing.
fn provide(name: &str, packages: fn() -> Result<Vec<String>>) -> Result<()> {
    let folder = debian::folder(name)?;
    if !folder.exists() {
        shell::run(as_root("apt-get", &[]).args(["update", "-qq"]))?;
        let packages = packages()?;
        debian::unpack(
            name,
            &packages.iter().map(String::as_str).collect::<Vec<_>>(),
        )?;
    }
    tools::link(&folder)
}

/// Debian withdraws old builds, so none can be pinned.
fn newest_kernel() -> Result<Vec<String>> {
    let names = shell::read(Command::new("apt-cache").args(["pkgnames", KERNEL_PREFIX]))?;
    let build = |name: &str| {
        name.strip_prefix(KERNEL_PREFIX)?
            .strip_suffix(KERNEL_SUFFIX)?
            .parse::<u32>()
            .ok()
    };
    let newest = names.lines().filter_map(build).max();
    let newest = newest.context(
        "apt has no Linux 6.1 for the suite old_kernel; add Debian 12 (bookworm) to its sources",
    )?;
    Ok(vec![format!("{KERNEL_PREFIX}{newest}{KERNEL_SUFFIX}")])
}

/// QEMU, and what installing it would add to this machine.
fn qemu_with_libraries() -> Result<Vec<String>> {
    let mut apt_get = Command::new("apt-get");
    let plan = shell::read(
        apt_get
            .args(["install", "--simulate", "--no-install-recommends"])
            .args(QEMU),
    )?;
    let added = plan
        .lines()
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    Ok(added
        .filter(|name| !QEMU.contains(name))
        .chain(QEMU)
        .map(String::from)
        .collect())
}
