//! Clippy, for the host and for the kernel programs.

use anyhow::{Result, ensure};

use crate::architecture::Architecture;
use crate::{cargo, shell, tools};

/// Prints nothing unless it has a complaint.
pub fn run() -> Result<()> {
    // With the target named, it finds the kernel programs built already.
    let triple = Architecture::native().triple();
    let host = cargo::command(&format!(
        "clippy --all-targets --target {triple} -- -D warnings"
    ));
    let mut kernel = cargo::command(
        "clippy -p lb-ebpf -p lb-floor --target bpfel-unknown-none -Zbuild-std=core --profile bpf -- -D warnings",
    );
    kernel
        .env("RUSTC_BOOTSTRAP", "1")
        .envs(tools::rust_source()?.map(|path| ("__CARGO_TESTS_ONLY_SRC_ROOT", path)));

    for mut clippy in [host, kernel] {
        let output = clippy.output()?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
    shell::step("Clippy has no complaint");
    Ok(())
}
