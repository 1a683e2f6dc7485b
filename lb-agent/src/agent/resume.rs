//! Taking up from the snapshot and the pinned maps, which a crash may have left at odds.

use super::{Agent, allocator};
use crate::{
    health::{Memory, Mode},
    model::Change,
    routing::{self, Evictions, NoEvictions},
};

impl Agent {
    /// Serves from the snapshot, which is in `cluster`, and from the pinned maps.
    ///
    /// The snapshot is saved a little after the maps change, so after a crash it may be behind.
    /// Applying it then would bring back backends that the apiserver has removed. Wherever the two
    /// differ the maps are believed, and their frontends adopted as they stand.
    pub(super) fn resume(
        &mut self,
        saved_revision: Option<u64>,
        saved_verdicts: u64,
        mut memory: Memory,
    ) {
        let is_current = saved_revision == Some(self.revision);
        self.is_complete = is_current;
        if !is_current {
            self.drop_services_that_differ(&memory);
        } else if self.datapath.verdicts() > saved_verdicts && self.mode() == Mode::Enforce {
            self.recover_verdicts(&mut memory);
        }
        if let Some(mode) = self.switched_mode {
            tracing::warn!(
                "health is switched to {}, overriding --health; `lb-agent health reset` undoes that",
                mode.name()
            );
        }
        self.datapath.set_revision(self.revision);
        self.datapath
            .set_verdicts(self.datapath.verdicts().max(saved_verdicts));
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

    /// With the source's objects unchanged, what sets the maps apart is health's doing.
    fn recover_verdicts(&mut self, memory: &mut Memory) {
        let held = self
            .datapath
            .frontends()
            .map(|frontend| (frontend.address, frontend))
            .collect();
        let verdicts = routing::recover_verdicts(&self.cluster, &self.node, memory, &held);
        if !verdicts.evicted.is_empty() {
            tracing::info!(
                backends = verdicts.evicted.len(),
                "keeping evictions that the maps have and the snapshot lacks"
            );
        }
        memory.amend(&verdicts, self.health_settings.readmit_after);
        self.saver.mark();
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
