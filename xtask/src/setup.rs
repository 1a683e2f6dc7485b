//! `cargo xtask setup`

use anyhow::Result;

use crate::architecture::Architecture::Amd64;
use crate::{guests, kubelet, released, shell, system, tools};

pub fn run() -> Result<()> {
    tools::rust_source()?;
    prepare_lab()?;
    kubelet::prepare()?;
    guests::prepare()?;
    released::prepare()?;
    shell::step(format_args!(
        "The tools are in {}",
        tools::cache()?.display()
    ));
    Ok(())
}

/// Installs the programs that a lab runs, other than the agent.
pub fn prepare_lab() -> Result<()> {
    system::prepare()?;
    tools::install(tools::LAB)?;
    guests::programs("keepalived", Amd64, &["keepalived"])
}
