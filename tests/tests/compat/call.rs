//! What a row can expect of a client that calls an address.
//!
//! Every expectation is checked over TCP and UDP, and over IPv4 and IPv6.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use lb_tests::{
    Addresses, Connection, Dial, Failure, Family, Host, Node, Protocol, SETTLE, Service, eventually,
};

use crate::world::{PORT, World};

/// Enough requests to come upon a backend that should not be there.
const FEWEST_REQUESTS: usize = 12;
/// Enough that a fair choice among five backends misses one less than once in 10^18 times.
const MOST_REQUESTS: usize = 200;
/// An answer takes about a millisecond.
const SILENCE: Duration = Duration::from_millis(300);

/// A port on an address of each family.
#[derive(Clone, Copy, Debug)]
pub struct Target(pub Addresses, pub u16);

pub fn cluster_ip(service: &Service) -> Target {
    Target(service.cluster_ips(), PORT)
}

pub fn node_port(node: &Node, service: &Service) -> Target {
    Target(node.addresses(), service.node_port(PORT))
}

/// A load-balancer or external IP.
pub fn virtual_ip(addresses: Addresses) -> Target {
    Target(addresses, PORT)
}

impl Target {
    pub fn of(self, family: Family) -> SocketAddr {
        (self.0.of(family), self.1).into()
    }
}

/// A client, a target, and the protocols and families to try.
#[derive(Clone)]
pub struct Call<'a> {
    world: &'a World,
    client: &'a Host,
    source: Option<Addresses>,
    target: Target,
    protocols: Vec<Protocol>,
    families: Vec<Family>,
}

/// A [`Call`] in one protocol and family.
#[derive(Clone, Copy)]
pub struct Path<'a> {
    world: &'a World,
    pub client: &'a Host,
    source: Option<Addresses>,
    pub to: SocketAddr,
    pub protocol: Protocol,
    pub family: Family,
}

/// The client's address as the backends saw it.
pub struct Sightings<'a>(Vec<(Path<'a>, SocketAddr)>);

impl World {
    pub fn call<'a>(&'a self, client: &'a Host, target: Target) -> Call<'a> {
        let (protocols, families) = (Protocol::BOTH.into(), Family::BOTH.into());
        Call {
            world: self,
            client,
            source: None,
            target,
            protocols,
            families,
        }
    }
}

impl<'a> Call<'a> {
    pub fn over(self, protocol: Protocol) -> Self {
        Self {
            protocols: vec![protocol],
            ..self
        }
    }

    pub fn only(self, family: Family) -> Self {
        Self {
            families: vec![family],
            ..self
        }
    }

    pub fn from(self, source: Addresses) -> Self {
        Self {
            source: Some(source),
            ..self
        }
    }

    pub fn paths(&self) -> Vec<Path<'a>> {
        let &Self {
            world,
            client,
            source,
            target,
            ..
        } = self;
        let path = |protocol, family| Path {
            world,
            client,
            source,
            to: target.of(family),
            protocol,
            family,
        };
        let families = |&protocol| {
            self.families
                .iter()
                .map(move |&family| path(protocol, family))
        };
        self.protocols.iter().flat_map(families).collect()
    }

    /// Every request is answered, each of `backends` answers some, and nobody else answers any.
    #[track_caller]
    pub fn reaches(&self, backends: &[&Host]) -> Sightings<'a> {
        self.reaches_named(
            &backends
                .iter()
                .map(|backend| backend.name())
                .collect::<Vec<_>>(),
        )
    }

    #[track_caller]
    pub fn reaches_named(&self, servers: &[&str]) -> Sightings<'a> {
        let expected: BTreeSet<_> = servers.iter().map(ToString::to_string).collect();
        let mut sightings = Vec::new();
        for path in self.paths() {
            let mut reached = BTreeSet::new();
            for request in 1..=MOST_REQUESTS {
                let answer = path.must(path.dial().ask());
                reached.insert(answer.server);
                sightings.push((path, answer.peer));
                if request >= FEWEST_REQUESTS && reached.len() >= expected.len() {
                    break;
                }
            }
            assert!(
                reached == expected,
                "{path} reached {reached:?}, not {expected:?}"
            );
        }
        Sightings(sightings)
    }

    /// Waits until `server` answers, after a change that [`World::settle`] knows nothing of.
    #[track_caller]
    pub fn comes_to_reach(&self, server: &str) {
        for path in self.paths() {
            eventually(&format!("{path} reaches {server}"), SETTLE, || {
                let outcome = path.dial_briefly().ask();
                let is_it = outcome.as_ref().is_ok_and(|answer| answer.server == server);
                is_it.then_some(()).ok_or(outcome)
            });
        }
    }

    #[track_caller]
    pub fn is_refused(&self) {
        self.fails_with(&Failure::Refused);
    }

    #[track_caller]
    pub fn is_dropped(&self) {
        self.fails_with(&Failure::TimedOut);
    }

    /// Dropped on the node that the client runs on. Holdfast tells it at once; netfilter tells only
    /// a UDP client.
    #[track_caller]
    pub fn is_denied(&self) {
        let tcp = if self.world.is_holdfast() {
            Failure::Denied
        } else {
            Failure::TimedOut
        };
        self.clone().over(Protocol::Tcp).fails_with(&tcp);
        self.clone()
            .over(Protocol::Udp)
            .fails_with(&Failure::Denied);
    }

    #[track_caller]
    fn fails_with(&self, expected: &Failure) {
        for path in self.paths() {
            let outcome = if *expected == Failure::TimedOut {
                path.dial_briefly()
            } else {
                path.dial()
            }
            .ask();
            let failure = outcome.clone().err().map(|failure| path.blur(failure));
            assert!(
                failure == Some(path.blur(expected.clone())),
                "{path}: {outcome:?}, not {expected:?}"
            );
        }
    }

    /// One connection for each path, which has been answered once.
    #[track_caller]
    pub fn open(&self) -> Vec<Open<'a>> {
        let mut connections = Vec::new();
        for path in self.paths() {
            connections.push(path.open(path.dial()));
        }
        connections
    }
}

impl<'a> Path<'a> {
    /// A new flow.
    pub fn dial(self) -> Dial<'a> {
        let mut dial = self.client.dial(self.protocol, self.to);
        if let Some(source) = self.source {
            dial = dial.source_address(source.of(self.family));
        }
        match self.protocol {
            Protocol::Tcp | Protocol::Sctp => dial,
            Protocol::Udp => dial.source_port(self.world.fresh_port()),
        }
    }

    /// For a request that may go unanswered. Conntrack remembers where its SYN went, so it takes a
    /// port that the kernel will not choose for a later connection.
    fn dial_briefly(self) -> Dial<'a> {
        let port = self.world.fresh_port();
        self.dial().source_port(port).timeout(SILENCE)
    }

    #[track_caller]
    pub fn open(self, dial: Dial) -> Open<'a> {
        let connection = self.must(dial.connect());
        let first = self.must(connection.ask());
        Open {
            path: self,
            connection,
            server: first.server,
            seen_as: first.peer,
        }
    }

    /// When netfilter rejects a datagram of the node itself, the send already fails, with `EPERM`.
    /// Such a client cannot tell a refusal from a denial.
    pub fn blur(self, failure: Failure) -> Failure {
        let is_own_datagram =
            self.protocol == Protocol::Udp && self.client.name() == self.world.here().name();
        if is_own_datagram && failure == Failure::Refused {
            Failure::Denied
        } else {
            failure
        }
    }

    /// Unwraps, naming the path.
    #[track_caller]
    pub fn must<T>(self, result: Result<T, Failure>) -> T {
        match result {
            Ok(value) => value,
            Err(failure) => panic!("{self}: {failure:?}"),
        }
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} from {} to {}",
            self.protocol.name(),
            self.client.name(),
            self.to
        )
    }
}

/// A connection, and the first answer on it.
pub struct Open<'a> {
    pub path: Path<'a>,
    pub connection: Connection,
    pub server: String,
    pub seen_as: SocketAddr,
}

impl Open<'_> {
    /// It still leads to the same socket of the same server.
    #[track_caller]
    pub fn is_unchanged(&self) {
        let answer = self.path.must(self.connection.ask());
        assert_eq!(
            (&answer.server, answer.peer),
            (&self.server, self.seen_as),
            "{}",
            self.path
        );
    }

    #[track_caller]
    pub fn leads_to(&self, backend: &Host) {
        assert_eq!(
            self.path.must(self.connection.ask()).server,
            backend.name(),
            "{}",
            self.path
        );
    }
}

impl Sightings<'_> {
    #[track_caller]
    pub fn keeping_its_address(&self) {
        for (path, seen) in &self.0 {
            let own = path
                .source
                .unwrap_or(path.client.addresses())
                .of(path.family);
            assert!(seen.ip() == own, "{path} was seen as {seen}, not as itself");
        }
    }

    #[track_caller]
    pub fn seen_as(&self, addresses: Addresses) {
        for (path, seen) in &self.0 {
            assert_eq!(seen.ip(), addresses.of(path.family), "{path}");
        }
    }

    #[track_caller]
    pub fn masqueraded_by(&self, node: &Node) {
        for (path, seen) in &self.0 {
            let owned = node
                .source_addresses()
                .iter()
                .any(|own| own.of(path.family) == seen.ip());
            assert!(owned, "{path} was seen as {seen}, not as {}", node.name());
        }
    }
}
