//! The run of probes at one backend or node: what they have shown, and when the next is due.

use std::{ops::Range, time::Duration};

use super::{
    Moment, Outcome, Settings,
    schedule::{Class, Ticket},
};

/// Probes that confirm a suspicion overlap, this far apart, rather than wait for each other.
const BURST_GAP: Duration = Duration::from_millis(25);
/// Between the probes that confirm a recovery.
const RISE_GAP: Duration = Duration::from_millis(250);
/// Between probes that traffic prompts. It doubles with each false alarm, as from slow answers.
const ALARM_GAP: Duration = Duration::from_millis(50);
const MAX_ALARM_DOUBLINGS: u8 = 3;
const ALARMS_FORGOTTEN_AFTER: Duration = Duration::from_secs(5);
/// For a target whose round trip is unknown, or may have grown past the usual time-out.
const PATIENT_TIMEOUT: Duration = Duration::from_secs(1);
/// When the kernel repeats a lost SYN: after a second, by a timer that may be an eighth late.
const SYN_REPEATED: Range<Duration> = Duration::from_secs(1)..Duration::from_millis(1125);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Failure {
    #[default]
    TimedOut,
    Refused,
    Unreachable,
}

#[derive(Clone, Debug, Default)]
pub struct Series {
    /// Probes are known to get through when the target is alive, so their failure means something.
    pub proven: bool,
    /// In a row. At most one of the two is above zero.
    pub passes: u8,
    pub failures: u8,
    pub last_failure: Failure,
    /// When the first and the last of the failed probes were sent.
    pub failing_since: Moment,
    pub failed_at: Moment,
    pub refused_at: Moment,
    /// When the last probe that passed was sent.
    pub passed_at: Moment,
    /// Smoothed; zero until measured.
    round_trip_micros: u32,
    sent_at: Moment,
    in_flight: u8,
    /// Something other than these probes has cast doubt, and no probe has settled it.
    alarmed: bool,
    alarmed_at: Moment,
    false_alarms: u8,
    /// The alarm is not from traffic, so it does not wait out the gap.
    is_pressing: bool,
    /// How often the target has proved alive between failed probes, since one last passed.
    contradictions: u8,
    pub ticket: Option<Ticket>,
}

impl Series {
    /// As saved before a restart. A target that was failing is taken to be failing still.
    pub fn restored(
        proven: bool,
        failure: Option<Failure>,
        now: Moment,
        settings: &Settings,
    ) -> Self {
        let fresh = Self {
            proven,
            ..Self::default()
        };
        match failure {
            Some(last_failure) => Self {
                failures: settings.fall,
                last_failure,
                failing_since: now,
                failed_at: now,
                refused_at: now,
                ..fresh
            },
            None => fresh,
        }
    }

    pub fn has_fallen(&self, settings: &Settings) -> bool {
        self.failures >= settings.fall
    }

    pub fn is_untried(&self) -> bool {
        self.sent_at == Moment::LONG_AGO
    }

    pub fn round_trip(&self) -> Option<Duration> {
        (self.round_trip_micros != 0).then(|| Duration::from_micros(self.round_trip_micros.into()))
    }

    pub fn alarm(&mut self, now: Moment) {
        if now.since(self.alarmed_at) > ALARMS_FORGOTTEN_AFTER {
            self.false_alarms = 0;
        }
        if !self.alarmed {
            (self.alarmed, self.alarmed_at) = (true, now);
        }
    }

    /// Asks for a probe at once.
    pub fn press(&mut self, now: Moment) {
        (self.alarmed, self.alarmed_at, self.is_pressing) = (true, now, true);
    }

    /// The target was alive at `moment`, by other evidence. If that keeps happening while probes
    /// fail, something is stopping the probes.
    pub fn contradict(&mut self, moment: Moment, settings: &Settings) {
        if self.failures > 0 && moment > self.failing_since {
            (self.failures, self.alarmed) = (0, false);
            self.passed_at = self.passed_at.max(moment);
            self.contradictions = self.contradictions.saturating_add(1);
            self.proven &= self.contradictions < settings.fall;
        }
    }

    /// Notes a probe as sent, and returns its time-out. `nearby` is its node's round trip.
    pub fn on_sent(
        &mut self,
        now: Moment,
        nearby: Option<Duration>,
        settings: &Settings,
    ) -> Duration {
        (self.sent_at, self.is_pressing) = (now, false);
        self.in_flight = self.in_flight.saturating_add(1);
        match self.round_trip().or(nearby) {
            Some(round_trip) if !self.has_fallen(settings) => settings.timeout.max(4 * round_trip),
            _ => settings.timeout.max(PATIENT_TIMEOUT),
        }
    }

    pub fn on_outcome(&mut self, sent_at: Moment, outcome: Outcome) {
        self.in_flight = self.in_flight.saturating_sub(1);
        let failure = match outcome {
            Outcome::Passed(round_trip) => return self.pass(sent_at, round_trip),
            Outcome::Inconclusive | Outcome::Rejected(_) => return,
            Outcome::Refused(_) => Failure::Refused,
            Outcome::Unreachable => Failure::Unreachable,
            Outcome::TimedOut => Failure::TimedOut,
        };
        // A lost probe is reported after later ones that got through.
        if sent_at < self.passed_at {
            return;
        }
        if self.failures == 0 {
            self.failing_since = sent_at;
        }
        self.passes = 0;
        self.failures = self.failures.saturating_add(1);
        self.last_failure = failure;
        self.failed_at = self.failed_at.max(sent_at);
        if failure == Failure::Refused {
            self.refused_at = self.failed_at;
        }
    }

    fn measure(&mut self, round_trip: Duration) {
        // Karn's rule: an answer to a repeated segment says nothing of the target's distance.
        if SYN_REPEATED.contains(&round_trip) {
            return;
        }
        let sample = u32::try_from(round_trip.as_micros())
            .unwrap_or(u32::MAX)
            .max(1);
        // Quick to rise and slow to fall, since too short a time-out is the costly mistake.
        self.round_trip_micros = sample.max(self.round_trip_micros - self.round_trip_micros / 8);
    }

    fn pass(&mut self, sent_at: Moment, round_trip: Duration) {
        self.measure(round_trip);
        self.proven = true;
        self.passed_at = self.passed_at.max(sent_at);
        self.passes = self.passes.saturating_add(1);
        (self.failures, self.contradictions) = (0, 0);
        if self.alarmed && sent_at >= self.alarmed_at {
            self.alarmed = false;
            self.false_alarms = (self.false_alarms + 1).min(MAX_ALARM_DOUBLINGS);
        }
    }

    /// When to probe next. `routine` applies if nothing is in doubt; `is_out` says that the target
    /// is evicted or silent.
    pub fn next(
        &mut self,
        routine: (Class, Duration),
        is_out: bool,
        settings: &Settings,
    ) -> Ticket {
        let after = |class, gap| Ticket {
            class,
            due: self.sent_at + gap,
        };
        if self.is_pressing {
            return after(Class::Urgent, Duration::ZERO);
        }
        let has_answered_alarm = self.sent_at >= self.alarmed_at;
        if self.alarmed && !has_answered_alarm {
            return after(Class::Urgent, ALARM_GAP * (1 << self.false_alarms));
        }
        if self.has_fallen(settings) {
            self.alarmed = false;
        }
        let is_suspect = self.alarmed || (self.proven && self.failures > 0);
        if is_suspect && self.failures.saturating_add(self.in_flight) < settings.fall {
            after(Class::Urgent, BURST_GAP)
        } else if is_out && (1..settings.rise).contains(&self.passes) {
            after(Class::Urgent, RISE_GAP)
        } else {
            after(routine.0, routine.1)
        }
    }
}
