//! Building the workspace. Always as the user: only the results are run as root.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::architecture::Architecture;
use crate::{shell, system, tools};

/// One selection for the agent and all tests, so that their dependencies are built once.
const PACKAGES: &str = "-p lb-common -p lb-agent -p kubectl-holdfast -p lb-tests";

/// An executable that Cargo has built.
pub struct Artifact {
    pub name: String,
    pub path: PathBuf,
    /// The folder of its package.
    pub package: PathBuf,
    /// Whether it is an integration test, as opposed to a program or its unit tests.
    pub is_suite: bool,
    /// Whether it is a test of either kind.
    pub is_test: bool,
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is inside the workspace")
}

/// Cargo with arguments that are separated by spaces.
pub fn command(args: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(workspace()).args(args.split(' '));
    // `cargo run` describes xtask in these. Build scripts that watch them would run again, and
    // rebuild their crates, whenever Cargo is called with and without xtask in turn.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            command.env_remove(name);
        }
    }
    command
}

/// Cargo, building as a release is built: statically, so that it runs on any distribution.
pub fn release(architecture: Architecture, args: &str) -> Result<Command> {
    let triple = architecture.triple();
    let mut cargo = command(&format!("{args} --release {PACKAGES} --target {triple}"));
    cargo.env("RUSTFLAGS", "-Ctarget-feature=+crt-static");
    let source = tools::rust_source()?;
    if architecture != Architecture::native() {
        // The standard library is built from its source, which the kernel programs need anyway.
        let linker = system::cross_compiler(architecture)?;
        cargo
            .args(["-Zbuild-std=std", "--config"])
            .arg(format!("target.{triple}.linker='{linker}'"))
            .arg("--target-dir")
            .arg(workspace().join("target/cross"))
            .env("RUSTC_BOOTSTRAP", "1")
            .envs(source.map(|path| ("__CARGO_TESTS_ONLY_SRC_ROOT", path)));
    }
    Ok(cargo)
}

/// Runs a build and returns its executables.
pub fn build(mut cargo: Command) -> Result<Vec<Artifact>> {
    let messages = shell::read(cargo.arg("--message-format=json-render-diagnostics"))?;
    let artifact = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some(Artifact {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
            package: Path::new(message["manifest_path"].as_str()?)
                .parent()?
                .into(),
            is_suite: message["target"]["kind"][0] == "test",
            is_test: message["profile"]["test"] == true,
        })
    };
    Ok(messages.lines().filter_map(artifact).collect())
}

/// The program, or the suite, of this name.
pub fn find(artifacts: &[Artifact], name: &str) -> Result<PathBuf> {
    let mut programs = artifacts.iter().filter(|it| it.is_suite || !it.is_test);
    let found = programs.find(|program| program.name == name);
    Ok((found.with_context(|| format!("{name} was not built"))?.path).clone())
}

/// Builds the agent and the lab's programs.
pub fn programs(architecture: Architecture) -> Result<Vec<Artifact>> {
    shell::step(format_args!("Building for {}", architecture.name()));
    // Without a suite, Cargo would choose other features, and build some dependencies again.
    build(release(architecture, "build --bins --test machines")?)
}

/// The agent for the lab to run: `$LAB_AGENT`, or else the one that was built.
pub fn agent(artifacts: &[Artifact]) -> Result<PathBuf> {
    match env::var_os("LAB_AGENT") {
        Some(path) => Ok(std::path::absolute(path)?),
        None => find(artifacts, "lb-agent"),
    }
}
