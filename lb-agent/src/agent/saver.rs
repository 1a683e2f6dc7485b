//! When to save the snapshot: soon after a change, but never so often that it becomes the load.

use std::time::{Duration, Instant};

use nix::time::ClockId;
use prometheus_client::metrics::counter::Counter;
use tokio::task::JoinSet;

use super::Agent;
use crate::source::snapshot::{Snapshot, Store};

/// The least gap between saves, and the gap as a multiple of the CPU time that the last took.
type Pace = (Duration, u32);

/// For Services and verdicts.
const PROMPT: Pace = (Duration::from_millis(250), 50);
/// For no more than that some backend has now answered once.
const LEISURELY: Pace = (Duration::from_secs(1), 2000);
const RETRY_GAP: Duration = Duration::from_secs(5);

pub struct Saver {
    store: Store,
    /// How soon what is unsaved must be saved; `None` if nothing is.
    unsaved: Option<Pace>,
    health_version: u64,
    saved_at: Instant,
    last_cost: Duration,
    writing: JoinSet<anyhow::Result<Duration>>,
    error: Option<String>,
    errors: Counter,
}

impl Saver {
    pub fn new(store: Store, errors: Counter) -> Self {
        Self {
            store,
            unsaved: None,
            health_version: 0,
            saved_at: Instant::now(),
            last_cost: Duration::ZERO,
            writing: JoinSet::new(),
            error: None,
            errors,
        }
    }

    pub fn mark(&mut self) {
        self.unsaved = Some(PROMPT);
    }

    pub fn due(&self) -> Option<Instant> {
        let (least, factor) = self.unsaved.filter(|_| self.writing.is_empty())?;
        let least = if self.error.is_some() {
            RETRY_GAP
        } else {
            least
        };
        Some(self.saved_at + least.max(self.last_cost * factor))
    }

    pub fn is_due(&mut self, health_version: u64) -> bool {
        if std::mem::replace(&mut self.health_version, health_version) != health_version {
            self.unsaved.get_or_insert(LEISURELY);
        }
        self.due().is_some_and(|due| due <= Instant::now())
    }

    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// Waits for the write that is under way, and for ever if none is.
    pub async fn finished(&mut self) {
        if self.writing.is_empty() {
            std::future::pending::<()>().await;
        }
        self.finished_or_idle().await;
    }

    pub async fn finished_or_idle(&mut self) {
        let Some(result) = self.writing.join_next().await else {
            return;
        };
        let error = match result.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(took) => {
                self.last_cost = took;
                None
            }
            Err(error) => Some(format!("{error:#}")),
        };
        match &error {
            Some(error) if self.error.is_none() => {
                tracing::warn!("{error}; forwarding goes on, but a reboot would need the apiserver")
            }
            None if self.error.is_some() => tracing::info!("the snapshot is being saved again"),
            _ => {}
        }
        if error.is_some() {
            self.errors.inc();
            self.mark();
        }
        self.error = error;
    }
}

impl Agent {
    /// Takes the snapshot, and leaves the encoding and the disk to another thread.
    pub(super) fn save(&mut self) {
        let saver = &mut self.saver;
        saver.unsaved = None;
        // Only a complete picture is worth starting from, and adopted frontends are not in it.
        if !self.is_complete {
            return;
        }
        saver.saved_at = Instant::now();
        let memory = self.monitor.memory(self.clock.now());
        let snapshot = Snapshot::of(
            &self.cluster,
            &self.node.name,
            self.revision,
            self.datapath.verdicts(),
            memory,
            self.switched_mode,
        );
        let store = saver.store.clone();
        saver.writing.spawn_blocking(move || {
            // Not the time that passes: a disk that stalls once must not put off the next save.
            let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
            let before = cpu_time()?;
            store.write(&snapshot)?;
            Ok(cpu_time()? - before)
        });
    }
}
