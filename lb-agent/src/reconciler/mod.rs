//! Every decision of the agent. It has no I/O and no clock.
//!
//! Changes, evidence and the time go in through the `on_*` methods. [`Effect`]s come out of
//! [`Reconciler::poll`], which is to be called until it returns `None`: after each input, and again
//! at [`Reconciler::next_due`].

mod changes;
mod effect;
mod health;
mod report;
mod resume;
mod saving;
mod services;
#[cfg(test)]
mod simulation;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub use self::saving::SaveCost;
use self::saving::{Saving, Urgency};
pub use self::{
    effect::{Effect, Tally},
    health::CHECK_FAILED,
    resume::Pinned,
};
use crate::{
    announce::{Catalogue, Scope, Wanted},
    events::{Notice, Reason},
    health::{Mode, Moment, Monitor, Observer, SavedHealth, Settings},
    model::{Cluster, Frontend, Name, Node, NodeName, Overflow, SocketAddress},
    routing::{DirectReturn, Router, Update},
};

#[derive(Clone)]
pub struct Config {
    pub node_name: NodeName,
    pub health_mode: Mode,
    pub health: Settings,
    /// Whether the source can fetch a Node again, as an apiserver can and a file cannot.
    pub fetches_nodes: bool,
    pub direct_return: DirectReturn,
    pub announce: Scope,
}

pub struct Reconciler {
    config: Config,
    cluster: Cluster,
    /// This node. Until its Node is known, only the name.
    node: Node,
    basis: Basis,
    router: Router,
    monitor: Monitor,
    announced: Catalogue,
    /// What the operator has switched health to, overriding the flag.
    switched_mode: Option<Mode>,
    maps: MapsState,
    saving: Saving,
    /// What is to be wound up once every Service has been routed.
    milestone: Option<Milestone>,
    effects: VecDeque<Effect>,
}

/// Where the objects in `cluster` come from.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Basis {
    /// There was no snapshot that held any.
    Nothing,
    /// A snapshot of this revision, which the maps were ahead of.
    OlderSnapshot(u64),
    Snapshot,
    /// The source has been listed in full since the start.
    Listing,
}

#[derive(Clone, Copy)]
enum Milestone {
    Resumed,
    Listed,
}

/// What is known of the maps beyond their entries.
#[derive(Default)]
struct MapsState {
    /// These three are as in `lb_common::State`.
    revision: u64,
    verdicts: u64,
    is_synced: bool,
    is_uncommitted: bool,
    overflows: BTreeMap<SocketAddress, (Name, Overflow)>,
    failing_open: BTreeSet<SocketAddress>,
}

impl Reconciler {
    /// The next thing to do. Services are routed one at a time, as their effects are taken.
    pub fn poll(&mut self, now: Moment, observer: &impl Observer) -> Option<Effect> {
        while self.effects.is_empty() {
            if let Some(event) = self.monitor.poll_event() {
                self.on_health_event(event, now, observer);
                continue;
            }
            let health = self.monitor.evictions_in(self.mode());
            if let Some((service, updates)) = self.router.poll(&self.cluster, &self.node, health) {
                (self.announced).review(&service, &self.cluster, &self.node, health);
                for update in updates {
                    self.on_update(&service, update, now);
                }
            } else if std::mem::take(&mut self.maps.is_uncommitted) {
                return Some(Effect::Commit);
            } else if let Some(milestone) = self.milestone.take() {
                self.wind_up(milestone);
            } else if let Some(wanted) = self.poll_wanted() {
                return Some(Effect::Announce(wanted));
            } else if let Some(probe) = self.monitor.poll_probe(now, observer) {
                self.send_probe(probe, now, observer);
            } else if let Some(survey) = self.poll_survey(now) {
                return Some(Effect::Survey(survey));
            } else if !self.monitor.has_events() {
                return self.poll_save(now);
            }
        }
        self.effects.pop_front()
    }

    fn poll_wanted(&mut self) -> Option<Wanted> {
        let is_complete = matches!(self.basis, Basis::Snapshot | Basis::Listing);
        self.announced.poll(&self.cluster, &self.node, is_complete)
    }

    pub fn next_due(&self) -> Option<Moment> {
        let due = [self.monitor.next_due(), self.saving.due()];
        due.into_iter().flatten().min()
    }

    fn on_update(&mut self, service: &Name, update: Update, now: Moment) {
        self.maps.is_uncommitted = true;
        let effect = match update {
            Update::Track {
                backend,
                placement,
                judged,
            } => {
                if judged && self.mode() != Mode::Off {
                    self.monitor.track(backend, placement, now);
                } else {
                    self.monitor.forget(&backend);
                }
                Effect::WatchTraffic(backend)
            }
            Update::Forget(backend) => {
                self.monitor.unlist(&backend, now);
                Effect::UnwatchTraffic(backend)
            }
            Update::Program(frontend, replaces) => {
                self.note_failing_open(service, &frontend);
                Effect::Program(service.clone(), frontend, replaces)
            }
            Update::Withdraw(address) => {
                self.maps.overflows.remove(&address);
                self.maps.failing_open.remove(&address);
                Effect::Withdraw(address)
            }
            Update::Placements(backends) => Effect::Place(service.clone(), backends),
            Update::HealthCheck(check) => Effect::HealthCheck(service.clone(), check),
            Update::CheckTargets(targets) => return self.set_check_targets(service, targets, now),
            Update::Conflict(conflict) => {
                tracing::warn!("{conflict}");
                // Whoever may read the loser's Events need not learn of other namespaces.
                let detail = format!("{} belongs to another Service", conflict.frontend);
                Effect::Record(Notice::new(&conflict.loser, Reason::CannotServe, detail))
            }
        };
        self.effects.push_back(effect);
    }

    fn note_failing_open(&mut self, service: &Name, frontend: &Frontend) {
        let address = frontend.address;
        if !frontend.pools().any(|pool| pool.fail_open) {
            self.maps.failing_open.remove(&address);
        } else if self.maps.failing_open.insert(address) {
            tracing::warn!(
                "Service {service}: every backend of {address} is evicted, so all are in use"
            );
            self.record(service, Reason::AllBackendsEvicted, address);
        }
    }

    /// Tells what did not fit, if anything, after each [`Effect::Program`].
    pub fn on_programmed(
        &mut self,
        service: Name,
        address: SocketAddress,
        overflow: Option<Overflow>,
    ) {
        let overflows = &mut self.maps.overflows;
        let Some(overflow) = overflow else {
            if overflows.remove(&address).is_some() {
                tracing::info!("Service {service}: {address} fits the maps again");
            }
            return;
        };
        if overflows
            .insert(address, (service.clone(), overflow))
            .is_none()
        {
            let problem = overflow.problem(&service, &address);
            tracing::error!("{problem}");
            self.record(&service, Reason::CannotServe, problem);
        }
    }

    fn record(&mut self, service: &Name, reason: Reason, detail: impl ToString) {
        let notice = Notice::new(service, reason, detail);
        self.effects.push_back(Effect::Record(notice));
    }

    /// Room may have come free in the maps.
    pub fn retry_overflows(&mut self) {
        for (service, _) in self.maps.overflows.values() {
            self.router.touch(service);
        }
    }

    fn wind_up(&mut self, milestone: Milestone) {
        let services = self.cluster.services().len();
        self.announced.touch();
        if !self.maps.is_synced && matches!(self.basis, Basis::Snapshot | Basis::Listing) {
            self.maps.is_synced = true;
            self.effects.push_back(Effect::SetSynced);
        }
        match milestone {
            Milestone::Resumed => {
                // An application probe that is no longer sent cannot go on evicting.
                self.monitor
                    .remembered_checks()
                    .for_each(|service| self.router.touch(service));
                self.monitor.recall_from(SavedHealth::default());
                if self.maps.is_synced {
                    let adopted_frontends = self.router.adopted_frontends();
                    tracing::info!(services, adopted_frontends, "serving from saved state");
                }
            }
            Milestone::Listed => tracing::info!(services, "the maps hold the full list"),
        }
        self.effects
            .extend([Effect::ReviewReadiness, Effect::ReleaseMemory]);
    }
}
