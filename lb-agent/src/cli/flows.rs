use anyhow::Result;
use clap::Args;

use super::{
    client::{FilterFlags, Node},
    output::{Output, age, or_dash},
};
use crate::view::Flow;

/// List the flows from pods and from outside to Services
#[derive(Args)]
#[command(
    after_help = "Examples:\n  lb-agent flows --service shop/web\n  lb-agent flows --backend 10.244.1.7 -o json"
)]
pub struct Flows {
    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    node: Node,
}

impl Flows {
    pub fn execute(self) -> Result<()> {
        let mut flows = self.node.flows(self.filter.into())?;
        flows.sort_by(|a, b| (&a.service, a.client).cmp(&(&b.service, b.client)));
        self.output.print(&flows, |flows, table| {
            table.heading(&[
                "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "BACKEND", "STATE", "PATH", "RETRIES",
                "IDLE",
            ]);
            for Flow {
                service,
                protocol,
                client,
                frontend,
                backend,
                state,
                path,
                retries,
                idle_seconds,
            } in flows
            {
                table.row(&[
                    &or_dash(service.as_ref()),
                    protocol,
                    client,
                    frontend,
                    backend,
                    state,
                    path,
                    retries,
                    &age(*idle_seconds),
                ]);
            }
        })
    }
}
