use std::fs;

use anyhow::{Context, Result};
use clap::Args;

use super::{StateDir, output};
use crate::{
    datapath::{self, PinOptions, Removed},
    serve::admin,
    source::snapshot::Store,
};

/// Remove Holdfast's programs, maps and files from this node
///
/// Stop the agent first. Connections that go through Holdfast break. While another agent has pins
/// for this node, it removes only what is pinned in the folder that --bpffs names.
#[derive(Args)]
#[command(after_help = "Example:\n  lb-agent cleanup")]
pub struct Cleanup {
    #[command(flatten)]
    pins: PinOptions,
    #[command(flatten)]
    state: StateDir,
}

impl Cleanup {
    pub async fn execute(self) -> Result<()> {
        let Removed {
            pins,
            is_shared,
            remaining,
        } = datapath::cleanup(&self.pins.bpffs).await?;
        remaining
            .iter()
            .for_each(|problem| eprintln!("warning: {problem}"));
        if is_shared {
            let bpffs = self.pins.bpffs.display();
            return output::text(&format!(
                "removed {pins} pins from {bpffs}, and no files, since another agent has pins for this node\n"
            ));
        }
        let folder = &self.state.state_dir;
        let mut files = 0;
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name == admin::SOCKET || Store::owns(name))
            {
                fs::remove_file(entry.path())
                    .with_context(|| format!("cannot remove {}", entry.path().display()))?;
                files += 1;
            }
        }
        // It fails if the folder is a mount, or holds something of someone else's.
        let _ = fs::remove_dir(folder);
        output::text(&format!(
            "removed {pins} pins from {} and {files} files from {}\n",
            self.pins.bpffs.display(),
            folder.display()
        ))
    }
}
