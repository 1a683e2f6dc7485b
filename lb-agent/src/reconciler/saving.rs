//! When to save the snapshot: soon after a change, but never so often that it becomes the load.

use std::time::Duration;

use super::{Basis, Effect, Reconciler};
use crate::{health::Moment, problem::Problem, source::snapshot::Snapshot};

const RETRY_GAP: Duration = Duration::from_secs(5);
/// A large cluster changes all day, and every save writes the whole file to the node's disk.
const ROUTINE_BYTES_A_SECOND: u64 = 512 << 10;
/// What a crash leaves unsaved is known only from the maps, until an apiserver answers.
const LONGEST_ROUTINE_GAP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Health has learned something that moves no traffic, such as that a backend can answer.
    Leisurely,
    /// Services, slices or other nodes have changed.
    Routine,
    /// A verdict, a full list, or a change to this node. These are rare, and matter more.
    Prompt,
    /// An operator has asked for something.
    AtOnce,
}

/// What a save took.
#[derive(Clone, Copy, Default)]
pub struct SaveCost {
    pub cpu_time: Duration,
    pub bytes: u64,
}

pub struct Saving {
    /// That of the most urgent change that is not being saved yet.
    unsaved: Option<Urgency>,
    health_version: u64,
    is_writing: bool,
    started_at: Moment,
    /// That of the last save.
    cost: SaveCost,
    problem: Option<Problem>,
}

impl Saving {
    pub fn new(now: Moment) -> Self {
        Self {
            unsaved: None,
            health_version: 0,
            is_writing: false,
            started_at: now,
            cost: SaveCost::default(),
            problem: None,
        }
    }

    pub fn mark(&mut self, urgency: Urgency) {
        self.unsaved = self.unsaved.max(Some(urgency));
    }

    pub fn due(&self) -> Option<Moment> {
        let SaveCost { cpu_time, bytes } = self.cost;
        let prompt = Duration::from_millis(250).max(cpu_time * 50);
        let for_the_disk = Duration::from_millis(bytes * 1000 / ROUTINE_BYTES_A_SECOND);
        let routine = prompt.max(for_the_disk.min(LONGEST_ROUTINE_GAP));
        let gap = match self.unsaved.filter(|_| !self.is_writing)? {
            Urgency::AtOnce => Duration::ZERO,
            _ if self.problem.is_some() => RETRY_GAP,
            Urgency::Prompt => prompt,
            Urgency::Routine => routine,
            Urgency::Leisurely => routine.max(Duration::from_secs(1)).max(cpu_time * 2000),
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

    /// Tells what an [`Effect::Save`] took, or why it failed.
    pub fn on_saved(&mut self, result: Result<SaveCost, Problem>) {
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

#[cfg(test)]
mod tests {
    use super::{Urgency::*, *};

    #[test]
    fn a_large_snapshot_spaces_out_the_saves_of_objects_but_not_of_verdicts() {
        let gap_millis = |kibibytes: u64, urgencies: &[Urgency]| {
            let start = Moment::LONG_AGO;
            let mut saving = Saving::new(start);
            saving.cost = SaveCost {
                cpu_time: Duration::from_millis(2),
                bytes: kibibytes << 10,
            };
            urgencies.iter().for_each(|urgency| saving.mark(*urgency));
            saving.due().unwrap().since(start).as_millis()
        };
        assert_eq!(gap_millis(100, &[Routine]), 250);
        assert_eq!(gap_millis(1024, &[Routine]), 2000);
        assert_eq!(gap_millis(4096, &[Routine]), 5000);
        assert_eq!(gap_millis(4096, &[Leisurely]), 5000);
        assert_eq!(gap_millis(4096, &[Routine, Prompt, Routine]), 250);
    }
}
