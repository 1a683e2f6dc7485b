use anyhow::Result;
use clap::Args;

use super::{
    client::{Client, FilterFlags},
    output::{self, or_dash},
};
use crate::{serve::admin::Request, view};

/// Follow the kernel's selections, retries and drops as they happen
///
/// The programs report them only while this runs.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  lb-agent trace --service shop/web\n  lb-agent trace -o json | jq 'select(.dropped)'"
)]
pub struct Trace {
    #[command(flatten)]
    filter: FilterFlags,
    /// Stop after this many
    #[arg(long, env = "HOLDFAST_COUNT", value_name = "N")]
    count: Option<usize>,
    #[command(flatten)]
    agent: Client,
}

impl Trace {
    pub fn execute(self) -> Result<()> {
        let traces = self
            .agent
            .stream::<view::Trace>(&Request::Trace(self.filter.into()))?;
        let is_json = self.agent.output.is_json();
        if !is_json {
            print_row(
                [
                    "TIME", "SERVICE", "CLIENT", "FRONTEND", "BACKEND", "DECISION",
                ]
                .map(str::to_owned),
            )?;
        }
        for trace in traces.take(self.count.unwrap_or(usize::MAX)) {
            let trace = trace?;
            if is_json {
                output::text(&(serde_json::to_string(&trace)? + "\n"))?;
                continue;
            }
            print_row([
                trace.time,
                or_dash(trace.service),
                trace
                    .client
                    .map_or("(this node)".to_owned(), |client| client.to_string()),
                format!("{}/{}", trace.frontend, trace.protocol),
                or_dash(trace.backend),
                if trace.dropped {
                    format!("dropped: {}", trace.decision)
                } else {
                    trace.decision
                },
            ])?;
        }
        Ok(())
    }
}

/// Fixed widths, since rows are printed before the later ones are known.
fn print_row([time, service, client, frontend, backend, decision]: [String; 6]) -> Result<()> {
    output::text(&format!(
        "{time:24}  {service:28}  {client:21}  {frontend:25}  {backend:21}  {decision}\n"
    ))
}
