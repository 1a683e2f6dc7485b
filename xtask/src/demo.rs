//! `cargo xtask demo`

use anyhow::Result;

use crate::architecture::Architecture;
use crate::{cargo, lab, setup, shell};

#[derive(clap::Args)]
pub struct Args {
    /// Play only the first story and leave its Holdfast lab running, to look around with `cargo xtask lab`
    #[arg(long)]
    keep: bool,
}

pub fn run(args: &Args) -> Result<()> {
    setup::prepare_lab()?;
    let programs = cargo::programs(Architecture::native())?;
    let mut demo = lab::command(&cargo::find(&programs, "lab")?, &cargo::agent(&programs)?)?;
    Err(shell::hand_over(
        demo.arg("demo").args(args.keep.then_some("--keep")),
    ))
}
