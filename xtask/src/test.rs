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
const NEEDING_THE_RELEASE: [&str; 2] = ["resilience", "upgrade"];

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

    let mut tests: Vec<_> = artifacts
        .iter()
        .filter(|artifact| artifact.is_test)
        .filter(|test| !LONGER_TIER.contains(&&*test.name) || filter == Some(&test.name))
        .collect();
    tests.sort_by_key(|test| (test.is_suite, &test.name));
    let mut take =
        |names: &[&str]| Vec::from_iter(tests.extract_if(.., |test| names.contains(&&*test.name)));
    let (late, emulated) = (take(&NEEDING_THE_RELEASE), take(&["old_kernel"]));
    let run = |tests: &[_]| run_tests(tests, &agent, filter);

    let failed = thread::scope(|scope| {
        let release = scope.spawn(|| in_idle_time(released::prepare));
        let lints = filter
            .is_none()
            .then(|| scope.spawn(|| in_idle_time(clippy)));
        let mut failed = run(&tests)?;
        release.join().expect("no panic")?;
        // The emulator keeps one core busy, and these suites mostly wait.
        let emulated = scope.spawn(move || run(&emulated));
        failed.extend(run(&late)?);
        failed.extend(emulated.join().expect("no panic")?);
        if let Some(Err(error)) = lints.map(|lints| lints.join().expect("no panic")) {
            eprintln!("{error:#}");
            failed.push("clippy");
        }
        anyhow::Ok(failed)
    })?;
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

/// Returns the names of those that failed.
fn run_tests<'a>(
    tests: &[&'a Artifact],
    agent: &Path,
    filter: Option<&str>,
) -> Result<Vec<&'a str>> {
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

/// Leaves the calling thread, and the processes that it starts, only the time that tests leave idle.
fn in_idle_time(work: fn() -> Result<()>) -> Result<()> {
    let thread = std::fs::read_link("/proc/thread-self")?;
    let mut renice = Command::new("renice");
    shell::read(renice.args(["-n", "19", "-p"]).args(thread.file_name()))?;
    work()
}

/// Prints nothing unless it has a complaint.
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
