//! The part of `cargo xtask demo` and `cargo xtask lab` that runs as root.

mod chart;
mod demo;
mod kept;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Play the stories under kube-proxy and under Holdfast
    Demo {
        /// Play only the first, and leave its Holdfast lab running
        #[arg(long)]
        keep: bool,
    },
    /// Play the demo, then hold its lab; started by `demo --keep`
    #[command(hide = true)]
    Hold,
    /// Run a command, or a shell, on a host of the kept lab
    Enter {
        host: String,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Take the kept lab down
    Down,
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Demo { keep: false } => demo::play_both(),
        Command::Demo { keep: true } => kept::start().and_then(demo::verdict),
        Command::Hold => kept::hold(),
        Command::Enter { host, command } => kept::enter(&host, &command),
        Command::Down => kept::down(),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
