//! Which probe goes next, within this node's budget.

use std::{collections::BTreeSet, time::Duration};

use super::{Moment, Settings, probe::Subject};

/// Suspects have a budget of their own, this many times the routine one.
const URGENT_FACTOR: u32 = 5;
/// A spent budget is left to refill for this long, so that probes go out in batches rather than
/// each waking the agent.
const BATCH: Duration = Duration::from_millis(100);
/// The same for idle backends. A probe costs half as much when the last has left the caches warm.
const IDLE_BATCH: Duration = Duration::from_millis(500);
/// Once a round of the idle backends takes this many seconds of the budget, it is traffic that finds
/// a death, and their probes count [`CROWD_WEIGHT`] times to spare the node's CPU.
const CROWD_SECONDS: usize = 10;
const CROWD_WEIGHT: u32 = 4;

/// In order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Urgent,
    Node,
    /// In use, evicted or on trial.
    Watched,
    /// Application probes. Tenants ask for these, so they get at most half of the routine budget.
    Check,
    Idle,
}

const CLASSES: usize = 5;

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
    /// What application probes spend beside the routine budget.
    checks: Budget,
    crowd: usize,
    /// When the next batch of probes of idle backends may start.
    idle_batch_at: Moment,
}

impl Schedule {
    pub fn new(settings: &Settings) -> Self {
        let budgets =
            [URGENT_FACTOR * settings.node_budget, settings.node_budget].map(Budget::per_second);
        Self {
            queues: Default::default(),
            budgets,
            checks: Budget::per_second(settings.node_budget.div_ceil(2)),
            crowd: CROWD_SECONDS * settings.node_budget as usize,
            idle_batch_at: Moment::LONG_AGO,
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
        for class in 0..CLASSES {
            if self.first_due(class).is_none_or(|due| due > now) {
                continue;
            }
            let weight = self.weight(class);
            if self.budgets[class.min(1)].spend(weight, now) {
                if class == Class::Check as usize {
                    self.checks.spend(1, now);
                }
                return self.queues[class].pop_first().map(|(_, subject)| subject);
            }
            if class == Class::Idle as usize {
                self.idle_batch_at = now + IDLE_BATCH;
            }
        }
        None
    }

    pub fn next_due(&self) -> Option<Moment> {
        let due = |class: usize| {
            Some(self.budgets[class.min(1)].allows(self.weight(class), self.first_due(class)?))
        };
        (0..CLASSES).filter_map(due).min()
    }

    fn first_due(&self, class: usize) -> Option<Moment> {
        let (due, _) = *self.queues[class].first()?;
        Some(if class == Class::Idle as usize {
            due.max(self.idle_batch_at)
        } else if class == Class::Check as usize {
            due.max(self.checks.empty_at + self.checks.cost)
        } else {
            due
        })
    }

    fn weight(&self, class: usize) -> u32 {
        let is_crowd = class == Class::Idle as usize && self.queues[class].len() > self.crowd;
        if is_crowd { CROWD_WEIGHT } else { 1 }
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

    /// At most the whole bucket, so that the smallest budget still lets a probe through.
    fn cost(&self, weight: u32) -> Duration {
        (self.cost * weight).min(Duration::from_secs(1))
    }

    fn spend(&mut self, weight: u32, now: Moment) -> bool {
        let empty_at = self.empty_at.max(now - Duration::from_secs(1)) + self.cost(weight);
        if empty_at <= now {
            self.empty_at = empty_at;
        }
        empty_at <= now
    }

    /// When to come back for a probe that is due at `due`.
    fn allows(&self, weight: u32, due: Moment) -> Moment {
        if self.empty_at + self.cost(weight) <= due {
            due
        } else {
            self.empty_at + self.cost(weight).max(BATCH * weight)
        }
    }
}
