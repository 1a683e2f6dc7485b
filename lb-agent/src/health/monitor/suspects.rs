//! Backends that may be dead, and those that are no longer listed but may still have connections.
//!
//! While there are any, the monitor asks for *surveys*: walks over the open connections, with an
//! errand for each backend.

use std::{collections::BTreeMap, time::Duration};

use super::{Event, Listing, Monitor, Observer, Record};
use crate::{
    health::{
        Cause, Moment, State, Traffic,
        probe::can_probe,
        silence::{Contact, Findings, Life, SURVEYS, Silence},
    },
    model::{Backend, NodeName, Protocol},
};

/// A survey sees a connection only from its third second on, and surely after this long.
const UNSEEN_YOUTH: Duration = Duration::from_secs(4);
/// Between surveys that can wait.
const SLOW_SURVEY: Duration = Duration::from_secs(30);
/// A survey takes at most this share of a core: for a verdict, and otherwise.
const COST_FACTORS: (u32, u32) = (5, 100);
/// How old a passed or failed probe may be, beyond two surveys, and still tell of the present.
const PROBE_LAG: Duration = Duration::from_millis(500);
const PATIENT_PROBE_LAG: Duration = Duration::from_millis(1500);

/// What to do on a backend's open TCP connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Errand {
    Count,
    /// Ask the backend for a sign of life.
    Keepalive,
    /// Make the clients speak, so that they are reset.
    Wake,
    /// Count those that `Wake` would.
    CountResettable,
}

pub type Survey = BTreeMap<Backend, Errand>;

/// How many connections to a backend a survey has found, and on how many it has done its errand.
#[derive(Clone, Copy, Debug, Default)]
pub struct Found {
    pub open: usize,
    pub done: usize,
}

#[derive(Default)]
pub struct Suspects {
    /// `None` for one that is only listened to, because its node's probes have begun to fail.
    silences: BTreeMap<Backend, Option<Silence>>,
    /// When a survey is next to look at each backend that it concerns.
    due: BTreeMap<Backend, Moment>,
    next_due: Option<Moment>,
    running: Option<Survey>,
    finished_at: Moment,
    cost: Duration,
    /// When a probe that another host answered was last sent.
    pub contact_at: Moment,
}

impl Suspects {
    pub fn silence(&self, backend: &Backend) -> Option<&Silence> {
        self.silences.get(backend)?.as_ref()
    }

    pub fn watched(&self) -> impl Iterator<Item = &Backend> {
        self.silences.keys()
    }

    pub fn dead(&self) -> usize {
        self.silences
            .values()
            .flatten()
            .filter(|silence| silence.is_dead())
            .count()
    }

    pub fn next_due(&self) -> Option<Moment> {
        let due = self.next_due.filter(|_| self.running.is_none())?;
        Some(due.max(self.finished_at + self.cost * COST_FACTORS.0))
    }

    fn schedule(&mut self, backend: Backend, due: Moment) {
        self.due.insert(backend, due);
        self.next_due = Some(self.next_due.map_or(due, |next| next.min(due)));
    }
}

impl Monitor {
    /// No Service lists the backend any more. It stays for as long as it has open connections.
    pub fn unlist(&mut self, backend: &Backend, now: Moment) {
        let Some(record) = self
            .backends
            .get_mut(backend)
            .filter(|_| backend.protocol == Protocol::Tcp)
        else {
            return self.forget(backend);
        };
        let is_suspect = self.suspects.silence(backend).is_some();
        record.listing = if is_suspect {
            Listing::Lingering
        } else {
            Listing::Removed
        };
        self.outliers.forget(backend);
        self.regrade(backend);
        self.book_backend(backend, now);
        if !is_suspect {
            let wait = UNSEEN_YOUTH.max(self.suspects.cost * COST_FACTORS.1);
            self.suspects.schedule(*backend, now + wait);
        }
    }

    pub(super) fn forget_suspect(&mut self, backend: &Backend) {
        self.suspects.due.remove(backend);
        if self.suspects.silences.remove(backend).is_some() {
            self.events.push_back(Event::Cleared(*backend));
        }
    }

    /// Follows a change in what is known of a backend.
    pub(super) fn review_suspect(&mut self, backend: &Backend, traffic: &Traffic, now: Moment) {
        let Some(record) = self.backends.get(backend) else {
            return;
        };
        let is_silent = self.is_silent(backend, record);
        let old = self.suspects.silences.get(backend).copied();
        let is_doubted = !can_probe(backend)
            && self
                .node_of(record)
                .is_some_and(|node| node.probes.proven && node.probes.failures > 0);
        if !is_silent && !is_doubted {
            if old.is_some() {
                self.suspects.silences.remove(backend);
                self.events.push_back(Event::Cleared(*backend));
            }
            return;
        }
        let mut silence = is_silent.then(|| old.flatten().unwrap_or(Silence::new(now)));
        if let Some(silence) = &mut silence {
            silence.on_sign_of_life(traffic.heard_at.max(traffic.answered_at));
        }
        let is_dead = |silence: Option<Silence>| silence.map(|silence| silence.is_dead());
        let (was, is) = (is_dead(old.flatten()), is_dead(silence));
        if old.is_none() || was == Some(true) && is != was {
            self.events
                .push_back(Event::Suspect(*backend, Life::Possible));
        }
        if is == Some(false) && is != was {
            self.suspects.schedule(*backend, now);
        }
        self.suspects.silences.insert(*backend, silence);
    }

    /// A node answers again. Its backends may all live, though only one has yet shown that.
    pub(super) fn doubt_deaths_on(&mut self, name: &NodeName, now: Moment) {
        let Some(node) = self.nodes.get_mut(name).filter(|node| node.has_dead) else {
            return;
        };
        node.has_dead = false;
        for backend in node.backends.clone() {
            if let Some(Some(silence)) = self.suspects.silences.get_mut(&backend)
                && silence.is_dead()
            {
                *silence = Silence::new(now);
                self.events
                    .push_back(Event::Suspect(backend, Life::Possible));
                self.suspects.schedule(backend, now);
                self.regrade(&backend);
            }
        }
    }

    /// Whether it is evicted for not answering at all.
    fn is_silent(&self, backend: &Backend, record: &Record) -> bool {
        let is_silent = match self.state_of(backend, record) {
            State::Evicted(
                Cause::NodeSilent | Cause::PodSilent | Cause::TimedOut | Cause::Unreachable,
            ) => true,
            State::Evicted(Cause::ClientsFail) => !can_probe(backend),
            _ => false,
        };
        // A process of this node's own can only be slow, and no keep-alive reaches it.
        let is_own = self.is_local(record) && self.is_on_host_network(backend, record);
        is_silent && !is_own && record.probes.passes == 0
    }

    /// The survey to make now. Answer with [`Monitor::on_survey`].
    pub fn poll_survey(&mut self, now: Moment) -> Option<Survey> {
        self.suspects.next_due().filter(|due| *due <= now)?;
        // Those that are nearly due come along, so that one walk serves many.
        let horizon = now + self.survey_gap() / 2;
        let taken: Vec<_> = self
            .suspects
            .due
            .extract_if(.., |_, due| *due <= horizon)
            .collect();
        self.suspects.next_due = self.suspects.due.values().min().copied();
        let mut survey = Survey::new();
        for (backend, _) in taken {
            let errand = match self
                .suspects
                .silence(&backend)
                .map(|silence| (silence.life, silence.surveys))
            {
                Some((Life::Possible, surveys)) => {
                    if u32::from(surveys) <= SURVEYS {
                        self.ask_again(&backend, now);
                    }
                    Errand::Keepalive
                }
                Some((Life::Dead { may_reset: true }, _)) => Errand::Wake,
                _ => Errand::Count,
            };
            survey.insert(backend, errand);
        }
        if survey.values().any(|errand| *errand != Errand::Count)
            && now.since(self.suspects.contact_at) > self.survey_gap()
        {
            self.probe_a_living_node(now);
        }
        self.suspects.running = Some(survey).filter(|survey| !survey.is_empty());
        self.suspects.running.clone()
    }

    /// In a large cluster, the next routine probe may be minutes away.
    fn ask_again(&mut self, backend: &Backend, now: Moment) {
        let Some(record) = self.backends.get_mut(backend) else {
            return;
        };
        match record.placement.node.clone() {
            Some(node) if record.standing.state == State::Evicted(Cause::NodeSilent) => {
                self.probe_node_now(&node, now)
            }
            _ => {
                record.probes.press(now);
                self.book_backend(backend, now);
            }
        }
    }

    fn survey_gap(&self) -> Duration {
        (self.settings.dead_after / SURVEYS).max(self.suspects.cost * COST_FACTORS.0)
    }

    /// The survey could not be made, which says nothing of any backend.
    pub fn on_survey_failed(&mut self, now: Moment) {
        let due = now + self.survey_gap();
        for (backend, _) in self.suspects.running.take().unwrap_or_default() {
            self.suspects.schedule(backend, due);
        }
    }

    pub fn on_survey(
        &mut self,
        found: &BTreeMap<Backend, Found>,
        cost: Duration,
        now: Moment,
        observer: &impl Observer,
    ) {
        let Some(survey) = self.suspects.running.take() else {
            return;
        };
        let previous = std::mem::replace(&mut self.suspects.finished_at, now);
        self.suspects.cost = cost;
        for (backend, errand) in survey {
            let found = found.get(&backend).copied().unwrap_or_default();
            let Some(record) = self.backends.get_mut(&backend) else {
                continue;
            };
            if record.listing != Listing::Listed && found.open == 0 {
                self.forget(&backend);
                continue;
            }
            if record.listing == Listing::Removed {
                record.listing = Listing::Lingering;
                self.book_backend(&backend, now);
            }
            self.review(&backend, observer.traffic(&backend, now), now);
            if errand == Errand::Wake {
                self.events
                    .extend((found.done > 0).then_some(Event::Woke(backend, found.done)));
            }
            self.advance_silence(&backend, found, previous, now);
        }
    }

    fn advance_silence(&mut self, backend: &Backend, found: Found, previous: Moment, now: Moment) {
        let (gap, record) = (self.survey_gap(), &self.backends[backend]);
        let Some(mut silence) = self.suspects.silence(backend).copied() else {
            if record.listing == Listing::Lingering {
                self.suspects.schedule(*backend, now + SLOW_SURVEY);
            }
            return;
        };
        let node = self.node_of(record);
        let failed_at = match record.standing.state {
            State::Evicted(Cause::NodeSilent) => {
                node.map_or(Moment::LONG_AGO, |node| node.probes.failed_at)
            }
            _ if can_probe(backend) => record.probes.failed_at,
            _ => now,
        };
        let findings = Findings {
            was_asked: found.done > 0,
            contact: self.contact(record, 2 * gap + PROBE_LAG, now),
            is_punctual: silence.surveys == 0 || now.since(previous) <= 3 * gap,
            is_fresh: now.since(failed_at) <= 2 * gap + PATIENT_PROBE_LAG,
            is_explained: match record.standing.state {
                State::Evicted(Cause::NodeSilent) => {
                    node.is_some_and(|node| node.probes.failures == 0)
                }
                State::Evicted(Cause::TimedOut) => node.is_some() && found.done == 0,
                State::Evicted(Cause::PodSilent) => self.ports_of_pod(backend).any(|(port, _)| {
                    self.suspects
                        .silence(port)
                        .is_some_and(|silence| can_probe(port) && silence.was_heard)
                }),
                _ => false,
            },
        };
        let before = silence.life;
        silence.on_survey(&findings, self.settings.dead_after, now);
        // Its Service forbids resets, or has no other backend yet.
        let is_held_back = silence.is_dead() && found.open > 0 && found.done == 0;
        if is_held_back {
            silence.surveys = 0;
        }
        self.suspects.silences.insert(*backend, Some(silence));
        let has_none = found.open == 0 && now.since(silence.since) >= UNSEEN_YOUTH;
        let wait = if silence.life != before {
            let node = record.placement.node.as_ref();
            if let Some(node) = node.and_then(|node| self.nodes.get_mut(node)) {
                node.has_dead |= silence.is_dead();
            }
            self.events
                .push_back(Event::Suspect(*backend, silence.life));
            self.regrade(backend);
            Duration::ZERO
        } else if is_held_back {
            (SURVEYS * gap).max(self.suspects.cost * COST_FACTORS.1)
        } else if silence.is_dead() && (has_none || u32::from(silence.surveys) >= SURVEYS) {
            SLOW_SURVEY
        } else {
            gap
        };
        self.suspects.schedule(*backend, now + wait);
    }

    fn contact(&self, record: &Record, within: Duration, now: Moment) -> Contact {
        let is_other =
            |name| name != &self.own_node && Some(name) != record.placement.node.as_ref();
        if self.is_local(record) || now.since(self.suspects.contact_at) <= within {
            Contact::Yes
        } else if self
            .nodes
            .iter()
            .any(|(name, node)| node.probes.proven && is_other(name))
        {
            Contact::No
        } else {
            Contact::Unknown
        }
    }
}
