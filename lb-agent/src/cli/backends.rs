use anyhow::Result;
use clap::Args;

use super::{
    client::Node,
    output::{Output, age, list, or_dash},
};
use crate::view::Backend;

/// List every backend with its health
#[derive(Args)]
#[command(
    after_help = "Examples:\n  lb-agent backends\n  lb-agent backends -o json | jq '.[] | select(.state == \"evicted\")'"
)]
pub struct Backends {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    node: Node,
}

impl Backends {
    pub fn execute(self) -> Result<()> {
        let backends = self.node.backends()?;
        self.output.print(&backends, |backends, table| {
            table.heading(&["BACKEND", "NODE", "STATE", "REASON", "FOR", "SERVICES"]);
            for Backend {
                address,
                node,
                health,
                services,
            } in backends
            {
                let since = or_dash(health.seconds_in_state.map(age));
                table.row(&[
                    address,
                    &or_dash(node.as_ref()),
                    &health.label(),
                    &or_dash(health.reason.as_ref()),
                    &since,
                    &list(services),
                ]);
            }
        })
    }
}
