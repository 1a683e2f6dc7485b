//! `cargo xtask bench`

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::architecture::Architecture;
use crate::{cargo, lab, released, setup, shell, tools};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// The names of benchmarks, and their options; see --help
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    setup::prepare_lab()?;
    let programs = cargo::programs(Architecture::native())?;
    released::prepare_optimised()?;
    let floor = build_floor()?;
    let mut bench = lab::command(&cargo::find(&programs, "bench")?, &cargo::agent(&programs)?)?;
    Err(shell::hand_over(
        bench.arg("--floor").arg(floor).args(&args.arguments),
    ))
}

/// Builds the benchmarks' kernel programs as the agent's are built.
fn build_floor() -> Result<PathBuf> {
    let flags = [
        format!("--cfg=bpf_target_arch=\"{}\"", std::env::consts::ARCH),
        format!("-Clinker={}", bpf_linker()?.display()),
        "-Ctarget-cpu=v3".to_owned(),
    ];
    let mut build = cargo::command(
        "build --quiet -p lb-floor --target bpfel-unknown-none -Zbuild-std=core --profile bpf",
    );
    let source = tools::rust_source()?;
    build
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .envs(source.map(|path| ("__CARGO_TESTS_ONLY_SRC_ROOT", path)));
    shell::run(&mut build)?;

    let metadata = shell::read(&mut cargo::command("metadata --no-deps --format-version=1"))?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let target = metadata["target_directory"].as_str();
    Ok(
        PathBuf::from(target.context("Cargo names no target folder")?)
            .join("bpfel-unknown-none/bpf/lb-floor"),
    )
}

/// The one that the agent's build put in the cache.
fn bpf_linker() -> Result<PathBuf> {
    let folders = fs::read_dir(tools::cache()?)?.flatten();
    let linkers = folders.map(|folder| folder.path().join("bin/bpf-linker"));
    linkers
        .filter(|linker| linker.exists())
        .max()
        .context("bpf-linker is missing: run `cargo build -p lb-agent`")
}
