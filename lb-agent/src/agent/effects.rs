//! Carrying out what the reconciler has decided.

use std::{collections::BTreeMap, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};

use super::{
    Agent, allocator,
    saver::{Saver, timed},
};
use crate::{
    health::{Found, Probe},
    model::Backend,
    problem::NotReady,
    reconciler::{Effect, Tally},
    serve::{health::Readiness, node_ports::HealthCheckPorts},
    source::apiserver::Hint,
};

/// Where effects go, other than to the datapath.
pub struct Outputs {
    pub probes: mpsc::UnboundedSender<Probe>,
    /// `None` if the objects come from files.
    pub apiserver: Option<mpsc::UnboundedSender<Hint>>,
    pub saver: Saver,
    pub surveys: JoinSet<anyhow::Result<(BTreeMap<Backend, Found>, Duration)>>,
    pub readiness: watch::Sender<Readiness>,
    pub health_checks: HealthCheckPorts,
}

impl Agent {
    /// Does all that follows from the last input.
    pub(super) fn settle(&mut self) {
        while let Some(effect) = self
            .reconciler
            .poll(self.clock.now(), self.datapath.traffic())
        {
            self.carry_out(effect);
        }
        self.review_peers();
    }

    /// A send fails only if the receiving task has stopped, which its own channel to us tells.
    fn carry_out(&mut self, effect: Effect) {
        let (datapath, outputs) = (&mut self.datapath, &mut self.outputs);
        let hint = |hint| _ = outputs.apiserver.as_ref().map(|source| source.send(hint));
        match effect {
            Effect::SetRevision(revision) => datapath.set_revision(revision),
            Effect::SetVerdicts(verdicts) => datapath.set_verdicts(verdicts),
            Effect::SetSynced => datapath.set_synced(),
            Effect::SetRetry(on) => datapath.set_retry(on),
            Effect::SetNodeAddresses(addresses) => datapath.set_node_addresses(&addresses),
            Effect::WatchTraffic(backend) => datapath.traffic_mut().watch(&backend),
            Effect::UnwatchTraffic(backend) => datapath.traffic_mut().unwatch(&backend),
            Effect::Program(service, frontend, replaces) => {
                let overflow = datapath.program(&frontend, &replaces);
                self.reconciler
                    .on_programmed(service, frontend.address, overflow);
            }
            Effect::Place(service, backends) => datapath.place(service, backends),
            Effect::Withdraw(address) => datapath.withdraw(&address),
            Effect::Commit => datapath.commit(),
            Effect::Announce(wanted) => {
                if let Some(announcer) = &self.announcer {
                    announcer.set_wanted(wanted);
                }
            }
            Effect::HealthCheck(service, check) => outputs.health_checks.set(&service, check),
            Effect::Probe(probe) => _ = outputs.probes.send(probe),
            Effect::SetSuspect(backend, resets) => datapath.set_suspect(&backend, resets),
            Effect::Survey(survey) => {
                let (surveyor, relay) = (datapath.surveyor().clone(), self.network.relay());
                outputs.surveys.spawn_blocking(move || {
                    timed(|| Ok(surveyor.run(&survey, relay.unwrap_or(0))?))
                });
            }
            Effect::FetchNode(name) => hint(Hint::FetchNode(name)),
            Effect::LearnApiservers(addresses) => hint(Hint::Apiservers(addresses)),
            Effect::Record(notice) => hint(Hint::Event(notice)),
            Effect::Save(snapshot) => outputs.saver.start(*snapshot),
            Effect::ReviewReadiness => self.publish_readiness(),
            Effect::ReleaseMemory => allocator::release_free_memory(),
            Effect::Count(tally) => self.count(&tally),
        }
    }

    fn count(&self, tally: &Tally) {
        let metrics = &self.metrics;
        match tally {
            Tally::Probe(outcome) => metrics.probes.with(outcome.name()).inc(),
            Tally::Eviction(reason) => metrics.evictions.with(reason).inc(),
            Tally::Death => metrics.deaths.inc(),
            Tally::Restoration => metrics.restorations.inc(),
        };
    }

    pub(super) fn publish_readiness(&self) {
        let mut interfaces = self.network.interfaces.iter();
        let failed_uplink = interfaces.find(|interface| interface.is_failed_uplink());
        let stranded = [false, true].into_iter().find(|&is_v6| {
            self.network.lacks_forwarding[usize::from(is_v6)] && self.datapath.is_exposed(is_v6)
        });
        let not_ready = (self
            .datapath
            .cgroup_problem()
            .cloned()
            .map(NotReady::Cgroup))
        .or_else(|| failed_uplink.map(|uplink| NotReady::Uplink(uplink.name.clone())))
        .or_else(|| stranded.map(|is_v6| NotReady::Forwarding { is_v6 }))
        .or_else(|| (!self.reconciler.is_synced()).then_some(NotReady::Unsynced));
        self.outputs.readiness.send_replace(Readiness {
            not_ready,
            node_eligible: !self.reconciler.node().leaving,
        });
    }
}
