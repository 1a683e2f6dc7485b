//! Application probes, which a Service asks for by annotation.
//!
//! Their verdict holds for that Service alone. Otherwise a tenant who lists another's address could
//! have it evicted, by asking for a path that fails.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use super::{Event, Monitor};
use crate::{
    health::{
        Complaint, Moment, Outcome, Probe,
        probe::Subject,
        schedule::{Class, Ticket},
    },
    model::{Backend, Check, Name},
};

/// An apiserver takes 2 s to give up on etcd.
const TIMEOUT: Duration = Duration::from_secs(3);
/// Between the probes that confirm a change.
const CONFIRMATION_GAP: Duration = Duration::from_millis(250);

/// By Service, and by the address of its backends.
pub type Checks = BTreeMap<Name, BTreeMap<IpAddr, Checked>>;

pub struct Checked {
    check: Arc<Check>,
    target: Backend,
    /// Why it is evicted, if it is, and since when.
    pub failure: Option<(Complaint, Moment)>,
    /// Outcomes in a row that speak against that.
    contradictions: u8,
    has_passed: bool,
    ticket: Option<Ticket>,
}

impl Monitor {
    /// Replaces a Service's check and its targets. With no targets it has none.
    pub fn set_checks(
        &mut self,
        service: &Name,
        wanted: Option<(Arc<Check>, Vec<Backend>)>,
        now: Moment,
    ) {
        let mut old = self.checks.remove(service).unwrap_or_default();
        let mut new = BTreeMap::new();
        let subject = |target: &Backend| Subject::Check((service.clone(), *target).into());
        let interval = self.pace(self.settings.interval, 1);
        for (check, target) in wanted
            .iter()
            .flat_map(|(check, targets)| targets.iter().map(move |target| (check, *target)))
        {
            let is_same = old
                .get(&target.address)
                .is_some_and(|old| old.check == *check && old.target == target);
            let kept = is_same.then(|| old.remove(&target.address)).flatten();
            new.insert(
                target.address,
                kept.unwrap_or_else(|| {
                    let has_failed = self
                        .remembered
                        .failed_checks
                        .contains(&(service.clone(), target.address));
                    Checked {
                        check: check.clone(),
                        target,
                        failure: has_failed.then_some((Complaint::NoAnswer, now)),
                        contradictions: 0,
                        has_passed: has_failed,
                        ticket: Some(Ticket {
                            class: Class::Check,
                            due: now + interval.mul_f64(self.stagger(&target)),
                        }),
                    }
                }),
            );
        }
        for checked in old.values_mut() {
            self.schedule
                .book(&subject(&checked.target), &mut checked.ticket, None);
            self.events.extend(
                checked
                    .failure
                    .map(|_| Event::CheckRegraded(service.clone())),
            );
        }
        for checked in new.values_mut() {
            let ticket = checked.ticket;
            self.schedule
                .book(&subject(&checked.target), &mut checked.ticket, ticket);
        }
        if !new.is_empty() {
            self.checks.insert(service.clone(), new);
        }
    }

    pub fn failed_check(&self, service: &Name, address: IpAddr) -> Option<(Complaint, Moment)> {
        self.checks.get(service)?.get(&address)?.failure
    }

    /// The Services for which a failure was saved.
    pub fn remembered_checks(&self) -> impl Iterator<Item = &Name> {
        self.remembered
            .failed_checks
            .iter()
            .map(|(service, _)| service)
    }

    pub fn failed_checks(&self) -> impl Iterator<Item = (Name, IpAddr)> {
        self.checks.iter().flat_map(|(service, targets)| {
            let failing = targets
                .iter()
                .filter(|(_, checked)| checked.failure.is_some());
            failing.map(|(address, _)| (service.clone(), *address))
        })
    }

    /// The next one is booked only when this one has its outcome.
    pub(super) fn send_check(
        &mut self,
        service: &Name,
        target: Backend,
        now: Moment,
    ) -> Option<Probe> {
        let checked = self.checks.get_mut(service)?.get_mut(&target.address)?;
        checked.ticket = None;
        Some(Probe {
            subject: Subject::Check((service.clone(), target).into()),
            target,
            check: Some(checked.check.clone()),
            sent_at: now,
            timeout: TIMEOUT,
        })
    }

    /// A connection that fails is left to the default probes, which know a NetworkPolicy from a death.
    pub(super) fn on_check_outcome(
        &mut self,
        service: &Name,
        probe: &Probe,
        outcome: Outcome,
        now: Moment,
    ) {
        let interval = self.pace(self.settings.interval, 1);
        let is_own_port = self.backends.contains_key(&probe.target);
        let targets = self
            .checks
            .get_mut(service)
            .and_then(|targets| targets.get_mut(&probe.target.address));
        let Some(checked) = targets.filter(|checked| {
            checked.target == probe.target && Some(&checked.check) == probe.check.as_ref()
        }) else {
            return;
        };
        checked.has_passed |= matches!(outcome, Outcome::Passed(_));
        let complaint = match outcome {
            Outcome::Rejected(complaint) => Some(complaint),
            Outcome::Refused(_) if checked.has_passed && !is_own_port => Some(Complaint::Closed),
            Outcome::Inconclusive => checked.failure.map(|(complaint, _)| complaint),
            // The probes themselves fill the accept queue of a port that has hung.
            Outcome::TimedOut if !is_own_port => (checked.failure)
                .map(|(complaint, _)| complaint)
                .filter(|complaint| *complaint == Complaint::NoAnswer),
            _ => None,
        };
        let is_contradicted = complaint.is_some() != checked.failure.is_some();
        checked.contradictions = match outcome {
            // The fault was the agent's own, so the row is neither longer nor broken.
            Outcome::Inconclusive => checked.contradictions,
            _ if is_contradicted => checked.contradictions + 1,
            _ => 0,
        };
        let needed = match checked.failure {
            Some(_) => self.settings.rise,
            None => self.settings.fall,
        };
        if checked.contradictions >= needed {
            (checked.failure, checked.contradictions) =
                (complaint.map(|complaint| (complaint, now)), 0);
            self.events.push_back(Event::CheckVerdict {
                service: service.clone(),
                target: probe.target,
                complaint,
            });
        } else if let (Some((old, _)), Some(new)) = (&mut checked.failure, complaint) {
            let is_changed = std::mem::replace(old, new) != new;
            self.events
                .extend(is_changed.then(|| Event::CheckRegraded(service.clone())));
        }
        // A fault of the agent's own may last, and must not use up the budget for urgent probes.
        let (class, gap) = if is_contradicted && checked.contradictions > 0 {
            (Class::Urgent, CONFIRMATION_GAP)
        } else {
            (Class::Check, interval)
        };
        self.schedule.book(
            &probe.subject,
            &mut checked.ticket,
            Some(Ticket {
                class,
                due: now + gap,
            }),
        );
    }
}
