//! Merging notices, and pacing them so that the whole cluster stays within one budget.
//!
//! When a node dies, every other node has the same thing to tell at the same moment. They do not
//! talk to each other about it. Instead each sends one summary in a *period* that grows with the
//! cluster, starts at a random point of that period, and picks a Service at random. So the
//! apiserver sees an even trickle, in which every Service soon has its turn.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use super::{Details, Notice, Reason, record};
use crate::{health::Moment, model::Name};

/// Five summaries a second, from all nodes together.
const PERIOD_PER_NODE: Duration = Duration::from_millis(200);
const MIN_PERIOD: Duration = Duration::from_secs(1);
/// Failures double the period up to this, unless it is longer anyway.
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// Backends that die together are evicted within about this time, and so share a summary.
const GATHERING: Duration = Duration::from_secs(1);
/// The apiserver keeps an Event for an hour by default, so older news is of no use.
const MAX_AGE: Duration = Duration::from_secs(3600);
const MAX_SUMMARIES: usize = 1000;

/// The notices of one Service and reason that have yet to be told.
#[derive(Clone, Debug)]
pub struct Summary {
    pub service: Name,
    pub reason: Reason,
    /// When the latest of them happened.
    pub last: Moment,
    pub details: Details,
}

#[derive(Clone, Copy)]
enum Phase {
    Idle,
    /// The next summary may go at this time.
    Due(Moment),
    /// The summary that was due at this time is on its way.
    Sending(Moment),
}

pub struct Queue {
    /// The key starts with whether the reason is a standing one, as those wait for all others.
    waiting: BTreeMap<(bool, Name, Reason), Summary>,
    /// Nothing is sent until the nodes have been counted.
    nodes: Option<u32>,
    phase: Phase,
    failures: u32,
    rng: Rng,
}

impl Queue {
    pub fn new(seed: u64) -> Self {
        Self {
            waiting: BTreeMap::new(),
            nodes: None,
            phase: Phase::Idle,
            failures: 0,
            rng: Rng::with_seed(seed),
        }
    }

    pub fn set_node_count(&mut self, nodes: usize, now: Moment) {
        self.nodes = Some(nodes.try_into().unwrap_or(u32::MAX));
        self.wake(now);
    }

    pub fn push(&mut self, notice: Notice, now: Moment) {
        self.merge(Summary {
            service: notice.service,
            reason: notice.reason,
            last: now,
            details: [notice.detail].into(),
        });
        self.wake(now);
    }

    /// When to call [`Self::pop`].
    pub fn next_due(&self) -> Option<Moment> {
        match self.phase {
            Phase::Due(turn) => Some(turn),
            _ => None,
        }
    }

    /// The summary to send now, if any. Answer with [`Self::on_sent`] or [`Self::on_failed`].
    pub fn pop(&mut self, now: Moment) -> Option<Summary> {
        let Phase::Due(turn) = self.phase else {
            return None;
        };
        if now < turn {
            return None;
        }
        self.phase = Phase::Idle;
        (self.waiting).retain(|_, summary| now.since(summary.last) < MAX_AGE);
        let key = self.choose()?;
        self.phase = Phase::Sending(turn);
        self.waiting.remove(&key)
    }

    pub fn on_sent(&mut self, now: Moment) {
        self.failures = 0;
        self.rest(now);
    }

    pub fn on_failed(&mut self, summary: Summary, now: Moment) {
        self.merge(summary);
        self.failures = self.failures.saturating_add(1);
        self.rest(now);
    }

    /// Keeps to this node's point of the period. Requests that hung may all end at one moment, and
    /// their successors must not start together.
    fn rest(&mut self, now: Moment) {
        if let (Phase::Sending(turn), Some(period)) = (self.phase, self.period()) {
            let missed = now.since(turn).div_duration_f64(period) as u32;
            self.phase = Phase::Due(turn + period * (missed + 1));
        }
    }

    /// Takes a Service's oldest summary first, so that a return is not told before its eviction.
    fn choose(&mut self) -> Option<(bool, Name, Reason)> {
        let (is_standing, ..) = *self.waiting.keys().next()?;
        let urgent = Vec::from_iter(self.waiting.iter().filter(|(key, _)| key.0 == is_standing));
        let service = &self.rng.choice(&urgent)?.1.service;
        let own = urgent.iter().filter(|(_, it)| it.service == *service);
        own.min_by_key(|(_, it)| it.last)
            .map(|(key, _)| (*key).clone())
    }

    fn merge(&mut self, new: Summary) {
        let key = (new.reason.is_standing(), new.service.clone(), new.reason);
        let summary = self.waiting.entry(key).or_insert_with(|| new.clone());
        summary.last = summary.last.max(new.last);
        summary.details = record::join(&summary.details, &new.details);
        if self.waiting.len() > MAX_SUMMARIES {
            self.waiting.pop_last();
        }
    }

    fn wake(&mut self, now: Moment) {
        if let (Phase::Idle, Some(period)) = (self.phase, self.period())
            && !self.waiting.is_empty()
        {
            self.phase = Phase::Due(now + GATHERING + period.mul_f64(self.rng.f64()));
        }
    }

    fn period(&self) -> Option<Duration> {
        let backoff = MIN_PERIOD * (1 << self.failures.min(8));
        Some((PERIOD_PER_NODE * self.nodes?).max(backoff.min(MAX_BACKOFF)))
    }
}

#[cfg(test)]
mod tests {
    use std::{cmp::Reverse, collections::BinaryHeap};

    use super::*;

    const START: Moment = Moment::START;

    fn eviction(service: usize, detail: &str) -> Notice {
        let service = Name::new("default", &format!("service-{service}"));
        Notice::new(&service, Reason::BackendEvicted, detail)
    }

    fn queue(nodes: usize, seed: u64) -> Queue {
        let mut queue = Queue::new(seed);
        queue.set_node_count(nodes, START);
        queue
    }

    fn drain(queue: &mut Queue) -> Vec<Summary> {
        let send = || {
            let now = queue.next_due()?;
            queue.pop(now).inspect(|_| queue.on_sent(now))
        };
        std::iter::from_fn(send).collect()
    }

    /// A node with backends of 20 Services dies with the apiserver, whose requests hang until
    /// it is back, 25 minutes later.
    #[test]
    fn five_thousand_nodes_tell_a_recovering_apiserver_at_an_even_pace() {
        const NODES: usize = 5000;
        const SERVICES: usize = 20;
        let recovery = START + Duration::from_secs(1500);
        let mut queues = Vec::from_iter((0..NODES).map(|node| queue(NODES, node as u64)));
        let mut turns = BinaryHeap::new();
        for (node, queue) in queues.iter_mut().enumerate() {
            (0..SERVICES).for_each(|service| queue.push(eviction(service, "a"), START));
            turns.extend(queue.next_due().map(|due| Reverse((due, node))));
        }

        let (mut per_ten_seconds, mut first_told) = (BTreeMap::new(), BTreeMap::new());
        while let Some(Reverse((now, node))) = turns.pop() {
            let queue = &mut queues[node];
            if let Some(summary) = queue.pop(now) {
                assert!(now.since(START) < MAX_AGE);
                *per_ten_seconds
                    .entry(now.since(START).as_secs() / 10)
                    .or_insert(0) += 1;
                if now < recovery {
                    queue.on_failed(summary, recovery);
                } else {
                    first_told.entry(summary.service).or_insert(now);
                    queue.on_sent(now);
                }
            }
            turns.extend(queue.next_due().map(|due| Reverse((due, node))));
        }
        // The mean is at most 50, and chance adds the rest.
        let busiest = per_ten_seconds.into_values().max().unwrap();
        assert!(busiest <= 85, "{busiest} in ten seconds");
        assert_eq!(first_told.len(), SERVICES);
        let slowest = first_told.into_values().max().unwrap().since(recovery);
        assert!(slowest < Duration::from_secs(60), "{slowest:?}");
    }

    #[test]
    fn notices_merge_into_one_summary_whatever_their_order_and_outlast_a_failure() {
        let mut queue = queue(3, 1);
        for detail in ["g", "b", "b", "f", "e"] {
            queue.push(eviction(0, detail), START);
        }
        let now = queue.next_due().unwrap();
        assert!(queue.pop(now - Duration::from_millis(1)).is_none());
        let summary = queue.pop(now).unwrap();
        assert_eq!(String::from_iter(summary.details.clone()), "befg");

        for detail in ["d", "a", "c"] {
            queue.push(eviction(0, detail), now);
        }
        queue.on_failed(summary, now);
        let [summary] = &*drain(&mut queue) else {
            panic!("one summary is expected")
        };
        assert_eq!(String::from_iter(summary.details.clone()), "abcdef");
        assert_eq!((summary.last, queue.next_due()), (now, None));
    }

    #[test]
    fn health_is_told_first_and_in_order_however_many_problems_stand() {
        for seed in 0..10 {
            let mut queue = queue(3, seed);
            let mut push = |service, reason, millis| {
                let notice = Notice {
                    reason,
                    ..eviction(service, "a")
                };
                queue.push(notice, START + Duration::from_millis(millis));
            };
            (0..MAX_SUMMARIES).for_each(|service| push(service, Reason::SettingIgnored, 0));
            push(9999, Reason::BackendRestored, 1);
            push(9999, Reason::BackendEvicted, 2);
            let mut send = || {
                let now = queue.next_due().unwrap();
                queue
                    .pop(now)
                    .inspect(|_| queue.on_sent(now))
                    .unwrap()
                    .reason
            };
            assert_eq!(
                [send(), send()],
                [Reason::BackendRestored, Reason::BackendEvicted]
            );
        }
    }

    #[test]
    fn failures_slow_a_small_cluster_down_until_one_succeeds() {
        let mut queue = queue(3, 1);
        (0..3).for_each(|service| queue.push(eviction(service, "a"), START));
        for expected in [2, 4, 8, 16, 30, 30].map(Duration::from_secs) {
            let now = queue.next_due().unwrap();
            let summary = queue.pop(now).unwrap();
            queue.on_failed(summary, now);
            assert_eq!(queue.next_due(), Some(now + expected));
        }
        let now = queue.next_due().unwrap();
        queue.pop(now).unwrap();
        queue.on_sent(now);
        assert_eq!(queue.next_due(), Some(now + MIN_PERIOD));
    }

    #[test]
    fn a_bounded_number_wait_until_the_nodes_are_counted() {
        let mut queue = Queue::new(1);
        (0..2 * MAX_SUMMARIES).for_each(|service| queue.push(eviction(service, "a"), START));
        assert_eq!(queue.next_due(), None);
        queue.set_node_count(1, START);
        assert_eq!(drain(&mut queue).len(), MAX_SUMMARIES);
    }
}
