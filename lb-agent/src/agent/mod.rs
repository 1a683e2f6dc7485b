//! The one task that owns the agent's state, and joins the other modules with channels.

mod admin;
mod allocator;
mod health;
mod metrics;
mod resume;
mod saver;
mod start;
mod sync;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::{
    signal::unix::Signal,
    sync::{mpsc, oneshot, watch},
    time::sleep_until,
};

use self::saver::Saver;
pub use self::start::{Config, Source, run};
use crate::{
    datapath::{Datapath, Network, Overflow, Repairs, Rings},
    health::{Clock, Mode, Monitor, Probe, Settings, prober::Outcomes},
    model::{Change, Cluster, Name, Node, SocketAddress},
    routing::Router,
    serve::{
        admin::{Filter, Request, Responder},
        health::Readiness,
        metrics::Metrics,
        node_ports::HealthCheckPorts,
    },
    source::{SharedStatus, apiserver},
};

/// An audit reads every entry, so the more there are, the longer it waits.
const MIN_AUDIT_GAP: Duration = Duration::from_millis(600);
const AUDIT_GAP_PER_ENTRY: Duration = Duration::from_micros(120);

struct Agent {
    cluster: Cluster,
    /// This node. Until its Node is known, only the name.
    node: Node,
    router: Router,
    datapath: Datapath,
    /// Counts the source's updates; see `State::revision`.
    revision: u64,
    /// Whether the source has been listed in full since the start.
    is_listed: bool,
    /// Whether `cluster` is whole: listed, or from a snapshot that the maps were not ahead of.
    is_complete: bool,
    overflows: BTreeMap<SocketAddress, (Name, Overflow)>,
    failing_open: BTreeSet<SocketAddress>,

    clock: Clock,
    monitor: Monitor,
    health_settings: Settings,
    configured_mode: Mode,
    switched_mode: Option<Mode>,
    probes: mpsc::UnboundedSender<Probe>,

    apiserver: Option<apiserver::Handle>,
    source_status: SharedStatus,
    saver: Saver,
    network: Network,
    readiness: watch::Sender<Readiness>,
    health_checks: HealthCheckPorts,
    tracers: Vec<(Filter, Responder)>,
    metrics: Metrics,
    repairs: Repairs,
    audit_error: Option<String>,
}

/// All that can wake the agent.
struct Inputs {
    changes: mpsc::Receiver<Change>,
    rings: Rings,
    outcomes: mpsc::UnboundedReceiver<Outcomes>,
    network: watch::Receiver<Network>,
    requests: mpsc::Receiver<(Request, Responder)>,
    scrapes: mpsc::Receiver<oneshot::Sender<String>>,
    terminate: Signal,
    interrupt: Signal,
}

impl Agent {
    /// Runs until a signal. Leaving detaches nothing: the kernel forwards on without us.
    async fn run(mut self, mut inputs: Inputs) -> Result<()> {
        let mut next_audit = Instant::now() + MIN_AUDIT_GAP;
        loop {
            self.settle();
            let next_probe = self.monitor.next_due().map(|due| self.clock.instant(due));
            let wake = [next_probe, self.saver.due()]
                .into_iter()
                .flatten()
                .fold(next_audit, Instant::min);
            tokio::select! {
                change = inputs.changes.recv() => self.on_changes(change.context("the source has stopped")?, &mut inputs.changes),
                backends = inputs.rings.signals.next() => self.on_signals(backends),
                outcome = inputs.outcomes.recv() => self.on_outcomes(outcome.context("the prober has stopped")?, &mut inputs.outcomes),
                changed = inputs.network.changed() => {
                    changed.context("the interface task has stopped")?;
                    self.on_network(inputs.network.borrow_and_update().clone());
                }
                Some((request, responder)) = inputs.requests.recv() => self.on_request(request, responder),
                decisions = inputs.rings.trace.next() => self.on_decisions(decisions),
                Some(scrape) = inputs.scrapes.recv() => drop(scrape.send(self.scrape())),
                () = self.saver.finished() => {}
                () = sleep_until(wake.into()) => {}
                _ = inputs.terminate.recv() => break,
                _ = inputs.interrupt.recv() => break,
            }
            if Instant::now() >= next_audit {
                next_audit = Instant::now() + self.audit();
            }
        }
        tracing::info!("stopping; the kernel goes on forwarding");
        self.datapath.set_tracing(false);
        self.saver.finished_or_idle().await;
        self.save();
        self.saver.finished_or_idle().await;
        Ok(())
    }

    /// Does all that follows from the last input.
    fn settle(&mut self) {
        self.send_probes();
        self.reroute();
        if self.saver.is_due(self.monitor.memory_version()) {
            self.save();
        }
    }

    fn on_network(&mut self, network: Network) {
        if network.uplinks_restored != self.network.uplinks_restored {
            self.monitor.on_link_restored(self.clock.now());
        }
        self.health_checks
            .set_addresses(&network.node_port_addresses);
        self.network = network;
        self.publish_readiness();
    }

    /// Returns how long to wait for the next one.
    fn audit(&mut self) -> Duration {
        match self.datapath.audit() {
            Ok(repairs) => {
                repairs.log();
                self.repairs = self.repairs + repairs;
                self.audit_error = None;
            }
            Err(error) => {
                let error = format!("cannot audit the maps: {error:#}");
                if self.audit_error.as_ref() != Some(&error) {
                    tracing::error!("{error}");
                }
                self.audit_error = Some(error);
            }
        }
        // Room may have come free.
        self.overflows
            .values()
            .for_each(|(service, _)| self.router.touch(service));
        self.drop_gone_tracers();
        let entries: usize = self.datapath.fill().iter().map(|fill| fill.entries).sum();
        MIN_AUDIT_GAP + AUDIT_GAP_PER_ENTRY * entries as u32
    }

    fn publish_readiness(&self) {
        let failed_uplink = self
            .network
            .interfaces
            .iter()
            .find(|interface| interface.role == "uplink" && interface.tc == "failed");
        let not_ready_reason = None
            .or_else(|| self.datapath.cgroup_problem().map(str::to_owned))
            .or_else(|| {
                failed_uplink.map(|uplink| format!("cannot attach to the uplink {}", uplink.name))
            })
            .or_else(|| {
                (!self.datapath.is_synced())
                    .then(|| "waiting for the first full list of Services".to_owned())
            });
        self.readiness.send_replace(Readiness {
            not_ready_reason,
            node_eligible: !self.node.leaving,
        });
    }
}
