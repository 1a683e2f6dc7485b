//! Looking for outliers among the backends that probes find nothing wrong with.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use super::{Event, Listing, Monitor, Observer};
use crate::{
    health::{Cause, Moment, Traffic, outlier::Outlier, probe::can_probe},
    model::Backend,
};

/// A sick backend is compared with at most this many others.
const SIBLINGS: usize = 16;
const REVIEW_GAP: Duration = Duration::from_millis(250);
/// Clients' failures count only while no client has been answered for this long.
const UNANSWERED_FOR: Duration = Duration::from_secs(2);
/// Where there is nothing else to go by, one client is believed once no other was answered in this.
const UNVOUCHED_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Outliers {
    all: BTreeMap<Backend, Outlier>,
    /// Who has failed at a backend and then succeeded at a sibling, since its last answer.
    witnesses: BTreeMap<Backend, Witnesses>,
    reviewed_at: Moment,
}

struct Witnesses {
    since: Moment,
    first: u32,
    are_several: bool,
}

impl Outliers {
    pub fn get(&self, backend: &Backend) -> Option<&Outlier> {
        self.all.get(backend)
    }

    pub fn forget(&mut self, backend: &Backend) {
        self.all.remove(backend);
        self.witnesses.remove(backend);
    }

    pub fn next_due(&self) -> Option<Moment> {
        (!self.all.is_empty()).then(|| self.reviewed_at + REVIEW_GAP)
    }

    fn has_several_witnesses(&mut self, backend: &Backend, traffic: &Traffic, now: Moment) -> bool {
        let new = || Witnesses {
            since: now,
            first: traffic.witness,
            are_several: false,
        };
        let witnesses = self.witnesses.entry(*backend).or_insert_with(new);
        if traffic.answered_at > witnesses.since {
            *witnesses = new();
        }
        witnesses.are_several |= witnesses.first != traffic.witness;
        witnesses.are_several
    }
}

impl Monitor {
    /// Answers [`Event::NeedSiblings`].
    pub fn set_siblings(&mut self, backend: &Backend, mut siblings: Vec<Backend>) {
        // Under a topology preference, most siblings get no traffic from this node.
        let used_at = |sibling: &Backend| self.backends.get(sibling).map(|record| record.used_at);
        siblings.sort_by_cached_key(|sibling| Reverse(used_at(sibling)));
        siblings.truncate(SIBLINGS);
        if let Some(outlier) = self.outliers.all.get_mut(backend) {
            outlier.siblings = siblings;
        }
    }

    pub(super) fn look_for_outlier(
        &mut self,
        backend: &Backend,
        traffic: &Traffic,
        now: Moment,
        observer: &impl Observer,
    ) {
        let Some(record) = self.backends.get(backend) else {
            return;
        };
        if record.standing.is_evicted() || record.listing != Listing::Listed {
            return;
        }
        let is_unseen =
            !can_probe(backend) && self.node_of(record).is_none_or(|node| !node.probes.proven);
        // Where probes fail, the judge weighs witnesses itself.
        let has_witnesses = traffic.witnesses > 0 && record.probes.failures == 0;
        let is_accused = has_witnesses
            && (self.outliers.has_several_witnesses(backend, traffic, now)
                || is_unseen
                    && traffic.answered_at != Moment::LONG_AGO
                    && now.since(traffic.vouched_at) >= UNVOUCHED_FOR)
            && traffic.witnesses >= 2 * u32::from(self.settings.fall)
            && now.since(traffic.witnessed_at) < UNANSWERED_FOR
            && now.since(traffic.answered_at) >= UNANSWERED_FOR;
        let is_unanswered = traffic.unanswered >= lb_common::Exchanges::SUSPICIOUS;
        if is_accused || is_unanswered {
            self.outliers
                .all
                .entry(*backend)
                .or_insert_with(|| Outlier::new(now));
        }
        let mut is_watched = false;
        self.review_outlier(backend, traffic, now, observer, |outlier| {
            if is_accused && outlier.state().is_none() {
                outlier.evict(Cause::ClientsFail, traffic, now);
            }
            is_watched = is_unanswered && outlier.watch(traffic, now);
        });
        self.events
            .extend(is_watched.then_some(Event::NeedSiblings(*backend)));
    }

    pub(super) fn review_outliers(&mut self, now: Moment, observer: &impl Observer) {
        if self.outliers.next_due().is_some_and(|due| due <= now) {
            self.outliers.reviewed_at = now;
            for backend in Vec::from_iter(self.outliers.all.keys().copied()) {
                self.review_outlier(
                    &backend,
                    &observer.traffic(&backend, now),
                    now,
                    observer,
                    |_| {},
                );
            }
            self.outliers.all.retain(|_, outlier| !outlier.is_over(now));
        }
    }

    fn review_outlier(
        &mut self,
        backend: &Backend,
        traffic: &Traffic,
        now: Moment,
        observer: &impl Observer,
        first: impl FnOnce(&mut Outlier),
    ) {
        let (Some(outlier), Some(record)) = (
            self.outliers.all.get_mut(backend),
            self.backends.get(backend),
        ) else {
            return;
        };
        let state = |outlier: &Outlier| outlier.state().unwrap_or(record.standing.state);
        let from = state(outlier);
        first(outlier);
        outlier.review(
            traffic,
            |sibling| observer.traffic(sibling, now).exchanges,
            &self.settings,
            now,
        );
        let to = state(outlier);
        if from != to {
            let evidence = self.describe(backend, record, *traffic, now);
            self.events.push_back(Event::Verdict {
                backend: *backend,
                from,
                to,
                evidence,
            });
            self.review_suspect(backend, traffic, now);
            self.regrade(backend);
        }
    }
}
