//! The released agent, which the upgrade tests start from and the benchmarks compare with.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{cargo, shell, tools};

const COMMIT: &str = "cf40e15";
const PROGRAM: &str = "lb-agent-released";

/// Unoptimised, which halves the build. The kernel programs are the same in every profile.
pub fn prepare() -> Result<()> {
    provide("dev", "debug")
}

/// As it was shipped, for the benchmarks.
pub fn prepare_optimised() -> Result<()> {
    provide("release", "release")
}

/// Builds it from this repository's history, unless the cache has it. `output` is the folder in
/// which Cargo leaves the profile's programs.
fn provide(profile: &str, output: &str) -> Result<()> {
    let folder = tools::cache()?.join(format!("release-{COMMIT}-{profile}"));
    let (source, agent) = (folder.join("source"), folder.join(PROGRAM));
    if !agent.exists() {
        shell::step(format_args!("Building the agent of release {COMMIT}"));
        fs::create_dir_all(&source)?;
        let archive = folder.join("source.tar");
        shell::run(
            Command::new("git")
                .current_dir(cargo::workspace())
                .args(["archive", COMMIT, "--output"])
                .arg(&archive),
        )
        .with_context(|| format!("the history lacks {COMMIT}; run `git fetch --unshallow`"))?;
        tar::Archive::new(fs::File::open(&archive)?).unpack(&source)?;

        let target = folder.join("target");
        shell::run(
            cargo::command("build --quiet --locked -p lb-agent --target-dir")
                .arg(&target)
                .args(["--profile", profile])
                .current_dir(&source)
                .env("CARGO_PROFILE_DEV_DEBUG", "false")
                .env("CARGO_INCREMENTAL", "0"),
        )?;
        fs::rename(target.join(output).join("lb-agent"), &agent)?;
        fs::remove_dir_all(target)?;
        fs::remove_file(archive)?;
    }
    tools::link(&agent)
}
