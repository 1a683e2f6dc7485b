//! Holdfast's development commands. Each sets up what it needs.

mod architecture;
mod bench;
mod cargo;
mod conda;
mod debian;
mod demo;
mod dist;
mod guests;
mod kubelet;
mod lab;
mod layers;
mod released;
mod setup;
mod shell;
mod system;
mod test;
mod tools;

use std::process::ExitCode;

use clap::Parser;

/// Holdfast's development commands
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Fetch every tool now; the other commands fetch what they need themselves
    Setup,
    /// Cut the master's power under kube-proxy and under Holdfast, and compare
    Demo(demo::Args),
    /// Run the lints, the unit tests and the lab tests
    Test(test::Args),
    /// Measure Holdfast beside kube-proxy
    Bench(bench::Args),
    /// Make the release tarballs, the images and the chart in target/dist
    Dist,
    /// Use the lab that `demo --keep` left running
    #[command(subcommand)]
    Lab(lab::Command),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Setup => setup::run(),
        Command::Demo(args) => demo::run(&args),
        Command::Test(args) => test::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Dist => dist::run(),
        Command::Lab(command) => lab::run(&command),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
