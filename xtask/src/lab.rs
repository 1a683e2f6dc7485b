//! `cargo xtask lab`, and how any program of the lab is started.

use std::ffi::OsString;
use std::path::Path;
use std::{env, process};

use anyhow::Result;

use crate::architecture::Architecture;
use crate::{cargo, shell, tools};

/// Settings of the tests that must survive sudo.
const PASSED_ON: &[&str] = &["LAB_SEED", "RUST_BACKTRACE", "RUST_TEST_THREADS"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a command, or a shell, on a node or another host
    Enter {
        /// master, worker-1, worker-2, client, outside or router
        node: String,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Take the lab down
    Down,
}

pub fn run(command: &Command) -> Result<()> {
    let programs = cargo::build(cargo::release(
        Architecture::native(),
        "build -q --bin lab --test machines",
    )?)?;
    let mut lab = shell::as_root(cargo::find(&programs, "lab")?, &[]);
    match command {
        Command::Enter { node, command } => lab.args(["enter", node, "--"]).args(command),
        Command::Down => lab.arg("down"),
    };
    Err(shell::hand_over(&mut lab))
}

/// A command that runs a program of the lab as root and tells it where its tools are.
pub fn command(program: &Path, agent: &Path) -> Result<process::Command> {
    let mut variables = vec![
        ("HOLDFAST_CACHE", tools::cache()?.into()),
        ("LAB_AGENT", agent.into()),
    ];
    variables.extend(
        PASSED_ON
            .iter()
            .filter_map(|&name| Some((name, env::var_os(name)?))),
    );
    Ok(shell::as_root(program, &variables))
}
