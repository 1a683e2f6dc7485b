//! The I/O around the roster and the search. It has a thread of its own, so that a large sync
//! delays no answer.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{sleep, sleep_until},
};

use super::{
    Link, Mac, Member, Nodes, Presence, Report, Segment,
    message::{self, Body, Ends, Key, MAX_DATAGRAM, Message},
    peer::{Census, PROBE_GAP},
    report::Outcome,
    roster::{self, Roster},
    search::{self, Search},
    sockets::{self, Sockets},
};
use crate::{
    announce::Offer,
    datapath::DirectMaps,
    health::{Clock, Moment},
    model::NodeName,
    problem::Problem,
};

const RETRY_GAP: Duration = Duration::from_secs(1);
/// The programs' questions are left to gather for this long, so that a flood costs little.
const GATHERING_TIME: Duration = Duration::from_millis(5);
const AUDIT_GAP: Duration = Duration::from_secs(5);

pub struct Task {
    pub name: NodeName,
    pub port: u16,
    pub key: Key,
    pub dead_after: Duration,
    pub resets: bool,
    pub maps: DirectMaps,
    pub link: watch::Receiver<Option<Link>>,
    pub nodes: watch::Receiver<Nodes>,
    pub census: watch::Receiver<Census>,
    pub offer: watch::Receiver<Offer>,
    pub wanted_nodes: mpsc::UnboundedSender<NodeName>,
    pub segment: watch::Sender<Segment>,
    pub report: watch::Sender<Report>,
}

/// One stay on one link.
struct Session {
    link: Link,
    id: u64,
    sequence: u64,
    sockets: Sockets,
    roster: Roster,
    search: Search,
    probes: JoinSet<(IpAddr, bool)>,
}

impl Task {
    /// Runs for as long as the agent does.
    pub async fn run(mut self) {
        loop {
            let link = self.link.borrow_and_update().clone();
            let Some(link) = link else {
                self.segment.send_replace(Segment::default());
                if self.link.changed().await.is_err() {
                    return;
                }
                continue;
            };
            let problem = self.serve(link).await.err().map(Problem::from);
            if let Some(new) = problem
                .as_ref()
                .filter(|_| problem != self.report.borrow().problem)
            {
                tracing::error!("{new}");
            }
            let has_failed = problem.is_some();
            self.report.send_modify(|report| report.problem = problem);
            if has_failed {
                sleep(RETRY_GAP).await;
            }
        }
    }

    /// Returns when the link has changed.
    async fn serve(&mut self, link: Link) -> Result<()> {
        let clock = Clock::start();
        let mut session = self.open(link, clock.now())?;
        let mut inquiries = self.maps.inquiries()?;
        self.report.send_modify(|report| report.problem = None);
        self.nodes.mark_changed();
        self.census.mark_changed();
        self.offer.mark_changed();
        let (mut buffer, mut next_read) = ([0; MAX_DATAGRAM], Instant::now());
        let (mut next_review, mut next_audit) = (clock.now(), Instant::now());
        loop {
            let due = (session.search.next_due()).map_or(next_review, |due| due.min(next_review));
            let gathered = async {
                sleep_until(next_read.into()).await;
                inquiries.next().await
            };
            tokio::select! {
                biased;
                changed = self.link.changed() => return Ok(changed?),
                Ok(()) = self.offer.changed() => {
                    session.roster.set_offer(self.offer.borrow_and_update().clone(), clock.now());
                    next_review = clock.now();
                }
                Ok(()) = self.nodes.changed() => {
                    session.roster.set_nodes(self.nodes.borrow_and_update().clone(), clock.now());
                }
                Ok(()) = self.census.changed() => session.roster.set_census(self.census.borrow_and_update().clone()),
                Some(probe) = session.probes.join_next() => {
                    let (address, has_passed) = probe?;
                    session.roster.on_probe(address, has_passed, clock.now());
                }
                () = sleep_until(clock.instant(due).into()) => {}
                found = gathered => {
                    next_read = Instant::now() + GATHERING_TIME;
                    session.search.start(&found, |inquiry| self.is_settled(inquiry), clock.now());
                }
                received = session.sockets.receive(&mut buffer) => {
                    let (length, ends) = received.context("cannot receive from the other nodes")?;
                    if !self.on_datagram(&mut session, &buffer[..length], ends, clock.now()) {
                        // Timers fire only when the task yields, which a flood must not prevent.
                        tokio::task::coop::consume_budget().await;
                        continue;
                    }
                }
            }
            let now = clock.now();
            if now >= next_review {
                session.roster.on_time(now);
                next_review = session.roster.next_due(now);
            }
            // A message may have left a challenge pending.
            next_review = next_review.min(session.roster.next_due(now));
            session.search.on_time(&session.roster, now);
            if self.publish(&session) || Instant::now() >= next_audit {
                next_audit = Instant::now() + AUDIT_GAP;
                self.write_peers(&session.roster)?;
            }
            self.carry_out(&mut session)?;
        }
    }

    fn open(&self, link: Link, now: Moment) -> Result<Session> {
        let sockets = Sockets::open(&link, self.port).map_err(|error| {
            let finding = format!(
                "cannot open UDP port {} on {}: {error}",
                self.port, link.name
            );
            Problem::new(finding, "free it, or set another --peer-port on every node")
        })?;
        let settings = roster::Settings {
            name: self.name.clone(),
            session: getrandom::u64().context("cannot get random numbers")?,
            mac: link.mac,
            has_secret_key: self.key.is_secret,
            dead_after: self.dead_after,
        };
        let known = self.maps.peers()?.into_iter();
        let known = known.filter_map(|(mac, peer, takes_flows)| {
            let member = Member {
                name: CStr::from_bytes_until_nul(&peer.name)
                    .ok()?
                    .to_str()
                    .ok()?
                    .into(),
                mac: Mac(mac.octets),
                address: peer.address.into(),
                presence: Presence::AgentDown,
                offer: Offer::default(),
            };
            Some((member, takes_flows))
        });
        self.maps.set_segment(Some(link.ifindex))?;
        Ok(Session {
            id: settings.session,
            roster: Roster::new(settings, known.collect(), now),
            link,
            sequence: 0,
            sockets,
            search: Search::new(now),
            probes: JoinSet::new(),
        })
    }

    fn is_settled(&self, inquiry: &lb_common::Inquiry) -> bool {
        let is_in_conntrack = self.maps.leave_to_conntrack(inquiry);
        self.count(Outcome::Conntrack, is_in_conntrack.into());
        is_in_conntrack
    }

    fn count(&self, outcome: Outcome, flows: u64) {
        (self.report).send_modify(|report| *report.outcomes.entry(outcome).or_default() += flows);
    }

    /// False if it was rejected, and has left nothing to do.
    fn on_datagram(&self, session: &mut Session, bytes: &[u8], ends: Ends, now: Moment) -> bool {
        let (opened, from) = (self.key.open(bytes, ends), ends.from);
        let is_signed = opened.is_ok();
        let message = match opened.and_then(|it| session.roster.on_message(it, from, now)) {
            Ok(Some(message)) => message,
            Ok(None) => return true,
            Err(rejection) => {
                (self.report).send_modify(|report| report.note_rejection(rejection, from));
                return is_signed && rejection == message::Rejection::UnknownNode;
            }
        };
        match message.body {
            Body::Ask { batch, questions } => {
                let owned = |question| self.maps.owned_backend(&From::from(question));
                let backends = questions.iter().map(|it| owned(it).map(message::claim));
                let answer = Body::Answer {
                    session: message.session,
                    batch,
                    backends: backends.collect(),
                };
                self.send(session, Some(from), answer);
            }
            Body::Answer {
                session: asker,
                batch,
                backends,
            } if asker == session.id => {
                if let Some(peer) = session.roster.peer(&message.sender) {
                    session.search.on_answer(peer, batch, &backends);
                }
            }
            _ => {}
        }
        true
    }

    fn send(&self, session: &mut Session, to: Option<IpAddr>, body: Body) {
        session.sequence += 1;
        let message = Message {
            sender: self.name.clone(),
            session: session.id,
            sequence: session.sequence,
            body,
        };
        let from = session.link.address;
        (session.sockets).send(&self.key.seal(&message, Ends { from, to }), to);
    }

    fn carry_out(&self, session: &mut Session) -> Result<()> {
        while let Some(action) = session.roster.poll() {
            match action {
                roster::Action::Broadcast(body) => self.send(session, None, body),
                roster::Action::Send(to, body) => self.send(session, Some(to), body),
                roster::Action::Probe(address) => {
                    let probe = sockets::probe((address, self.port).into(), PROBE_GAP);
                    session.probes.spawn(async move { (address, probe.await) });
                }
                roster::Action::FetchNode(name) => _ = self.wanted_nodes.send(name),
                roster::Action::Mourn(Mac(octets)) if self.resets => {
                    let resets = self
                        .maps
                        .reset_connections_of(lb_common::Mac::new(octets))?;
                    self.count(Outcome::Reset, resets);
                }
                roster::Action::Mourn(_) => {}
            }
        }
        while let Some(action) = session.search.poll() {
            match action {
                search::Action::Send(to, body) => self.send(session, Some(to), body),
                search::Action::Found(inquiry, Mac(octets), backend) => {
                    (self.maps).hand_over(&inquiry, lb_common::Mac::new(octets), backend);
                    self.count(Outcome::Found, 1);
                }
                search::Action::Reset {
                    inquiry,
                    may_have_died,
                } => {
                    let is_reset =
                        (self.resets || !may_have_died) && self.maps.reset(&inquiry, may_have_died);
                    self.count(Outcome::Reset, is_reset.into());
                }
                search::Action::GaveUp => self.count(Outcome::Unanswered, 1),
            }
        }
        Ok(())
    }

    /// Returns whether anything has changed.
    fn publish(&self, session: &Session) -> bool {
        let members = || session.roster.peers().map(|peer| &peer.member);
        let has_news = self.segment.send_if_modified(|segment| {
            let is_new =
                segment.link.as_ref() != Some(&session.link) || !members().eq(&segment.members);
            if is_new {
                segment.link = Some(session.link.clone());
                segment.members = members().cloned().collect();
            }
            is_new
        });
        let peers = session.roster.peers();
        let obstacles = peers.map(|peer| (peer.member.name.clone(), peer.obstacle));
        let has_other_owners = self.report.send_if_modified(|report| {
            let known = report
                .obstacles
                .iter()
                .map(|(name, it)| (name.clone(), *it));
            let is_new = !obstacles.clone().eq(known);
            if is_new {
                report.obstacles = obstacles.collect();
            }
            is_new
        });
        let answered = session.roster.peers().filter(|peer| peer.has_answered());
        let answered = answered.map(|peer| &peer.member.name);
        self.report.send_if_modified(|report| {
            if !answered.clone().eq(&report.answered) {
                report.answered = answered.cloned().collect();
            }
            // Only `status` reads this, so it wakes nobody.
            false
        });
        has_news || has_other_owners
    }

    fn write_peers(&self, roster: &Roster) -> Result<()> {
        let (mut peers, mut owners) = (BTreeMap::new(), BTreeMap::new());
        for peer in roster.peers() {
            let Member { name, address, .. } = &peer.member;
            let mac = lb_common::Mac::new(peer.member.mac.0);
            let stored = lb_common::Peer {
                address: (*address).into(),
                name: std::array::from_fn(|index| *name.as_bytes().get(index).unwrap_or(&0)),
            };
            peers.insert(mac, stored);
            owners.extend(peer.obstacle.is_none().then_some((peer.id, mac)));
        }
        (self.maps.set_peers(&peers, &owners)).context("cannot write the peers' maps")
    }
}
