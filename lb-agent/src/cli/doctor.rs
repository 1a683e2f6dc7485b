use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use clap::Args;

use super::{
    StateDir,
    output::{self, Output},
};
use crate::{datapath::PinOptions, doctor, view::Severity};

pub(super) const KUBE_PROXY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 10_249);

/// Check that this node is fit for Holdfast, and say how to mend it
///
/// It needs neither an agent nor an apiserver, and changes nothing. It exits with status 1 if it
/// finds an error.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  lb-agent doctor\n  lb-agent doctor --chart-values > values.yaml\n  lb-agent doctor -o json | jq '.[] | select(.severity != \"ok\")'"
)]
pub struct Doctor {
    #[command(flatten)]
    pins: PinOptions,
    /// The cgroup v2 folder that holds all the node's processes [default: where cgroup2 is mounted]
    #[arg(long, env = "HOLDFAST_CGROUP_ROOT", value_name = "DIR")]
    cgroup_root: Option<PathBuf>,
    #[command(flatten)]
    state: StateDir,
    /// Where a running kube-proxy serves its metrics
    #[arg(long, value_name = "IP:PORT", default_value_t = KUBE_PROXY)]
    kube_proxy: SocketAddr,
    /// Print only the chart's values that keep that kube-proxy's behaviour
    #[arg(long)]
    chart_values: bool,
    #[command(flatten)]
    output: Output,
}

impl Doctor {
    pub async fn execute(self) -> Result<()> {
        if self.chart_values {
            return output::text(&format!("{:#}\n", doctor::chart_values(self.kube_proxy)?));
        }
        let findings = doctor::examine(
            &self.pins.bpffs,
            self.cgroup_root.as_deref(),
            &self.state.state_dir,
            self.kube_proxy,
        )
        .await;
        self.output.print(&findings, |findings, table| {
            table.heading(&["CHECK", "RESULT", "FINDING"]);
            for finding in findings {
                table.row(&[
                    &finding.check,
                    &format!("{:?}", finding.severity).to_lowercase(),
                    &finding.finding,
                ]);
                if let Some(cure) = &finding.cure {
                    table.row(&[&"", &"", &format!("cure: {cure}")]);
                }
            }
        })?;
        let errors = findings
            .iter()
            .filter(|finding| finding.severity == Severity::Error)
            .count();
        ensure!(errors == 0, "{errors} of the checks failed");
        Ok(())
    }
}
