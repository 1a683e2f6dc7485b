//! Which node holds each address. It has no I/O and no clock.
//!
//! There is no vote. Every node ranks the nodes for each address in the same way, and learns who
//! holds it from the ARP and NDP that it hears:
//!
//! - A *probe* asks who has an address, and changes no neighbour cache.
//! - An *answer* comes from the holder's datapath, whether or not its agent runs.
//! - A *claim* tells all hosts where an address is now. Only a running agent sends one.
//!
//! Inputs go in through `on_*`. Effects come out of [`Election::poll`], which is to be called until
//! it returns `None`: after each input, and again at [`Election::next_due`].

mod report;
mod roster;
mod seat;
#[cfg(test)]
mod simulation;
mod tenure;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
    ops::Bound,
    time::Duration,
};

use lb_common::Voice;

pub use self::tenure::Reason;
use self::{
    report::{Record, Takeover},
    roster::Roster,
    seat::{Obstacle, Phase, Seat},
    tenure::{CHALLENGE_TIME, Tenure},
    watch::{Step, Watch},
};
use super::{Offer, Scope, Wanted};
use crate::{
    health::Moment,
    model::NodeName,
    peers::{Mac, Member, Presence},
};

/// A starting agent only listens for this long, in which it learns of the other nodes.
const INTRODUCTION: Duration = Duration::from_millis(300);
/// How often a node that stands in for another asks whether that one is back.
const LOOKOUT_INTERVAL: Duration = Duration::from_millis(200);
/// On every this many of those occasions, it also asks about one address that it holds by right, and
/// patrols.
const PATROL_ROUNDS: usize = 5;
/// The least time between two surveys, in each of which a node probes all that it holds.
const SURVEY_GAP: Duration = Duration::from_millis(300);
/// How long a holder looks out for the node that it took an address from. After that, only the
/// slower probes for addresses that it holds by right can find that node.
const PREDECESSOR_MEMORY: Duration = Duration::from_secs(3600);
/// A running predecessor that has not been heard in this time has let the address go.
const RUNNING_PREDECESSOR_MEMORY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// Answer for the address.
    Hold(IpAddr),
    /// Only report who else speaks for it.
    Listen(IpAddr),
    Forget(IpAddr),
    Send(Frame),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frame {
    /// To one host, or to all.
    Probe {
        address: IpAddr,
        to: Option<Mac>,
    },
    Claim(IpAddr),
    /// A claim that only one host hears.
    Challenge {
        address: IpAddr,
        to: Mac,
    },
}

/// What the node's own network means for the election.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub addresses: BTreeSet<IpAddr>,
    /// In IPv4 and in IPv6.
    pub lacks_forwarding: [bool; 2],
}

pub struct Election {
    scope: Scope,
    roster: Roster,
    host: Host,
    /// As in [`Wanted`].
    node_addresses: BTreeSet<IpAddr>,
    is_excluded: bool,
    is_stopping: bool,
    seats: BTreeMap<IpAddr, Seat>,
    watches: BTreeMap<Mac, Watch>,
    /// The addresses that this node holds, by the node that it stands in for.
    lookouts: BTreeMap<Option<Mac>, Vec<IpAddr>>,
    lookout_round: usize,
    /// The address that was last asked about, among those that this node does not hold.
    patrolled: Option<IpAddr>,
    timers: Timers,
    record: Record,
    effects: VecDeque<Effect>,
}

struct Timers {
    /// Nothing is sent before this.
    start: Moment,
    review: Option<Moment>,
    lookout: Moment,
    survey: Option<Moment>,
    surveyed_at: Moment,
}

/// What a seat may use while it acts.
struct Context<'a> {
    now: Moment,
    roster: &'a Roster,
    effects: &'a mut VecDeque<Effect>,
    record: &'a mut Record,
}

impl Context<'_> {
    fn send(&mut self, frame: Frame) {
        self.effects.push_back(Effect::Send(frame));
    }
}

impl Election {
    /// `held` is what the datapath answers for already.
    pub fn new(name: NodeName, scope: Scope, held: &[IpAddr], now: Moment) -> Self {
        let inherited =
            |address: &IpAddr| (*address, Seat::new(Phase::Held(Tenure::inherited(now))));
        let start = now + INTRODUCTION;
        Self {
            seats: (held.iter().filter(|address| scope.covers(address)))
                .map(inherited)
                .collect(),
            scope,
            roster: Roster::new(name, &[]),
            host: Host::default(),
            node_addresses: BTreeSet::new(),
            is_excluded: false,
            is_stopping: false,
            watches: BTreeMap::new(),
            lookouts: BTreeMap::new(),
            lookout_round: 0,
            patrolled: None,
            timers: Timers {
                start,
                review: Some(start),
                lookout: start,
                survey: Some(start),
                surveyed_at: Moment::LONG_AGO,
            },
            record: Record::default(),
            effects: VecDeque::new(),
        }
    }

    pub fn on_wanted(&mut self, wanted: Wanted, now: Moment) {
        let is_gone = |address: &IpAddr, seat: &mut Seat| {
            !wanted.addresses.contains_key(address)
                && (wanted.is_complete || seat.tenure().is_none())
        };
        let gone = self.seats.extract_if(.., is_gone);
        (self.effects).extend(gone.map(|(address, _)| Effect::Forget(address)));
        let since = now.max(self.timers.start);
        for (address, demand) in wanted.addresses {
            let seat = self.seats.entry(address).or_insert_with(|| {
                self.effects.push_back(Effect::Listen(address));
                Seat::new(Phase::vacant(None, since))
            });
            if seat.demand != demand {
                seat.standing = self.roster.standing(address, &demand);
                seat.demand = demand;
            }
        }
        (self.node_addresses, self.is_excluded) = (wanted.node_addresses, wanted.is_excluded);
        self.find_obstacles(now);
    }

    pub fn on_host(&mut self, host: Host, now: Moment) {
        self.host = host;
        self.find_obstacles(now);
    }

    pub fn on_members(&mut self, members: &[Member], now: Moment) {
        let (mut is_new, mut is_back) = (false, false);
        for member in members.iter().filter(|it| it.presence != Presence::Silent) {
            let before = self.roster.member(member.mac).map(|known| known.presence);
            is_new |= before.is_none();
            is_back |= before == Some(Presence::Silent);
        }
        self.roster = Roster::new(self.roster.name.clone(), members);
        for (address, seat) in &mut self.seats {
            seat.standing = self.roster.standing(*address, &seat.demand);
        }
        if is_back {
            self.on_rejoined(now);
        } else if is_new {
            self.plan_survey(now);
        }
        self.find_obstacles(now);
    }

    /// This node can reach hosts that it could not before. Any of them may hold its addresses too,
    /// or believe that another does.
    pub fn on_rejoined(&mut self, now: Moment) {
        // The survey comes first, so that an address which is to be yielded is not claimed.
        let after_survey = self.plan_survey(now) + CHALLENGE_TIME;
        for tenure in self.seats.values_mut().filter_map(Seat::tenure_mut) {
            tenure.remind(after_survey);
        }
        self.timers.review = Some(now);
    }

    pub fn on_sighting(&mut self, address: IpAddr, mac: Mac, voice: Voice, now: Moment) {
        if let Some(watch) = self.watches.get_mut(&mac) {
            watch.on_answer(address, now);
        }
        let Some(seat) = self.seats.get_mut(&address) else {
            return;
        };
        let context = &mut Context {
            now,
            roster: &self.roster,
            effects: &mut self.effects,
            record: &mut self.record,
        };
        if seat.on_sighting(address, mac, voice, context) {
            self.timers.review = Some(now);
        }
        // A node that has one of our addresses may well have others.
        let is_node = voice != Voice::Answer && self.roster.peer(mac, address).is_some();
        if seat.tenure().is_some() && is_node {
            self.plan_survey(now);
        }
    }

    /// The agent is about to stop, and asks the others to take its addresses.
    pub fn on_stop(&mut self, now: Moment) {
        self.is_stopping = true;
        self.find_obstacles(now);
    }

    /// Whether this node holds an address that another could take.
    pub fn awaits_successors(&self) -> bool {
        (self.seats.iter()).any(|(address, seat)| {
            seat.tenure().is_some() && self.roster.has_successor(*address, &seat.demand)
        })
    }

    /// Every address with whether this node holds it.
    pub fn stances(&self) -> impl Iterator<Item = (IpAddr, bool)> {
        (self.seats.iter()).map(|(address, seat)| (*address, seat.tenure().is_some()))
    }

    pub fn offer(&self) -> Offer {
        let declined = |is_held: bool| {
            let seats = self.seats.iter().filter(move |(_, seat)| {
                // The others can tell from the slices where there is no endpoint.
                let is_news = is_held || seat.demand.admits(&self.roster.name);
                let is_unfit = matches!(
                    seat.obstacle,
                    Some(Obstacle::NoBackend | Obstacle::NoForwarding)
                );
                is_unfit && is_news && seat.tenure().is_some() == is_held
            });
            seats.map(|(address, _)| *address)
        };
        Offer::new(
            &self.scope.ranges,
            self.is_excluded || self.is_stopping,
            (self.host.addresses.iter().copied()).filter(|address| self.scope.covers(address)),
            declined(true).chain(declined(false)),
        )
    }

    pub fn poll(&mut self, now: Moment) -> Option<Effect> {
        if self.effects.is_empty() && now >= self.next_due() {
            self.poll_watches(now);
            if self.timers.survey.take_if(|due| now >= *due).is_some() {
                self.survey(now);
            }
            while self.timers.review.is_some_and(|due| now >= due) {
                self.review(now);
                self.poll_watches(now);
            }
            if now >= self.timers.lookout {
                self.look_out(now);
            }
        }
        self.effects.pop_front()
    }

    pub fn next_due(&self) -> Moment {
        let timers = &self.timers;
        (self.watches.values().map(Watch::due))
            .chain(timers.review.into_iter().chain(timers.survey))
            .fold(timers.lookout, Moment::min)
            .max(timers.start)
    }

    fn find_obstacles(&mut self, now: Moment) {
        for (address, seat) in &mut self.seats {
            let is_of_node = self.host.addresses.contains(address)
                || self.node_addresses.contains(address)
                || self.roster.is_taken(*address);
            let has_backend = seat.demand.admits(&self.roster.name) && !seat.demand.is_evicted;
            let lacks_forwarding = self.host.lacks_forwarding[usize::from(address.is_ipv6())];
            let obstacles = [
                (is_of_node, Obstacle::NodeAddress),
                (self.is_stopping, Obstacle::Stopping),
                (self.is_excluded, Obstacle::Excluded),
                (!has_backend, Obstacle::NoBackend),
                (lacks_forwarding, Obstacle::NoForwarding),
            ];
            let first = obstacles.into_iter().find(|(applies, _)| *applies);
            seat.set_obstacle(first.map(|(_, obstacle)| obstacle), now);
        }
        self.timers.review = Some(now);
    }

    /// Lets every seat act, and works out whom to watch and whom to look out for.
    fn review(&mut self, now: Moment) {
        let context = &mut Context {
            now,
            roster: &self.roster,
            effects: &mut self.effects,
            record: &mut self.record,
        };
        let mut watched = BTreeMap::<Mac, Vec<IpAddr>>::new();
        self.lookouts.clear();
        self.timers.review = None;
        for (&address, seat) in &mut self.seats {
            let due = seat.poll(address, context);
            self.timers.review = self.timers.review.into_iter().chain(due).min();
            if let Some(holder) = seat.watched(address, &self.roster) {
                watched.entry(holder).or_default().push(address);
            } else if let Some(tenure) = seat.tenure() {
                let predecessor = tenure.predecessor.filter(|mac| {
                    let memory = match self.roster.peer(*mac, address) {
                        Some(peer) if peer.is_running() => RUNNING_PREDECESSOR_MEMORY,
                        _ => PREDECESSOR_MEMORY,
                    };
                    now < tenure.since + memory
                });
                let absentee = predecessor.or(seat.standing.favourite);
                self.lookouts.entry(absentee).or_default().push(address);
            }
        }
        self.watches.retain(|mac, _| watched.contains_key(mac));
        for (mac, addresses) in watched {
            let watch = self.watches.entry(mac).or_default();
            watch.set_addresses(addresses);
        }
    }

    fn poll_watches(&mut self, now: Moment) {
        self.watches.retain(|&mac, watch| match watch.poll(now) {
            None => true,
            Some(Step::Probe(address)) => {
                let to = Some(mac);
                (self.effects).push_back(Effect::Send(Frame::Probe { address, to }));
                true
            }
            // Each address is probed for before it is claimed, so one that has only moved stays.
            Some(Step::Silent) => {
                for seat in self.seats.values_mut() {
                    if matches!(&seat.phase, Phase::Elsewhere(holder) if holder.mac == mac) {
                        seat.phase = Phase::vacant(Some(mac), now);
                    }
                }
                self.timers.review = Some(now);
                false
            }
        });
    }

    /// Returns when the survey will be.
    fn plan_survey(&mut self, now: Moment) -> Moment {
        let earliest = now.max(self.timers.surveyed_at + SURVEY_GAP);
        *self.timers.survey.get_or_insert(earliest)
    }

    fn survey(&mut self, now: Moment) {
        self.timers.surveyed_at = now;
        let held = (self.seats.iter()).filter(|(_, seat)| seat.tenure().is_some());
        let probe = |(&address, _)| Effect::Send(Frame::Probe { address, to: None });
        self.effects.extend(held.map(probe));
    }

    /// Sends one probe for each node that this one stands in for.
    fn look_out(&mut self, now: Moment) {
        self.timers.lookout = now + LOOKOUT_INTERVAL;
        self.lookout_round += 1;
        let round = self.lookout_round;
        let is_patrol = round.is_multiple_of(PATROL_ROUNDS);
        for (absentee, addresses) in &self.lookouts {
            let turn = match absentee {
                Some(_) => round,
                None if is_patrol => round / PATROL_ROUNDS,
                None => continue,
            };
            let address = addresses[turn % addresses.len()];
            (self.effects).push_back(Effect::Send(Frame::Probe { address, to: None }));
        }
        if is_patrol {
            self.patrol(now);
        }
    }

    /// Asks about one address that this node does not hold, and claims one again that it does.
    fn patrol(&mut self, now: Moment) {
        let is_patrolled = |(_, seat): &(_, &Seat)| {
            seat.tenure().is_none() && seat.obstacle != Some(Obstacle::NodeAddress)
        };
        let after = self.patrolled.map_or(Bound::Unbounded, Bound::Excluded);
        let mut onward = (self.seats.range((after, Bound::Unbounded))).chain(&self.seats);
        self.patrolled = onward.find(is_patrolled).map(|(address, _)| *address);
        if let Some(address) = self.patrolled
            && let Some(seat) = self.seats.get_mut(&address)
        {
            (self.effects).push_back(Effect::Send(Frame::Probe { address, to: None }));
            seat.expect_answer(now);
        }
        let tenures = self.seats.values_mut().filter_map(Seat::tenure_mut);
        let stale = tenures.filter_map(|tenure| Some((tenure.stale_since(now)?, tenure)));
        if let Some((_, tenure)) = stale.min_by_key(|(since, _)| *since) {
            tenure.refresh(now);
        }
        self.timers.review = Some(now);
    }
}
