//! What this node has learned of one member, and what follows from that.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use lb_common::NodeId;

use super::{Member, Presence};
use crate::health::Moment;

/// After this long without a message, a member is challenged and its kernel is probed.
const SUSPICIOUS: Duration = Duration::from_millis(1500);
pub const PROBE_GAP: Duration = Duration::from_millis(500);
/// Between the probes of a running member, until one has passed.
const TRIAL_GAP: Duration = Duration::from_secs(5);
const GONE: Duration = Duration::from_secs(3);
const FORGOTTEN: Duration = Duration::from_secs(600);
const FAILURES_OF_THE_DEAD: u32 = 3;
/// Two nodes that follow the same source agree on a node's backends within this time.
const LAG: Duration = Duration::from_secs(2);

/// What the rest of the agent knows of the nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Census {
    /// A digest of each node's backends that have direct return, if it has any.
    pub backends: BTreeMap<NodeId, u64>,
    /// The nodes that health has found silent.
    pub silent: BTreeSet<NodeId>,
}

impl Census {
    pub fn digest(&self, node: NodeId) -> u64 {
        self.backends.get(&node).copied().unwrap_or(0)
    }

    /// Whether the node has backends that may be serving, whatever its agent does.
    pub fn may_serve(&self, node: NodeId) -> bool {
        self.backends.contains_key(&node) && !self.silent.contains(&node)
    }
}

/// Why new flows are not handed to a member.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// It has not said that it knows this node.
    Unwelcome,
    /// Its maps may be out of date, or gone.
    NoAgent,
    /// For some time, it has had other backends of its own than this node has for it.
    OtherBackends,
}

pub struct Peer {
    pub member: Member,
    pub id: NodeId,
    pub is_welcoming: bool,
    pub is_dead: bool,
    pub obstacle: Option<Obstacle>,
    /// `None` if only an earlier agent has met it.
    pub session: Option<Session>,
    heard_at: Moment,
    /// When the whole node was last found to be out of reach, by health too.
    unreachable_at: Moment,
    /// When a probe was last sent, and when one last passed.
    probed_at: Moment,
    passed_at: Option<Moment>,
    failures: u32,
    /// The digest that it keeps sending and that is not ours, and since when.
    disagreement: Option<(u64, Moment)>,
}

/// One run of an agent, with the sequence numbers that have been seen.
#[derive(Clone, Copy)]
pub struct Session {
    pub id: u64,
    pub newest: u64,
    /// A bit for each of the 64 numbers up to the newest.
    seen: u64,
}

impl Session {
    /// Nothing before an introduction counts.
    pub fn new(id: u64, newest: u64) -> Self {
        let seen = u64::MAX;
        Self { id, newest, seen }
    }

    /// False if the number has been seen, or is too old to tell.
    pub fn admit(&mut self, number: u64) -> bool {
        let shift = |bits: u64, by: u64| bits.unbounded_shl(by.try_into().unwrap_or(u32::MAX));
        if number > self.newest {
            (self.seen, self.newest) = (shift(self.seen, number - self.newest), number);
        }
        let bit = shift(1, self.newest - number);
        let is_new = bit & !self.seen != 0;
        self.seen |= bit;
        is_new
    }
}

impl Peer {
    pub fn new(member: Member, is_welcoming: bool, now: Moment) -> Self {
        Self {
            id: NodeId::of(&member.name),
            member,
            is_welcoming,
            is_dead: false,
            obstacle: (!is_welcoming).then_some(Obstacle::Unwelcome),
            session: None,
            heard_at: now,
            unreachable_at: Moment::LONG_AGO,
            probed_at: Moment::LONG_AGO,
            passed_at: None,
            failures: 0,
            disagreement: None,
        }
    }

    pub fn on_message(&mut self, now: Moment) {
        (self.member.presence, self.heard_at) = (Presence::Running, now);
        (self.is_dead, self.failures) = (false, 0);
    }

    /// A digest that keeps changing is that of a node which follows the source, if with a delay.
    pub fn on_digest(&mut self, digest: u64, census: &Census, now: Moment) {
        let same = self.disagreement.filter(|(old, _)| *old == digest);
        self.disagreement =
            (digest != census.digest(self.id)).then(|| same.unwrap_or((digest, now)));
    }

    /// A failure counts only if some other member shows that this node is not the one cut off.
    pub fn on_probe(&mut self, has_passed: bool, has_witness: bool, now: Moment) {
        if has_passed {
            (self.passed_at, self.is_dead, self.failures) = (Some(now), false, 0);
        } else {
            self.failures = if has_witness { self.failures + 1 } else { 0 };
        }
    }

    pub fn has_answered(&self) -> bool {
        self.passed_at.is_some()
    }

    pub fn is_heard(&self, now: Moment) -> bool {
        self.silence(now) < SUSPICIOUS
    }

    /// Whether its agent has been silent for longer than a restart takes.
    pub fn is_gone(&self, now: Moment) -> bool {
        now.since(self.heard_at) >= GONE
    }

    /// True if it is to be probed now.
    pub fn take_probe(&mut self, now: Moment) -> bool {
        let is_suspect = now.since(self.heard_at) >= SUSPICIOUS || self.session.is_none();
        let gap = now.since(self.probed_at);
        let is_due = (is_suspect && gap >= PROBE_GAP) || (!self.has_answered() && gap >= TRIAL_GAP);
        if is_due {
            self.probed_at = now;
        }
        is_due
    }

    /// Brings its presence and its obstacle up to date.
    pub fn judge(&mut self, census: &Census, now: Moment) {
        let is_gone = self.is_gone(now);
        if is_gone && self.silence(now) >= GONE {
            self.member.presence = Presence::Silent;
        } else if is_gone {
            self.member.presence = Presence::AgentDown;
        }
        let lags = (self.disagreement).is_some_and(|(_, since)| self.heard_at.since(since) >= LAG);
        // A node that is out of reach says nothing about its agent, and masquerade would not reach
        // it either. Flows that were masqueraded as a split heals would die with this node.
        let had_agent = self.obstacle != Some(Obstacle::NoAgent);
        if had_agent && !self.is_heard(now) && census.silent.contains(&self.id) {
            self.unreachable_at = now;
        }
        let lacks_agent = is_gone && now.since(self.unreachable_at) >= SUSPICIOUS;
        self.obstacle = (lacks_agent.then_some(Obstacle::NoAgent))
            .or((!self.is_welcoming).then_some(Obstacle::Unwelcome))
            .or(lags.then_some(Obstacle::OtherBackends));
    }

    /// Probes of one port may be meeting a firewall. So they must once have passed, and health must
    /// have lost the node too.
    pub fn has_died(&self, census: &Census, dead_after: Duration, now: Moment) -> bool {
        self.has_answered()
            && self.failures >= FAILURES_OF_THE_DEAD
            && self.silence(now) >= dead_after
            && !census.may_serve(self.id)
    }

    pub fn is_forgotten(&self, census: &Census, now: Moment) -> bool {
        self.silence(now) >= FORGOTTEN && !census.may_serve(self.id)
    }

    /// How long neither its agent nor its kernel has been heard.
    fn silence(&self, now: Moment) -> Duration {
        now.since(self.heard_at.max(self.passed_at.unwrap_or_default()))
    }
}
