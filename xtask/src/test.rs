//! `cargo xtask test`

use anyhow::{Result, ensure};

use crate::{cargo, dist, kubelet, lab, old_kernel, setup, shell, tools};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain this, or the lab suite of this name, and no lints
    filter: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let filter = args.filter.as_deref();
    if filter.is_none() {
        lint()?;
    }
    tools::rust_source()?;
    setup::prepare_lab()?;
    kubelet::prepare()?;
    old_kernel::prepare()?;

    // One selection of packages for every step, so that dependencies are built once.
    shell::step("Unit tests");
    shell::run(cargo::command("test --lib --bins").args(filter))?;
    shell::run(cargo::command("test --doc").args(filter))?;
    let suites = cargo::build("test --no-run --test *")?;
    let agent = cargo::agent()?;
    dist::build(&agent)?;

    let mut failed = Vec::new();
    for suite in suites.iter().filter(|artifact| artifact.is_suite) {
        shell::step(format_args!("Suite {}", suite.name));
        let mut command = lab::command(&suite.path, &agent)?;
        command
            .current_dir(&suite.package)
            .args(filter.filter(|&filter| filter != suite.name));
        if shell::run(&mut command).is_err() {
            failed.push(suite.name.as_str());
        }
    }
    ensure!(failed.is_empty(), "failed suites: {}", failed.join(", "));
    Ok(())
}

fn lint() -> Result<()> {
    shell::step("rustfmt");
    shell::run(&mut cargo::command("fmt --all --check"))?;

    let rust_source = tools::rust_source()?;
    shell::step("Clippy");
    shell::run(&mut cargo::command("clippy --all-targets -- -D warnings"))?;

    shell::step("Clippy on the kernel programs");
    let mut clippy = cargo::command(
        "clippy -p lb-ebpf -p lb-floor --target bpfel-unknown-none -Zbuild-std=core --profile bpf -- -D warnings",
    );
    clippy
        .env("RUSTC_BOOTSTRAP", "1")
        .envs(rust_source.map(|path| ("__CARGO_TESTS_ONLY_SRC_ROOT", path)));
    shell::run(&mut clippy)
}
