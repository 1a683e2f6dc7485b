//! The command line: one file for each subcommand.

mod allocate;
mod announced;
mod backends;
mod bundle;
mod cleanup;
mod client;
mod doctor;
mod explain;
mod flows;
mod health;
mod logging;
mod output;
mod pause;
mod plan;
mod run;
mod services;
mod status;
mod trace;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand, error::ErrorKind};

use crate::{model::Name, source::printable};

/// Holdfast's node agent: a kube-proxy replacement that outlives the control plane
#[derive(Parser)]
#[command(name = "lb-agent", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Run>),
    Allocate(allocate::Allocate),
    Plan(plan::Plan),
    Status(status::Status),
    Services(services::Services),
    Backends(backends::Backends),
    Explain(explain::Explain),
    Flows(flows::Flows),
    Trace(trace::Trace),
    Health(health::Health),
    Doctor(doctor::Doctor),
    Bundle(bundle::Bundle),
    Cleanup(cleanup::Cleanup),
    #[command(hide = true)]
    Pause(pause::Pause),
    /// Print shell completions
    #[command(after_help = "Example:\n  source <(lb-agent completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
struct StateDir {
    /// Folder for the snapshot and the admin socket
    #[arg(
        long,
        env = "HOLDFAST_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/holdfast"
    )]
    state_dir: PathBuf,
}

#[derive(Args)]
struct NodeName {
    /// This node's name in the cluster [default: the host name]
    #[arg(long, env = "HOLDFAST_NODE_NAME", value_name = "NAME", value_parser = node_name)]
    node_name: Option<String>,
}

impl NodeName {
    /// The kubelet, too, falls back on the host name in lower case.
    fn get(self) -> Result<String> {
        self.node_name.map_or_else(
            || Ok(nix::unistd::gethostname()?.to_string_lossy().to_lowercase()),
            Ok,
        )
    }
}

const USAGE_ERROR: u8 = 2;

pub fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error)
            if !error.use_stderr()
                || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            error.exit()
        }
        Err(error) => {
            eprintln!("{}", one_line(&error));
            return ExitCode::from(USAGE_ERROR);
        }
    };
    match command.execute() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all it wants.
        Err(error) if output::is_closed(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", format!("{error:#}").replace('\n', " "));
            ExitCode::FAILURE
        }
    }
}

impl Command {
    fn execute(self) -> Result<()> {
        match self {
            Self::Run(command) => block_on(command.execute()),
            Self::Allocate(command) => block_on(command.execute()),
            Self::Plan(command) => command.execute(),
            Self::Status(command) => command.execute(),
            Self::Services(command) => command.execute(),
            Self::Backends(command) => command.execute(),
            Self::Explain(command) => command.execute(),
            Self::Flows(command) => command.execute(),
            Self::Trace(command) => command.execute(),
            Self::Health(command) => command.execute(),
            Self::Doctor(command) => block_on(command.execute()),
            Self::Bundle(command) => block_on(command.execute()),
            Self::Cleanup(command) => block_on(command.execute()),
            Self::Pause(command) => block_on(command.execute()),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "lb-agent", &mut script);
                output::text(&String::from_utf8_lossy(&script))
            }
        }
    }
}

fn block_on(task: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(task);
    // A client that has stopped reading `flows` must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Clap's message and its tip, without the usage, so that it survives as one line in a pod's log.
fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraphs = text.split("\n\n").take_while(|paragraph| {
        !paragraph.starts_with("Usage:") && !paragraph.starts_with("For more")
    });
    let sentences: Vec<_> = paragraphs
        .map(|paragraph| paragraph.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    format!("{}; see --help", printable(&sentences.join("; ")))
}

fn node_name(text: &str) -> Result<String, String> {
    let is_valid = !text.is_empty()
        && text
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "-._".contains(character));
    if is_valid {
        Ok(text.to_owned())
    } else {
        Err("expected a name as `kubectl get nodes` shows it".to_owned())
    }
}

/// A bare name is in the namespace `default`.
fn service_name(text: &str) -> Result<Name, String> {
    match text.split_once('/').unwrap_or(("default", text)) {
        (namespace, name)
            if !namespace.is_empty() && !name.is_empty() && printable(text) == text =>
        {
            Ok(Name::new(namespace, name))
        }
        _ => Err("expected NAMESPACE/NAME".to_owned()),
    }
}
