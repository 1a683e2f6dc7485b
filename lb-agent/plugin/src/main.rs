//! `kubectl holdfast` runs one `lb-agent` command on many nodes, and compares their answers.
//!
//! It goes through the apiserver as `kubectl exec` does, so the nodes need no port for it.

mod agents;
mod connection;
mod error;
mod exec;
mod fan_out;
mod question;
mod table;
mod tally;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::timeout_at;

use crate::{
    agents::{Agent, Selection},
    connection::Connection,
    fan_out::Limits,
    question::Question,
    tally::{Report, Tally},
};

/// Ask Holdfast's agents on all nodes at once, and see where they disagree
///
/// It exits with status 1 if a node does not answer, or if `doctor` finds an error.
#[derive(Parser)]
#[command(
    name = "kubectl-holdfast",
    bin_name = "kubectl holdfast",
    version,
    after_help = "Examples:
  kubectl holdfast backends
  kubectl holdfast explain kube-system/kube-dns
  kubectl holdfast health observe -l topology.kubernetes.io/zone=a"
)]
struct Cli {
    #[command(subcommand)]
    question: Question,
    /// How to print the result
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "table"
    )]
    output: Format,
    #[command(flatten, next_help_heading = "Nodes")]
    selection: Selection,
    #[command(flatten, next_help_heading = "Limits")]
    limits: Limits,
    #[command(flatten, next_help_heading = "Connection")]
    connection: Connection,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()).await else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {}", table::printable(&format!("{error:#}")));
    // Returning would wait for a credential plugin or a name's look-up, which may never end.
    std::process::exit(1)
}

async fn run(mut cli: Cli) -> Result<()> {
    let deadline = cli.limits.deadline();
    let opened = timeout_at(deadline, cli.connection.open()).await;
    let (client, url) = opened.map_err(|_| anyhow!("the credential plugin does not answer"))??;
    let asked_namespace = cli.connection.namespace.as_deref();
    (cli.question).place(asked_namespace, client.default_namespace());

    let nodes = timeout_at(deadline, cli.selection.find(&client)).await;
    let silence = |_| anyhow!("it does not answer; `lb-agent` on a node needs no apiserver");
    let nodes = nodes.map_err(silence).flatten().context(url)?;
    let (names, agents): (Vec<_>, Vec<_>) = nodes.into_iter().unzip();

    // It is drawn only on a terminal.
    let progress = ProgressBar::new(names.len() as u64)
        .with_style(ProgressStyle::with_template("{pos} of {len} nodes {bar}")?)
        .with_finish(ProgressFinish::AndClear);
    let mut tally = Tally::new(names);
    let command = cli.question.command();
    let ask = async |agent: Option<Agent>| {
        let agent = agent.context("it has no agent's pod")?;
        let output = exec::run(&client, &agent, &command).await?;
        let facts = cli.question.read(&output.bytes);
        facts.map_err(|error| output.failure.map_or(error, |failure| anyhow!(failure)))
    };
    let requests = agents::in_asking_order(agents).into_iter();
    let requests = requests.map(|(node, agent)| (node, ask(agent)));
    let take = |node, answer| {
        tally.add(node, answer);
        progress.inc(1);
    };
    let patience = cli.question.patience();
    cli.limits.run(deadline, patience, requests, take).await;
    drop(progress);

    let report = tally.report();
    match print(&report, cli.output) {
        // The reader, such as `head`, has all it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        result => result.context("cannot print the result")?,
    }
    let (silent, asked) = (report.unanswered.len(), report.asked);
    ensure!(silent == 0, "{silent} of {asked} nodes gave no answer");
    cli.question.judge(&report)
}

fn print(report: &Report, format: Format) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match format {
        Format::Table => table::write(report, &mut out)?,
        Format::Json => {
            serde_json::to_writer_pretty(&mut out, report)?;
            writeln!(out)?;
        }
    }
    out.flush()
}
