//! The shell around the reconciler: one task that waits for inputs and carries out effects.

mod admin;
mod allocator;
mod effects;
mod metrics;
mod peers;
mod report;
mod saver;
mod start;
mod trace;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::{
    signal::unix::Signal,
    sync::{mpsc, oneshot, watch},
    time::sleep_until,
};

pub use self::start::{Config, Source, run};
use self::{effects::Outputs, trace::Tracers};
use crate::{
    announce::Announcer,
    datapath::{Datapath, Network, Repairs, Rings},
    health::{Clock, prober::Outcomes},
    model::{Change, NodeName},
    peers::Peers,
    problem::Problem,
    reconciler::{Reconciler, SaveCost},
    serve::{
        admin::{Request, Responder},
        metrics::Metrics,
    },
    source::SharedStatus,
    surroundings::Surroundings,
};

/// An audit reads every entry, so the more there are, the longer it waits.
const MIN_AUDIT_GAP: Duration = Duration::from_millis(600);
const AUDIT_GAP_PER_ENTRY: Duration = Duration::from_micros(120);
/// Changes taken in one go, so that a Service with many is routed once, yet probes go on.
const MAX_BATCH: usize = 256;

struct Agent {
    reconciler: Reconciler,
    clock: Clock,
    datapath: Datapath,
    /// `None` without `--announce`.
    announcer: Option<Announcer>,
    outputs: Outputs,
    tracers: Tracers,
    metrics: Metrics,
    source_status: SharedStatus,
    network: Network,
    peers: Peers,
    surroundings: Surroundings,
    /// Those that have been logged.
    conflicts: Vec<Problem>,
    /// What the audits have put right, and why the last one failed.
    repairs: Repairs,
    audit_problem: Option<Problem>,
}

/// All that can wake the agent.
struct Inputs {
    changes: mpsc::Receiver<Change>,
    rings: Rings,
    outcomes: mpsc::UnboundedReceiver<Outcomes>,
    network: watch::Receiver<Network>,
    surroundings: mpsc::Receiver<Surroundings>,
    requests: mpsc::Receiver<(Request, Responder)>,
    scrapes: mpsc::Receiver<oneshot::Sender<String>>,
    wanted_nodes: mpsc::UnboundedReceiver<NodeName>,
    terminate: Signal,
    interrupt: Signal,
}

impl Agent {
    /// Runs until a signal. Leaving detaches nothing: the kernel forwards on without us.
    async fn run(mut self, mut inputs: Inputs) -> Result<()> {
        let mut next_audit = Instant::now() + MIN_AUDIT_GAP;
        loop {
            if Instant::now() >= next_audit {
                // The gap counts from the end, so that a slow audit leaves time for other work.
                let gap = self.audit();
                next_audit = Instant::now() + gap;
            }
            self.settle();
            let due = self
                .reconciler
                .next_due()
                .map(|due| self.clock.instant(due));
            let wake = due.into_iter().fold(next_audit, Instant::min);
            tokio::select! {
                change = inputs.changes.recv() => self.on_changes(change.context("the source has stopped")?, &mut inputs.changes),
                backends = inputs.rings.signals.next() => for backend in backends {
                    self.reconciler.on_signal(&backend, self.clock.now(), self.datapath.traffic());
                },
                outcomes = inputs.outcomes.recv() => self.on_outcomes(outcomes.context("the prober has stopped")?, &mut inputs.outcomes),
                changed = inputs.network.changed() => {
                    changed.context("the interface task has stopped")?;
                    self.on_network(inputs.network.borrow_and_update().clone());
                }
                Some(surroundings) = inputs.surroundings.recv() => self.surroundings = surroundings,
                Some(name) = inputs.wanted_nodes.recv() => self.reconciler.want_node(name),
                Some((request, responder)) = inputs.requests.recv() => self.on_request(request, responder),
                decisions = inputs.rings.trace.next() => self.tracers.show(decisions, self.reconciler.router()),
                Some(scrape) = inputs.scrapes.recv() => drop(scrape.send(self.scrape())),
                Some(result) = self.outputs.saver.finished() => self.on_saved(result),
                Some(survey) = self.outputs.surveys.join_next() => {
                    let result = survey?.inspect_err(|error| tracing::error!("cannot survey the connections: {error:#}"));
                    self.reconciler.on_survey(result.ok(), self.clock.now(), self.datapath.traffic());
                }
                () = sleep_until(wake.into()) => {}
                _ = inputs.terminate.recv() => break,
                _ = inputs.interrupt.recv() => break,
            }
        }
        if let Some(announcer) = self.announcer.take() {
            announcer.hand_over().await;
        }
        tracing::info!("stopping; the kernel goes on forwarding");
        self.datapath.set_tracing(false);
        self.outputs.saver.finished().await;
        self.outputs
            .saver
            .start(self.reconciler.snapshot(self.clock.now()));
        if let Some(result) = self.outputs.saver.finished().await {
            self.on_saved(result);
        }
        Ok(())
    }

    fn on_changes(&mut self, first: Change, more: &mut mpsc::Receiver<Change>) {
        let started = Instant::now();
        let (mut is_listing, mut is_news, mut has_nodes) = (false, false, false);
        let more = std::iter::from_fn(|| more.try_recv().ok());
        for change in std::iter::once(first).chain(more).take(MAX_BATCH) {
            is_listing |= matches!(change, Change::Listed(_));
            has_nodes |= matches!(change, Change::Node(..));
            is_news |= self
                .reconciler
                .on_change(change, self.clock.now(), self.datapath.traffic());
        }
        self.settle();
        if has_nodes {
            self.tell_peers_of_nodes();
        }
        let seconds = started.elapsed().as_secs_f64();
        if is_listing {
            self.metrics.sync_duration_seconds.observe(seconds);
        } else if is_news {
            self.metrics.programming_duration_seconds.observe(seconds);
        }
    }

    fn on_outcomes(&mut self, first: Outcomes, more: &mut mpsc::UnboundedReceiver<Outcomes>) {
        let more = std::iter::from_fn(|| more.try_recv().ok()).flatten();
        for (probe, outcome) in first.into_iter().chain(more) {
            self.reconciler
                .on_outcome(&probe, outcome, self.clock.now(), self.datapath.traffic());
        }
    }

    fn on_saved(&mut self, result: Result<SaveCost, Problem>) {
        self.metrics.snapshot_errors.inc_by(result.is_err().into());
        self.reconciler.on_saved(result);
    }

    fn on_network(&mut self, network: Network) {
        if network.uplinks_restored != self.network.uplinks_restored {
            self.reconciler.on_link_restored(self.clock.now());
        }
        self.outputs
            .health_checks
            .set_addresses(&network.health_check_addresses);
        self.reconciler.on_local_addresses(&network.addresses);
        self.peers.set_links(&network.segment_links);
        self.network = network;
        self.publish_readiness();
    }

    fn review_conflicts(&mut self) {
        let served = &self.network.node_port_addresses;
        let conflicts = self.surroundings.conflicts(&self.reconciler, Some(served));
        for conflict in conflicts.iter().filter(|new| !self.conflicts.contains(new)) {
            tracing::warn!("{conflict}");
        }
        self.conflicts = conflicts;
    }

    /// Returns how long to wait for the next one.
    fn audit(&mut self) -> Duration {
        match self.datapath.audit() {
            Ok(repairs) => {
                repairs.log();
                (self.repairs, self.audit_problem) = (self.repairs + repairs, None);
            }
            Err(error) => {
                let problem = Problem::without_cure(error.context("cannot audit the maps"));
                if self.audit_problem.as_ref() != Some(&problem) {
                    tracing::error!("{problem}");
                }
                self.audit_problem = Some(problem);
            }
        }
        self.reconciler.retry_overflows();
        self.review_conflicts();
        self.publish_readiness();
        if self.tracers.drop_gone() {
            self.datapath.set_tracing(false);
        }
        let entries: usize = self.datapath.fill().iter().map(|fill| fill.entries).sum();
        MIN_AUDIT_GAP + AUDIT_GAP_PER_ENTRY * entries as u32
    }
}
