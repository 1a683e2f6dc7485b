//! Running tests on another kernel or processor, in QEMU. The machine is emulated, so it needs no
//! KVM.
//!
//! The suite's executable runs again inside the machine. It reads the names of the selected tests
//! from a file there, and sends their verdicts back over the console.

mod console;
mod initramfs;
mod qemu;

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use self::initramfs::Initramfs;
use crate::harness::{Group, Report, Selection};
use crate::system::{agent_binary, own_binary, tool};

/// Set in the virtual machine.
const IN_GUEST: &str = "LAB_IN_GUEST";
/// The file in the machine that names the tests to run, one on each line.
const SELECTED: &str = "lab/selected";
/// How much longer the lab waits in a guest.
const SLOWNESS: u32 = 10;

/// A deadline or a time-out, with allowance for emulation.
pub(crate) fn patience(natively: Duration) -> Duration {
    natively * if is_inside() { SLOWNESS } else { 1 }
}

/// Whether this process runs in a guest.
pub(crate) fn is_inside() -> bool {
    env::var_os(IN_GUEST).is_some()
}

/// In a guest, runs those of a suite's tests that the host has selected.
pub(crate) fn run_for_host(groups: Vec<Group>) {
    let selected = fs::read_to_string(format!("/{SELECTED}")).expect("read the selection");
    let is_selected = |name: &str| selected.lines().any(|line| line == name);
    for group in groups {
        group.run_those(is_selected, &console::send);
    }
}

/// A virtual machine with two CPUs and one of Debian's kernels.
pub struct Guest {
    series: &'static str,
    is_arm: bool,
    has_neighbours: bool,
    tools: &'static [&'static str],
}

impl Guest {
    pub fn linux(series: &'static str) -> Self {
        Self {
            series,
            is_arm: false,
            has_neighbours: false,
            tools: &[],
        }
    }

    pub fn on_arm64(self) -> Self {
        Self {
            is_arm: true,
            ..self
        }
    }

    /// Adds iptables, the CNI plugins, firewalld and so on, and two virtio-net devices, `eth0` and
    /// `eth1`, which lead only to each other.
    pub fn with_neighbours(self) -> Self {
        Self {
            has_neighbours: true,
            ..self
        }
    }

    /// Adds etcd, kube-apiserver and kube-proxy.
    pub fn with_kubernetes(self) -> Self {
        Self {
            tools: &["etcd", "kube-apiserver", "kube-proxy"],
            ..self.with_neighbours()
        }
    }

    /// The tests of `groups`, which run in this machine, one group after another.
    pub fn running(self, groups: impl IntoIterator<Item = Group>) -> Group {
        let groups = Vec::from_iter(groups);
        let names = groups.iter().flat_map(Group::names).cloned().collect();
        Group::new(names, move |mut selection, report| {
            if !is_inside() {
                return self.boot(selection, report);
            }
            self.assert_is_this_machine();
            for group in groups {
                let (own, rest) = selection.split_at(group.names().len());
                group.run(own, report);
                selection = rest;
            }
        })
    }

    fn assert_is_this_machine(&self) {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").expect("read the release");
        assert!(
            release.starts_with(&format!("{}.", self.series)),
            "{release}"
        );
        assert_eq!(env::consts::ARCH == "aarch64", self.is_arm);
    }

    fn boot(&self, selection: Selection, report: Report) {
        let architecture = if self.is_arm { "arm64" } else { "amd64" };
        let kernel = tool(&format!("debian-linux-{}-{architecture}", self.series));
        let mut files = Initramfs::new();
        files.add_tree(&tool(&format!("debian-guest-{architecture}")));
        if self.has_neighbours {
            files.add_tree(&tool("debian-neighbours-amd64"));
        }
        files.add_tree(&kernel);
        for (name, program) in ["lb-agent", "lab-sockets", "suite"]
            .iter()
            .zip(self.programs())
        {
            files.add_file(&format!("lab/{name}"), &program);
        }
        for name in self.tools {
            files.add_file(&format!("lab/bin/{name}"), &tool(name));
        }
        let names = Vec::from_iter(selection.iter().flatten().copied());
        files.add_text(SELECTED, &names.join("\n"));
        let archive = files.finish(&format!("{IN_GUEST}=1 HOLDFAST_CACHE=/lab /lab/suite"));

        let mut qemu = qemu::command(self, &kernel, archive.path());
        let qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut qemu = qemu.spawn().expect("start QEMU");
        console::relay(qemu.stdout.take().expect("piped"), report);
        let status = qemu.wait().expect("wait for QEMU");
        assert!(status.success(), "QEMU ended with {status}");
    }

    /// The agent, the socket factory and the suite.
    fn programs(&self) -> [PathBuf; 3] {
        if self.is_arm {
            return ["lb-agent", "lab-sockets", "machines"]
                .map(|name| tool("programs-arm64").join(name));
        }
        let suite = env::current_exe().expect("find this executable");
        [agent_binary(), own_binary("lab-sockets"), suite]
    }
}
