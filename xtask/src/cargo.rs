//! Building the workspace. Always as the user: only the results are run as root.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{shell, tools};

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

/// Runs a build and returns its executables.
pub fn build(args: &str) -> Result<Vec<Artifact>> {
    let messages = shell::read(command(args).arg("--message-format=json-render-diagnostics"))?;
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

/// Runs a build and returns one of its executables.
pub fn build_program(args: &str, name: &str) -> Result<PathBuf> {
    let program = build(args)?
        .into_iter()
        .find(|artifact| artifact.name == name);
    Ok(program
        .with_context(|| format!("`cargo {args}` did not build {name}"))?
        .path)
}

/// The agent for the lab to run: `$LAB_AGENT`, or else a fresh release build.
pub fn agent() -> Result<PathBuf> {
    if let Some(path) = given_agent()? {
        return Ok(path);
    }
    tools::rust_source()?;
    shell::step("Building lb-agent");
    build_program("build --release -p lb-agent", "lb-agent")
}

pub fn given_agent() -> Result<Option<PathBuf>> {
    Ok(env::var_os("LAB_AGENT")
        .map(std::path::absolute)
        .transpose()?)
}
