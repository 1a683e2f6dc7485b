//! The commands' answers while no agent runs. The maps say what the node does, and the snapshot
//! says whose it is.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::Result;

use crate::{
    datapath::{NodeSockets, Remains},
    health::{Mode, SavedHealth, State},
    model::{Backend, Cluster, Frontend, FrontendKind, Name, Node, SocketAddress},
    routing::{NoEvictions, Router},
    serve::admin::Filter,
    source::snapshot::{Snapshot, Store},
    view,
};

pub const NOTICE: &str = "the agent is not running; the node forwards by its pinned maps, but endpoints and health stand still";

pub struct Aftermath {
    remains: Remains,
    node: Node,
    cluster: Cluster,
    router: Router,
    health: SavedHealth,
    health_mode: Option<Mode>,
}

impl Aftermath {
    /// Without a snapshot, only the names are missing.
    pub fn read(bpffs: &Path, state_dir: &Path) -> Result<Self> {
        let remains = Remains::open(bpffs)?;
        let mut snapshot = Store::new(state_dir)
            .peek()
            .unwrap_or_else(|_| Snapshot::empty());
        let node = snapshot.own_node().cloned();
        let node = node.unwrap_or_else(|| Node::named(&snapshot.node_name));
        let (mut cluster, mut router) = (Cluster::default(), Router::default());
        for change in snapshot.take_changes() {
            cluster.apply(change, &mut |service, _| router.touch(service));
        }
        while router.poll(&cluster, &node, &NoEvictions).is_some() {}
        Ok(Self {
            remains,
            node,
            cluster,
            router,
            health: snapshot.health,
            health_mode: snapshot.health_mode,
        })
    }

    /// One that the snapshot does not explain is shown as adopted.
    pub fn frontends(&self) -> Vec<view::Frontend> {
        let saved = self
            .router
            .frontends(&self.cluster, &self.node, &NoEvictions);
        let saved =
            BTreeMap::from_iter(saved.map(|(name, it)| (it.address, (name.clone(), it.kind))));
        let describe = |(address, frontend): (&SocketAddress, &Frontend)| {
            let unknown = || {
                (
                    Name::new("(adopted)", &address.to_string()),
                    FrontendKind::Adopted,
                )
            };
            let (service, kind) = saved.get(address).cloned().unwrap_or_else(unknown);
            view::Frontend::new(
                &service,
                Frontend {
                    kind,
                    ..frontend.clone()
                },
            )
        };
        let mut all = Vec::from_iter(self.remains.frontends.iter().map(describe));
        all.sort_by(|a, b| a.service.cmp(&b.service));
        all
    }

    pub fn backends(&self) -> Vec<view::Backend> {
        let pools = self.remains.frontends.values().flat_map(Frontend::pools);
        let in_use: BTreeSet<Backend> = pools.flat_map(|pool| pool.backends.clone()).collect();
        let mut nodes = BTreeMap::from_iter(in_use.iter().map(|backend| (*backend, None)));
        nodes.extend(
            (self.router.backends()).map(|(backend, place, _)| (*backend, place.node.clone())),
        );
        let describe = |(address, node)| {
            let cause = self.health.cause_of(&address);
            let place = if in_use.contains(&address) {
                "in"
            } else {
                "not in"
            };
            view::Backend {
                address,
                node,
                health: view::Health {
                    state: cause
                        .map_or(State::Unknown, State::Evicted)
                        .name()
                        .to_owned(),
                    reason: cause.map(|cause| cause.name().to_owned()),
                    dead: false,
                    evidence: format!(
                        "as last saved, for the agent is not running; it is {place} the maps"
                    ),
                    seconds_in_state: None,
                },
                services: self.router.users_of(&address).to_vec(),
            }
        };
        nodes.into_iter().map(describe).collect()
    }

    pub fn flows(&self, filter: &Filter) -> Result<Vec<view::Flow>> {
        let mut flows = Vec::new();
        self.remains.flows().list(&mut |flow| {
            let service = self.router.service_at(&flow.original_destination);
            if filter.admits(service, Some(flow.client.ip()), Some(flow.backend.address)) {
                flows.push(view::Flow::new(service, &flow));
            }
        })?;
        Ok(flows)
    }

    pub fn status(&self) -> Result<view::Status> {
        let mut backends = BTreeMap::from(State::NAMES.map(|name| (name.to_owned(), 0)));
        for backend in self.backends() {
            *backends.entry(backend.health.state).or_default() += 1;
        }
        // The maps show only whether health was enforced.
        let mode = if self.remains.retries() {
            Mode::Enforce
        } else {
            Mode::Off
        };
        Ok(view::Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: self.node.name.clone(),
            ready: false,
            agent_stopped: true,
            problems: vec![NOTICE.to_owned()],
            health_mode: self.health_mode.unwrap_or(mode),
            source: view::Source {
                location: "the pinned maps and the snapshot".to_owned(),
                listed: false,
                seconds_since_contact: None,
                error: None,
            },
            services: self.cluster.services().len(),
            backends,
            unprobeable_nodes: Vec::new(),
            node_port_addresses: self.remains.node_port_addresses()?,
            node_sockets: NodeSockets::default(),
            segment: None,
            announcement: None,
            interfaces: self.remains.interfaces()?,
            maps: self.remains.fill.iter().map(view::MapFill::from).collect(),
            unsupported: [],
            conflicts: self.router.conflicts().collect(),
        })
    }
}
