//! Writing the snapshot on another thread, since encoding it and the disk take time.

use std::time::Duration;

use nix::time::ClockId;
use tokio::task::JoinSet;

use crate::{
    problem::Problem,
    reconciler::SaveCost,
    source::snapshot::{Snapshot, Store},
};

pub struct Saver {
    store: Store,
    writing: JoinSet<anyhow::Result<SaveCost>>,
}

impl Saver {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            writing: JoinSet::new(),
        }
    }

    pub fn start(&mut self, snapshot: Snapshot) {
        let store = self.store.clone();
        self.writing.spawn_blocking(move || {
            let (bytes, cpu_time) = timed(|| store.write(&snapshot))?;
            Ok(SaveCost { cpu_time, bytes })
        });
    }

    /// Waits for the write that is under way, and returns what it took. `None` if there is none.
    pub async fn finished(&mut self) -> Option<Result<SaveCost, Problem>> {
        let result = self.writing.join_next().await?;
        Some(
            result
                .unwrap_or_else(|panic| Err(panic.into()))
                .map_err(Problem::from),
        )
    }
}

/// Also returns the CPU time of the work. A disk that stalls once must not put off the next save.
pub fn timed<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<(T, Duration)> {
    let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    let before = cpu_time()?;
    Ok((work()?, cpu_time()? - before))
}
