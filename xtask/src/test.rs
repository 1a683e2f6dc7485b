//! `cargo xtask test`

mod clippy;
mod executables;
mod plan;
mod progress;

use std::process::Command;
use std::thread;

use anyhow::{Result, ensure};

use self::executables::Executables;
use self::plan::{LONGER_TIER, NEEDING_THE_RELEASE, Plan, QUICK_SUITE, Step};
use self::progress::Progress;
use crate::architecture::Architecture;
use crate::cargo::Artifact;
use crate::{cargo, dist, guests, kubelet, layers, released, setup, shell, tools};

#[derive(clap::Args)]
pub struct Args {
    /// `quick` for the tier that needs no root, a suite's name, or text in the names of tests. What
    /// follows goes to the tests, as in `compat affinity --skip vxlan` or `packet --list`
    #[arg(value_name = "NAME", trailing_var_arg = true)]
    words: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let plan = Plan::new(&args.words, &executables::suite_names()?)?;
    let progress = Progress::new(plan.steps.clone());
    let result = run_steps(&plan, &progress);
    shell::step("Summary");
    eprint!("{progress}");
    result?;
    let failures = progress.failures();
    ensure!(failures.is_empty(), "failed: {}", failures.join(", "));
    Ok(())
}

fn run_steps(plan: &Plan, progress: &Progress) -> Result<()> {
    progress.require(&Step::Rustfmt, || {
        shell::run(&mut cargo::command("fmt --all --check"))
    })?;
    progress.require(&Step::Layers, || {
        layers::check(&cargo::workspace().join("lb-ebpf/src"))
    })?;
    tools::rust_source()?;

    thread::scope(|scope| {
        let release = scope
            .spawn(|| progress.require(&Step::ReleasedAgent, || in_idle_time(released::prepare)));
        let artifacts = progress.run(&Step::Build, || match plan.is_quick {
            true => build(QUICK_SUITE),
            false => build_and_fetch(),
        })?;
        let shipped = dist::Programs::among(&artifacts, Architecture::native())?;
        let tests = Executables::new(artifacts, &plan.arguments)?;
        let shipped = dist::Programs {
            agent: tests.agent.clone(),
            ..shipped
        };
        drop_unmatched(plan, progress, &tests)?;
        let with_arm64 = plan.suites().any(|suite| suite == "machines");
        progress.require(&Step::Package, || package(shipped, with_arm64))?;
        progress.attempt(&Step::Examples, || tests.run_examples());
        if progress.awaits(&Step::Clippy) {
            // From here on nothing waits for Cargo's lock until the unit tests, which come last.
            scope.spawn(|| {
                progress.attempt(&Step::Clippy, || in_idle_time(clippy::run));
                // Their step repeats a build that fails, and reports it.
                let _ = in_idle_time(|| executables::build_unit_tests().map(drop));
            });
        }

        let run = |suites: &[&str]| {
            for &suite in suites {
                progress.attempt(&Step::Suite(suite.into()), || match plan.is_quick {
                    true => tests.run_quick_tests(),
                    false => tests.run_suite(suite),
                });
            }
        };
        let mut suites = Vec::from_iter(plan.suites());
        let mut take =
            |names: &[&str]| Vec::from_iter(suites.extract_if(.., |suite| names.contains(suite)));
        let (late, emulated) = (take(&NEEDING_THE_RELEASE), take(&["old_kernel"]));
        run(&suites);
        release.join().expect("no panic")?;
        // The emulator keeps one core busy, and these suites mostly wait.
        side_by_side(|| run(&late), || run(&emulated));
        progress.attempt(&Step::UnitTests, || tests.run_unit_tests());
        Ok(())
    })
}

/// Takes out the steps in which the filter matches no test, and fails if that leaves none.
fn drop_unmatched(plan: &Plan, progress: &Progress, tests: &Executables) -> Result<()> {
    if plan.arguments.is_empty() {
        return Ok(());
    }
    let mut any_match = false;
    for step in &plan.steps {
        match tests.has_match(step)? {
            Some(true) => any_match = true,
            Some(false) => progress.set_unmatched(step),
            None => {}
        }
    }
    ensure!(
        any_match,
        "no test matches `{}` (the suites {} are searched only when their name comes first)",
        plan.arguments.join(" "),
        LONGER_TIER.join(" and ")
    );
    Ok(())
}

/// Builds the programs, and the suites whose names match a pattern. Whichever suites those are,
/// Cargo chooses the same features, so all tiers share what is built.
fn build(suites: &str) -> Result<Vec<Artifact>> {
    let args = format!("build --bins --test {suites}");
    cargo::build(cargo::release(Architecture::native(), &args)?)
}

/// Builds the programs and all suites, and meanwhile fetches the lab's tools.
fn build_and_fetch() -> Result<Vec<Artifact>> {
    let fetch = || {
        setup::prepare_lab()?;
        kubelet::prepare()?;
        guests::prepare().map(|()| Vec::new())
    };
    let [artifacts, fetched] = side_by_side(|| build("*"), fetch);
    fetched.and(artifacts)
}

fn package(native: dist::Programs, with_arm64: bool) -> Result<()> {
    let mut all = vec![native];
    if with_arm64 {
        guests::prepare_longer_tier()?;
        let programs = cargo::programs(Architecture::Arm64)?;
        guests::provide_arm64(&programs)?;
        all.push(dist::Programs::among(&programs, Architecture::Arm64)?);
    }
    dist::build(&all)
}

fn side_by_side<T: Send>(first: impl FnOnce() -> T, second: impl FnOnce() -> T + Send) -> [T; 2] {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        [first(), second.join().expect("no panic")]
    })
}

/// Leaves the calling thread, and the processes that it starts, only the time that tests leave idle.
fn in_idle_time(work: fn() -> Result<()>) -> Result<()> {
    let thread = std::fs::read_link("/proc/thread-self")?;
    let mut renice = Command::new("renice");
    shell::read(renice.args(["-n", "19", "-p"]).args(thread.file_name()))?;
    work()
}
