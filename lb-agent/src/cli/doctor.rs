use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;

use super::{StateDir, output::Output};
use crate::{datapath::PinOptions, doctor, view::Severity};

/// Check that this node is fit for Holdfast, and say how to mend it
///
/// It needs neither an agent nor an apiserver, and changes nothing. It exits with status 1 if it
/// finds an error.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  lb-agent doctor\n  lb-agent doctor -o json | jq '.[] | select(.severity != \"ok\")'"
)]
pub struct Doctor {
    #[command(flatten)]
    pins: PinOptions,
    /// The cgroup v2 folder that holds all the node's processes [default: where cgroup2 is mounted]
    #[arg(long, env = "HOLDFAST_CGROUP_ROOT", value_name = "DIR")]
    cgroup_root: Option<PathBuf>,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    output: Output,
}

impl Doctor {
    pub async fn execute(self) -> Result<()> {
        let findings = doctor::examine(
            &self.pins.bpffs,
            self.cgroup_root.as_deref(),
            &self.state.state_dir,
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
