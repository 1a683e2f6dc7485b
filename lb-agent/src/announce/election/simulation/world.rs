//! A segment in virtual time: real elections, with models of the datapath, the hellos and the switch.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use lb_common::{Announcer, Voice};

use crate::{
    announce::{
        Offer, Scope, Wanted,
        election::{Effect, Election, Frame, Host},
        wanted::Demand,
    },
    health::Moment,
    model::NodeName,
    peers::{Mac, Member, Presence},
};

/// Time advances in steps of this length, and a frame takes one to arrive.
const STEP: Duration = Duration::from_millis(5);
const HELLO_INTERVAL: Duration = Duration::from_secs(1);
const HELLO_TIMEOUT: Duration = Duration::from_secs(3);
pub const FOREIGN_MAC: Mac = Mac([2, 0xff, 0, 0, 0, 0]);

pub fn address(n: usize) -> IpAddr {
    [10, 0, (n / 250) as u8, (n % 250) as u8 + 1].into()
}

pub fn name(node: usize) -> NodeName {
    format!("node-{node}").into()
}

pub fn mac(node: usize) -> Mac {
    Mac([2, 0, 0, 0, 0, node as u8])
}

pub struct Node {
    pub is_powered: bool,
    /// Nodes reach each other only on the same side.
    pub side: u8,
    /// Its agent gets no CPU until then.
    pub stalled_until: Moment,
    /// What its agent knows of the cluster. [`World::refresh`] passes it on.
    pub wanted: Wanted,
    pub host: Host,
    /// What its datapath answers for.
    pub held: BTreeSet<IpAddr>,
    pub agent: Option<Agent>,
    heartbeat: Moment,
}

pub struct Agent {
    pub election: Election,
    sightings: Vec<(IpAddr, Mac, Voice)>,
    /// The members by their number, each with the time of its last hello.
    members: BTreeMap<usize, (Member, Moment)>,
    has_member_news: bool,
    offer: Offer,
    next_hello: Moment,
    /// How many hellos are still to follow a change at once.
    urgent_hellos: u8,
    has_news: bool,
    stop_by: Option<Moment>,
}

enum Message {
    Frame(Frame),
    Answer { address: IpAddr, to: usize },
    Hello(Offer),
}

/// What a node has sent.
#[derive(Clone, Copy, Default)]
pub struct Sent {
    pub unicast: usize,
    pub broadcast: usize,
}

pub struct World {
    pub now: Moment,
    pub nodes: Vec<Node>,
    /// The share of frames that each receiver misses.
    pub loss: f64,
    /// Addresses that a host on side 0 answers for.
    pub foreign: BTreeSet<IpAddr>,
    pub foreign_mac: Mac,
    /// Who last claimed each address to all hosts on side 0, as a router there would have it.
    pub router: BTreeMap<IpAddr, usize>,
    pub sent: Vec<Sent>,
    /// How often a datapath has begun to answer for an address.
    pub takeovers: usize,
    pub random: fastrand::Rng,
    in_flight: Vec<(usize, Message)>,
}

impl World {
    /// All nodes are on and know all addresses, but no agent has started.
    pub fn new(nodes: usize, addresses: usize, seed: u64) -> Self {
        let wanted = Wanted {
            addresses: (0..addresses)
                .map(|n| (address(n), Demand::default()))
                .collect(),
            is_complete: true,
            ..Wanted::default()
        };
        let node = |_| Node {
            is_powered: true,
            side: 0,
            stalled_until: Moment::LONG_AGO,
            wanted: wanted.clone(),
            host: Host::default(),
            held: BTreeSet::new(),
            agent: None,
            heartbeat: Moment::LONG_AGO,
        };
        Self {
            now: Moment::START,
            nodes: (0..nodes).map(node).collect(),
            loss: 0.0,
            foreign: BTreeSet::new(),
            foreign_mac: FOREIGN_MAC,
            router: BTreeMap::new(),
            sent: vec![Sent::default(); nodes],
            takeovers: 0,
            random: fastrand::Rng::with_seed(seed),
            in_flight: Vec::new(),
        }
    }

    /// The same, after all agents have started and come to rest.
    pub fn settled(nodes: usize, addresses: usize) -> Self {
        let mut world = Self::new(nodes, addresses, 1);
        (0..nodes).for_each(|node| world.start_agent(node));
        world.run(Duration::from_secs(4));
        world
    }

    /// Switches the node on if it is off.
    pub fn start_agent(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let scope = Scope {
            ranges: vec!["10.0.0.0-10.0.255.255".parse().unwrap()],
            class: None,
        };
        let held = Vec::from_iter(node.held.iter().copied());
        node.is_powered = true;
        node.agent = Some(Agent {
            election: Election::new(name(index), scope, &held, self.now),
            sightings: Vec::new(),
            members: BTreeMap::new(),
            has_member_news: false,
            offer: Offer::default(),
            next_hello: self.now,
            urgent_hellos: 0,
            has_news: true,
            stop_by: None,
        });
        self.refresh(index);
        // The others greet a node that starts.
        for agent in self.nodes.iter_mut().filter_map(|node| node.agent.as_mut()) {
            agent.next_hello = agent.next_hello.min(self.now + 10 * STEP);
        }
    }

    pub fn refresh(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if let Some(agent) = &mut node.agent {
            agent.election.on_host(node.host.clone(), self.now);
            agent.election.on_wanted(node.wanted.clone(), self.now);
            agent.has_news = true;
        }
    }

    pub fn kill_agent(&mut self, index: usize) {
        self.nodes[index].agent = None;
    }

    pub fn stop_agent(&mut self, index: usize) {
        if let Some(agent) = &mut self.nodes[index].agent {
            agent.election.on_stop(self.now);
            (agent.has_news, agent.stop_by) = (true, Some(self.now + Duration::from_secs(1)));
        }
    }

    pub fn power_off(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        (node.is_powered, node.agent) = (false, None);
        node.held.clear();
    }

    pub fn holders(&self, address: IpAddr) -> Vec<usize> {
        let holds = |index: &usize| self.nodes[*index].held.contains(&address);
        (0..self.nodes.len()).filter(holds).collect()
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.step();
        }
    }

    /// Returns how long it took. It panics after ten seconds.
    #[track_caller]
    pub fn run_until(&mut self, mut condition: impl FnMut(&Self) -> bool) -> Duration {
        let start = self.now;
        while !condition(self) {
            assert!(self.now.since(start).as_secs() < 10, "it never happened");
            self.step();
        }
        self.now.since(start)
    }

    fn step(&mut self) {
        self.now = self.now + STEP;
        for (from, message) in std::mem::take(&mut self.in_flight) {
            self.deliver(from, &message);
        }
        for index in 0..self.nodes.len() {
            if self.now >= self.nodes[index].stalled_until {
                self.exchange_hellos(index);
                self.run_agent(index);
            }
        }
    }

    fn reaches(&mut self, side: u8, to: usize) -> bool {
        let to = &self.nodes[to];
        to.is_powered && to.side == side && self.random.f64() >= self.loss
    }

    fn deliver(&mut self, from: usize, message: &Message) {
        let side = self.nodes[from].side;
        let only = match *message {
            Message::Frame(Frame::Probe { to: Some(to), .. } | Frame::Challenge { to, .. }) => {
                Some(usize::from(to.0[5]))
            }
            Message::Answer { to, .. } => Some(to),
            _ => None,
        };
        match *message {
            Message::Frame(Frame::Claim(address)) if side == 0 => {
                self.router.insert(address, from);
            }
            Message::Frame(Frame::Probe { address, to: None })
                if self.foreign.contains(&address)
                    && self.foreign_mac != mac(from)
                    && self.reaches(0, from) =>
            {
                self.hear(from, address, self.foreign_mac, Voice::Answer);
            }
            _ => {}
        }
        for to in only.map_or(0..self.nodes.len(), |to| to..to + 1) {
            if to == from || !self.reaches(side, to) {
                continue;
            }
            match message {
                &Message::Frame(Frame::Probe { address, .. }) => {
                    if self.nodes[to].held.contains(&address) {
                        (self.in_flight).push((to, Message::Answer { address, to: from }));
                    }
                }
                &Message::Frame(Frame::Claim(address) | Frame::Challenge { address, .. }) => {
                    self.hear(to, address, mac(from), Voice::Claim);
                }
                &Message::Answer { address, .. } => {
                    self.hear(to, address, mac(from), Voice::Datapath)
                }
                Message::Hello(offer) => self.on_hello(to, from, offer),
            }
        }
    }

    fn hear(&mut self, index: usize, address: IpAddr, mac: Mac, voice: Voice) {
        let node = &mut self.nodes[index];
        let silence = self.now.since(node.heartbeat).as_millis();
        if voice == Voice::Claim && silence > Announcer::HEARTBEAT_MILLIS.into() {
            node.held.remove(&address);
        }
        if let Some(agent) = &mut node.agent {
            agent.sightings.push((address, mac, voice));
        }
    }

    fn on_hello(&mut self, index: usize, from: usize, offer: &Offer) {
        let Some(agent) = &mut self.nodes[index].agent else {
            return;
        };
        let member = Member {
            name: name(from),
            mac: mac(from),
            address: [192, 168, 0, from as u8].into(),
            presence: Presence::Running,
            offer: offer.clone(),
        };
        let old = agent.members.insert(from, (member.clone(), self.now));
        agent.has_member_news |= old.is_none_or(|(old, _)| old != member);
    }

    fn exchange_hellos(&mut self, index: usize) {
        let Some(mut agent) = self.nodes[index].agent.take() else {
            return;
        };
        let is_periodic = self.now >= agent.next_hello;
        if is_periodic {
            agent.next_hello = self.now + HELLO_INTERVAL;
            for (&other, (member, heard_at)) in &mut agent.members {
                if self.now.since(*heard_at) > HELLO_TIMEOUT {
                    let is_down = self.nodes[other].agent.is_none();
                    let presence = match is_down && self.reaches(self.nodes[index].side, other) {
                        true => Presence::AgentDown,
                        false => Presence::Silent,
                    };
                    agent.has_member_news |= member.presence != presence;
                    member.presence = presence;
                }
            }
        }
        if std::mem::take(&mut agent.has_news) {
            let offer = agent.election.offer();
            if std::mem::replace(&mut agent.offer, offer) != agent.offer {
                agent.urgent_hellos = 3;
            }
        }
        if is_periodic || agent.urgent_hellos > 0 {
            agent.urgent_hellos = agent.urgent_hellos.saturating_sub(1);
            (self.in_flight).push((index, Message::Hello(agent.offer.clone())));
        }
        self.nodes[index].agent = Some(agent);
    }

    fn run_agent(&mut self, index: usize) {
        let (node, now) = (&mut self.nodes[index], self.now);
        let Some(agent) = &mut node.agent else {
            return;
        };
        let election = &mut agent.election;
        if std::mem::take(&mut agent.has_member_news) {
            let members = agent.members.values().map(|(member, _)| member.clone());
            election.on_members(&Vec::from_iter(members), now);
        }
        for (address, mac, voice) in agent.sightings.drain(..) {
            election.on_sighting(address, mac, voice, now);
        }
        while let Some(effect) = election.poll(now) {
            agent.has_news |= !matches!(effect, Effect::Send(_));
            match effect {
                Effect::Hold(address) => self.takeovers += usize::from(node.held.insert(address)),
                Effect::Listen(address) | Effect::Forget(address) => _ = node.held.remove(&address),
                Effect::Send(frame) => {
                    let sent = &mut self.sent[index];
                    match frame {
                        Frame::Claim(_) | Frame::Probe { to: None, .. } => sent.broadcast += 1,
                        _ => sent.unicast += 1,
                    }
                    self.in_flight.push((index, Message::Frame(frame)));
                }
            }
        }
        // After a stall, the audit undoes whatever the datapath has yielded by itself.
        if now.since(std::mem::replace(&mut node.heartbeat, now)) > STEP {
            let held = election.stances().filter(|(_, is_held)| *is_held);
            node.held = held.map(|(address, _)| address).collect();
        }
        if (agent.stop_by).is_some_and(|end| now >= end || !election.awaits_successors()) {
            (node.agent, node.heartbeat) = (None, Moment::LONG_AGO);
        }
    }
}
