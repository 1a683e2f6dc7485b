//! When to save the snapshot: soon after a change, but never so often that it becomes the load.

use std::time::Duration;

use super::{Basis, Effect, Reconciler};
use crate::{health::Moment, problem::Problem, source::snapshot::Snapshot};

const RETRY_GAP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Some backend has now answered once.
    Leisurely,
    /// Services or verdicts have changed.
    Prompt,
    /// An operator has asked for something.
    AtOnce,
}

pub struct Saving {
    /// That of the most urgent change that is not being saved yet.
    unsaved: Option<Urgency>,
    health_version: u64,
    is_writing: bool,
    started_at: Moment,
    /// The CPU time that the last save took.
    cost: Duration,
    problem: Option<Problem>,
}

impl Saving {
    pub fn new(now: Moment) -> Self {
        Self {
            unsaved: None,
            health_version: 0,
            is_writing: false,
            started_at: now,
            cost: Duration::ZERO,
            problem: None,
        }
    }

    pub fn mark(&mut self, urgency: Urgency) {
        self.unsaved = self.unsaved.max(Some(urgency));
    }

    pub fn due(&self) -> Option<Moment> {
        let gap = match self.unsaved.filter(|_| !self.is_writing)? {
            Urgency::AtOnce => Duration::ZERO,
            _ if self.problem.is_some() => RETRY_GAP,
            Urgency::Prompt => Duration::from_millis(250).max(self.cost * 50),
            Urgency::Leisurely => Duration::from_secs(1).max(self.cost * 2000),
        };
        Some(self.started_at + gap)
    }

    pub fn problem(&self) -> Option<&Problem> {
        self.problem.as_ref()
    }
}

impl Reconciler {
    pub(super) fn poll_save(&mut self, now: Moment) -> Option<Effect> {
        let (saving, version) = (&mut self.saving, self.monitor.saved_version());
        if std::mem::replace(&mut saving.health_version, version) != version {
            saving.mark(Urgency::Leisurely);
        }
        saving.due().filter(|due| *due <= now)?;
        (saving.unsaved, saving.is_writing, saving.started_at) = (None, true, now);
        Some(Effect::Save(Box::new(self.snapshot(now))))
    }

    /// Tells the CPU time that an [`Effect::Save`] took, or why it failed.
    pub fn on_saved(&mut self, result: Result<Duration, Problem>) {
        let saving = &mut self.saving;
        match &result {
            Ok(cost) => saving.cost = *cost,
            Err(_) => saving.mark(Urgency::Prompt),
        }
        match (&saving.problem, &result) {
            (None, Err(problem)) => tracing::warn!(
                "{problem}; forwarding goes on, but a reboot would need the apiserver"
            ),
            (Some(_), Ok(_)) => tracing::info!("the snapshot is being saved again"),
            _ => {}
        }
        (saving.is_writing, saving.problem) = (false, result.err());
    }

    /// Objects that the maps were ahead of keep their revision, so that the next agent knows too.
    pub fn snapshot(&self, now: Moment) -> Snapshot {
        Snapshot {
            revision: match self.basis {
                Basis::Nothing => 0,
                Basis::OlderSnapshot(revision) => revision,
                Basis::Snapshot | Basis::Listing => self.maps.revision,
            },
            verdicts: self.maps.verdicts,
            health: self.monitor.saved(now),
            health_mode: self.switched_mode,
            partial: self.basis == Basis::Nothing,
            ..Snapshot::of(&self.cluster, &self.node.name)
        }
    }
}
