//! Clippy, for the host and for the kernel programs.

use anyhow::{Result, ensure};

use crate::architecture::Architecture;
use crate::{cargo, shell, tools};

/// Prints nothing unless it has a complaint.
pub fn run() -> Result<()> {
    // Each is checked as it was built, so that build scripts and macros need no second build.
    let host = cargo::release(Architecture::native(), "clippy --all-targets")?;
    let xtask = cargo::command("clippy --all-targets -p xtask");
    let mut kernel = cargo::command(
        "clippy -p lb-ebpf -p lb-floor --target bpfel-unknown-none -Zbuild-std=core --profile bpf",
    );
    kernel
        .env("RUSTC_BOOTSTRAP", "1")
        .envs(tools::rust_source()?.map(|path| ("__CARGO_TESTS_ONLY_SRC_ROOT", path)));

    for mut clippy in [host, xtask, kernel] {
        let output = clippy.args(["--", "-D", "warnings"]).output()?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
    shell::step("Clippy has no complaint");
    Ok(())
}
