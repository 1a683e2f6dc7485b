//! What else is on the node, and where that is in the way of a Service.
//!
//! Holdfast translates before netfilter and before other TC programs. Whatever expects to see a
//! frontend's address there stops working, and would do so in silence.

mod conflicts;
mod nftables;
mod rule;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::sync::mpsc;

pub use self::conflicts::{AnyServices, Services};
use self::nftables::Ruleset;
use crate::datapath::inspect::Links;

/// Between two looks. They take at most a thousandth of a core, unless the rules are very many.
const GAPS: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(300));
const COST_FACTOR: u32 = 1000;

#[derive(Default)]
pub struct Surroundings {
    pub ruleset: Ruleset,
    pub links: Links,
}

impl Surroundings {
    pub async fn read(bpffs: &Path) -> Result<Self> {
        Ok(Self {
            ruleset: Ruleset::read().context("cannot read nftables")?,
            links: Links::read(bpffs)
                .await
                .context("cannot read the devices")?,
        })
    }
}

/// Looks now and then, on a thread of its own, for as long as the receiver is kept.
pub fn watch(bpffs: PathBuf) -> Result<mpsc::Receiver<Surroundings>> {
    let (sender, receiver) = mpsc::channel(1);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let look = async move {
        let mut last_cost = Duration::ZERO;
        while !sender.is_closed() {
            let start = cpu_time();
            match Surroundings::read(&bpffs).await {
                Ok(surroundings) => _ = sender.send(surroundings).await,
                Err(error) => tracing::debug!("{error:#}"),
            }
            let cost = cpu_time().saturating_sub(start);
            // One look may be charged for the kernel's other work, so it takes two to slow down.
            let cost = cost.min(std::mem::replace(&mut last_cost, cost));
            tokio::time::sleep((cost * COST_FACTOR).clamp(GAPS.0, GAPS.1)).await;
        }
    };
    let thread = std::thread::Builder::new().name("surroundings".into());
    thread.spawn(move || runtime.block_on(look))?;
    Ok(receiver)
}

fn cpu_time() -> Duration {
    let clock = nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID;
    clock.now().map(Duration::from).unwrap_or_default()
}
