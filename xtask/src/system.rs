//! What the lab needs from the operating system.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::architecture::Architecture;
use crate::shell::{self, as_root, is_installed};

/// Programs, and the Debian packages that have them.
const PROGRAMS: &[(&str, &str)] = &[
    ("ip", "iproute2"),
    ("nft", "nftables"),
    ("iptables", "iptables"),
    ("conntrack", "conntrack"),
    ("ethtool", "ethtool"),
    ("bpftool", "bpftool"),
    ("curl", "curl"),
    ("jq", "jq"),
    ("depmod", "kmod"),
];

/// Installs missing programs and loads a missing kernel module.
pub fn prepare() -> Result<()> {
    install(PROGRAMS)?;
    // The one module that the kernel does not load on first use.
    if !Path::new("/proc/sys/net/bridge").exists() {
        shell::step("Loading the kernel module br_netfilter");
        shell::run(as_root("modprobe", &[]).arg("br_netfilter"))?;
    }
    Ok(())
}

/// Installs the C compiler for another architecture, and returns its name.
pub fn cross_compiler(architecture: Architecture) -> Result<String> {
    let processor = architecture.processor();
    let compiler = format!("{processor}-linux-gnu-gcc");
    let gcc = format!("gcc-{}-linux-gnu", processor.replace('_', "-"));
    let libc = format!("libc6-dev-{}-cross", architecture.name());
    install(&[(&compiler, &gcc), (&compiler, &libc)])?;
    Ok(compiler)
}

fn install(programs: &[(&str, &str)]) -> Result<()> {
    let missing = programs
        .iter()
        .filter(|(program, _)| !is_installed(program));
    let (programs, packages): (Vec<_>, Vec<_>) = missing.copied().unzip();
    if programs.is_empty() {
        return Ok(());
    }
    let (programs, list) = (programs.join(", "), packages.join(" "));
    ensure!(
        is_installed("apt-get"),
        "the lab needs {programs}: install them, for example with `sudo dnf install {}`",
        list.replace("iproute2", "iproute")
            .replace("conntrack", "conntrack-tools")
    );

    shell::step(format_args!("Installing {list} with apt-get"));
    let apt_get = || as_root("apt-get", &[("DEBIAN_FRONTEND", "noninteractive".into())]);
    shell::run(apt_get().args(["update", "-qq"]))?;
    shell::run(
        apt_get()
            .args(["install", "-qq", "--yes", "--no-install-recommends"])
            .args(packages),
    )
    .with_context(|| {
        format!("the lab needs {programs} (Ubuntu has bpftool in linux-tools-generic)")
    })
}
