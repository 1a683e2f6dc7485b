//! Starting: from whatever the kernel and the disk have kept, before any apiserver has answered.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::DirBuilder,
    net::SocketAddr,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use anyhow::Result;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
};

use super::{Agent, Inputs, allocator, saver::Saver};
use crate::{
    datapath::{self, Datapath, Network, Repairs},
    health::{self, Clock, Mode, Monitor, prober},
    model::{Cluster, Node},
    routing::Router,
    serve::{self, health::Readiness, metrics::Metrics, node_ports::HealthCheckPorts},
    source::{
        SharedStatus,
        apiserver::{self, Credentials},
        files::{self, Manifests},
        snapshot::Store,
    },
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
    pub node_name: String,
    pub state_dir: PathBuf,
    pub datapath: datapath::Options,
    pub health_mode: Mode,
    pub health: health::Settings,
    pub healthz_address: SocketAddr,
    pub metrics_address: SocketAddr,
}

pub async fn run(config: Config) -> Result<()> {
    allocator::map_large_blocks_apart();
    let (terminate, interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    // Before the snapshot is touched, which may be another agent's.
    let preflight = Datapath::prepare(&config.datapath)?;

    let store = Store::new(&config.state_dir);
    let mut cluster = Cluster::default();
    let mut snapshot = store.read(&config.node_name);
    snapshot
        .iter_mut()
        .flat_map(|snapshot| snapshot.take_changes())
        .for_each(|change| cluster.apply(change, &mut |_| {}));
    let node = cluster
        .node(&config.node_name)
        .cloned()
        .unwrap_or_else(|| Node::named(&config.node_name));

    let (datapath, rings, network) =
        Datapath::open(preflight, &config.datapath, node.addresses.to_vec()).await?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        node = config.node_name,
        "the programs are attached"
    );
    if let Some(problem) = datapath.cgroup_problem() {
        tracing::error!("not ready: {problem}");
    }

    let source_status = SharedStatus::default();
    let (change_sender, changes) = mpsc::channel(CHANGE_QUEUE);
    let apiserver = match config.source {
        Source::Apiserver(credentials) => Some(apiserver::spawn(
            credentials,
            &config.node_name,
            change_sender,
            source_status.clone(),
        )),
        Source::Files(manifests) => {
            files::watch(manifests, change_sender, source_status.clone()).map(|()| None)?
        }
    };

    let (readiness, readiness_receiver) = watch::channel(Readiness {
        not_ready_reason: Some("starting".to_owned()),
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

    let prober = prober::spawn()?;
    let metrics = Metrics::default();
    let saved_revision = snapshot.as_ref().map(|snapshot| snapshot.revision);
    let (saved_verdicts, memory, switched_mode) = snapshot
        .map(|snapshot| (snapshot.verdicts, snapshot.health, snapshot.health_mode))
        .unwrap_or_default();
    let mut agent = Agent {
        monitor: Monitor::new(config.health.clone(), node.name.clone()),
        cluster,
        node,
        router: Router::default(),
        revision: datapath.revision().max(saved_revision.unwrap_or(0)),
        datapath,
        is_listed: false,
        is_complete: false,
        overflows: BTreeMap::new(),
        failing_open: BTreeSet::new(),
        clock: Clock::start(),
        health_settings: config.health,
        configured_mode: config.health_mode,
        switched_mode,
        probes: prober.probes,
        apiserver,
        source_status,
        saver: Saver::new(store, metrics.snapshot_errors.clone()),
        network: Network::default(),
        readiness,
        health_checks: HealthCheckPorts::new(readiness_receiver),
        tracers: Vec::new(),
        metrics,
        repairs: Repairs::default(),
        audit_error: None,
    };
    agent.resume(saved_revision, saved_verdicts, memory);
    agent.on_network(network.borrow().clone());

    agent
        .run(Inputs {
            changes,
            rings,
            outcomes: prober.outcomes,
            network,
            requests,
            scrapes,
            terminate,
            interrupt,
        })
        .await
}
