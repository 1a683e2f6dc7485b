//! Decides what to ask of which apiserver, and when. It has no I/O and no clock.
//!
//! Call [`Follower::poll`] until it returns `None`, after each input and again at
//! [`Follower::next_due`].

mod failures;
mod messages;
mod servers;
mod tasks;
#[cfg(test)]
mod tests;
mod watch;

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use fastrand::Rng;
use hyper::Uri;

use self::{
    messages::Task,
    servers::Servers,
    tasks::{Tasks, backoff},
    watch::Watch,
};
pub use self::{
    messages::{Failure, Output, Reply, Request, Ticket, Topic},
    servers::Server,
};
use crate::{
    health::Moment,
    model::{Change, Listing, NodeName},
};

const TOPICS: [Topic; 3] = [Topic::Services, Topic::Slices, Topic::OwnNode];
/// A watch on a quiet cluster and a watch on a dead apiserver look alike, so we ask this often.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(4);
/// kube-rs allows up to 294 s.
const WATCH_SECONDS: std::ops::Range<u64> = 240..295;
/// How late the server may be in ending a watch.
const WATCH_GRACE: Duration = Duration::from_secs(10);
/// A watch that lasted this long was no part of the trouble that ended it.
const STABLE_WATCH: Duration = Duration::from_secs(10);
/// Spreads the fetching of Nodes, since every agent may want the same ones at once.
const NODE_FETCH_GAP: Duration = Duration::from_millis(20);
const NODE_COUNT_INTERVAL: Duration = Duration::from_secs(1800);
/// How often an agent that uses a learned address tries one that it was given.
const RETURN_SECONDS: std::ops::Range<u64> = 20..40;
/// An apiserver that ran on through a restore lists from a cache that is ahead of etcd, until it is
/// restarted. We list this often meanwhile.
const RELIST_GAP: Duration = Duration::from_secs(20);

pub struct Follower {
    servers: Servers,
    tasks: Tasks,
    /// By topic.
    watches: [Watch; 3],
    /// Nodes are fetched one by one, as health needs them. Watching all would cost each agent every
    /// Node's every update.
    wanted_nodes: BTreeSet<NodeName>,
    /// What the running tasks `FetchNode`, `CheckRevision` and `TryOther` are about.
    fetching: Option<NodeName>,
    revision_seen: u64,
    trying: Option<Server>,
    /// When etcd was found to have gone back, until a list has been checked against it.
    restored_at: Option<Moment>,
    /// Why the last server was left, until another answers.
    left_because: Option<(Uri, Failure)>,
    errors: u64,
    outputs: VecDeque<Output>,
    rng: Rng,
}

impl Follower {
    /// `given` must not be empty.
    pub fn new(given: Vec<Uri>, seed: u64, now: Moment) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut follower = Self {
            servers: Servers::new(given, &mut rng),
            tasks: Tasks::default(),
            watches: Default::default(),
            wanted_nodes: BTreeSet::new(),
            fetching: None,
            revision_seen: 0,
            trying: None,
            restored_at: None,
            left_because: None,
            errors: 0,
            outputs: VecDeque::new(),
            rng,
        };
        for task in [Task::Connect, Task::CountNodes]
            .into_iter()
            .chain(TOPICS.map(Task::Follow))
        {
            follower.schedule(task, Some(now));
        }
        follower
    }

    pub fn server(&self) -> &Server {
        self.servers.current()
    }

    /// Whether the server in use answers, be it with refusals.
    pub fn is_connected(&self) -> bool {
        self.servers.has_answered()
    }

    /// When the worst watch was last known to be current.
    pub fn current_at(&self) -> Option<Moment> {
        let times = self.watches.iter().map(Watch::current_at);
        times.chain(self.restored_at.map(Some)).min().flatten()
    }

    /// What is wrong now, and where.
    pub fn error(&self) -> Option<(&Uri, &Failure)> {
        let left = self
            .left_because
            .as_ref()
            .map(|(url, failure)| (url, failure));
        left.or_else(|| Some((&self.server().url, self.tasks.errors().next()?)))
    }

    pub fn errors(&self) -> u64 {
        self.errors
    }

    /// Tells the endpoints of `default/kubernetes`, to fall back on.
    pub fn learn(&mut self, urls: Vec<Uri>) {
        self.servers.learn(urls);
    }

    pub fn want_node(&mut self, name: NodeName, now: Moment) {
        self.wanted_nodes.insert(name);
        if self.tasks.is_idle(Task::FetchNode) {
            self.schedule(Task::FetchNode, Some(now));
        }
    }

    pub fn next_due(&self) -> Option<Moment> {
        self.tasks.next().map(|(due, ..)| due)
    }

    pub fn poll(&mut self, now: Moment) -> Option<Output> {
        while self.outputs.is_empty() {
            match self.tasks.next().filter(|(due, ..)| *due <= now)? {
                (_, _, Some(overdue)) => {
                    self.on_reply(overdue, Reply::Failed(Failure::Frozen), now)
                }
                (_, task, None) => self.start(task, now),
            }
        }
        self.outputs.pop_front()
    }

    fn start(&mut self, task: Task, now: Moment) {
        let Some(request) = self.request_for(task) else {
            self.tasks.slot(task).error = None;
            return self.schedule(task, None);
        };
        let deadline = match request {
            Request::Watch { timeout, .. } => Some(now + timeout + WATCH_GRACE),
            _ => None,
        };
        let ticket = self.tasks.start(task, now, deadline);
        self.outputs.push_back(Output::Start(ticket, request));
    }

    /// `None` if the task has nothing to do.
    fn request_for(&mut self, task: Task) -> Option<Request> {
        Some(match task {
            Task::Connect => Request::Connect(self.server().clone()),
            Task::Follow(topic) if self.watch(topic).is_unlisted() => Request::List(topic),
            Task::Follow(topic) => Request::Watch {
                topic,
                version: self.watch(topic).version()?.to_owned(),
                timeout: Duration::from_secs(self.rng.u64(WATCH_SECONDS)),
            },
            Task::Heartbeat => Request::Heartbeat,
            Task::CheckRevision => {
                // Each kind may be in an etcd of its own, so only like is compared with like.
                let version = |topic: Topic| {
                    Some((self.watches[topic as usize].version()?.parse().ok()?, topic))
                };
                let (seen, topic) = TOPICS.into_iter().filter_map(version).max()?;
                self.revision_seen = seen;
                Request::Revision(topic)
            }
            Task::FetchNode => {
                // In turn, so that one which is refused holds up no other.
                let after = |name: &&NodeName| Some(*name) > self.fetching.as_ref();
                let next = self.wanted_nodes.iter().find(after);
                self.fetching = next.or(self.wanted_nodes.first()).cloned();
                Request::GetNode(self.fetching.clone()?)
            }
            Task::CountNodes => Request::CountNodes,
            Task::TryOther => {
                let is_unwell = self.tasks.slot(Task::Heartbeat).failures > 0;
                self.trying = self.servers.any_other(is_unwell, &mut self.rng);
                Request::Try(self.trying.clone()?)
            }
        })
    }

    pub fn on_reply(&mut self, ticket: Ticket, reply: Reply, now: Moment) {
        let (Ticket(task, _), Some(started_at)) = (ticket, self.tasks.started_at(ticket)) else {
            return;
        };
        let has_lasted = now.since(started_at) >= STABLE_WATCH;
        // Behind a load balancer, a watch that ends early may be the only sign of another etcd.
        if let (Task::Follow(topic), Reply::Done | Reply::Failed(_)) = (task, &reply)
            && self.watch(topic).is_open()
            && now.since(started_at).as_secs() < WATCH_SECONDS.start
        {
            self.schedule(Task::CheckRevision, Some(now));
        }
        if let Reply::Failed(failure) = reply {
            return self.on_failure(task, failure, has_lasted, now);
        }
        if !matches!(task, Task::Connect | Task::TryOther) {
            self.on_answer();
        }
        let slot = self.tasks.slot(task);
        slot.error = None;
        if let Task::Follow(topic) = task {
            return self.on_topic(topic, reply, has_lasted, now);
        }
        let had_failed = std::mem::take(&mut slot.failures) > 0;
        self.schedule(task, None);
        match (task, reply) {
            (Task::Connect, _) => self.on_connected(now),
            (Task::Heartbeat, _) => self.on_alive(had_failed, now),
            (Task::TryOther, _) => {
                self.servers
                    .choose(self.trying.clone().unwrap_or(self.server().clone()));
                self.reconnect(now, now);
            }
            (Task::FetchNode, reply) => {
                // A Node that is gone is not reported: its last address still shows that it is dead.
                if let Reply::Node(change) = reply {
                    self.outputs.push_back(Output::Change(change));
                }
                self.wanted_nodes
                    .retain(|name| Some(name) != self.fetching.as_ref());
                self.schedule(task, Some(now + NODE_FETCH_GAP));
            }
            (_, Reply::NodeCount(count)) => {
                self.outputs
                    .push_back(Output::Change(Change::NodeCount(count)));
                self.schedule(task, Some(now + NODE_COUNT_INTERVAL));
            }
            (_, Reply::Revision(revision)) => self.on_revision(revision, now),
            _ => {}
        }
    }

    fn on_revision(&mut self, revision: u64, now: Moment) {
        let seen = self.revision_seen;
        if revision >= seen {
            self.restored_at = None;
        } else if self.restored_at.is_none() {
            tracing::warn!(
                "etcd has gone back from revision {seen} to {revision}, as after a restore; listing again"
            );
            self.restored_at = Some(now);
            self.list_again(&TOPICS, now);
        } else {
            self.tasks.slot(Task::CheckRevision).error = Some(Failure::CacheAhead);
            self.list_again(&TOPICS, now + RELIST_GAP);
        }
    }

    fn on_answer(&mut self) {
        self.servers.on_answer();
        self.left_because = None;
    }

    fn on_connected(&mut self, now: Moment) {
        self.schedule(Task::Heartbeat, Some(now + HEARTBEAT_INTERVAL));
        self.schedule(Task::CheckRevision, Some(now));
        self.plan_return(now);
    }

    fn plan_return(&mut self, now: Moment) {
        let wait = Duration::from_secs(self.rng.u64(RETURN_SECONDS));
        self.schedule(
            Task::TryOther,
            self.server().is_learned.then_some(now + wait),
        );
    }

    /// An apiserver fails its heartbeat while etcd is away, and etcd may have come back changed.
    fn on_alive(&mut self, had_failed: bool, now: Moment) {
        self.watches
            .iter_mut()
            .for_each(|watch| watch.on_server_alive(now));
        self.schedule(Task::Heartbeat, Some(now + HEARTBEAT_INTERVAL));
        if had_failed {
            self.schedule(Task::CheckRevision, Some(now));
        }
    }

    fn on_topic(&mut self, topic: Topic, reply: Reply, has_lasted: bool, now: Moment) {
        let task = Task::Follow(topic);
        match reply {
            Reply::Listed { version, objects } => {
                self.watch(topic).on_listed(version, objects, now);
                self.schedule(task, None);
                self.hand_over_lists(now);
            }
            Reply::Opened => self.watch(topic).set_open(true),
            Reply::Event { version, change } => {
                self.watch(topic).on_heard(version, now);
                self.outputs.extend(change.map(Output::Change));
            }
            _ => {
                self.watch(topic).set_open(false);
                if has_lasted {
                    self.watch(topic).on_heard(String::new(), now);
                }
                // A server that ends every watch at once must not be asked in a tight loop.
                let due = if has_lasted {
                    self.tasks.slot(task).failures = 0;
                    now
                } else {
                    self.back_off(task, now)
                };
                self.schedule(task, Some(due));
            }
        }
    }

    /// Services and slices go to the agent together. They wait for this node's Node, which says
    /// where it is, unless that cannot be had.
    fn hand_over_lists(&mut self, now: Moment) {
        if self.watch(Topic::OwnNode).is_listed() {
            let nodes = self.start_watching(Topic::OwnNode, now);
            if nodes.is_empty() {
                tracing::warn!("the apiserver has no Node of this name yet; check --node-name");
            }
            self.outputs.extend(nodes.into_iter().map(Output::Change));
        }
        let awaits_node = self.watch(Topic::OwnNode).is_unlisted()
            && self
                .tasks
                .slot(Task::Follow(Topic::OwnNode))
                .error
                .is_none();
        if awaits_node
            || !(self.watch(Topic::Services).is_listed() && self.watch(Topic::Slices).is_listed())
        {
            return;
        }
        if self.restored_at.is_some() {
            self.schedule(Task::CheckRevision, Some(now));
        }
        let mut listing = Listing::default();
        for topic in [Topic::Services, Topic::Slices] {
            for object in self.start_watching(topic, now) {
                match object {
                    Change::Service(_, service) => listing.services.extend(service),
                    Change::Slice(_, slice) => listing.slices.extend(slice),
                    _ => {}
                }
            }
        }
        self.outputs
            .push_back(Output::Change(Change::Listed(listing)));
    }

    fn start_watching(&mut self, topic: Topic, now: Moment) -> Vec<Change> {
        self.schedule(Task::Follow(topic), Some(now));
        self.watch(topic).take_list()
    }

    fn list_again(&mut self, topics: &[Topic], due: Moment) {
        for &topic in topics {
            self.watch(topic).forget();
            self.schedule(Task::Follow(topic), Some(due));
        }
    }

    /// Ends every request. They start again, where they were, once there is a new connection.
    fn reconnect(&mut self, due: Moment, now: Moment) {
        for task in self.tasks.running() {
            self.schedule(task, Some(now));
        }
        self.watches
            .iter_mut()
            .for_each(|watch| watch.set_open(false));
        self.schedule(Task::Connect, Some(due));
    }

    /// Counts a failure of the task, and returns when it may try again.
    fn back_off(&mut self, task: Task, now: Moment) -> Moment {
        let failures = &mut self.tasks.slot(task).failures;
        *failures += 1;
        now + backoff(*failures - 1, &mut self.rng)
    }

    fn schedule(&mut self, task: Task, due: Option<Moment>) {
        let ended = self.tasks.schedule(task, due);
        self.outputs.extend(ended.map(Output::Cancel));
    }

    fn watch(&mut self, topic: Topic) -> &mut Watch {
        &mut self.watches[topic as usize]
    }
}
