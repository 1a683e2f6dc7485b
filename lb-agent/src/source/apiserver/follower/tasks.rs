//! When each task runs next, and how long it waits after a failure.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use super::messages::{Failure, Task, Ticket};
use crate::health::Moment;

const MIN_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Idle,
    Due(Moment),
    Running {
        ticket: Ticket,
        since: Moment,
        deadline: Option<Moment>,
    },
}

#[derive(Default)]
pub struct Slot {
    state: State,
    /// How many of its requests have failed in a row.
    pub failures: u32,
    /// Why the last one did, if that is worth reporting.
    pub error: Option<Failure>,
}

#[derive(Default)]
pub struct Tasks {
    slots: BTreeMap<Task, Slot>,
    tickets: u64,
}

impl Tasks {
    pub fn slot(&mut self, task: Task) -> &mut Slot {
        self.slots.entry(task).or_default()
    }

    pub fn is_idle(&self, task: Task) -> bool {
        (self.slots.get(&task)).is_none_or(|slot| slot.state == State::Idle)
    }

    pub fn errors(&self) -> impl Iterator<Item = &Failure> {
        self.slots.values().filter_map(|slot| slot.error.as_ref())
    }

    /// Makes a task due at some time, or with `None` idle. Returns the request that this ends.
    pub fn schedule(&mut self, task: Task, due: Option<Moment>) -> Option<Ticket> {
        let state = due.map_or(State::Idle, State::Due);
        match std::mem::replace(&mut self.slot(task).state, state) {
            State::Running { ticket, .. } => Some(ticket),
            _ => None,
        }
    }

    pub fn start(&mut self, task: Task, now: Moment, deadline: Option<Moment>) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(task, self.tickets);
        self.slot(task).state = State::Running {
            ticket,
            since: now,
            deadline,
        };
        ticket
    }

    /// When a request started, unless it has been cancelled.
    pub fn started_at(&self, wanted: Ticket) -> Option<Moment> {
        match self.slots.get(&wanted.0)?.state {
            State::Running { ticket, since, .. } if ticket == wanted => Some(since),
            _ => None,
        }
    }

    pub fn running(&self) -> Vec<Task> {
        let slots = self.slots.iter();
        let running = slots.filter(|(_, slot)| matches!(slot.state, State::Running { .. }));
        running.map(|(task, _)| *task).collect()
    }

    /// The task that is due first, or whose request is overdue first. The others wait for `Connect`.
    pub fn next(&self) -> Option<(Moment, Task, Option<Ticket>)> {
        let is_connected = self.is_idle(Task::Connect);
        let slots = self.slots.iter();
        let allowed = slots.filter(|(task, _)| is_connected || **task == Task::Connect);
        let times = allowed.filter_map(|(&task, slot)| match slot.state {
            State::Idle => None,
            State::Due(due) => Some((due, task, None)),
            State::Running {
                ticket, deadline, ..
            } => Some((deadline?, task, Some(ticket))),
        });
        times.min()
    }
}

/// Jittered, since every agent loses an apiserver at the same moment.
pub fn backoff(failures: u32, rng: &mut Rng) -> Duration {
    let longest = MIN_BACKOFF.saturating_mul(1 << failures.min(16));
    longest.min(MAX_BACKOFF).mul_f64(0.5 + rng.f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn waits_double_up_to_a_limit_and_spread_over_their_upper_half() {
        let rng = &mut Rng::with_seed(1);
        for (failures, longest) in [(0, 200), (1, 400), (5, 6400), (6, 8000), (u32::MAX, 8000)] {
            let percent = |_| backoff(failures, rng).as_millis() * 100 / longest;
            let waits: BTreeSet<_> = (0..1000).map(percent).collect();
            assert_eq!(waits, (50..100).collect(), "after {failures} failures");
        }
    }
}
