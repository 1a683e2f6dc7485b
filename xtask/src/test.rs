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
    shell::step("Unit tests of xtask");
    shell::run(cargo::command("test -p xtask").args(filter))?;
    tools::rust_source()?;

    let failed = thread::scope(|scope| {
        let release = scope.spawn(|| in_idle_time(released::prepare));
        let lints = filter
            .is_none()
            .then(|| scope.spawn(|| in_idle_time(clippy)));
        let artifacts = build()?;
        let agent = cargo::agent(&artifacts)?;
        package(&agent, filter == Some("machines"))?;
        shell::step("Examples in documentation");
        shell::run(cargo::release(Architecture::native(), "test --doc")?.args(filter))?;

        let mut tests: Vec<_> = artifacts
            .iter()
            .filter(|artifact| artifact.is_test)
            .filter(|test| !LONGER_TIER.contains(&&*test.name) || filter == Some(&test.name))
            .collect();
        tests.sort_by_key(|test| (test.is_suite, &test.name));
        let mut take = |names: &[&str]| {
            Vec::from_iter(tests.extract_if(.., |test| names.contains(&&*test.name)))
        };
        let (late, emulated) = (take(&NEEDING_THE_RELEASE), take(&["old_kernel"]));
        let run = |tests: &[_]| run_tests(tests, &agent, filter);

        let mut failed = run(&tests)?;
        release.join().expect("no panic")?;
        // The emulator keeps one core busy, and these suites mostly wait.
        for names in side_by_side(|| run(&late), || run(&emulated)) {
            failed.extend(names?);
        }
        if let Some(Err(error)) = lints.map(|lints| lints.join().expect("no panic")) {
            eprintln!("{error:#}");
            failed.push("clippy".into());
        }
        anyhow::Ok(failed)
    })?;
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}

/// Builds the programs and the tests, and meanwhile fetches their tools.
fn build() -> Result<Vec<Artifact>> {
    let native = Architecture::native();
    let build = || {
        shell::step("Building the agent and the tests");
        let mut artifacts = cargo::build(cargo::release(native, "build --bins --test *")?)?;
        // Built as the agent itself is, its unit tests would take twice as long to compile.
        let mut unit_tests = cargo::release(native, "test --no-run --lib --bins")?;
        for setting in ["opt-level=1", "codegen-units=16"] {
            unit_tests.arg(format!(
                "--config=profile.release.package.lb-agent.{setting}"
            ));
        }
        artifacts.extend(cargo::build(unit_tests)?);
        Ok(artifacts)
    };
    let fetch = || {
        setup::prepare_lab()?;
        kubelet::prepare()?;
        guests::prepare().map(|()| Vec::new())
    };
    let [artifacts, fetched] = side_by_side(build, fetch);
    fetched.and(artifacts)
}

fn package(agent: &Path, with_arm64: bool) -> Result<()> {
    let mut agents = vec![(Architecture::native(), agent.to_owned())];
    if with_arm64 {
        guests::prepare_longer_tier()?;
        let programs = cargo::programs(Architecture::Arm64)?;
        guests::provide_arm64(&programs)?;
        agents.push((Architecture::Arm64, cargo::find(&programs, "lb-agent")?));
    }
    dist::build(&agents)
}

fn side_by_side<T: Send>(first: impl FnOnce() -> T, second: impl FnOnce() -> T + Send) -> [T; 2] {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        [first(), second.join().expect("no panic")]
    })
}

/// Returns the names of those that failed.
fn run_tests(tests: &[&Artifact], agent: &Path, filter: Option<&str>) -> Result<Vec<String>> {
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
            failed.push(test.name.clone());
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
