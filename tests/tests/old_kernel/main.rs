//! Linux 6.1, the oldest kernel that Holdfast supports, in QEMU. Its verifier is stricter than
//! later ones, and it has no TCX.

mod clsact;
mod initramfs;
mod machine;
#[path = "../packet/suite/mod.rs"]
mod packet;

use std::{env, fs};

/// Set in the virtual machine, where this executable runs again.
const IN_GUEST: &str = "LAB_IN_GUEST";

#[test]
fn linux_6_1() {
    if env::var_os(IN_GUEST).is_none() {
        return machine::run_this_executable();
    }
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert!(release.starts_with("6.1."), "{release}");
    packet::run();
    clsact::connections_outlive_the_agent();
}
