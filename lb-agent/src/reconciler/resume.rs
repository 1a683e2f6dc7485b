//! Taking up from the snapshot and the pinned maps, which a crash may have left at odds.
//!
//! The snapshot is saved a little after the maps change, so after a crash it may be behind.
//! Applying it then would bring back backends that the apiserver has removed. Wherever the two
//! differ the maps are believed, and their frontends are adopted as they stand until the next list.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Basis, Config, Effect, MapsState, Milestone, Reconciler, Saving, Urgency};
use crate::{
    announce::Catalogue,
    health::{Mode, Moment, Monitor, SavedHealth},
    model::{Cluster, Frontend, Name, Node, SocketAddress},
    routing::{self, Evictions, NoEvictions, Router},
    source::snapshot::Snapshot,
};

/// What an earlier agent has left in the maps. After a reboot it is the default.
#[derive(Default)]
pub struct Pinned {
    pub revision: u64,
    pub verdicts: u64,
    pub is_synced: bool,
    pub frontends: BTreeMap<SocketAddress, Frontend>,
}

impl Reconciler {
    pub fn resume(config: Config, snapshot: Option<Snapshot>, pinned: Pinned, now: Moment) -> Self {
        let mut snapshot = snapshot.unwrap_or_else(Snapshot::empty);
        let mut cluster = Cluster::default();
        for change in snapshot.take_changes() {
            cluster.apply(change, &mut |_, _| {});
        }
        let basis = if snapshot.partial {
            Basis::Nothing
        } else if snapshot.revision < pinned.revision {
            Basis::OlderSnapshot(snapshot.revision)
        } else {
            Basis::Snapshot
        };
        let node = cluster.node(&config.node_name).cloned();
        let mut reconciler = Self {
            monitor: Monitor::new(config.health.clone(), config.node_name.clone()),
            announced: Catalogue::new(config.announce.clone()),
            node: node.unwrap_or_else(|| Node::named(&config.node_name)),
            router: Router::new(config.direct_return.clone()),
            config,
            cluster,
            basis,
            switched_mode: snapshot.health_mode,
            maps: MapsState {
                revision: pinned.revision.max(snapshot.revision),
                verdicts: pinned.verdicts.max(snapshot.verdicts),
                is_synced: pinned.is_synced,
                ..MapsState::default()
            },
            saving: Saving::new(now),
            milestone: Some(Milestone::Resumed),
            effects: VecDeque::new(),
        };
        let has_unsaved_verdicts = pinned.verdicts > snapshot.verdicts;
        reconciler.take_over(pinned.frontends, snapshot.health, has_unsaved_verdicts);
        reconciler
    }

    fn take_over(
        &mut self,
        held: BTreeMap<SocketAddress, Frontend>,
        mut health: SavedHealth,
        has_unsaved_verdicts: bool,
    ) {
        if let Some(mode) = self.switched_mode {
            tracing::warn!(
                "health is switched to {}, overriding --health; `lb-agent health reset` undoes that",
                mode.name()
            );
        }
        let is_enforced = self.mode() == Mode::Enforce;
        self.effects.extend([
            Effect::SetRevision(self.maps.revision),
            Effect::SetVerdicts(self.maps.verdicts),
            Effect::SetRetry(is_enforced),
        ]);
        if self.basis == Basis::Snapshot && has_unsaved_verdicts && is_enforced {
            self.recover_verdicts(&held, &mut health);
        }
        if self.basis != Basis::Snapshot || !held.is_empty() {
            self.account_for(held, if is_enforced { &health } else { &NoEvictions });
        }
        self.monitor.set_node_count(self.cluster.node_count());
        self.monitor.recall_from(health);
        for service in self.cluster.services() {
            self.router.touch(&service.name);
        }
        self.learn_apiservers();
    }

    /// With the source's objects unchanged, what sets the maps apart is health's doing.
    fn recover_verdicts(
        &mut self,
        held: &BTreeMap<SocketAddress, Frontend>,
        health: &mut SavedHealth,
    ) {
        let verdicts = routing::recover_verdicts(&self.cluster, &self.node, health, held);
        if !verdicts.evicted.is_empty() {
            tracing::info!(
                backends = verdicts.evicted.len(),
                "keeping evictions that the maps have and the snapshot lacks"
            );
        }
        health.amend(&verdicts, self.config.health.readmit_after);
        self.saving.mark(Urgency::Prompt);
    }

    /// Adopts or withdraws the frontends that the saved Services do not explain.
    fn account_for(&mut self, held: BTreeMap<SocketAddress, Frontend>, health: &dyn Evictions) {
        let is_behind = self.basis != Basis::Snapshot;
        let is_held = |wanted: &Frontend| {
            let kind = wanted.kind;
            (held.get(&wanted.address)).is_some_and(|held| {
                Frontend {
                    kind,
                    ..held.clone()
                } == *wanted
            })
        };
        let mut claimed = BTreeSet::new();
        for service in self.cluster.services() {
            let slices = self.cluster.slices(&service.name);
            let mut routes = routing::route(service, slices, &self.node, health);
            (self.config.direct_return).apply(&mut routes, service, slices, &self.node, health);
            let wanted = routes.frontends;
            claimed.extend(wanted.iter().map(|frontend| frontend.address));
            if is_behind && !wanted.iter().all(is_held) {
                let frontends = wanted.iter().filter_map(|wanted| held.get(&wanted.address));
                self.router
                    .adopt(service.name.clone(), frontends.cloned().collect());
            }
        }
        for (address, frontend) in held {
            if claimed.contains(&address) {
            } else if is_behind {
                self.router
                    .adopt(Name::new("(adopted)", &address.to_string()), vec![frontend]);
            } else {
                self.maps.is_uncommitted = true;
                self.effects.push_back(Effect::Withdraw(address));
            }
        }
    }
}
