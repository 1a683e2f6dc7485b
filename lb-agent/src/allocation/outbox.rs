//! When to send each write. One that keeps failing is tried less and less often, and holds up no
//! other.

use std::{collections::BTreeMap, time::Duration};

use super::{
    objects::{Cluster, Obstacle, Reservation},
    plan::Plan,
};
use crate::{health::Moment, model::Name};

const MAX_IN_FLIGHT: usize = 16;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Something to write about one Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Write {
    pub service: Name,
    pub uid: String,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    Status(Reservation),
    Warning(Obstacle),
}

pub enum Outcome {
    /// It has been written, or has no purpose any more.
    Done,
    /// The apiserver will not have it, for this reason.
    Refused(String),
    Failed,
}

#[derive(Default)]
pub struct Outbox {
    /// What the last plan wants written. A write that is done stays for as long as it is wanted, so
    /// that it is not repeated.
    writes: BTreeMap<Write, Progress>,
    in_flight: usize,
}

#[derive(Default)]
struct Progress {
    /// `None` while it is in flight, and once it is done.
    due: Option<Moment>,
    failures: u32,
    /// The first one, since the wording may differ each time.
    refusal: Option<String>,
}

impl Outbox {
    /// Adds what is new in the plan, and forgets what it no longer wants.
    pub fn follow(&mut self, plan: Plan, cluster: &Cluster, now: Moment) {
        let statuses = (plan.writes.into_iter()).map(|(name, it)| (name, Content::Status(it)));
        let warnings = (plan.obstacles.into_iter()).map(|(name, it)| (name, Content::Warning(it)));
        let mut old = std::mem::take(&mut self.writes);
        let mut want = |write: Write| {
            let progress = old.remove(&write).unwrap_or_else(|| Progress {
                due: Some(now),
                ..Progress::default()
            });
            let refusal = progress.refusal.clone();
            self.writes.insert(write, progress);
            refusal
        };
        for (service, content) in statuses.chain(warnings) {
            let Some(object) = cluster.services.get(&service) else {
                continue;
            };
            let write = |content| Write {
                service: service.clone(),
                uid: object.uid.clone(),
                content,
            };
            let is_status = matches!(content, Content::Status(_));
            if let Some(refusal) = want(write(content)).filter(|_| is_status) {
                want(write(Content::Warning(Obstacle::Refused(refusal))));
            }
        }
    }

    /// The next write to send. Each must be reported to [`Self::finish`].
    pub fn start(&mut self, now: Moment) -> Option<Write> {
        self.next_due().filter(|due| *due <= now)?;
        let is_due = |progress: &Progress| progress.due.is_some_and(|due| due <= now);
        let due = self.writes.iter_mut().filter(|(_, it)| is_due(it));
        let (write, progress) = due.min_by_key(|(_, progress)| progress.failures)?;
        progress.due = None;
        self.in_flight += 1;
        Some(write.clone())
    }

    pub fn finish(&mut self, write: &Write, outcome: Outcome, now: Moment) {
        self.in_flight -= 1;
        let Some(progress) = self.writes.get_mut(write) else {
            return;
        };
        match outcome {
            Outcome::Done => return,
            Outcome::Refused(cause) => _ = progress.refusal.get_or_insert(cause),
            Outcome::Failed => {}
        }
        progress.due = Some(now + pause_after(progress.failures));
        progress.failures += 1;
    }

    pub fn next_due(&self) -> Option<Moment> {
        let due = self.writes.values().filter_map(|progress| progress.due);
        due.min().filter(|_| self.in_flight < MAX_IN_FLIGHT)
    }
}

/// How long to wait after a failure that so many others have come before.
pub fn pause_after(failures: u32) -> Duration {
    LONGEST_PAUSE.min(FIRST_PAUSE.saturating_mul(2u32.saturating_pow(failures)))
}
