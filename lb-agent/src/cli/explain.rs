use anyhow::Result;
use clap::Args;

use super::{
    announced,
    client::Client,
    output::{age, list, or_dash},
    service_name, services,
};
use crate::{
    model::Name,
    serve::admin::Request,
    view::{ExplainedBackend, Explanation},
};

/// Show, for each backend of a Service, what the apiserver, health and the kernel's maps say
#[derive(Args)]
#[command(after_help = "Example:\n  lb-agent explain kube-system/kube-dns")]
pub struct Explain {
    #[arg(value_name = "NS/NAME", value_parser = service_name)]
    service: Name,
    #[command(flatten)]
    client: Client,
}

impl Explain {
    pub fn execute(self) -> Result<()> {
        let explanation: Explanation = self.client.ask(&Request::Explain(self.service))?;
        self.client
            .output
            .print(&explanation, |explanation, table| {
                services::fill(&explanation.frontends, table);
                table.heading(&[
                    "BACKEND",
                    "NODE",
                    "APISERVER",
                    "HEALTH",
                    "FOR",
                    "IN THE MAPS OF",
                    "WHY",
                ]);
                for ExplainedBackend {
                    address,
                    node,
                    apiserver,
                    health,
                    in_maps,
                    ..
                } in &explanation.backends
                {
                    let state = health.reason.as_ref().map_or_else(
                        || health.label().to_owned(),
                        |reason| format!("{} ({reason})", health.label()),
                    );
                    let since = or_dash(health.seconds_in_state.map(age));
                    table.row(&[
                        address,
                        &or_dash(node.as_ref()),
                        apiserver,
                        &state,
                        &since,
                        &list(in_maps.iter().map(services::address)),
                        &health.evidence,
                    ]);
                }
                announced::fill(&explanation.announced, table);
                let paths = explanation.backends.iter().filter_map(|backend| {
                    Some(format!(
                        "{} is {}",
                        backend.address,
                        backend.direct_return.as_ref()?
                    ))
                });
                table.notes("direct return", paths);
                table.notes("health mode", [explanation.health_mode.name()]);
                table.notes("problem", &explanation.problems);
            })
    }
}
