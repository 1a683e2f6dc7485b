//! Starting: from whatever the kernel and the disk have kept, before any apiserver has answered.

use std::{fs::DirBuilder, net::SocketAddr, os::unix::fs::DirBuilderExt, path::PathBuf};

use anyhow::Result;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
};

use super::{Agent, Inputs, Outputs, Tracers, allocator, saver::Saver};
use crate::{
    announce::{self, Announcer},
    datapath::{self, Datapath, Repairs},
    health::{self, Clock, Mode, prober},
    model::NodeName,
    peers::{self, Peers},
    problem::NotReady,
    reconciler::{self, Reconciler},
    serve::{self, health::Readiness, metrics::Metrics, node_ports::HealthCheckPorts},
    source::{
        SharedStatus,
        apiserver::{self, Credentials},
        files::{self, Manifests},
        snapshot::{Snapshot, Store},
    },
    surroundings::{self, Surroundings},
};

/// Changes that may wait for the agent before the source has to.
const CHANGE_QUEUE: usize = 1024;
const REQUEST_QUEUE: usize = 16;

pub enum Source {
    Apiserver(Credentials),
    Files(Manifests),
}

pub struct Config {
    pub source: Source,
    pub writes_events: bool,
    pub node_name: String,
    pub state_dir: PathBuf,
    pub datapath: datapath::Options,
    pub health_mode: Mode,
    pub health: health::Settings,
    pub peers: peers::Options,
    pub healthz_address: SocketAddr,
    pub metrics_address: SocketAddr,
}

pub async fn run(config: Config) -> Result<()> {
    allocator::map_large_blocks_apart();
    // The parser of manifests allocates so much that it is faster with a heap of its own.
    if matches!(config.source, Source::Apiserver(_)) {
        allocator::share_one_heap();
    }
    let (terminate, interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let key = peers::Key::read(config.peers.peer_key_file.as_deref())?;
    // Before the snapshot is touched, which may be another agent's.
    let preflight = Datapath::prepare(&config.datapath)?;

    let store = Store::new(&config.state_dir);
    let snapshot = store.read(&config.node_name);
    let own_node = snapshot.as_ref().and_then(Snapshot::own_node);
    let addresses = own_node.map(|node| node.addresses.to_vec());

    // The apiserver's task first runs while the programs are verified. No thread may start earlier.
    let node_name = NodeName::from(&*config.node_name);
    let source_status = SharedStatus::default();
    let (change_sender, changes) = mpsc::channel(CHANGE_QUEUE);
    let (apiserver, files) = match config.source {
        Source::Apiserver(credentials) => {
            let (name, status) = (node_name.clone(), source_status.clone());
            let hints = apiserver::spawn(
                credentials,
                name,
                change_sender,
                status,
                config.writes_events,
            );
            (Some(hints), None)
        }
        Source::Files(manifests) => (None, Some((manifests, change_sender))),
    };
    let (datapath, rings, network) =
        Datapath::open(preflight, &config.datapath, addresses.unwrap_or_default()).await?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        node = config.node_name,
        "the programs are attached"
    );
    if let Some(problem) = datapath.cgroup_problem() {
        tracing::error!("not ready: {problem}");
    }

    if let Some((manifests, change_sender)) = files {
        files::watch(manifests, change_sender, source_status.clone())?;
    }

    let (readiness, readiness_receiver) = watch::channel(Readiness {
        not_ready: Some(NotReady::Starting),
        node_eligible: true,
    });
    let (request_sender, requests) = mpsc::channel(REQUEST_QUEUE);
    let (scrape_sender, scrapes) = mpsc::channel(REQUEST_QUEUE);
    serve::health::spawn(config.healthz_address, readiness_receiver.clone());
    serve::metrics::spawn(config.metrics_address, scrape_sender);
    // A disk that is full or read-only must not stop the forwarding. Saving reports it.
    let _ = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&config.state_dir);
    if let Err(error) = serve::admin::spawn(&config.state_dir, request_sender) {
        tracing::warn!("{error:#}; status and the other commands will not work");
    }

    let scope = announce::Scope {
        ranges: config.peers.announce.clone(),
        class: config.peers.load_balancer_class.clone(),
    };
    let (prober, clock) = (prober::spawn()?, Clock::start());
    let direct_return = config.peers.policy();
    let (name, maps) = (node_name.clone(), datapath.direct_maps());
    let (peers, wanted_nodes) = Peers::new(name, config.peers, key, &config.health, maps);
    let channels = announce::Channels {
        segment: peers.segment.clone(),
        network: network.clone(),
        offer: peers.offer.clone(),
    };
    let announced = datapath.announced().clone();
    let announcer = Announcer::start(node_name.clone(), scope.clone(), announced, channels).await?;
    let settings = reconciler::Config {
        direct_return,
        node_name,
        health_mode: config.health_mode,
        health: config.health,
        fetches_nodes: apiserver.is_some(),
        announce: scope,
    };
    let mut agent = Agent {
        reconciler: Reconciler::resume(settings, snapshot, datapath.pinned(), clock.now()),
        clock,
        datapath,
        announcer,
        outputs: Outputs {
            probes: prober.probes,
            apiserver,
            saver: Saver::new(store),
            surveys: tokio::task::JoinSet::new(),
            readiness,
            health_checks: HealthCheckPorts::new(readiness_receiver),
        },
        tracers: Tracers::default(),
        metrics: Metrics::default(),
        source_status,
        network: network.borrow().clone(),
        peers,
        surroundings: Surroundings::default(),
        conflicts: Vec::new(),
        repairs: Repairs::default(),
        audit_problem: None,
    };
    (agent.reconciler).on_local_addresses(&agent.network.addresses);
    agent.settle();
    agent.on_network(network.borrow().clone());

    agent
        .run(Inputs {
            changes,
            rings,
            outcomes: prober.outcomes,
            network,
            surroundings: surroundings::watch(config.datapath.pins.bpffs.clone())?,
            requests,
            scrapes,
            wanted_nodes,
            terminate,
            interrupt,
        })
        .await
}
