//! Objects from the apiserver, whichever of them answers.

mod connection;
mod credentials;
mod resource;

use std::{
    collections::BTreeSet,
    convert::Infallible,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use hyper::Uri;
use tokio::sync::{mpsc, watch};

pub use self::credentials::Credentials;
use self::{
    connection::{ApiError, Connection},
    credentials::Server,
    resource::Resource,
};
use super::{SharedStatus, convert::Kind, printable};
use crate::model::{Change, Listing, NodeName};

const MIN_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// A session that lasted this long was no part of the trouble that ended it.
const STABLE_SESSION: Duration = Duration::from_secs(10);
/// Spreads the fetching of Nodes, since every agent may want the same ones at once.
const NODE_FETCH_GAP: Duration = Duration::from_millis(20);
const NODE_COUNT_INTERVAL: Duration = Duration::from_secs(600);

/// What the agent can tell the source.
pub struct Handle {
    nodes: mpsc::UnboundedSender<NodeName>,
    servers: watch::Sender<Vec<SocketAddr>>,
}

impl Handle {
    /// Has the Node fetched, as soon as an apiserver answers.
    pub fn fetch_node(&self, name: NodeName) {
        let _ = self.nodes.send(name);
    }

    /// Tells the endpoints of `default/kubernetes`, to fall back on.
    pub fn learn(&self, servers: Vec<SocketAddr>) {
        self.servers.send_replace(servers);
    }
}

/// Follows the cluster for as long as `changes` has a receiver.
pub fn spawn(
    credentials: Credentials,
    node: &str,
    changes: mpsc::Sender<Change>,
    status: SharedStatus,
) -> Handle {
    let (nodes, requests) = mpsc::unbounded_channel();
    let (servers, learned) = watch::channel(Vec::new());
    let follower = Follower {
        credentials,
        learned,
        services: Resource::services(),
        slices: Resource::slices(),
        own_node: Resource::node(node),
        wanted: WantedNodes {
            requests,
            pending: BTreeSet::new(),
        },
        sink: Sink { changes, status },
    };
    tokio::spawn(follower.run());
    Handle { nodes, servers }
}

struct Follower {
    credentials: Credentials,
    learned: watch::Receiver<Vec<SocketAddr>>,
    services: Resource,
    slices: Resource,
    own_node: Resource,
    wanted: WantedNodes,
    sink: Sink,
}

struct Sink {
    changes: mpsc::Sender<Change>,
    status: SharedStatus,
}

impl Follower {
    async fn run(mut self) {
        let mut server = self.credentials.first_server();
        let mut failures = 0;
        while !self.sink.changes.is_closed() {
            self.sink
                .status
                .edit(|status| status.location = server.url.to_string());
            let started = Instant::now();
            let Err(error) = self.session(&server).await;
            failures = if started.elapsed() > STABLE_SESSION {
                0
            } else {
                failures + 1
            };

            let servers = self.credentials.servers(&self.learned.borrow());
            let refusal = error.downcast_ref::<ApiError>();
            if refusal.is_some_and(ApiError::needs_relist) {
                tracing::info!("listing again: {error}");
                self.services.forget_version();
            } else {
                self.report(&server.url, &error);
                let position = servers.iter().position(|known| *known == server);
                server =
                    servers[position.map_or(0, |position| (position + 1) % servers.len())].clone();
            }
            // Every apiserver gets a quick try before the waits begin to grow.
            let wait = backoff(failures / servers.len());
            let asked = refusal.and_then(ApiError::retry_after).unwrap_or_default();
            tokio::time::sleep(asked + wait).await;
        }
    }

    fn report(&self, server: &Uri, error: &anyhow::Error) {
        let error = printable(&format!("{server}: {error:#}"));
        if self.sink.status.failed(&error) {
            tracing::warn!("waiting for the apiserver at {error}");
        }
    }

    /// Runs until something fails. The watches resume where they were, on any apiserver.
    async fn session(&mut self, server: &Server) -> Result<Infallible> {
        let connection = Connection::open(self.credentials.config(server).await?)?;
        let status = self.sink.status.clone();
        tokio::select! {
            error = connection.heartbeat(&status) => error,
            error = self.follow(&connection) => error,
        }
    }

    async fn follow(&mut self, connection: &Connection) -> Result<Infallible> {
        if !self.services.has_version() {
            self.list(connection)
                .await
                .inspect_err(|_| self.services.forget_version())?;
        }
        let sink = &self.sink;
        tokio::select! {
            error = self.services.watch(connection, sink) => error,
            error = self.slices.watch(connection, sink) => error,
            error = self.own_node.watch(connection, sink) => error,
            error = self.wanted.fetch(connection, sink) => error,
            error = recount_nodes(connection, sink) => error,
        }
    }

    async fn list(&mut self, connection: &Connection) -> Result<()> {
        let status = &self.sink.status;
        let (mut services, mut slices, mut nodes) = (Vec::new(), Vec::new(), Vec::new());
        let (_, _, _, node_count) = tokio::try_join!(
            self.services.list(connection, status, |change| {
                if let Change::Service(_, service) = change {
                    services.extend(service);
                }
            }),
            self.slices.list(connection, status, |change| {
                if let Change::Slice(_, slice) = change {
                    slices.extend(slice);
                }
            }),
            self.own_node
                .list(connection, status, |change| nodes.push(change)),
            resource::count_nodes(connection),
        )?;
        if nodes.is_empty() {
            tracing::warn!("the apiserver has no Node of this name yet; check --node-name");
        }
        let listing = Change::Listed(Listing { services, slices });
        for change in nodes
            .into_iter()
            .chain([Change::NodeCount(node_count), listing])
        {
            self.sink.changes.send(change).await?;
        }
        Ok(())
    }
}

/// Jittered, since every agent loses an apiserver at the same moment.
fn backoff(rounds: usize) -> Duration {
    let longest = MIN_BACKOFF.saturating_mul(1 << rounds.min(16));
    longest
        .min(MAX_BACKOFF)
        .mul_f64(0.5 + fastrand::f64() / 2.0)
}

async fn recount_nodes(connection: &Connection, sink: &Sink) -> Result<Infallible> {
    loop {
        tokio::time::sleep(NODE_COUNT_INTERVAL).await;
        sink.changes
            .send(Change::NodeCount(resource::count_nodes(connection).await?))
            .await?;
    }
}

/// Nodes are fetched one by one, as health needs them: watching all would cost each agent every
/// Node's every update.
struct WantedNodes {
    requests: mpsc::UnboundedReceiver<NodeName>,
    /// Outlives a session, so no request is lost with one.
    pending: BTreeSet<NodeName>,
}

impl WantedNodes {
    async fn fetch(&mut self, connection: &Connection, sink: &Sink) -> Result<Infallible> {
        loop {
            while let Ok(name) = self.requests.try_recv() {
                self.pending.insert(name);
            }
            let Some(name) = self.pending.first().cloned() else {
                self.pending.insert(
                    self.requests
                        .recv()
                        .await
                        .ok_or_else(|| anyhow::anyhow!("the agent has stopped"))?,
                );
                continue;
            };
            // A Node that is gone is not reported: its last address still shows that it is dead.
            if let Some(node) = resource::get_node(connection, &name).await? {
                sink.send(Kind::Node, &node).await?;
            }
            self.pending.remove(&name);
            tokio::time::sleep(NODE_FETCH_GAP).await;
        }
    }
}

impl Sink {
    async fn send(&self, kind: Kind, object: &serde_json::value::RawValue) -> Result<()> {
        if let Some(change) = resource::convert(kind, object, &self.status) {
            self.changes.send(change).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_a_limit_and_spread_over_their_upper_half() {
        fastrand::seed(1);
        for (rounds, longest) in [(0, 200), (1, 400), (5, 6400), (6, 8000), (usize::MAX, 8000)] {
            let percent = |_| backoff(rounds).as_millis() * 100 / longest;
            let waits: BTreeSet<_> = (0..1000).map(percent).collect();
            assert_eq!(waits, (50..100).collect(), "after {rounds} rounds");
        }
    }
}
