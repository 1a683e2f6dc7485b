//! Holding an address: claiming it, and defending it against rivals.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Context, Effect, Frame};
use crate::{health::Moment, peers::Mac};

/// The pauses between a claim and its repeats, any of which may be lost.
const REPEATS: [Duration; 4] = [
    Duration::from_millis(50),
    Duration::from_millis(200),
    Duration::from_millis(750),
    Duration::from_secs(2),
];
/// A router that has missed all of those hears another claim after this long, or later.
const REFRESH_AGE: Duration = Duration::from_secs(30);
/// However many frames a rival sends, it gets no more than one answer in this time.
const RESPONSE_GAP: Duration = Duration::from_millis(50);
/// How long a better-ranked rival has to claim an address, before this node tells the routers.
pub const CHALLENGE_TIME: Duration = Duration::from_millis(100);
/// DEFEND_INTERVAL of RFC 5227.
const DEFEND_INTERVAL: Duration = Duration::from_secs(10);
const RIVAL_PROBE_GAP: Duration = Duration::from_millis(500);
const RIVAL_MEMORY: Duration = Duration::from_secs(2);

/// Why this node took an address.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    /// Nobody answered for it.
    Vacant,
    /// Its holder stopped answering.
    Silence,
    /// Its holder is stopping, or cannot serve it.
    Handover,
    /// This node ranks better than its holder.
    Rank,
    /// Two nodes without a running agent answered for it.
    Duplicate,
}

pub struct Tenure {
    /// `None` if an earlier agent took it.
    pub reason: Option<Reason>,
    pub since: Moment,
    pub predecessor: Option<Mac>,
    pub rival: Option<Rival>,
    /// Since when this node has been unfit to hold it.
    pub unfit_since: Option<Moment>,
    /// When the next claim is due, and how many of the repeats have been used up.
    claim: Option<(Moment, usize)>,
    claimed_at: Moment,
    challenged_at: Moment,
    defended_at: Moment,
}

/// Another host that speaks for the address.
pub struct Rival {
    pub mac: Mac,
    heard_at: Moment,
    probed_at: Moment,
}

impl Tenure {
    /// One that an earlier agent began, and that the routers know of already.
    pub fn inherited(now: Moment) -> Self {
        Self {
            reason: None,
            since: now,
            predecessor: None,
            rival: None,
            unfit_since: None,
            claim: None,
            claimed_at: Moment::LONG_AGO,
            challenged_at: Moment::LONG_AGO,
            defended_at: Moment::LONG_AGO,
        }
    }

    pub fn new(reason: Reason, predecessor: Option<Mac>, now: Moment) -> Self {
        Self {
            reason: Some(reason),
            predecessor,
            claim: Some((now, 0)),
            ..Self::inherited(now)
        }
    }

    /// Claims again at `at`, with all repeats. A first claim that is already waiting keeps its time.
    pub fn claim_again(&mut self, at: Moment) {
        if !matches!(self.claim, Some((_, 0))) {
            self.claim = Some((at.max(self.claimed_at + RESPONSE_GAP), 0));
        }
    }

    /// Claims at `at` and repeats that once. A claim that is waiting is put off until then.
    pub fn remind(&mut self, at: Moment) {
        let used = self.claim.map_or(REPEATS.len() - 1, |(_, used)| used);
        self.claim = Some((at, used));
    }

    /// When it was last claimed, if that is so long ago that it is time for [`Self::refresh`].
    pub fn stale_since(&self, now: Moment) -> Option<Moment> {
        let is_idle = self.claim.is_none() && self.unfit_since.is_none();
        (is_idle && now >= self.claimed_at + REFRESH_AGE).then_some(self.claimed_at)
    }

    /// Claims once, with no repeat.
    pub fn refresh(&mut self, now: Moment) {
        self.claim = Some((now, REPEATS.len()));
    }

    /// Returns true if there was no rival before.
    pub fn note_rival(&mut self, mac: Mac, now: Moment) -> bool {
        let probed_at = self.rival.as_ref().map_or(now, |rival| rival.probed_at);
        let rival = Rival {
            mac,
            heard_at: now,
            probed_at,
        };
        self.rival.replace(rival).is_none()
    }

    /// Claims the address to the rival alone. If its agent runs, it claims back and wins before any
    /// router has moved. If not, its datapath yields.
    pub fn challenge(&mut self, address: IpAddr, to: Mac, context: &mut Context) {
        if context.now >= self.challenged_at + RESPONSE_GAP {
            self.challenged_at = context.now;
            context.send(Frame::Challenge { address, to });
            self.claim_again(context.now + CHALLENGE_TIME);
        }
    }

    /// A foreign host will not yield, so a contest with it is kept slow.
    pub fn defend(&mut self, now: Moment) {
        if now >= self.defended_at + DEFEND_INTERVAL {
            self.defended_at = now;
            self.claim_again(now);
        }
    }

    /// Sends what is due, and returns when there is more. An unfit holder answers, but never claims.
    pub fn poll(&mut self, address: IpAddr, context: &mut Context) -> Option<Moment> {
        let now = context.now;
        if self.unfit_since.is_some() {
            self.claim = None;
        }
        if let Some((_, used)) = self.claim.filter(|(due, _)| now >= *due) {
            // The programs may have yielded while the agent was stalled.
            context.effects.push_back(Effect::Hold(address));
            context.send(Frame::Claim(address));
            self.claimed_at = now;
            self.claim = REPEATS.get(used).map(|pause| (now + *pause, used + 1));
        }
        (self.rival).take_if(|rival| now >= rival.heard_at + RIVAL_MEMORY);
        let next_probe = self.rival.as_mut().map(|rival| {
            if now >= rival.probed_at + RIVAL_PROBE_GAP {
                rival.probed_at = now;
                context.send(Frame::Probe { address, to: None });
            }
            rival.probed_at + RIVAL_PROBE_GAP
        });
        let next_claim = self.claim.map(|(due, _)| due);
        next_claim.into_iter().chain(next_probe).min()
    }
}
