//! What the monitor asks of the prober, and what it gets back.

use std::{fmt, sync::Arc, time::Duration};

use super::Moment;
use crate::model::{Backend, Check, Name, NodeName, Protocol, SocketAddress};

const DNS_PORT: u16 = 53;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Backend(Backend),
    Node(NodeName),
    /// A Service's application probe, at one target. The box keeps the schedule's entries small.
    Check(Box<(Name, Backend)>),
}

/// Without a `check`, a half-open handshake if `target` is TCP, a DNS query if it is UDP.
#[derive(Clone, Debug)]
pub struct Probe {
    pub subject: Subject,
    pub target: SocketAddress,
    pub check: Option<Arc<Check>>,
    pub sent_at: Moment,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// With the round trip's time.
    Passed(Duration),
    /// A reset, or "port unreachable".
    Refused(Duration),
    /// There is no route or no neighbour, or a router or a firewall says so.
    Unreachable,
    TimedOut,
    /// The fault was ours, such as a stall or a lack of sockets.
    Inconclusive,
    /// An application probe has connected, and failed.
    Rejected(Complaint),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Complaint {
    Status(u16),
    NotServing,
    NoAnswer,
    Garbled,
    Closed,
}

impl fmt::Display for Complaint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "gets status {status}"),
            Self::NotServing => write!(f, "is not told SERVING"),
            Self::NoAnswer => write!(f, "gets no answer"),
            Self::Garbled => write!(f, "gets no valid answer"),
            Self::Closed => write!(f, "finds its port closed"),
        }
    }
}

impl Outcome {
    pub const NAMES: [&str; 6] = [
        "passed",
        "refused",
        "unreachable",
        "timed_out",
        "inconclusive",
        "rejected",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[match self {
            Self::Passed(_) => 0,
            Self::Refused(_) => 1,
            Self::Unreachable => 2,
            Self::TimedOut => 3,
            Self::Inconclusive => 4,
            Self::Rejected(_) => 5,
        }]
    }
}

/// There is no harmless datagram for an unknown UDP protocol. SCTP is judged as plain UDP is.
pub fn can_probe(backend: &Backend) -> bool {
    matches!(
        (backend.protocol, backend.port),
        (Protocol::Tcp, _) | (Protocol::Udp, DNS_PORT)
    )
}
