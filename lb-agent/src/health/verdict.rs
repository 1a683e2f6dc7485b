//! The judge: from the evidence about one backend to its state.
//!
//! A wrong eviction is an outage that kube-proxy would not have caused. A NetworkPolicy may hide a
//! healthy pod from our probes, so where probes are the only accuser, the eviction expires and real
//! traffic decides.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Exchanges, Moment, Settings,
    series::{Failure, Series},
};
use crate::routing::Eviction;

/// How long an answer to a real flow outweighs failed probes that nobody confirms.
const ANSWER_COUNTS_FOR: Duration = Duration::from_secs(2);
/// How long one client's answer outweighs one other client's failures. If the backend has died, the
/// first fails too the next time it calls.
const VOUCHING_COUNTS_FOR: Duration = Duration::from_secs(30);
/// The datapath's clock is coarse, and an answer may have been under way as the backend died.
const CLOCK_MARGIN: Duration = Duration::from_millis(25);
/// How long a backend on trial has to answer the flows it is given.
const TRIAL_GRACE: Duration = Duration::from_millis(500);
/// Failures that a client has confirmed are doubted this many times later.
const WITNESSED_FACTOR: u32 = 4;
/// Traffic is the only way to learn that a UDP port is open again, so it is tried sooner.
const CLOSED_PORT_DIVISOR: u32 = 4;
const MAX_DOUBLINGS: u8 = 4;
/// A backend that has served this long no longer counts as flapping.
const STRIKES_FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Kept, with no evidence either way.
    #[default]
    Unknown,
    Healthy,
    /// Kept, although probes fail: they have never passed, or real flows are answered.
    Unprobeable,
    /// Readmitted, so that real traffic can judge.
    OnTrial,
    Evicted(Cause),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NodeSilent,
    Refused,
    Unreachable,
    TimedOut,
    /// Plain UDP: the backend itself said "port unreachable".
    PortClosed,
    /// Plain UDP: every port of its pod that can be probed is dead.
    PodSilent,
    /// It accepts connections and does not answer them, while a sibling does.
    Sick,
    /// Several clients fail here and then succeed at a sibling, whatever probes say.
    ClientsFail,
}

impl Cause {
    /// Of doubtful evictions, the oldest count first.
    pub(super) fn eviction(self, since: Moment) -> Eviction {
        match self {
            Self::PortClosed => Eviction::Gone,
            Self::TimedOut | Self::Sick | Self::ClientsFail => Eviction::Doubtful {
                rank: since.since(Moment::LONG_AGO).as_micros() as u64,
            },
            _ => Eviction::Certain,
        }
    }
}

/// When the datapath last saw each thing happen to a backend's new flows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub used_at: Moment,
    pub answered_at: Moment,
    pub refused_at: Moment,
    pub stalled_at: Moment,
    /// A client that failed here then succeeded at a sibling.
    pub witnessed_at: Moment,
    /// How often, since the last answer.
    pub witnesses: u32,
    /// If the witnesses are all one client, when another was last answered.
    pub vouched_at: Moment,
    /// A digest of the last witness.
    pub witness: u32,
    /// When it last sent a packet on any flow. That is noted only while it is a suspect.
    pub heard_at: Moment,
    pub exchanges: Exchanges,
    /// How many connections in a row have had no answer to their data.
    pub unanswered: u32,
}

impl Traffic {
    /// Whether a flow has been answered clearly after `moment`, and not long ago.
    pub fn answered_after(&self, moment: Moment, now: Moment) -> bool {
        self.answered_at > moment + CLOCK_MARGIN && now.since(self.answered_at) < ANSWER_COUNTS_FOR
    }

    /// Whether a flow has just been refused or kept waiting, with none answered since.
    pub fn is_troubled(&self, now: Moment) -> bool {
        let trouble = self.refused_at.max(self.stalled_at);
        trouble >= self.answered_at && now.since(trouble) < ANSWER_COUNTS_FOR
    }
}

pub struct Evidence<'a> {
    /// `None` for plain UDP, which is never probed.
    pub probes: Option<&'a Series>,
    pub traffic: Traffic,
    /// Since when its node has not answered.
    pub node_silent_since: Option<Moment>,
    /// When its node last ended a silence.
    pub node_back_at: Moment,
    pub is_pod_silent: bool,
    /// It is a pod on another node, so a policy may stand between our probes and it.
    pub may_be_shielded: bool,
    /// A Service lists it, so a trial would bring it flows.
    pub is_listed: bool,
    /// It may be about to be declared dead, which a trial would prevent.
    pub awaits_verdict: bool,
}

/// A backend's state and the history that tempers its changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub state: State,
    pub since: Moment,
    /// When the passing of time alone could change the state; long ago if it cannot.
    pub review_at: Moment,
    /// The eviction rests on more than probes that a policy could have stopped.
    pub is_confirmed: bool,
    /// Evictions in quick succession.
    pub strikes: u8,
}

impl Standing {
    pub fn is_evicted(&self) -> bool {
        matches!(self.state, State::Evicted(_))
    }

    fn turn(self, state: State, now: Moment) -> Self {
        let since = if state == self.state { self.since } else { now };
        Self {
            state,
            since,
            review_at: Moment::LONG_AGO,
            is_confirmed: false,
            ..self
        }
    }

    fn evict(
        self,
        cause: Cause,
        is_confirmed: bool,
        readmit_after: Option<Duration>,
        now: Moment,
    ) -> Self {
        let strikes = match self.state {
            State::Evicted(_) => self.strikes,
            State::OnTrial => self.strikes.saturating_add(1),
            _ if now.since(self.since) > STRIKES_FORGOTTEN_AFTER => 1,
            _ => self.strikes.saturating_add(1),
        };
        let evicted = Self {
            is_confirmed,
            strikes,
            ..self.turn(State::Evicted(cause), now)
        };
        Self {
            review_at: readmit_after
                .map_or(Moment::LONG_AGO, |delay| now + delay * evicted.backoff()),
            ..evicted
        }
    }

    /// 1 after a first eviction, then 2, 4 and so on.
    fn backoff(&self) -> u32 {
        1 << self.strikes.saturating_sub(1).min(MAX_DOUBLINGS)
    }
}

pub fn judge(
    standing: Standing,
    evidence: &Evidence,
    now: Moment,
    settings: &Settings,
) -> Standing {
    let case = Case {
        standing,
        evidence,
        now,
        settings,
    };
    match standing.state {
        State::Evicted(cause) => case.review_eviction(cause),
        _ => case.try_serving(),
    }
}

struct Case<'a> {
    standing: Standing,
    evidence: &'a Evidence<'a>,
    now: Moment,
    settings: &'a Settings,
}

impl Case<'_> {
    /// The first rule that matches decides.
    fn try_serving(&self) -> Standing {
        let Self {
            standing,
            evidence,
            now,
            settings,
        } = *self;
        let traffic = &evidence.traffic;
        if evidence.probes.is_some_and(|probes| probes.passes > 0) {
            return standing.turn(State::Healthy, now);
        }
        if self.is_silent_with_its_node() {
            return standing.evict(Cause::NodeSilent, true, None, now);
        }
        let Some(probes) = evidence.probes else {
            return self.try_plain_udp();
        };
        if !probes.has_fallen(settings) {
            return standing;
        }

        if traffic.answered_after(probes.failing_since, now) {
            return standing.turn(State::Unprobeable, now);
        }
        let cause = cause_of(probes);
        // One client's word is enough beside probes that used to pass; alone, it takes several.
        let needed = if probes.proven {
            1
        } else {
            settings.fall.into()
        };
        if traffic.witnesses >= needed
            && now.since(traffic.vouched_at) >= VOUCHING_COUNTS_FOR
            && traffic.witnessed_at >= standing.since
            && now.since(traffic.witnessed_at) < ANSWER_COUNTS_FOR
        {
            return standing.evict(cause, true, self.readmission(probes, true), now);
        }
        if !probes.proven {
            return standing.turn(State::Unprobeable, now);
        }
        if !evidence.may_be_shielded {
            return standing.evict(cause, true, None, now);
        }
        let due = match standing.state {
            // Nobody has wanted it yet.
            State::OnTrial if evidence.is_listed && traffic.used_at <= standing.since => {
                return standing;
            }
            State::OnTrial if standing.review_at == Moment::LONG_AGO => now + TRIAL_GRACE,
            State::OnTrial => standing.review_at,
            // If clients are about, the next of them will show whether only the probes are blocked.
            _ => traffic.answered_at + ANSWER_COUNTS_FOR,
        };
        if now < due {
            return Standing {
                review_at: due,
                ..standing
            };
        }
        standing.evict(cause, false, self.readmission(probes, false), now)
    }

    fn try_plain_udp(&self) -> Standing {
        let Self {
            standing,
            evidence,
            now,
            settings,
        } = *self;
        let traffic = &evidence.traffic;
        if traffic.refused_at > traffic.answered_at.max(standing.since)
            && now.since(traffic.refused_at) < ANSWER_COUNTS_FOR
        {
            return standing.evict(
                Cause::PortClosed,
                true,
                Some(settings.readmit_after / CLOSED_PORT_DIVISOR),
                now,
            );
        }
        if evidence.is_pod_silent && !traffic.answered_after(Moment::LONG_AGO, now) {
            return standing.evict(Cause::PodSilent, true, None, now);
        }
        standing.turn(State::Unprobeable, now)
    }

    fn review_eviction(&self, cause: Cause) -> Standing {
        let Self {
            standing,
            evidence,
            now,
            settings,
        } = *self;
        if let Some(probes) = evidence.probes.filter(|probes| probes.passes > 0) {
            // A backend that flaps stays out for longer each time.
            let is_rested =
                now.since(standing.since) >= settings.interval * (standing.backoff() - 1);
            return if probes.passes >= settings.rise && is_rested {
                standing.turn(State::Healthy, now)
            } else {
                standing
            };
        }
        // Traffic reaches an evicted backend when all are evicted, or when health only observes.
        if evidence
            .traffic
            .answered_after(standing.since.max(evidence.traffic.refused_at), now)
            && self.probes_failed_since(evidence.traffic.answered_at)
        {
            return standing.turn(State::Unprobeable, now);
        }
        if self.is_silent_with_its_node() {
            return standing.evict(Cause::NodeSilent, true, None, now);
        }
        match (cause, evidence.probes) {
            (Cause::NodeSilent, _) if evidence.node_silent_since.is_some() => standing,
            // The node is back. Its pod gets a fresh probe before the blame moves to it.
            (Cause::NodeSilent, Some(probes)) if probes.proven => {
                if probes.failed_at <= evidence.node_back_at {
                    return standing;
                }
                standing.evict(
                    cause_of(probes),
                    false,
                    self.readmission(probes, false),
                    now,
                )
            }
            (Cause::NodeSilent, _) => standing.turn(State::Unprobeable, now),
            (Cause::PodSilent, _) if !evidence.is_pod_silent => {
                standing.turn(State::Unprobeable, now)
            }
            // A refusal says more than silence does: the pod is there, and it is not overloaded.
            (Cause::TimedOut | Cause::Unreachable, Some(probes))
                if cause_of(probes) == Cause::Refused =>
            {
                Standing {
                    state: State::Evicted(Cause::Refused),
                    ..standing
                }
            }
            // It has closed its listener to drain, and then vanished.
            (Cause::Refused, Some(probes))
                if probes.failed_at.since(probes.refused_at) >= settings.interval * 3 / 2 =>
            {
                Standing {
                    state: State::Evicted(cause_of(probes)),
                    ..standing
                }
            }
            _ if standing.review_at == Moment::LONG_AGO || now < standing.review_at => standing,
            (_, Some(probes))
                if probes.proven && (evidence.awaits_verdict || !evidence.is_listed) =>
            {
                standing
            }
            (_, Some(probes)) if probes.proven => standing.turn(State::OnTrial, now),
            _ => standing.turn(State::Unprobeable, now),
        }
    }

    /// Rules out that the backend has simply recovered, which its next probe will show.
    fn probes_failed_since(&self, moment: Moment) -> bool {
        self.evidence
            .probes
            .is_none_or(|probes| probes.failed_at > moment)
    }

    /// Its node does not answer, and neither does it, in any way that it ever has.
    fn is_silent_with_its_node(&self) -> bool {
        let Some(since) = self.evidence.node_silent_since else {
            return false;
        };
        let probes = self.evidence.probes.filter(|probes| probes.proven);
        !self.evidence.traffic.answered_after(since, self.now)
            && probes
                .is_none_or(|probes| probes.failures > 0 && probes.last_failure != Failure::Refused)
    }

    /// `None` if passing probes are the only way back.
    fn readmission(&self, probes: &Series, is_witnessed: bool) -> Option<Duration> {
        let delay = self.settings.readmit_after;
        match (probes.proven, self.evidence.may_be_shielded) {
            (true, false) => None,
            (true, true) if is_witnessed => Some(delay * WITNESSED_FACTOR),
            _ => Some(delay),
        }
    }
}

fn cause_of(probes: &Series) -> Cause {
    match probes.last_failure {
        Failure::TimedOut => Cause::TimedOut,
        Failure::Refused => Cause::Refused,
        Failure::Unreachable => Cause::Unreachable,
    }
}
