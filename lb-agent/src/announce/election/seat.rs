//! One address as this node sees it, and when the node takes it or lets it go.
//!
//! ```text
//!            somebody speaks                 its holder declines it, or ranks worse
//!   Vacant ───────────────────> Elsewhere ──────────────────────────────────────────> Held
//!     │ ^─────────────────────────┘    ^───────────────────────────────────────────────┘ ^
//!     │      its holder is silent         a better-ranked node claims it                 │
//!     └──────────────────────────────────────────────────────────────────────────────────┘
//!                              nobody answers this node's probes
//! ```

use std::{net::IpAddr, time::Duration};

use lb_common::Voice;

use super::{
    Context, Effect, Frame, Takeover,
    roster::{Roster, Standing},
    tenure::{Reason, Tenure},
};
use crate::{announce::wanted::Demand, health::Moment, peers::Mac};

/// How many nodes watch the holder of an address.
const STANDBYS: usize = 2;
/// How many probes must go unanswered before a claim, and the pause after each: for an address whose
/// holder has just fallen silent, and for one that a foreign host might have.
const AFTER_SILENCE: (u8, Duration) = (3, Duration::from_millis(10));
const BEFORE_FIRST_CLAIM: (u8, Duration) = (6, Duration::from_millis(50));
/// The same for a holder that this node does not watch, such as a foreign host.
const UNWATCHED: (u8, Duration) = (5, Duration::from_secs(1));
/// An unfit holder answers for this long, so that its successor can take over without a gap.
const GRACE: Duration = Duration::from_secs(1);
/// After yielding, a node leaves the winner alone for this long, whatever its last offer said.
const HOLD_DOWN: Duration = Duration::from_millis(500);
/// Answers that come this close together are answers to one probe.
const TOGETHER: Duration = Duration::from_millis(100);

/// Why this node must not hold an address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// It is the address of a node, this one or another.
    NodeAddress,
    Stopping,
    Excluded,
    NoBackend,
    NoForwarding,
}

pub struct Seat {
    pub demand: Demand,
    pub obstacle: Option<Obstacle>,
    pub standing: Standing,
    pub phase: Phase,
}

pub enum Phase {
    Vacant(Vacancy),
    Elsewhere(Holder),
    Held(Tenure),
}

pub struct Vacancy {
    since: Moment,
    /// The node that held the address until it fell silent.
    lost: Option<Mac>,
    probes: Probes,
}

pub struct Holder {
    pub mac: Mac,
    /// It answers as Holdfast's programs do. So it is a node, even if its agent has never been heard.
    pub is_datapath: bool,
    /// It was first heard answering as other software does, which may also run on a node.
    is_other_software: bool,
    heard_at: Moment,
    /// Another host answered too, so the routers may be sending to that one.
    is_shared: bool,
    /// Since when this node has had a reason to take the address from it.
    wanted_since: Option<Moment>,
    left_alone_until: Moment,
    probes: Probes,
}

/// Probes to all hosts that have had no answer.
#[derive(Default)]
struct Probes {
    sent: u8,
    next: Moment,
}

impl Probes {
    /// Sends one if it is due. Returns when to come again, or `None` once all have failed.
    fn poll(
        &mut self,
        (count, pause): (u8, Duration),
        address: IpAddr,
        context: &mut Context,
    ) -> Option<Moment> {
        if context.now >= self.next {
            if self.sent >= count {
                return None;
            }
            (self.sent, self.next) = (self.sent + 1, context.now + pause);
            context.send(Frame::Probe { address, to: None });
        }
        Some(self.next)
    }
}

impl Phase {
    pub fn vacant(lost: Option<Mac>, now: Moment) -> Self {
        Self::Vacant(Vacancy {
            since: now,
            lost,
            probes: Probes::default(),
        })
    }
}

impl Holder {
    pub fn is_foreign(&self, address: IpAddr, roster: &Roster) -> bool {
        !self.is_datapath && (self.is_other_software || roster.peer(self.mac, address).is_none())
    }

    fn lacks_agent(&self, address: IpAddr, roster: &Roster) -> bool {
        (roster.peer(self.mac, address)).map_or(self.is_datapath, |peer| !peer.is_running())
    }

    fn new(mac: Mac, now: Moment) -> Self {
        Self {
            mac,
            is_datapath: false,
            is_other_software: false,
            heard_at: now,
            is_shared: false,
            wanted_since: None,
            left_alone_until: now,
            probes: Probes {
                sent: 0,
                next: now + UNWATCHED.1,
            },
        }
    }
}

/// How long a node waits for those ahead of it to act. Its turn comes even if they never do, as when
/// they have not heard of the Service.
fn turn(place: usize) -> Duration {
    let step = Duration::from_millis(if place < STANDBYS { 100 } else { 500 });
    step * place as u32
}

impl Seat {
    pub fn new(phase: Phase) -> Self {
        Self {
            demand: Demand::default(),
            obstacle: None,
            standing: Standing::default(),
            phase,
        }
    }

    pub fn tenure(&self) -> Option<&Tenure> {
        match &self.phase {
            Phase::Held(tenure) => Some(tenure),
            _ => None,
        }
    }

    pub fn tenure_mut(&mut self) -> Option<&mut Tenure> {
        match &mut self.phase {
            Phase::Held(tenure) => Some(tenure),
            _ => None,
        }
    }

    pub fn set_obstacle(&mut self, obstacle: Option<Obstacle>, now: Moment) {
        match &mut self.phase {
            Phase::Vacant(_) if self.obstacle != obstacle => self.phase = Phase::vacant(None, now),
            Phase::Held(tenure) => {
                tenure.unfit_since = obstacle.map(|_| tenure.unfit_since.unwrap_or(now));
            }
            _ => {}
        }
        self.obstacle = obstacle;
    }

    /// How many nodes would take the address before this one, not counting `holder`.
    pub fn place(&self, address: IpAddr, holder: Option<Mac>, roster: &Roster) -> usize {
        let holder = holder.and_then(|mac| roster.peer(mac, address));
        let is_counted = holder.is_some_and(|peer| {
            roster.is_better(peer, address) && peer.is_able(address, &self.demand)
        });
        self.standing.ahead.saturating_sub(is_counted.into())
    }

    /// The node whose datapath this one is to watch for the address.
    pub fn watched(&self, address: IpAddr, roster: &Roster) -> Option<Mac> {
        let Phase::Elsewhere(holder) = &self.phase else {
            return None;
        };
        (!holder.is_foreign(address, roster) && self.stands_by(address, holder.mac, roster))
            .then_some(holder.mac)
    }

    fn stands_by(&self, address: IpAddr, holder: Mac, roster: &Roster) -> bool {
        self.obstacle.is_none() && self.place(address, Some(holder), roster) < STANDBYS
    }

    /// All hosts have been asked for the address. If its holder does not answer, they are again.
    pub fn expect_answer(&mut self, now: Moment) {
        if let Phase::Elsewhere(Holder { probes, .. }) = &mut self.phase
            && probes.sent == 0
        {
            (probes.sent, probes.next) = (1, now + UNWATCHED.1);
        }
    }

    /// Another host has spoken for the address. Returns false if that changes nothing.
    pub fn on_sighting(
        &mut self,
        address: IpAddr,
        mac: Mac,
        voice: Voice,
        context: &mut Context,
    ) -> bool {
        let (is_claim, is_datapath) = (voice == Voice::Claim, voice == Voice::Datapath);
        let (now, roster) = (context.now, context.roster);
        let is_shared = match &mut self.phase {
            Phase::Held(_) => {
                self.on_rival(address, mac, voice, context);
                return true;
            }
            Phase::Elsewhere(holder) if holder.mac == mac => {
                (holder.heard_at, holder.probes.sent) = (now, 0);
                holder.is_shared &= !is_claim;
                return is_datapath && !std::mem::replace(&mut holder.is_datapath, true);
            }
            Phase::Elsewhere(holder) => {
                now < holder.heard_at + TOGETHER && holder.lacks_agent(address, roster)
            }
            Phase::Vacant(vacancy) => vacancy.lost.is_some_and(|lost| lost != mac),
        };
        self.phase = Phase::Elsewhere(Holder {
            is_datapath,
            is_other_software: voice == Voice::Answer,
            is_shared: is_shared && !is_claim,
            ..Holder::new(mac, now)
        });
        true
    }

    /// Only a fit node with a running agent claims. So a holder can yield to a claim by rank alone,
    /// even if the two nodes disagree on everything else.
    fn on_rival(&mut self, address: IpAddr, mac: Mac, voice: Voice, context: &mut Context) {
        let (now, roster) = (context.now, context.roster);
        let Phase::Held(tenure) = &mut self.phase else {
            return;
        };
        let peer = roster.peer(mac, address).filter(|_| voice != Voice::Answer);
        let is_better = peer.is_some_and(|peer| roster.is_better(peer, address));
        if voice == Voice::Claim && peer.is_some() && (is_better || self.obstacle.is_some()) {
            tracing::info!("{address} passes to {}", roster.describe(mac));
            context.effects.push_back(Effect::Listen(address));
            self.phase = Phase::Elsewhere(Holder {
                left_alone_until: now + HOLD_DOWN,
                ..Holder::new(mac, now)
            });
            return;
        }
        if tenure.note_rival(mac, now) {
            tracing::warn!("{} also answers for {address}", roster.describe(mac));
            context.record.duplicates += 1;
        }
        match peer {
            _ if self.obstacle.is_some() => {}
            Some(_) if is_better => tenure.challenge(address, mac, context),
            Some(_) => tenure.claim_again(now),
            None => tenure.defend(now),
        }
    }

    /// Does what is due, and returns when there is more to do.
    pub fn poll(&mut self, address: IpAddr, context: &mut Context) -> Option<Moment> {
        match &self.phase {
            Phase::Vacant(vacancy) => {
                let start = vacancy.since + turn(self.place(address, vacancy.lost, context.roster));
                self.poll_vacant(address, start, context)
            }
            Phase::Elsewhere(holder) => self.poll_elsewhere(address, holder.mac, context),
            Phase::Held(_) => self.poll_held(address, context),
        }
    }

    fn poll_vacant(
        &mut self,
        address: IpAddr,
        start: Moment,
        context: &mut Context,
    ) -> Option<Moment> {
        let (Phase::Vacant(vacancy), None) = (&mut self.phase, self.obstacle) else {
            return None;
        };
        if context.now < start {
            return Some(start);
        }
        let lost = vacancy.lost;
        let (rule, reason) = match lost {
            Some(_) => (AFTER_SILENCE, Reason::Silence),
            None => (BEFORE_FIRST_CLAIM, Reason::Vacant),
        };
        (vacancy.probes.poll(rule, address, context))
            .or_else(|| self.take(address, reason, lost, context))
    }

    fn poll_elsewhere(
        &mut self,
        address: IpAddr,
        mac: Mac,
        context: &mut Context,
    ) -> Option<Moment> {
        let (now, roster) = (context.now, context.roster);
        let reason = self.reason_to_take(address, roster);
        let wait = reason.map(|_| turn(self.place(address, Some(mac), roster)));
        let stands_by = self.stands_by(address, mac, roster);
        let Phase::Elsewhere(holder) = &mut self.phase else {
            return None;
        };
        holder.wanted_since = reason.map(|_| holder.wanted_since.unwrap_or(now));
        let own_turn = (holder.wanted_since.zip(wait))
            .map(|(since, wait)| (since + wait).max(holder.left_alone_until));
        if let Some(reason) = reason.filter(|_| own_turn <= Some(now)) {
            return self.take(address, reason, Some(mac), context);
        }
        let is_probed = holder.probes.sent > 0 || (stands_by && holder.is_foreign(address, roster));
        if !is_probed || self.obstacle == Some(Obstacle::NodeAddress) {
            return own_turn;
        }
        match holder.probes.poll(UNWATCHED, address, context) {
            Some(next) => Some(own_turn.map_or(next, |own_turn| own_turn.min(next))),
            None => {
                self.phase = Phase::vacant(None, now);
                Some(now)
            }
        }
    }

    /// A holder whose agent is down keeps what it can serve, because the connections that it owns
    /// can be found only through that agent.
    fn reason_to_take(&self, address: IpAddr, roster: &Roster) -> Option<Reason> {
        let (Phase::Elsewhere(holder), None) = (&self.phase, self.obstacle) else {
            return None;
        };
        if holder.is_shared && holder.lacks_agent(address, roster) {
            return Some(Reason::Duplicate);
        }
        let peer = roster.peer(holder.mac, address);
        let peer = peer.filter(|_| !holder.is_foreign(address, roster))?;
        if !peer.is_running() {
            (!self.demand.admits(&peer.member.name)).then_some(Reason::Handover)
        } else if peer.member.offer.declines(address) {
            Some(Reason::Handover)
        } else {
            (!roster.is_better(peer, address)).then_some(Reason::Rank)
        }
    }

    fn poll_held(&mut self, address: IpAddr, context: &mut Context) -> Option<Moment> {
        let Phase::Held(tenure) = &mut self.phase else {
            return None;
        };
        let end = match self.obstacle {
            // If nobody takes over, the datapath goes on answering.
            None | Some(Obstacle::Stopping) => None,
            Some(Obstacle::NodeAddress) => Some(context.now),
            Some(_) => tenure.unfit_since.map(|since| since + GRACE),
        };
        if let Some(obstacle) = self.obstacle
            && end.is_some_and(|end| context.now >= end)
        {
            tracing::warn!("giving up {address}, because {}", obstacle.explanation());
            context.effects.push_back(Effect::Listen(address));
            self.phase = Phase::vacant(None, context.now);
            return None;
        }
        tenure.poll(address, context).into_iter().chain(end).min()
    }

    fn take(
        &mut self,
        address: IpAddr,
        reason: Reason,
        from: Option<Mac>,
        context: &mut Context,
    ) -> Option<Moment> {
        self.phase = Phase::Held(Tenure::new(reason, from, context.now));
        context.record.note(Takeover {
            address,
            reason,
            from: from.map(|mac| context.roster.describe(mac)),
            at: context.now,
        });
        self.poll_held(address, context)
    }
}
