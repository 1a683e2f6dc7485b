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
    source::files::{Manifests, is_placeholder},
    view,
};

/// Show what would be programmed for some manifests; needs no privileges
#[derive(Args)]
#[command(after_help = "Examples:
  lb-agent plan --from-file manifests/ --node-name worker-1
  helm template shop ./chart | lb-agent plan --from-file -
  kubectl get services,endpointslices,nodes -A -o yaml | lb-agent plan --from-file - --node-name worker-1")]
pub struct Plan {
    /// Files or folders with Services, EndpointSlices and Nodes, or - for standard input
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
        let warn = |warning: &str| eprintln!("warning: {warning}");
        let stdin = |path: PathBuf| {
            if path == *"-" {
                "/dev/stdin".into()
            } else {
                path
            }
        };
        let paths = Vec::from_iter(self.from_file.into_iter().map(stdin));
        let mut manifests = Manifests::preview(&paths, &mut { warn })?;
        let changes = manifests.changes()?;
        for change in changes {
            cluster.apply(change, &mut |service, _| router.touch(service));
        }
        manifests
            .unmatched_ports(&cluster)
            .for_each(|warning| warn(&warning));
        let is_named = self.node.node_name.is_some();
        let name = self.node.get()?;
        check_node_name(&name, is_named, &cluster).inspect(|warning| warn(warning));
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
                .map(|(service, frontend)| hide_placeholder(view::Frontend::new(service, frontend)))
                .collect(),
            health_checks: health_checks.into_values().collect(),
            unsupported: [],
            conflicts: router.conflicts().collect(),
        };
        if plan.frontends.is_empty() {
            warn(&format!(
                "nothing to show, because {}",
                why_empty(&manifests, &cluster)
            ));
        }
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
            let pending = plan.frontends.iter().filter(|frontend| frontend.pending);
            let mut lacking = Vec::from_iter(pending.map(|it| &it.service).filter(|it| cluster.slices(it).is_empty()));
            lacking.dedup();
            table.notes("note", lacking.iter().map(|service| {
                format!("{service} has no endpoints in these manifests; a cluster makes them from its selector")
            }));
        })
    }
}

fn hide_placeholder(mut frontend: view::Frontend) -> view::Frontend {
    frontend.pending = is_placeholder(&frontend.service, frontend.address.address);
    if frontend.pending {
        frontend.address = frontend.address.as_node_port();
    }
    frontend
}

/// `is_given` is false if the name is only this machine's.
fn check_node_name(name: &str, is_given: bool, cluster: &Cluster) -> Option<String> {
    if cluster.nodes().next().is_some() {
        let warning = format!("the manifests have Nodes, but none named {name}; check --node-name");
        return cluster.node(name).is_none().then_some(warning);
    }
    let mut endpoints = cluster.all_slices().flat_map(|slice| &*slice.endpoints);
    let is_unknown = is_given && !endpoints.any(|endpoint| endpoint.node.as_deref() == Some(name));
    is_unknown.then(|| format!("no Node and no endpoint names {name}; check --node-name"))
}

fn why_empty(manifests: &Manifests, cluster: &Cluster) -> &'static str {
    if cluster.services().len() > 0 {
        "no Service has a port and a usable address"
    } else if manifests.has_unproxied_services() {
        "each Service is headless, of type ExternalName, or labelled for another proxy"
    } else {
        "the manifests hold no usable Service"
    }
}
