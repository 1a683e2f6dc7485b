//! Who is on the segment, and whether each is alive. It has no I/O and no clock.
//!
//! A hello of an unknown session proves nothing, since it may be an old one replayed. It is answered
//! with a challenge, and only the introduction that repeats the challenge's nonce makes a member.

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
    time::Duration,
};

use super::{
    Mac, Member, Presence,
    message::{Body, Message, Rejection},
};
use crate::{announce::Offer, health::Moment, model::NodeName};

const HELLO_GAP: Duration = Duration::from_secs(1);
/// News is told this often, in case one hello is lost.
const NEWS_REPEATS: u32 = 3;
const NEWS_GAP: Duration = Duration::from_millis(20);
/// After this long without a message, a member is challenged and its kernel is probed.
const SUSPICIOUS: Duration = Duration::from_millis(1500);
pub const PROBE_GAP: Duration = Duration::from_millis(500);
const GONE: Duration = Duration::from_secs(3);
const FORGOTTEN: Duration = Duration::from_secs(600);
const FAILURES_OF_THE_DEAD: u32 = 3;
/// One address gets a challenge, and an introduction, at most this often.
const REPLY_GAP: Duration = Duration::from_millis(50);
const NONCE_LIFE: Duration = Duration::from_secs(5);
/// Names that nobody vouches for cause at most this many requests to the apiserver in that time.
const MAX_UNKNOWN_NAMES: usize = 256;
const REFETCH_GAP: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum Action {
    Broadcast(Body),
    Send(IpAddr, Body),
    /// Answer with [`Roster::on_probe`].
    Probe(IpAddr),
    FetchNode(NodeName),
    /// Nothing has been heard of this member for `--dead-after`.
    Mourn(Mac),
}

pub struct Settings {
    pub name: NodeName,
    pub session: u64,
    pub mac: Mac,
    pub has_secret_key: bool,
    pub dead_after: Duration,
}

pub struct Roster {
    settings: Settings,
    offer: Offer,
    /// The Nodes' addresses, which stand in for a key.
    nodes: BTreeMap<NodeName, Box<[IpAddr]>>,
    fetched: BTreeMap<NodeName, Moment>,
    peers: BTreeMap<NodeName, Peer>,
    exchanges: BTreeMap<IpAddr, Exchange>,
    next_hello: Moment,
    repeats: u32,
    actions: VecDeque<Action>,
}

pub struct Peer {
    pub member: Member,
    /// It has said that it knows this node.
    pub takes_flows: bool,
    pub is_dead: bool,
    /// Its session and its last sequence number. `None` if an earlier agent knew it.
    session: Option<(u64, u64)>,
    heard_at: Moment,
    /// When a probe was last sent, and when one last passed.
    probed_at: Moment,
    passed_at: Option<Moment>,
    failures: u32,
}

/// What has lately been sent to an address.
#[derive(Default)]
struct Exchange {
    nonce: Option<u64>,
    challenged_at: Moment,
    introduced_at: Moment,
}

impl Roster {
    /// `known` are the members of an earlier agent, each with whether it took this node's flows.
    pub fn new(settings: Settings, known: Vec<(Member, bool)>, now: Moment) -> Self {
        let adopt = |(member, takes_flows): (Member, bool)| {
            let name = member.name.clone();
            let peer = Peer::new(member, now);
            (
                name,
                Peer {
                    takes_flows,
                    ..peer
                },
            )
        };
        Self {
            settings,
            offer: Offer::default(),
            nodes: BTreeMap::new(),
            fetched: BTreeMap::new(),
            peers: known.into_iter().map(adopt).collect(),
            exchanges: BTreeMap::new(),
            next_hello: now,
            repeats: NEWS_REPEATS,
            actions: VecDeque::new(),
        }
    }

    /// Sorted by name.
    pub fn peers(&self) -> impl Iterator<Item = &Peer> + Clone {
        self.peers.values()
    }

    pub fn peer(&self, name: &str) -> Option<&Peer> {
        self.peers.get(name)
    }

    pub fn set_offer(&mut self, offer: Offer, now: Moment) {
        if std::mem::replace(&mut self.offer, offer) != self.offer {
            (self.next_hello, self.repeats) = (now, NEWS_REPEATS);
        }
    }

    pub fn set_nodes(&mut self, nodes: BTreeMap<NodeName, Box<[IpAddr]>>, now: Moment) {
        let is_awaited = |name: &NodeName| self.nodes.get(name) != nodes.get(name);
        let awaited = self.fetched.keys().filter(|name| is_awaited(name));
        let addresses = Vec::from_iter(
            awaited
                .filter_map(|name| nodes.get(name))
                .flatten()
                .copied(),
        );
        self.nodes = nodes;
        // Its next hello may be a second away.
        for address in addresses {
            if self.exchanges.contains_key(&address) {
                self.challenge(address, now);
            }
        }
    }

    /// Returns the message if it is a member's question or answer.
    pub fn on_message(
        &mut self,
        message: Message,
        from: IpAddr,
        now: Moment,
    ) -> Result<Option<Message>, Rejection> {
        let name = &message.sender;
        if *name == self.settings.name {
            return Ok(None);
        }
        self.admit(name, from, now)?;
        let last = (self
            .peers
            .get(name)
            .filter(|peer| peer.member.address == from))
        .and_then(|peer| peer.session)
        .and_then(|(session, last)| (session == message.session).then_some(last));
        if last.is_some_and(|last| message.sequence <= last) {
            return Err(Rejection::Replayed);
        }
        if let Body::Challenge { nonce } = message.body {
            self.introduce(from, nonce, last.map(|_| message.session), now);
        }
        if last.is_none() && !self.enrol(&message, from, now) {
            self.challenge(from, now);
            return Ok(None);
        }
        let Some(peer) = self.peers.get_mut(name) else {
            return Ok(None);
        };
        (peer.session, peer.heard_at) = (Some((message.session, message.sequence)), now);
        (peer.member.presence, peer.is_dead, peer.failures) = (Presence::Running, false, 0);
        match message.body {
            Body::Hello(offer) => {
                peer.member.offer = offer;
                if !peer.takes_flows {
                    self.challenge(from, now);
                }
            }
            Body::Introduction { offer, .. } => peer.member.offer = offer,
            Body::Welcome { session } => peer.takes_flows |= session == self.settings.session,
            Body::Challenge { .. } => {}
            Body::Ask { .. } | Body::Answer { .. } => return Ok(Some(message)),
        }
        Ok(None)
    }

    fn admit(&mut self, name: &NodeName, from: IpAddr, now: Moment) -> Result<(), Rejection> {
        let is_its_own = || self.nodes.get(name).is_some_and(|own| own.contains(&from));
        if self.settings.has_secret_key || is_its_own() {
            return Ok(());
        }
        if self.fetched.len() < MAX_UNKNOWN_NAMES && !self.fetched.contains_key(name) {
            self.fetched.insert(name.clone(), now);
            self.exchanges.entry(from).or_default().introduced_at = now - REPLY_GAP;
            self.actions.push_back(Action::FetchNode(name.clone()));
        }
        Err(Rejection::UnknownNode)
    }

    /// True if the message is the introduction that was asked for, which makes its sender a member.
    fn enrol(&mut self, message: &Message, address: IpAddr, now: Moment) -> bool {
        let Body::Introduction { nonce, mac, .. } = message.body else {
            return false;
        };
        let asked = self.exchanges.get_mut(&address);
        if asked
            .and_then(|asked| asked.nonce.take_if(|it| *it == nonce))
            .is_none()
        {
            return false;
        }
        let member = Member {
            name: message.sender.clone(),
            mac,
            address,
            presence: Presence::Running,
            offer: Offer::default(),
        };
        // A machine may come back under another name.
        (self.peers).retain(|name, peer| {
            *name == member.name || (peer.member.mac != mac && peer.member.address != address)
        });
        let mut peer = Peer::new(member, now);
        // After a restart of its agent, its programs still know this node. After a reboot they
        // masquerade what they are handed, for the moment until it has met this node again.
        let old = self.peers.get(&message.sender);
        peer.takes_flows = old.is_some_and(|old| old.takes_flows && old.member.mac == mac);
        self.peers.insert(message.sender.clone(), peer);
        let session = message.session;
        (self.actions).extend([
            Action::Send(address, Body::Welcome { session }),
            Action::Probe(address),
        ]);
        true
    }

    fn challenge(&mut self, to: IpAddr, now: Moment) {
        let exchange = self.exchanges.entry(to).or_default();
        if now.since(exchange.challenged_at) >= REPLY_GAP {
            exchange.challenged_at = now;
            let random = || getrandom::u64().expect("the kernel gives random numbers");
            let nonce = *exchange.nonce.get_or_insert_with(random);
            (self.actions).push_back(Action::Send(to, Body::Challenge { nonce }));
        }
    }

    /// `session` is the challenger's, if it is a member.
    fn introduce(&mut self, to: IpAddr, nonce: u64, session: Option<u64>, now: Moment) {
        let exchange = self.exchanges.entry(to).or_default();
        if now.since(exchange.introduced_at) < REPLY_GAP {
            return;
        }
        exchange.introduced_at = now;
        let (mac, offer) = (self.settings.mac, self.offer.clone());
        let bodies = [Body::Introduction { nonce, mac, offer }].into_iter();
        let bodies = bodies.chain(session.map(|session| Body::Welcome { session }));
        self.actions
            .extend(bodies.map(|body| Action::Send(to, body)));
    }

    /// Tells whether the kernel at this address has answered.
    pub fn on_probe(&mut self, address: IpAddr, has_passed: bool, now: Moment) {
        // While no other member is heard, this node may be the one that is cut off.
        let mut others = (self.peers.values())
            .filter(|peer| peer.member.address != address && !peer.is_dead)
            .peekable();
        let has_witness =
            others.peek().is_none() || others.any(|peer| peer.silence(now) < SUSPICIOUS);
        let mut peers = self.peers.values_mut();
        let Some(peer) = peers.find(|peer| peer.member.address == address) else {
            return;
        };
        if has_passed {
            (peer.passed_at, peer.is_dead, peer.failures) = (Some(now), false, 0);
        } else {
            peer.failures = if has_witness { peer.failures + 1 } else { 0 };
        }
    }

    /// Call it at [`Self::next_due`].
    pub fn on_time(&mut self, now: Moment) {
        if now >= self.next_hello {
            self.repeats = self.repeats.saturating_sub(1);
            self.next_hello = now
                + if self.repeats > 0 {
                    NEWS_GAP
                } else {
                    HELLO_GAP
                };
            (self.actions).push_back(Action::Broadcast(Body::Hello(self.offer.clone())));
        }
        self.peers.retain(|_, peer| peer.silence(now) < FORGOTTEN);
        self.fetched.retain(|_, at| now.since(*at) < REFETCH_GAP);
        (self.exchanges)
            .retain(|_, it| now.since(it.challenged_at.max(it.introduced_at)) < NONCE_LIFE);
        let mut quiet = Vec::new();
        for peer in self.peers.values_mut() {
            let is_suspect = now.since(peer.heard_at) >= SUSPICIOUS || peer.session.is_none();
            if is_suspect && now.since(peer.probed_at) >= PROBE_GAP {
                peer.probed_at = now;
                quiet.push(peer.member.address);
            }
            if now.since(peer.heard_at) >= GONE {
                let is_silent = peer.silence(now) >= GONE;
                peer.member.presence = if is_silent {
                    Presence::Silent
                } else {
                    Presence::AgentDown
                };
            }
            // Probes that have never passed may be meeting a firewall.
            if !peer.is_dead
                && peer.passed_at.is_some()
                && peer.failures >= FAILURES_OF_THE_DEAD
                && peer.silence(now) >= self.settings.dead_after
            {
                peer.is_dead = true;
                self.actions.push_back(Action::Mourn(peer.member.mac));
            }
        }
        for address in quiet {
            self.challenge(address, now);
            self.actions.push_back(Action::Probe(address));
        }
    }

    pub fn next_due(&self, now: Moment) -> Moment {
        self.next_hello.min(now + PROBE_GAP / 2)
    }

    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }
}

impl Peer {
    fn new(member: Member, now: Moment) -> Self {
        Self {
            member,
            takes_flows: false,
            is_dead: false,
            session: None,
            heard_at: now,
            probed_at: Moment::LONG_AGO,
            passed_at: None,
            failures: 0,
        }
    }

    /// How long neither its agent nor its kernel has been heard.
    fn silence(&self, now: Moment) -> Duration {
        now.since(self.heard_at.max(self.passed_at.unwrap_or_default()))
    }
}
