//! Which probe goes next, within this node's budget.

use std::{collections::BTreeSet, time::Duration};

use super::{Moment, Settings, probe::Subject};

/// Suspects have a budget of their own, this many times the routine one.
const URGENT_FACTOR: u32 = 5;
/// A spent budget is left to refill for this long, so that probes go out in batches rather than
/// each waking the agent.
const BATCH: Duration = Duration::from_millis(100);

/// In order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Urgent,
    Node,
    /// In use, evicted or on trial.
    Watched,
    Idle,
}

const CLASSES: usize = 4;

/// A subject's place in the schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub class: Class,
    pub due: Moment,
}

#[derive(Debug)]
pub struct Schedule {
    queues: [BTreeSet<(Moment, Subject)>; CLASSES],
    /// Urgent, then all other classes.
    budgets: [Budget; 2],
}

impl Schedule {
    pub fn new(settings: &Settings) -> Self {
        let budgets =
            [URGENT_FACTOR * settings.node_budget, settings.node_budget].map(Budget::per_second);
        Self {
            queues: Default::default(),
            budgets,
        }
    }

    /// Moves a subject from the place in `held` to `new`, or out of the schedule.
    pub fn book(&mut self, subject: &Subject, held: &mut Option<Ticket>, new: Option<Ticket>) {
        if let Some(old) = std::mem::replace(held, new) {
            self.queues[old.class as usize].remove(&(old.due, subject.clone()));
        }
        if let Some(new) = new {
            self.queues[new.class as usize].insert((new.due, subject.clone()));
        }
    }

    /// Takes the most deserving subject that is due, if the budget has room for it.
    pub fn poll(&mut self, now: Moment) -> Option<Subject> {
        for (class, queue) in self.queues.iter_mut().enumerate() {
            if queue.first().is_some_and(|(due, _)| *due <= now)
                && self.budgets[class.min(1)].spend(now)
            {
                return queue.pop_first().map(|(_, subject)| subject);
            }
        }
        None
    }

    pub fn next_due(&self) -> Option<Moment> {
        let due = |(class, queue): (usize, &BTreeSet<(Moment, Subject)>)| {
            Some(self.budgets[class.min(1)].allows(queue.first()?.0))
        };
        self.queues.iter().enumerate().filter_map(due).min()
    }
}

/// A token bucket that holds one second's worth.
#[derive(Debug)]
struct Budget {
    cost: Duration,
    /// When the bucket was, or will be, empty.
    empty_at: Moment,
}

impl Budget {
    fn per_second(probes: u32) -> Self {
        Self {
            cost: Duration::from_secs(1) / probes,
            empty_at: Moment::LONG_AGO,
        }
    }

    fn spend(&mut self, now: Moment) -> bool {
        let empty_at = self.empty_at.max(now - Duration::from_secs(1)) + self.cost;
        if empty_at <= now {
            self.empty_at = empty_at;
        }
        empty_at <= now
    }

    /// When to come back for a probe that is due at `due`.
    fn allows(&self, due: Moment) -> Moment {
        if self.empty_at + self.cost <= due {
            due
        } else {
            self.empty_at + self.cost.max(BATCH)
        }
    }
}
