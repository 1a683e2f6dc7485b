use anyhow::Result;
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};

/// Wait for a signal. A pod that only cleans up must keep a container running, and the image has no `sleep`
#[derive(Args)]
pub struct Pause {}

impl Pause {
    pub async fn execute(self) -> Result<()> {
        until_signalled().await
    }
}

/// A container's first process ignores the signals that it does not handle.
pub(super) async fn until_signalled() -> Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
