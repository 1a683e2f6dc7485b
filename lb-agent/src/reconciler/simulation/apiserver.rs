//! etcd and three apiservers, which answer the follower's requests as the real ones do.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use super::history::{self, SERVICES};
use crate::{
    health::Moment,
    model::{Change, fixtures::name},
    source::apiserver::follower::{Failure, Reply, Request, Server, Topic},
};

/// The agent is given the first, and learns of the others.
pub const SERVERS: [&str; 3] = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Condition {
    #[default]
    Up,
    /// It refuses connections.
    Down,
    /// Its packets vanish.
    Silent,
    /// New requests get 429.
    Overloaded,
    /// Its cache, from which watches are served, stands still.
    Lagging,
    SlowToListSlices,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WatchFault {
    Cut,
    Expired,
    /// Nothing more comes, not even its end.
    Frozen,
}

/// A revision is the number of writes that lead to it.
#[derive(Default)]
pub struct Etcd {
    writes: Vec<Change>,
    compacted: usize,
    /// The Services that have been deleted at some time, or have lost their last endpoint.
    pub interrupted: Rc<RefCell<BTreeSet<u8>>>,
}

fn topic_of(change: &Change) -> Topic {
    match change {
        Change::Service(..) => Topic::Services,
        Change::Slice(..) => Topic::Slices,
        _ => Topic::OwnNode,
    }
}

impl Etcd {
    pub fn write(&mut self, change: Change) {
        self.change(|writes| writes.push(change));
    }

    pub fn restore(&mut self, lost_writes: usize) {
        let kept = self.writes.len().saturating_sub(lost_writes);
        self.change(|writes| writes.truncate(kept.max(history::first_objects().len())));
        self.compacted = self.compacted.min(self.writes.len());
    }

    pub fn compact(&mut self) {
        self.compacted = self.writes.len();
    }

    fn change(&mut self, change: impl FnOnce(&mut Vec<Change>)) {
        let before = self.needs_of_services();
        change(&mut self.writes);
        let after = self.needs_of_services();
        self.interrupted
            .borrow_mut()
            .extend(before.difference(&after).map(|(service, _)| service));
    }

    /// For each Service, whether it exists and whether it has a slice. The agent learns of the two
    /// apart, so it may see any past state of one with any of the other.
    fn needs_of_services(&self) -> BTreeSet<(u8, Topic)> {
        let objects = [Topic::Services, Topic::Slices].map(|topic| self.objects(topic));
        let need = |object: &Change| {
            let service = match object {
                Change::Slice(_, Some(slice)) => &slice.service,
                Change::Service(service, _) => service,
                _ => return None,
            };
            Some((
                (0..SERVICES).find(|n| name(&format!("s{n}")) == *service)?,
                topic_of(object),
            ))
        };
        objects.iter().flatten().filter_map(need).collect()
    }

    fn objects(&self, topic: Topic) -> Vec<Change> {
        let mut objects = BTreeMap::new();
        for change in self
            .writes
            .iter()
            .filter(|change| topic_of(change) == topic)
        {
            match change {
                Change::Service(name, None) | Change::Slice(name, None) => {
                    objects.remove(name.as_str())
                }
                Change::Service(name, _) | Change::Slice(name, _) => {
                    objects.insert(name.as_str(), change)
                }
                _ => objects.insert("", change),
            };
        }
        objects.into_values().cloned().collect()
    }
}

#[derive(Default)]
pub struct ControlPlane {
    pub etcd: Etcd,
    /// Each with the revision at which it came into that condition.
    servers: [(Condition, usize); SERVERS.len()],
}

/// A request that is under way.
pub struct Exchange {
    pub request: Request,
    pub fault: Option<WatchFault>,
    server: usize,
    started_at: Moment,
    /// Once a watch is open: the revision that it has reached, and when it last sent a bookmark.
    watch: Option<(usize, Moment)>,
}

impl Exchange {
    pub fn new(request: Request, server: &Server, now: Moment) -> Self {
        let server = if let Request::Try(other) = &request {
            other
        } else {
            server
        };
        Self {
            server: SERVERS
                .iter()
                .position(|host| server.url.host() == Some(host))
                .unwrap(),
            request,
            fault: None,
            started_at: now,
            watch: None,
        }
    }
}

impl ControlPlane {
    pub fn set(&mut self, server: usize, condition: Condition) {
        self.servers[server] = (condition, self.etcd.writes.len());
    }

    pub fn set_all(&mut self, condition: Condition) {
        (0..SERVERS.len()).for_each(|server| self.set(server, condition));
    }

    /// What has come for a request by now.
    pub fn replies(&self, exchange: &mut Exchange, now: Moment) -> Vec<Reply> {
        let (condition, _) = self.servers[exchange.server];
        let is_heartbeat = matches!(exchange.request, Request::Heartbeat | Request::Try(_));
        let is_watch = matches!(exchange.request, Request::Watch { .. });
        let is_held = condition == Condition::Silent
            || condition == Condition::SlowToListSlices
                && exchange.request == Request::List(Topic::Slices);
        let timeout = if is_heartbeat {
            HEARTBEAT_TIMEOUT
        } else {
            REQUEST_TIMEOUT
        };
        let unreachable = || Reply::Failed(Failure::Unreachable("no answer".to_owned()));
        let revision = self.etcd.writes.len();
        vec![match exchange.request {
            Request::Connect(_) => Reply::Done,
            _ if exchange.fault == Some(WatchFault::Frozen) => return Vec::new(),
            _ if condition == Condition::Down || exchange.fault == Some(WatchFault::Cut) => {
                unreachable()
            }
            _ if is_held && !is_watch && now.since(exchange.started_at) >= timeout => unreachable(),
            _ if is_held => return Vec::new(),
            Request::Heartbeat | Request::Try(_) => Reply::Done,
            _ if condition == Condition::Overloaded && exchange.watch.is_none() => {
                Reply::Failed(Failure::Refused {
                    code: 429,
                    message: String::new(),
                    retry_after: Duration::from_secs(1),
                })
            }
            Request::List(topic) => Reply::Listed {
                version: revision.to_string(),
                objects: self.etcd.objects(topic),
            },
            Request::Watch { .. } => return self.watch(exchange, now),
            Request::Revision(_) => Reply::Revision(revision as u64),
            Request::GetNode(ref name) => {
                Reply::Node(Change::Node(name.clone(), Some(history::node(name))))
            }
            Request::CountNodes => Reply::NodeCount(3),
        }]
    }

    /// A version that lies ahead is no error: the watch stays silent until etcd has passed it.
    fn watch(&self, exchange: &mut Exchange, now: Moment) -> Vec<Reply> {
        let Request::Watch {
            topic,
            version,
            timeout,
        } = &exchange.request
        else {
            unreachable!()
        };
        let cached = match self.servers[exchange.server] {
            (Condition::Lagging, since) => since,
            _ => self.etcd.writes.len(),
        };
        let event = |revision: usize, change| Reply::Event {
            version: revision.to_string(),
            change,
        };
        let mut replies = Vec::from_iter(exchange.watch.is_none().then_some(Reply::Opened));
        let (reached, bookmarked_at) = exchange.watch.get_or_insert_with(|| {
            let from_present = |_| {
                let objects = self.etcd.objects(*topic).into_iter();
                replies.extend(objects.map(|object| event(self.etcd.writes.len(), Some(object))));
                self.etcd.writes.len()
            };
            (version.parse().unwrap_or_else(from_present), now)
        });
        if *reached < self.etcd.compacted.min(cached) || exchange.fault == Some(WatchFault::Expired)
        {
            replies.push(Reply::Failed(Failure::Expired));
            return replies;
        }
        while *reached < cached {
            let change =
                Some(&self.etcd.writes[*reached]).filter(|change| topic_of(change) == *topic);
            *reached += 1;
            replies.extend(change.map(|change| event(*reached, Some(change.clone()))));
        }
        if now.since(*bookmarked_at) >= BOOKMARK_INTERVAL && *reached == cached {
            *bookmarked_at = now;
            replies.push(event(cached, None));
        }
        replies.extend((now.since(exchange.started_at) >= *timeout).then_some(Reply::Done));
        replies
    }
}
