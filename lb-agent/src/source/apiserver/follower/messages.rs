//! What the follower asks of its shell, and what it is told in return.

use std::{fmt, time::Duration};

use super::Server;
use crate::model::{Change, NodeName};

/// A kind of object that is listed and then watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Services,
    Slices,
    OwnNode,
}

/// Work of which at most one request is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Task {
    Connect,
    Follow(Topic),
    Heartbeat,
    CheckRevision,
    FetchNode,
    CountNodes,
    TryOther,
}

/// Names a request, so that replies to one that was cancelled are told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub(super) Task, pub(super) u64);

#[derive(Debug)]
pub enum Output {
    Start(Ticket, Request),
    Cancel(Ticket),
    Change(Change),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// Read the credentials and look up the server's name. Later requests go to this server.
    Connect(Server),
    /// A consistent read: a lagging cache could bring back what was deleted.
    List(Topic),
    Watch {
        topic: Topic,
        version: String,
        timeout: Duration,
    },
    Heartbeat,
    /// The version that a consistent read has now, which is etcd's revision.
    Revision(Topic),
    GetNode(NodeName),
    CountNodes,
    /// A heartbeat to another server than the one in use.
    Try(Server),
}

#[derive(Debug)]
pub enum Reply {
    /// The request is over and has nothing to report. A watch has ended without an error.
    Done,
    Listed {
        version: String,
        objects: Vec<Change>,
    },
    /// The server has accepted the watch.
    Opened,
    /// A bookmark, or an object that cannot be read, brings no change.
    Event {
        version: String,
        change: Option<Change>,
    },
    Revision(u64),
    Node(Change),
    NodeCount(usize),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// Our version is too old for the server, or too new.
    Expired,
    Refused {
        code: u16,
        message: String,
        retry_after: Duration,
    },
    /// No answer came, or not the whole of it.
    Unreachable(String),
    /// A watch has outlasted its own time-out.
    Frozen,
    /// Even a new list has a version that etcd has not reached.
    CacheAhead,
}

impl Failure {
    pub fn has_status(&self, status: hyper::StatusCode) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == status)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Expired => write!(f, "our resource version has expired"),
            Self::Refused { code, message, .. } => write!(f, "status {code}: {message}"),
            Self::Unreachable(cause) => write!(f, "{cause}"),
            Self::CacheAhead => write!(
                f,
                "its cache is ahead of etcd, which has been restored; restart the apiserver"
            ),
            Self::Frozen => write!(f, "a watch has stayed silent past its time-out"),
        }
    }
}

impl std::error::Error for Failure {}
