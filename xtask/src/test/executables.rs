//! Listing and running the tests that Cargo has built.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::plan::{QUICK_SUITE, QUICK_TESTS, Step};
use crate::architecture::Architecture;
use crate::cargo::{self, Artifact};
use crate::{lab, shell};

/// The names of the workspace's suites, which are known before anything is built.
pub fn suite_names() -> Result<Vec<String>> {
    let metadata = shell::read(&mut cargo::command("metadata --no-deps --format-version=1"))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let targets = packages.filter_map(|package| package["targets"].as_array());
    let suites = targets.flatten().filter(|it| it["kind"][0] == "test");
    let mut names = Vec::from_iter(suites.filter_map(|it| Some(it["name"].as_str()?.to_owned())));
    ensure!(!names.is_empty(), "Cargo knows of no suite");
    names.sort();
    Ok(names)
}

/// Builds the unit tests of every package, and returns them by name.
pub fn build_unit_tests() -> Result<Vec<Artifact>> {
    let mut build = cargo::release(Architecture::native(), "test --no-run --lib --bins")?;
    // Built as the agent itself is, its unit tests would take twice as long to compile. With no
    // optimisation at all, its simulations would take seven times as long to run.
    for setting in [
        "lb-agent.opt-level=1",
        "lb-agent.codegen-units=16",
        "kubectl-holdfast.opt-level=0",
    ] {
        build.arg(format!("--config=profile.release.package.{setting}"));
    }
    let mut tests = cargo::build(build)?;
    tests.extend(cargo::build(cargo::command("test --no-run -p xtask"))?);
    tests.retain(|artifact| artifact.is_test);
    tests.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(tests)
}

pub struct Executables<'a> {
    suites: Vec<Artifact>,
    /// The agent under test.
    pub agent: PathBuf,
    /// What every test executable is given.
    arguments: &'a [String],
}

impl<'a> Executables<'a> {
    pub fn new(mut artifacts: Vec<Artifact>, arguments: &'a [String]) -> Result<Self> {
        let agent = cargo::agent(&artifacts)?;
        artifacts.retain(|artifact| artifact.is_suite);
        Ok(Self {
            suites: artifacts,
            agent,
            arguments,
        })
    }

    /// Whether the arguments select any test of a step. `None` if the step is not one of tests.
    pub fn has_match(&self, step: &Step) -> Result<Option<bool>> {
        Ok(Some(match step {
            Step::Examples => selects_any(examples()?, self.arguments)?,
            Step::UnitTests => !self.matching_unit_tests()?.is_empty(),
            Step::Suite(name) => selects_any(as_user(self.suite(name)?), self.arguments)?,
            _ => return Ok(None),
        }))
    }

    pub fn run_examples(&self) -> Result<()> {
        shell::run(examples()?.args(self.arguments))
    }

    pub fn run_unit_tests(&self) -> Result<()> {
        let mut failed = Vec::new();
        for tests in self.matching_unit_tests()? {
            shell::step(format_args!("Unit tests of {}", tests.name));
            if shell::run(as_user(&tests).args(self.arguments)).is_err() {
                failed.push(tests.name);
            }
        }
        ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
        Ok(())
    }

    /// Runs a suite as root.
    pub fn run_suite(&self, name: &str) -> Result<()> {
        let suite = self.suite(name)?;
        let mut command = lab::command(&suite.path, &self.agent)?;
        shell::run(command.current_dir(&suite.package).args(self.arguments))
    }

    /// Runs the quick tier's part of the suites, as the user.
    pub fn run_quick_tests(&self) -> Result<()> {
        let suite = self.suite(QUICK_SUITE)?;
        for filter in QUICK_TESTS {
            ensure!(
                selects_any(as_user(suite), &[filter.into()])?,
                "the quick tier's filter `{filter}` matches no test of {QUICK_SUITE}"
            );
        }
        let mut command = as_user(suite);
        shell::run(command.env("LAB_AGENT", &self.agent).args(QUICK_TESTS))
    }

    fn suite(&self, name: &str) -> Result<&Artifact> {
        let suite = self.suites.iter().find(|suite| suite.name == name);
        suite.with_context(|| format!("{name} was not built"))
    }

    fn matching_unit_tests(&self) -> Result<Vec<Artifact>> {
        let mut matching = Vec::new();
        for tests in build_unit_tests()? {
            if selects_any(as_user(&tests), self.arguments)? {
                matching.push(tests);
            }
        }
        Ok(matching)
    }
}

fn as_user(tests: &Artifact) -> Command {
    let mut command = Command::new(&tests.path);
    command.current_dir(&tests.package);
    command
}

fn examples() -> Result<Command> {
    let mut cargo = cargo::release(Architecture::native(), "test --doc")?;
    cargo.arg("--");
    Ok(cargo)
}

/// Asks a test executable for the list of what `arguments` select.
fn selects_any(mut tests: Command, arguments: &[String]) -> Result<bool> {
    let arguments = arguments.iter().filter(|argument| *argument != "--list");
    let list = shell::read(tests.arg("--list").args(arguments))?;
    Ok(list.lines().any(|line| line.ends_with(": test")))
}
