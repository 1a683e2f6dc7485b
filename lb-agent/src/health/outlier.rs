//! Backends that pass their probes and yet fail their clients, while a sibling serves them.
//!
//! Only real traffic can show that such a backend has recovered, so it gets trials of a few flows.
//!
//! ```text
//! watched ──> out ──> on trial ──> awaiting the answer ──> cleared
//!              ^─────────────────────────┘
//! ```

use std::time::Duration;

use super::{Cause, Moment, Settings, State, Traffic};
use crate::model::Backend;

/// A backend that answers within this long is slow, and not sick.
const PATIENCE: Duration = Duration::from_millis(2500);
/// If this does not bring enough connections for a verdict, there are too few to matter.
const LONGEST_WATCH: Duration = Duration::from_secs(120);
const STRIKES_FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
const MAX_DOUBLINGS: u8 = 4;
/// How many standard deviations the answers must fall short by: in all, and after the patience.
/// Long polls that begin and end at random must not look like a shortfall.
const DEVIATIONS: (u64, u64) = (4, 3);
/// The siblings that do better must have been asked at least this often.
const SIBLING_SAMPLE: u32 = 5;
/// By how many standard deviations they must do better. Where all fail alike, one is ahead by luck.
const SIBLING_LEAD: f64 = 7.0;

/// TCP connections that sent a backend data, and those on which it sent some.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Exchanges {
    pub asked: u32,
    pub served: u32,
}

impl Exchanges {
    /// The counts wrap, and start again if the kernel's map has had no room for them.
    fn since(self, earlier: Self) -> Self {
        let growth = |now: u32, then| u32::try_from(now.wrapping_sub(then).cast_signed()).ok();
        match (
            growth(self.asked, earlier.asked),
            growth(self.served, earlier.served),
        ) {
            (Some(asked), Some(served)) => Self { asked, served },
            _ => self,
        }
    }

    fn is_mostly_served(self) -> bool {
        2 * u64::from(self.served) >= self.asked.into()
    }

    fn falls_short_by(self, deviations: u64) -> bool {
        let (asked, served) = (u64::from(self.asked), u64::from(self.served));
        !self.is_mostly_served() && (asked - served).pow(2) >= deviations.pow(2) * (asked + served)
    }

    /// By how many standard deviations the other has more answers than it would at our share. With
    /// long polls, the answers are not to the same connections, and vary on their own.
    fn lead_of(self, other: Self) -> f64 {
        let share = (f64::from(self.served) + 1.0) / (f64::from(self.asked) + 2.0);
        let expected = share * f64::from(other.asked);
        (f64::from(other.served) - expected) / (expected * (1.0 + share)).sqrt()
    }

    fn is_good(self) -> bool {
        5 * u64::from(self.served) >= 4 * u64::from(self.asked)
    }
}

#[derive(Clone, Debug)]
enum Phase {
    Watched {
        start: Exchanges,
        /// Its own counts and its siblings', once the patience has run out.
        later: Option<(Exchanges, Vec<Exchanges>)>,
    },
    Out,
    OnTrial,
    AwaitingAnswer,
    Cleared,
}

#[derive(Clone, Debug)]
pub struct Outlier {
    phase: Phase,
    cause: Cause,
    /// When the phase began.
    pub since: Moment,
    /// When it was evicted or its trial began, and its counts then.
    baseline: (Moment, Exchanges),
    /// What it was evicted for, if it is sick.
    pub record: Exchanges,
    pub siblings: Vec<Backend>,
    strikes: u8,
    /// How often it has turned out to be only slow.
    acquittals: u8,
}

impl Outlier {
    pub fn new(now: Moment) -> Self {
        Self {
            phase: Phase::Cleared,
            cause: Cause::Sick,
            since: now,
            baseline: (now, Exchanges::default()),
            record: Exchanges::default(),
            siblings: Vec::new(),
            strikes: 0,
            acquittals: 0,
        }
    }

    /// `None` if it says nothing against the backend.
    pub fn state(&self) -> Option<State> {
        match self.phase {
            Phase::Watched { .. } | Phase::Cleared => None,
            Phase::Out | Phase::AwaitingAnswer => Some(State::Evicted(self.cause)),
            Phase::OnTrial => Some(State::OnTrial),
        }
    }

    pub fn is_over(&self, now: Moment) -> bool {
        matches!(self.phase, Phase::Cleared)
            && (self.strikes == 0 || now.since(self.since) > STRIKES_FORGOTTEN_AFTER)
    }

    /// Several connections in a row have had no answer. True if that starts a watch.
    pub fn watch(&mut self, traffic: &Traffic, now: Moment) -> bool {
        let is_new = matches!(self.phase, Phase::Cleared);
        if is_new {
            let (start, later) = (traffic.exchanges, None);
            self.turn(Phase::Watched { start, later }, now);
        }
        is_new
    }

    pub fn evict(&mut self, cause: Cause, traffic: &Traffic, now: Moment) {
        (self.cause, self.baseline) = (cause, (now, traffic.exchanges));
        self.strikes = self.strikes.saturating_add(1);
        self.turn(Phase::Out, now);
    }

    fn turn(&mut self, phase: Phase, now: Moment) {
        (self.phase, self.since) = (phase, now);
    }

    fn patience(&self) -> Duration {
        PATIENCE * (1 << self.acquittals.min(MAX_DOUBLINGS))
    }

    pub fn review(
        &mut self,
        traffic: &Traffic,
        of_sibling: impl Fn(&Backend) -> Exchanges,
        settings: &Settings,
        now: Moment,
    ) {
        let (age, (began, baseline)) = (now.since(self.since), self.baseline);
        let grown = traffic.exchanges.since(baseline);
        let (was_tried, has_answered) = match self.cause {
            Cause::Sick => (grown.asked > 0, grown.served > 0),
            _ => (traffic.used_at > began, traffic.answered_at > began),
        };
        let has_caught_up = has_answered
            && 2 * u64::from(grown.served)
                >= u64::from(self.record.asked.saturating_sub(self.record.served))
                    * u64::from(self.cause == Cause::Sick);
        match self.phase {
            Phase::Watched { .. } => self.review_watch(traffic, of_sibling, now),
            Phase::Out if has_caught_up => {
                self.acquittals = self.acquittals.saturating_add(1);
                self.turn(Phase::Cleared, now);
            }
            Phase::Out
                if age >= settings.readmit_after * (1 << (self.strikes - 1).min(MAX_DOUBLINGS)) =>
            {
                self.baseline = (now, traffic.exchanges);
                self.turn(Phase::OnTrial, now);
            }
            Phase::OnTrial | Phase::AwaitingAnswer if has_answered => {
                self.turn(Phase::Cleared, now)
            }
            Phase::OnTrial if was_tried => self.turn(Phase::AwaitingAnswer, now),
            Phase::AwaitingAnswer if age >= self.patience() => self.evict(self.cause, traffic, now),
            _ => {}
        }
    }

    fn review_watch(
        &mut self,
        traffic: &Traffic,
        of_sibling: impl Fn(&Backend) -> Exchanges,
        now: Moment,
    ) {
        let (age, patience) = (now.since(self.since), self.patience());
        let Phase::Watched { start, later } = &mut self.phase else {
            return;
        };
        let whole = traffic.exchanges.since(*start);
        if age >= LONGEST_WATCH || age >= patience && whole.served > 0 && whole.is_mostly_served() {
            return self.turn(Phase::Cleared, now);
        }
        let siblings = || self.siblings.iter().map(&of_sibling);
        let Some((own_then, siblings_then)) = later else {
            *later = (age >= patience).then(|| (traffic.exchanges, siblings().collect()));
            return;
        };
        if !(whole.falls_short_by(DEVIATIONS.0)
            && traffic
                .exchanges
                .since(*own_then)
                .falls_short_by(DEVIATIONS.1))
        {
            return;
        }
        let growth = siblings()
            .zip(&*siblings_then)
            .map(|(now, then)| now.since(*then));
        let good = growth.filter(|growth| growth.is_good());
        let good = good.fold(Exchanges::default(), |sum, growth| Exchanges {
            asked: sum.asked.saturating_add(growth.asked),
            served: sum.served.saturating_add(growth.served.min(growth.asked)),
        });
        if good.asked >= SIBLING_SAMPLE && whole.lead_of(good) >= SIBLING_LEAD {
            self.record = whole;
            self.evict(Cause::Sick, traffic, now);
        } else if age >= 4 * patience {
            self.turn(Phase::Cleared, now);
        }
    }
}
