//! Linux 6.1, the oldest kernel that Holdfast supports, in QEMU. Its verifier is stricter than
//! later ones, and it has no TCX.

mod clsact;
#[path = "../packet/suite/mod.rs"]
mod packet;

use std::process::ExitCode;

use lb_tests::{Guest, harness};

fn main() -> ExitCode {
    let groups = [packet::group()].into_iter().chain(clsact::tests());
    harness::run([Guest::linux("6.1").running(groups).named("linux_6_1")])
}
