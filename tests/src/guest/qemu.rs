//! QEMU's command line.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::Guest;
use crate::system::tool;

/// It bounds a hang.
const DEADLINE: &str = "20m";

/// TC and XDP run with soft interrupts off, but `BPF_PROG_TEST_RUN` of Linux 6.1 leaves them on. A
/// packet that a timer sends, such as a neighbour solicitation, would overwrite the per-CPU memory
/// of the run that it interrupts. `threadirqs` moves timers to a thread, and `preempt=none` has
/// that thread wait.
const KERNEL_ARGUMENTS: &str = "quiet panic=-1 mitigations=off threadirqs preempt=none";

/// Joins two taps, in a network namespace of their own. Only a tap lets virtio-net offload.
const WIRE: &str = r#"ip link add wire up type bridge mcast_snooping 0
for tap in tap0 tap1; do ip tuntap add $tap mode tap; ip link set $tap up master wire; done
exec "$@""#;

pub(super) fn command(guest: &Guest, kernel: &Path, initramfs: &Path) -> Command {
    let (package, program, board, console) = match guest.is_arm {
        true => (
            "arm64",
            "aarch64",
            "-machine virt -cpu cortex-a72",
            "ttyAMA0",
        ),
        false => ("amd64", "x86_64", "-machine pc", "ttyS0"),
    };
    // QEMU is unpacked rather than installed, so it must be told where its parts are.
    let root = tool(&format!("debian-emulator-{package}"));
    let libraries =
        ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|folder| root.join(folder));
    let mut command = Command::new("timeout");
    command.args(["--foreground", DEADLINE]);
    if guest.has_neighbours {
        command.args(["unshare", "--net", "sh", "-ec", WIRE, "sh"]);
    }
    command
        .arg(libraries[1].join("ld-linux-x86-64.so.2"))
        .arg("--library-path")
        .arg(env::join_paths(&libraries).expect("paths without colons"))
        .arg(root.join(format!("usr/bin/qemu-system-{program}")))
        .env("QEMU_MODULE_DIR", libraries[0].join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(root.join(firmware));
    }
    for n in (0..2).filter(|_| guest.has_neighbours) {
        command
            .arg("-netdev")
            .arg(format!("tap,id=n{n},ifname=tap{n},script=no,downscript=no"));
        command
            .arg("-device")
            .arg(format!("virtio-net-pci,netdev=n{n},romfile="));
    }
    let boot = fs::read_dir(kernel.join("boot")).expect("read the kernel's folder");
    let mut files = boot.flatten().map(|file| file.path());
    let image = files.find(|file| file.to_string_lossy().contains("/vmlinuz-"));
    command
        .args(board.split(' '))
        // With a thread for each CPU, QEMU 7.2 can hang a kernel that patches its own code.
        .args([
            "-accel",
            "tcg,thread=single",
            "-smp",
            "2",
            "-m",
            "3G",
            "-no-reboot",
        ])
        .args([
            "-nodefaults",
            "-display",
            "none",
            "-serial",
            "stdio",
            "-append",
        ])
        .arg(format!("console={console} {KERNEL_ARGUMENTS}"))
        .arg("-kernel")
        .arg(image.expect("a kernel"))
        .arg("-initrd")
        .arg(initramfs);
    command
}
