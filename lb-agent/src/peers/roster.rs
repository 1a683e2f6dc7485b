//! Who is on the segment, and whether each is alive. It has no I/O and no clock.
//!
//! A hello of an unknown session proves nothing, since it may be an old one replayed. It is answered
//! with a challenge, and only the introduction that repeats the challenge's nonce makes a member.

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
    time::Duration,
};

use lb_common::NodeId;

use super::{
    Mac, Member, Presence,
    message::{Body, Message, Rejection},
    peer::{Census, PROBE_GAP, Peer, Session},
};
use crate::{announce::Offer, health::Moment, model::NodeName};

const HELLO_GAP: Duration = Duration::from_secs(1);
/// News is told this often, in case one hello is lost.
const NEWS_REPEATS: u32 = 3;
const NEWS_GAP: Duration = Duration::from_millis(20);
/// One address gets a challenge, and each of so many sessions there an introduction, this often.
const REPLY_GAP: Duration = Duration::from_millis(50);
const MAX_SESSIONS: usize = 16;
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
    /// The names that have been asked for, each with when and for which address.
    fetched: BTreeMap<NodeName, (Moment, IpAddr)>,
    census: Census,
    peers: BTreeMap<NodeName, Peer>,
    exchanges: BTreeMap<IpAddr, Exchange>,
    next_hello: Moment,
    repeats: u32,
    actions: VecDeque<Action>,
}

/// What has lately been sent to an address.
#[derive(Default)]
struct Exchange {
    nonce: Option<u64>,
    challenged_at: Moment,
    /// Another challenge waits for the gap to pass.
    is_pending: bool,
    /// A replayed challenge must not use up the answer to a new one, so each session has its own.
    introduced: BTreeMap<u64, Moment>,
}

impl Roster {
    /// `known` are the members of an earlier agent, each with whether it took this node's flows.
    pub fn new(settings: Settings, known: Vec<(Member, bool)>, now: Moment) -> Self {
        let adopt = |(member, is_welcoming): (Member, bool)| {
            (member.name.clone(), Peer::new(member, is_welcoming, now))
        };
        Self {
            settings,
            offer: Offer::default(),
            nodes: BTreeMap::new(),
            fetched: BTreeMap::new(),
            census: Census::default(),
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

    /// Whether a node that is no member has backends, and so may own flows and cannot be asked.
    pub fn has_strangers(&self) -> bool {
        let is_known = |id| id == NodeId::THIS_NODE || self.peers().any(|peer| peer.id == id);
        let mut nodes = self.census.backends.keys();
        nodes.any(|&id| self.census.may_serve(id) && !is_known(id))
    }

    pub fn set_census(&mut self, census: Census) {
        self.census = census;
    }

    pub fn set_offer(&mut self, offer: Offer, now: Moment) {
        if std::mem::replace(&mut self.offer, offer) != self.offer {
            (self.next_hello, self.repeats) = (now, NEWS_REPEATS);
        }
    }

    pub fn set_nodes(&mut self, nodes: BTreeMap<NodeName, Box<[IpAddr]>>, now: Moment) {
        let has_come = |name: &NodeName, address: &IpAddr| {
            let is_in =
                |nodes: &super::Nodes| nodes.get(name).is_some_and(|it| it.contains(address));
            is_in(&nodes) && !is_in(&self.nodes)
        };
        let awaited = (self.fetched.iter()).filter(|(name, (_, address))| has_come(name, address));
        // Its next hello may be a second away.
        for address in Vec::from_iter(awaited.map(|(_, (_, address))| *address)) {
            self.challenge(address, now);
        }
        self.nodes = nodes;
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
        let session = (self.peers.get_mut(name))
            .filter(|peer| peer.member.address == from)
            .and_then(|peer| peer.session.as_mut())
            .filter(|session| session.id == message.session);
        let is_member = session.is_some();
        let is_newest = session
            .as_ref()
            .is_none_or(|it| message.sequence > it.newest);
        if session.is_some_and(|session| !session.admit(message.sequence)) {
            return Err(Rejection::Replayed);
        }
        if let Body::Challenge { nonce } = message.body {
            self.introduce(from, nonce, message.session, is_member, now);
        }
        if !is_member && !self.enrol(&message, from, now) {
            self.challenge(from, now);
            return Ok(None);
        }
        let Some(peer) = self.peers.get_mut(name) else {
            return Ok(None);
        };
        // One that was overtaken may have been held back until now.
        if is_newest {
            peer.on_message(now);
        }
        let is_hello = matches!(message.body, Body::Hello { .. });
        match message.body {
            Body::Ask { .. } | Body::Answer { .. } => return Ok(Some(message)),
            Body::Welcome { session } => peer.is_welcoming |= session == self.settings.session,
            Body::Hello { offer, backends } if is_newest => {
                peer.member.offer = offer;
                peer.on_digest(backends, &self.census, now);
            }
            Body::Introduction { offer, .. } if is_newest => peer.member.offer = offer,
            _ => {}
        }
        peer.judge(&self.census, now);
        if is_hello && !peer.is_welcoming {
            self.challenge(from, now);
        }
        Ok(None)
    }

    fn admit(&mut self, name: &NodeName, from: IpAddr, now: Moment) -> Result<(), Rejection> {
        let is_its_own = || self.nodes.get(name).is_some_and(|own| own.contains(&from));
        if self.settings.has_secret_key || is_its_own() {
            return Ok(());
        }
        if self.fetched.len() < MAX_UNKNOWN_NAMES
            && !self.fetched.contains_key(name)
            && self.fetched.values().all(|(_, address)| *address != from)
        {
            self.fetched.insert(name.clone(), (now, from));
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
        // After a restart of its agent, its programs still know this node. After a reboot they
        // would take it for a client, and pass its flows on to a third.
        let is_welcoming = (self.peers.get(&message.sender))
            .is_some_and(|old| old.is_welcoming && old.member.mac == mac && !old.is_gone(now));
        let mut peer = Peer::new(member, is_welcoming, now);
        peer.session = Some(Session::new(message.session, message.sequence));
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
        exchange.is_pending = now.since(exchange.challenged_at) < REPLY_GAP;
        if !exchange.is_pending {
            exchange.challenged_at = now;
            let random = || getrandom::u64().expect("the kernel gives random numbers");
            let nonce = *exchange.nonce.get_or_insert_with(random);
            (self.actions).push_back(Action::Send(to, Body::Challenge { nonce }));
        }
    }

    /// `session` is the challenger's.
    fn introduce(&mut self, to: IpAddr, nonce: u64, session: u64, is_member: bool, now: Moment) {
        let introduced = &mut self.exchanges.entry(to).or_default().introduced;
        introduced.retain(|_, at| now.since(*at) < REPLY_GAP);
        if introduced.len() >= MAX_SESSIONS || introduced.contains_key(&session) {
            return;
        }
        introduced.insert(session, now);
        let (mac, offer) = (self.settings.mac, self.offer.clone());
        let bodies = [Body::Introduction { nonce, mac, offer }].into_iter();
        let bodies = bodies.chain(is_member.then_some(Body::Welcome { session }));
        self.actions
            .extend(bodies.map(|body| Action::Send(to, body)));
    }

    /// Tells whether the kernel at this address has answered.
    pub fn on_probe(&mut self, address: IpAddr, has_passed: bool, now: Moment) {
        let mut others = (self.peers.values())
            .filter(|peer| peer.member.address != address && !peer.is_dead)
            .peekable();
        let has_witness = others.peek().is_none() || others.any(|peer| peer.is_heard(now));
        let mut peers = self.peers.values_mut();
        if let Some(peer) = peers.find(|peer| peer.member.address == address) {
            peer.on_probe(has_passed, has_witness, now);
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
            self.actions.push_back(Action::Broadcast(Body::Hello {
                offer: self.offer.clone(),
                backends: self.census.digest(NodeId::THIS_NODE),
            }));
        }
        (self.peers).retain(|_, peer| !peer.is_forgotten(&self.census, now));
        self.fetched
            .retain(|_, (at, _)| now.since(*at) < REFETCH_GAP);
        (self.exchanges).retain(|_, it| now.since(it.challenged_at) < NONCE_LIFE);
        let mut quiet = Vec::new();
        for peer in self.peers.values_mut() {
            quiet.extend(peer.take_probe(now).then_some(peer.member.address));
            peer.judge(&self.census, now);
            if !peer.is_dead && peer.has_died(&self.census, self.settings.dead_after, now) {
                peer.is_dead = true;
                self.actions.push_back(Action::Mourn(peer.member.mac));
            }
        }
        for address in quiet {
            self.challenge(address, now);
            self.actions.push_back(Action::Probe(address));
        }
        for (address, _) in Vec::from_iter(self.pending_challenges()) {
            self.challenge(address, now);
        }
    }

    /// Each with when it is due.
    fn pending_challenges(&self) -> impl Iterator<Item = (IpAddr, Moment)> {
        let pending = self.exchanges.iter().filter(|(_, it)| it.is_pending);
        pending.map(|(address, it)| (*address, it.challenged_at + REPLY_GAP))
    }

    pub fn next_due(&self, now: Moment) -> Moment {
        let challenges = self.pending_challenges().map(|(_, due)| due);
        challenges.fold(self.next_hello.min(now + PROBE_GAP / 2), Moment::min)
    }

    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }
}
