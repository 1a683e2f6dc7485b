//! From evicted to dead. Moving a session or resetting a connection cannot be undone, so it takes a
//! long silence, through which this node has asked again and again and was heard by others.

use std::time::Duration;

use super::Moment;

/// The wait for a death is divided among this many surveys.
pub const SURVEYS: u32 = 5;
/// The last one's keep-alives are still on their way, so two have gone unanswered.
const SURVEYS_NEEDED: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Life {
    Possible,
    /// UDP streams and affinities move for good.
    Dead {
        /// This node has reached another host throughout, so it is not the one that is cut off.
        may_reset: bool,
    },
}

/// Whether this node is in touch with other hosts than the silent one.
#[derive(Clone, Copy, PartialEq)]
pub enum Contact {
    Yes,
    No,
    /// It knows of none.
    Unknown,
}

/// What one survey has found of a silent backend.
pub struct Findings {
    /// Keep-alives have gone out on its connections.
    pub was_asked: bool,
    pub contact: Contact,
    /// The survey before was not long ago, as it is if the agent has stalled.
    pub is_punctual: bool,
    /// A probe of it, or of its node, has failed just now.
    pub is_fresh: bool,
    /// Its node has just answered again, or it may be overloaded: it drops handshakes on a node that
    /// answers, and has no connection on which to ask it.
    pub is_explained: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Silence {
    pub life: Life,
    pub since: Moment,
    /// The silence up to here has another explanation.
    excused_until: Moment,
    /// Since it began, or once it is dead, since then.
    pub surveys: u8,
    /// It has sent a packet since it was evicted.
    pub was_heard: bool,
    was_asked: bool,
    was_in_touch: bool,
}

impl Silence {
    pub fn new(since: Moment) -> Self {
        Self {
            life: Life::Possible,
            since,
            excused_until: since,
            surveys: 0,
            was_heard: false,
            was_asked: false,
            was_in_touch: true,
        }
    }

    pub fn is_dead(&self) -> bool {
        self.life != Life::Possible
    }

    /// Its connections are being asked, and none has answered.
    pub fn awaits_verdict(&self) -> bool {
        self.was_asked && !self.was_heard && !self.is_dead()
    }

    pub fn on_sign_of_life(&mut self, moment: Moment) {
        if moment > self.since {
            *self = Self {
                was_heard: true,
                ..Self::new(moment)
            };
        }
    }

    pub fn on_survey(&mut self, findings: &Findings, dead_after: Duration, now: Moment) {
        (self.surveys, self.was_asked) = (self.surveys.saturating_add(1), findings.was_asked);
        let is_doubtful =
            findings.contact == Contact::No || !(self.is_dead() || findings.is_punctual);
        if is_doubtful {
            (self.life, self.surveys, self.was_in_touch) = (Life::Possible, 0, true);
        }
        if self.is_dead() {
            return;
        }
        if is_doubtful || findings.is_explained {
            self.excused_until = now;
        }
        self.was_in_touch &= findings.contact != Contact::Unknown;
        if self.surveys >= SURVEYS_NEEDED
            && now.since(self.excused_until) >= dead_after
            && findings.is_fresh
        {
            let may_reset = self.was_in_touch;
            (self.life, self.surveys) = (Life::Dead { may_reset }, 0);
        }
    }
}
