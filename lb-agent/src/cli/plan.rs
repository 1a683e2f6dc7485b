use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::{
    NodeName,
    output::{Output, or_dash},
    services,
};
use crate::{
    model::{Cluster, Node},
    routing::{NoEvictions, Router, Update},
    source::files::Manifests,
    view,
};

/// Show what would be programmed for some manifests; needs no privileges
#[derive(Args)]
#[command(after_help = "Examples:
  lb-agent plan --from-file manifests/ --node-name worker-1
  kubectl get services,endpointslices,nodes -A -o yaml | lb-agent plan --from-file /dev/stdin --node-name worker-1")]
pub struct Plan {
    /// Files or folders with Services, EndpointSlices and Nodes
    #[arg(long, env = "HOLDFAST_FROM_FILE", value_name = "PATH", num_args = 1.., required = true)]
    from_file: Vec<PathBuf>,
    #[command(flatten)]
    node: NodeName,
    #[command(flatten)]
    output: Output,
}

impl Plan {
    pub fn execute(self) -> Result<()> {
        let (mut cluster, mut router) = (Cluster::default(), Router::default());
        for change in Manifests::open(&self.from_file, &mut |warning| {
            eprintln!("warning: {warning}")
        })?
        .changes()?
        {
            cluster.apply(change, &mut |service, _| router.touch(service));
        }
        let name = self.node.get()?;
        if cluster.node(&name).is_none() && cluster.nodes().next().is_some() {
            eprintln!(
                "warning: the manifests have Nodes, but none named {name}; check --node-name"
            );
        }
        let node = cluster
            .node(&name)
            .cloned()
            .unwrap_or_else(|| Node::named(&name));

        let mut health_checks = std::collections::BTreeMap::new();
        while let Some((service, updates)) = router.poll(&cluster, &node, &NoEvictions) {
            for update in updates {
                if let Update::HealthCheck(Some(check)) = update {
                    let [local_endpoints_v4, local_endpoints_v6] = check.local_endpoints;
                    health_checks.insert(
                        service.clone(),
                        view::HealthCheck {
                            service: service.clone(),
                            port: check.port,
                            local_endpoints_v4,
                            local_endpoints_v6,
                        },
                    );
                }
            }
        }
        let plan = view::Plan {
            frontends: router
                .frontends(&cluster, &node, &NoEvictions)
                .map(|(service, frontend)| view::Frontend::new(service, frontend))
                .collect(),
            health_checks: health_checks.into_values().collect(),
            unsupported: [],
            conflicts: router.conflicts().collect(),
        };
        self.output.print(&plan, |plan, table| {
            services::fill(&plan.frontends, table);
            if !plan.health_checks.is_empty() {
                table.heading(&["SERVICE", "HEALTH-CHECK PORT", "LOCAL IPV4", "LOCAL IPV6"]);
            }
            for check in &plan.health_checks {
                table.row(&[
                    &check.service,
                    &check.port,
                    &or_dash(check.local_endpoints_v4),
                    &or_dash(check.local_endpoints_v6),
                ]);
            }
            table.notes("conflict", &plan.conflicts);
        })
    }
}
