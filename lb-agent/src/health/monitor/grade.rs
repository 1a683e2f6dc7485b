//! From all that is known of a backend to what routing makes of it.

use std::net::IpAddr;

use super::{Event, Listing, Monitor, Record};
use crate::{
    health::{Cause, Complaint, Mode, Moment, State, outlier::Outlier},
    model::{Backend, Name},
    routing::{Eviction, Evictions, NoEvictions},
};

impl Monitor {
    /// What routing is to subtract.
    pub fn evictions_in(&self, mode: Mode) -> &dyn Evictions {
        if mode == Mode::Enforce {
            self
        } else {
            &NoEvictions
        }
    }

    pub(super) fn state_of(&self, backend: &Backend, record: &Record) -> State {
        (self.outliers.get(backend).and_then(Outlier::state)).unwrap_or(record.standing.state)
    }

    /// When it came into that state.
    pub(super) fn age_of(&self, backend: &Backend, record: &Record) -> Moment {
        let outlier = self
            .outliers
            .get(backend)
            .filter(|outlier| outlier.state().is_some());
        outlier.map_or(record.standing.since, |outlier| outlier.since)
    }

    fn grade(&self, backend: &Backend, record: &Record) -> Option<Eviction> {
        let State::Evicted(cause) = self.state_of(backend, record) else {
            return None;
        };
        let (silence, since) = (self.suspects.silence(backend), self.age_of(backend, record));
        Some(match cause {
            _ if silence.is_some_and(|silence| silence.is_dead()) => Eviction::Gone,
            _ if record.standing.is_evicted() && record.probes.passes > 0 => Eviction::Resting,
            // With no node that answers for it, only its own packets suggest overload.
            Cause::TimedOut
                if record.placement.node.is_none()
                    && silence.is_none_or(|silence| !silence.was_heard) =>
            {
                Eviction::Certain
            }
            _ => cause.eviction(since),
        })
    }

    pub(super) fn regrade(&mut self, backend: &Backend) {
        let record = self
            .backends
            .get(backend)
            .filter(|record| record.listing == Listing::Listed);
        let grade = record.and_then(|record| self.grade(backend, record));
        let old = match grade {
            Some(grade) => self.evicted.insert(*backend, grade),
            None => self.evicted.remove(backend),
        };
        self.events
            .extend((old != grade).then_some(Event::Regraded(*backend)));
    }
}

/// Routing asks about a backend before it has it tracked.
impl Evictions for Monitor {
    fn eviction(&self, backend: &Backend) -> Option<Eviction> {
        let remembered = self.remembered.eviction(backend);
        remembered
            .filter(|_| !self.backends.contains_key(backend))
            .or_else(|| self.evicted.get(backend).copied())
    }

    fn check_eviction(&self, service: &Name, address: IpAddr) -> Option<Eviction> {
        match self.failed_check(service, address) {
            // A late answer may be overload, like a handshake that times out.
            Some((Complaint::NoAnswer, since)) => Some(Cause::TimedOut.eviction(since)),
            Some(_) => Some(Eviction::Certain),
            None => self.remembered.check_eviction(service, address),
        }
    }
}
