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

use super::{Agent, Inputs, SWEEP_INTERVAL, allocator, saver::Saver};
use crate::{
    datapath::{self, Datapath, Network, Repairs},
    health::{self, Clock, Memory, Mode, Monitor, prober},
    model::{Change, Cluster, Node},
    routing::{self, Evictions, NoEvictions, Router},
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
    let permit = Datapath::prepare(&config.datapath)?;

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
        Datapath::open(permit, &config.datapath, node.addresses.to_vec()).await?;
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
        obstacle: Some("starting".to_owned()),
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
    let (memory, switched_mode) = snapshot
        .map(|snapshot| (snapshot.health, snapshot.health_mode))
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
        flow_fill: Vec::new(),
    };
    agent.resume(saved_revision, memory);
    agent.on_network(network.borrow().clone());

    let sweep = tokio::time::interval(SWEEP_INTERVAL);
    agent
        .run(Inputs {
            changes,
            rings,
            outcomes: prober.outcomes,
            network,
            requests,
            scrapes,
            sweep,
            terminate,
            interrupt,
        })
        .await
}

impl Agent {
    /// Serves from the snapshot, which is in `cluster`, and from the pinned maps.
    ///
    /// The snapshot is saved a little after the maps change, so after a crash it may be behind.
    /// Applying it then would bring back backends that the apiserver has removed. Wherever the two
    /// differ the maps are believed, and their frontends adopted as they stand.
    fn resume(&mut self, saved_revision: Option<u64>, memory: Memory) {
        let is_current = saved_revision == Some(self.revision);
        self.is_complete = is_current;
        if !is_current {
            self.drop_services_that_differ(&memory);
        }
        if let Some(mode) = self.switched_mode {
            tracing::warn!(
                "health is switched to {}, overriding --health; `lb-agent health reset` undoes that",
                mode.name()
            );
        }
        self.datapath.set_revision(self.revision);
        self.datapath.set_retry(self.mode() == Mode::Enforce);
        self.monitor.set_node_count(self.cluster.node_count());
        self.monitor.recall_from(memory);
        self.cluster
            .services()
            .for_each(|service| self.router.touch(&service.name));
        self.reroute();

        let unexplained: Vec<_> = self
            .datapath
            .frontends()
            .filter(|frontend| self.router.owner(&frontend.address).is_none())
            .collect();
        let adopted = if is_current { 0 } else { unexplained.len() };
        for frontend in unexplained {
            if is_current {
                self.datapath.withdraw(&frontend.address);
            } else {
                self.router.adopt(frontend);
            }
        }
        self.reroute();
        self.monitor.recall_from(Memory::default());
        if is_current {
            self.datapath.set_synced();
        }
        if self.datapath.is_synced() {
            tracing::info!(
                services = self.cluster.services().len(),
                adopted_frontends = adopted,
                "serving from saved state"
            );
        }
        self.learn_apiservers();
        allocator::release_free_memory();
    }

    fn drop_services_that_differ(&mut self, memory: &Memory) {
        let health: &dyn Evictions = if self.mode() == Mode::Enforce {
            memory
        } else {
            &NoEvictions
        };
        let differing = self.cluster.services().filter(|service| {
            let routes = routing::route(
                service,
                self.cluster.slices(&service.name),
                &self.node,
                health,
            );
            !routes
                .frontends
                .iter()
                .all(|frontend| self.datapath.holds(frontend))
        });
        for name in differing
            .map(|service| service.name.clone())
            .collect::<Vec<_>>()
        {
            self.cluster.apply(Change::Service(name, None), &mut |_| {});
        }
    }
}
