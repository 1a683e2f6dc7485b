//! Running a test on another kernel or processor, in QEMU. The machine is emulated, so it needs no
//! KVM.

mod initramfs;
mod qemu;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use self::initramfs::Initramfs;
use crate::system::{agent_binary, own_binary, tool};

/// Set in the virtual machine, where the test's executable runs again.
const IN_GUEST: &str = "LAB_IN_GUEST";
const PASSED: &str = "the guest's test passed";
/// How much longer the lab waits in a guest.
const SLOWNESS: u32 = 10;

/// A deadline or a time-out, with allowance for emulation.
pub(crate) fn patience(natively: Duration) -> Duration {
    natively * env::var_os(IN_GUEST).map_or(1, |_| SLOWNESS)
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

    /// Does `work` in the machine. `test` is the name of the test that calls this.
    pub fn run(&self, test: &str, work: impl FnOnce()) {
        if env::var_os(IN_GUEST).is_none() {
            return self.boot(test);
        }
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").expect("read the release");
        assert!(
            release.starts_with(&format!("{}.", self.series)),
            "{release}"
        );
        assert_eq!(env::consts::ARCH == "aarch64", self.is_arm);
        work();
        println!("\n{PASSED}");
    }

    fn boot(&self, test: &str) {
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
        let rows = env::var("LAB_ROWS").unwrap_or_default();
        let archive = files.finish(&format!(
            "{IN_GUEST}=1 LAB_ROWS={rows} HOLDFAST_CACHE=/lab /lab/suite --exact {test} --nocapture"
        ));

        let mut qemu = qemu::command(self, &kernel, archive.path());
        let qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut qemu = qemu.spawn().expect("start QEMU");
        let mut passed = false;
        for line in BufReader::new(qemu.stdout.take().expect("piped")).split(b'\n') {
            let line = String::from_utf8_lossy(&line.expect("read the console")).into_owned();
            println!("{}", line.trim_end());
            passed |= line.trim_end() == PASSED;
        }
        let status = qemu.wait().expect("wait for QEMU");
        assert!(passed, "the guest's test failed; QEMU ended with {status}");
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
