//! Booting the virtual machine. It is emulated, so it needs no KVM, and it has no network device.

use std::env;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use lb_tests::{agent_binary, tool};
use tempfile::NamedTempFile;

use crate::IN_GUEST;
use crate::initramfs::{Initramfs, find};

/// It bounds a hang.
const DEADLINE: &str = "10m";
const PASSED: &str = "the guest's tests passed";

/// TC and XDP run with soft interrupts off, but this kernel's `BPF_PROG_TEST_RUN` leaves them on. A
/// packet that a timer sends, such as a neighbour solicitation, would overwrite the per-CPU memory
/// of the run that it interrupts. `threadirqs` moves timers to a thread, and `preempt=none` has
/// that thread wait.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 mitigations=off threadirqs preempt=none";

/// What the lab and the agent use.
const MODULES: [&str; 11] = [
    "veth",
    "tun",
    "br_netfilter",
    "sch_ingress",
    "cls_bpf",
    "udp_diag",
    "nft_ct",
    "nft_fib_inet",
    "nft_chain_nat",
    "nft_masq",
    "nf_tables",
];

/// Runs this executable's tests in the machine, and fails if they do.
pub fn run_this_executable() {
    let kernel = tool("debian-linux-6.1");
    let mut files = Initramfs::new();
    for module in MODULES {
        files.add_module(&kernel, module);
    }
    for program in ["sh", "ip", "tc", "nft", "bpftool"] {
        files.add_program(program, &on_path(program));
    }
    files.add_program("lb-agent", &agent_binary());
    files.add_program("lab-sockets", Path::new(env!("CARGO_BIN_EXE_lab-sockets")));
    files.add_program("suite", &env::current_exe().unwrap());
    let archive = NamedTempFile::new().unwrap();
    let script =
        format!("{IN_GUEST}=1 LAB_AGENT=/bin/lb-agent suite --nocapture && echo \"{PASSED}\"");
    files.write(&script, archive.path());

    let mut qemu = qemu()
        // With a thread for each CPU, QEMU 7.2 can hang a kernel that patches its own code.
        .args(["-accel", "tcg,thread=single"])
        .args(["-smp", "2", "-m", "2G", "-no-reboot"])
        .args([
            "-nodefaults",
            "-nic",
            "none",
            "-display",
            "none",
            "-serial",
            "stdio",
        ])
        .args(["-append", KERNEL_ARGUMENTS])
        .arg("-kernel")
        .arg(find(&kernel, "vmlinuz-").expect("a kernel"))
        .arg("-initrd")
        .arg(archive.path())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .expect("start QEMU");
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().unwrap()).split(b'\n') {
        let line = String::from_utf8_lossy(&line.unwrap())
            .trim_end()
            .to_owned();
        println!("{line}");
        passed |= line == PASSED;
    }
    let status = qemu.wait().unwrap();
    assert!(passed, "the guest's tests failed; QEMU ended with {status}");
}

/// QEMU is unpacked rather than installed, so it must be told where its parts are.
fn qemu() -> Command {
    let root = tool("debian-qemu");
    let libraries =
        ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|folder| root.join(folder));
    let mut command = Command::new("timeout");
    command
        .args(["--foreground", DEADLINE])
        .arg(root.join("usr/bin/qemu-system-x86_64"))
        .env("LD_LIBRARY_PATH", env::join_paths(&libraries).unwrap())
        .env("QEMU_MODULE_DIR", libraries[0].join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(root.join(firmware));
    }
    command
}

fn on_path(program: &str) -> PathBuf {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{program} is missing: run `cargo xtask setup`"))
}
