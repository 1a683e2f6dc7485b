//! `cargo xtask test`

use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Result, ensure};

use crate::architecture::Architecture;
use crate::cargo::Artifact;
use crate::{cargo, dist, guests, kubelet, lab, layers, released, setup, shell, tools};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain this, or the lab suite of this name, and no lints
    filter: Option<String>,
}

/// The suites that take many minutes, and run only when they are named.
const LONGER_TIER: [&str; 2] = ["rates", "machines"];

pub fn run(args: &Args) -> Result<()> {
    let filter = args.filter.as_deref();
    if filter.is_none() {
        shell::step("rustfmt");
        shell::run(&mut cargo::command("fmt --all --check"))?;
        shell::step("The layers of lb-ebpf");
        layers::check(&cargo::workspace().join("lb-ebpf/src"))?;
    }
    let native = Architecture::native();
    let build = cargo::release(native, "build --bins --tests")?;
    // Fetching and linting need no quiet, so they run beside other work.
    let (artifacts, prepared) = thread::scope(|scope| {
        let prepare = scope.spawn(|| {
            setup::prepare_lab()
                .and_then(|()| kubelet::prepare())
                .and_then(|()| guests::prepare())
        });
        shell::step("Building the agent and the tests");
        (cargo::build(build), prepare.join().expect("no panic"))
    });
    prepared?;
    let artifacts = artifacts?;
    released::prepare()?;
    let agent = cargo::agent(&artifacts)?;
    let mut agents = vec![(native, agent.clone())];
    if filter == Some("machines") {
        let programs = cargo::programs(Architecture::Arm64)?;
        guests::prepare_longer_tier(&programs)?;
        agents.push((Architecture::Arm64, cargo::find(&programs, "lb-agent")?));
    }
    dist::build(&agents)?;
    shell::step("Unit tests of xtask, and examples in documentation");
    shell::run(cargo::command("test -p xtask").args(filter))?;
    shell::run(cargo::release(native, "test --doc")?.args(filter))?;

    let (mut failed, lints) = thread::scope(|scope| {
        let lints = scope.spawn(|| if filter.is_none() { clippy() } else { Ok(()) });
        (
            run_tests(&artifacts, &agent, filter),
            lints.join().expect("no panic"),
        )
    });
    if let (Ok(failed), Err(error)) = (&mut failed, lints) {
        eprintln!("{error:#}");
        failed.push("clippy");
    }
    let failed = failed?;
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

/// Runs the unit tests and then the suites, and returns the names of those that failed.
fn run_tests<'a>(
    artifacts: &'a [Artifact],
    agent: &Path,
    filter: Option<&str>,
) -> Result<Vec<&'a str>> {
    let mut tests: Vec<_> = artifacts
        .iter()
        .filter(|artifact| artifact.is_test)
        .filter(|test| !LONGER_TIER.contains(&&*test.name) || filter == Some(&test.name))
        .collect();
    tests.sort_by_key(|test| (test.is_suite, &test.name));
    let mut failed = Vec::new();
    for test in tests {
        let mut command = if test.is_suite {
            shell::step(format_args!("Suite {}", test.name));
            lab::command(&test.path, agent)?
        } else {
            shell::step(format_args!("Unit tests of {}", test.name));
            Command::new(&test.path)
        };
        command
            .current_dir(&test.package)
            .args(filter.filter(|&filter| filter != test.name));
        if shell::run(&mut command).is_err() {
            failed.push(test.name.as_str());
        }
    }
    Ok(failed)
}

/// Takes only the time that the tests leave idle, and prints nothing unless it has a complaint.
fn clippy() -> Result<()> {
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

    // On Linux this lowers only the calling thread, and so the processes that it starts.
    let thread = std::fs::read_link("/proc/thread-self")?;
    shell::read(
        Command::new("renice")
            .args(["-n", "19", "-p"])
            .args(thread.file_name()),
    )?;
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
