//! How often each backend is probed, so that a whole cluster of agents stays within its budget.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    time::Duration,
};

use super::{Listing, Monitor};
use crate::{
    health::{
        Moment, State,
        probe::{Subject, can_probe},
        schedule::Class,
    },
    model::Backend,
};

/// A backend counts as in use for this long after its last new flow.
const IN_USE_FOR: Duration = Duration::from_secs(60);
/// Evicted backends are few, and their return matters, so they get this many times the budget.
const EVICTED_BUDGET_FACTOR: u32 = 5;

impl Monitor {
    pub(super) fn book_backend(&mut self, backend: &Backend, now: Moment) {
        let (interval, evicted_interval) = (
            self.pace(self.settings.interval, 1),
            self.pace(self.settings.interval, EVICTED_BUDGET_FACTOR),
        );
        let stagger = self.stagger(backend);
        let Some(record) = self
            .backends
            .get_mut(backend)
            .filter(|_| can_probe(backend))
        else {
            return;
        };
        let routine = match record.standing.state {
            State::Evicted(_) | State::OnTrial => (Class::Watched, evicted_interval),
            _ if now.since(record.used_at) < IN_USE_FOR => (Class::Watched, interval),
            _ => (Class::Idle, interval),
        };
        let mut ticket = record
            .probes
            .next(routine, record.standing.is_evicted(), &self.settings);
        if record.probes.is_untried() && ticket.class != Class::Urgent {
            ticket.due = record.standing.since + routine.1.mul_f64(stagger);
        }
        self.schedule.book(
            &Subject::Backend(*backend),
            &mut record.probes.ticket,
            Some(ticket).filter(|_| record.listing != Listing::Removed),
        );
    }

    /// The interval at which all nodes together stay within `factor` times a target's budget.
    pub(super) fn pace(&self, shortest: Duration, factor: u32) -> Duration {
        shortest.max(
            Duration::from_secs(self.node_count.into()) / (self.settings.backend_budget * factor),
        )
    }

    /// Every node hears of a new endpoint at the same moment. Where they are too many to probe it
    /// at once, each first waits this share of the interval.
    pub(super) fn stagger(&self, target: &impl Hash) -> f64 {
        if self.node_count <= self.settings.backend_budget {
            return 0.0;
        }
        let hash =
            BuildHasherDefault::<DefaultHasher>::default().hash_one((&self.own_node, target));
        hash as f64 / u64::MAX as f64
    }
}
