//! The kernel's side: loading and attaching the programs, and writing and auditing their maps.

mod announced;
mod cleanup;
mod cluster_ips;
mod counters;
mod direct;
mod encode;
mod flows;
pub mod inspect;
mod leftovers;
mod link;
mod load;
mod lock;
mod maps;
mod network;
mod open;
mod options;
mod pins;
mod placements;
mod preflight;
mod remains;
mod rings;
mod services;
mod sockets;
mod state;
mod suspects;
mod sys;
mod traffic;
mod usage;
mod vips;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;
use lb_common::{NodeId, Settings, State};
use tokio::sync::{mpsc, watch};

#[cfg(test)]
pub use self::services::{ServiceMaps as SimulatedMaps, fake::Kernel as SimulatedKernel};
pub use self::{
    announced::{AnnouncedAddresses, Sightings},
    cleanup::{Removed, cleanup},
    counters::{COUNTERS, Tally},
    direct::DirectMaps,
    flows::{FlowInfo, FlowTables, Surveyor},
    network::{Groups, InterfaceStatus, Network, NodeSockets, TcStatus, XdpStatus},
    options::{Options, PinOptions, Switch, cidr},
    remains::Remains,
    rings::{Decision, Rings},
};
use self::{
    counters::Counters, flows::SharedReport, leftovers::Leftover, maps::Maps, pins::Pins,
    placements::Placements, services::ServiceMaps, sockets::SocketHooks, state::Shared,
    traffic::TrafficNotes, usage::UsageMap, vips::Vips,
};
use crate::{
    model::{Backend, Frontend, Name, NodeName, Overflow, Protocol, Replaces, SocketAddress},
    problem::Problem,
    reconciler::Pinned,
};

pub struct Datapath {
    pins: Pins,
    leftovers: Vec<Leftover>,
    maps: Maps,
    references: maps::ReferenceAudit,
    state: Shared<State>,
    settings: Shared<Settings>,
    services: ServiceMaps,
    vips: Vips,
    placements: Placements,
    has_direct_return: bool,
    traffic: TrafficNotes,
    counters: Counters,
    usage: UsageMap,
    flows: FlowTables,
    surveyor: Surveyor,
    announced: AnnouncedAddresses,
    flow_report: SharedReport,
    sockets: SocketHooks,
    node_addresses: watch::Sender<Vec<IpAddr>>,
    /// Tells the interface task which addresses have become or ceased to be ClusterIPs.
    cluster_ips: mpsc::UnboundedSender<Vec<IpAddr>>,
    /// UDP frontends changed since the last commit.
    changed_udp: BTreeSet<SocketAddress>,
}

/// How full a map is.
#[derive(Clone)]
pub struct Fill {
    pub map: &'static str,
    pub entries: usize,
    pub capacity: usize,
}

impl Datapath {
    /// Returns what did not fit, if anything.
    pub fn program(&mut self, frontend: &Frontend, replaces: &Replaces) -> Option<Overflow> {
        self.vips.add(frontend, &self.services);
        self.has_direct_return |= frontend.own.is_some();
        let (changed, overflow) = self.services.program(frontend, replaces);
        if overflow == Some(Overflow::Frontends) {
            self.vips.remove(&frontend.address);
        }
        if changed && frontend.address.protocol == Protocol::Udp {
            self.changed_udp.insert(frontend.address);
        }
        if overflow.is_some() || self.traffic.has_waiting() {
            let backends = frontend.pools().flat_map(|pool| &pool.backends);
            self.traffic.make_room(
                backends,
                &self.services.in_slots(&frontend.address).collect(),
            );
        }
        overflow
    }

    pub fn place(&mut self, service: Name, backends: Vec<(IpAddr, Option<NodeName>)>) {
        self.placements.set(service, backends);
    }

    /// A digest of each node's backends that have direct return.
    pub fn placement_digests(&self) -> &BTreeMap<NodeId, u64> {
        &self.placements.digests
    }

    /// Whether any frontend has had direct return since the start.
    pub fn has_direct_return(&self) -> bool {
        self.has_direct_return
    }

    /// Whether flows from outside may bypass the node's stack.
    pub fn forwards_directly(&self) -> bool {
        self.state.get().direct != 0
    }

    pub fn withdraw(&mut self, address: &SocketAddress) {
        self.services.withdraw(address);
        self.vips.remove(address);
        if address.protocol == Protocol::Udp {
            self.changed_udp.insert(*address);
        }
    }

    /// Ends a batch of changes: UDP flows and sockets whose backend has gone are made to move.
    pub fn commit(&mut self) {
        self.traffic.commit();
        let suspects = &mut self.traffic.suspects;
        let has_suspects = u8::from(!suspects.is_empty());
        if self.settings.get().has_suspects != has_suspects {
            self.settings
                .edit(|settings| settings.has_suspects = has_suspects);
        }
        if suspects.take_growth() {
            // Every flow comes by the slow path once, and those of suspects stay there.
            self.state.turn_route_epoch();
        }
        let cluster_ips = self.vips.commit(&self.services);
        if !cluster_ips.is_empty() {
            // If the interface task has stopped, its status channel says so.
            let _ = self.cluster_ips.send(cluster_ips);
        }
        let changed = std::mem::take(&mut self.changed_udp);
        if !changed.is_empty() {
            self.state.turn_udp_epoch();
            self.sockets.disconnect_stale(|key, backend| {
                changed.contains(&encode::frontend_address(key))
                    && !self.services.serves(key, backend)
            });
        }
    }

    /// What the maps hold, which at start is what an earlier agent left.
    pub fn pinned(&self) -> Pinned {
        let state = self.state.get();
        Pinned {
            revision: state.revision,
            verdicts: state.verdicts,
            is_synced: state.synced != 0,
            frontends: self.services.frontends(),
        }
    }

    /// The backends of a frontend as the kernel has them now, not as we believe it does.
    pub fn read_backends(&self, address: &SocketAddress) -> Vec<Backend> {
        self.services.read_backends(address)
    }

    /// `resets` says whether its connections are to be reset. With `None` it is no suspect.
    pub fn set_suspect(&mut self, backend: &Backend, resets: Option<bool>) {
        let (suspects, backend) = (&mut self.traffic.suspects, encode::backend(backend));
        match resets {
            Some(resets) => suspects.add(backend, resets),
            None => suspects.remove(&backend),
        }
    }

    pub fn traffic(&self) -> &TrafficNotes {
        &self.traffic
    }

    pub fn traffic_mut(&mut self) -> &mut TrafficNotes {
        &mut self.traffic
    }

    pub fn usage(&mut self) -> &mut UsageMap {
        &mut self.usage
    }

    pub fn flows(&self) -> &FlowTables {
        &self.flows
    }

    pub fn surveyor(&self) -> &Surveyor {
        &self.surveyor
    }

    pub fn announced(&self) -> &AnnouncedAddresses {
        &self.announced
    }

    pub fn counter(&self, counter: lb_common::Counter) -> u64 {
        self.counters.total(counter)
    }

    pub fn set_node_addresses(&self, addresses: &[IpAddr]) {
        self.node_addresses.send_replace(addresses.to_vec());
    }

    pub fn set_retry(&self, on: bool) {
        self.state.edit(|state| state.retry = on.into());
    }

    /// The debug log shows every trace, so with it tracing stays on.
    pub fn set_tracing(&self, on: bool) {
        let on = on || tracing::enabled!(tracing::Level::DEBUG);
        self.state.edit(|state| state.tracing = on.into());
    }

    pub fn set_revision(&self, revision: u64) {
        self.state.edit(|state| state.revision = revision);
    }

    pub fn set_verdicts(&self, verdicts: u64) {
        self.state.edit(|state| state.verdicts = verdicts);
    }

    pub fn set_synced(&self) {
        self.state.edit(|state| state.synced = 1);
    }

    /// Why the socket hooks cannot serve the node's processes, if they cannot.
    pub fn cgroup_problem(&self) -> Option<&Problem> {
        self.sockets.problem()
    }

    /// Whether a frontend of this family is no ClusterIP.
    pub fn is_exposed(&self, is_v6: bool) -> bool {
        self.vips.has_others(is_v6)
    }

    pub fn fill(&self) -> Vec<Fill> {
        self.services.fill()
    }

    pub fn flow_fill(&self) -> Vec<Fill> {
        self.flow_report.lock().fill.clone()
    }

    /// What the flow tables have lately lacked, and what other agents have left behind.
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = self.flow_report.lock().problems.clone();
        problems.extend(self.leftovers.iter().filter_map(Leftover::problem));
        problems
    }

    /// Compares maps, pins and socket hooks with what they should be and repairs them. Interfaces
    /// are audited by their own task.
    pub fn audit(&mut self) -> Result<Repairs> {
        let entries = self.vips.audit()?
            + self.services.audit()?
            + self.placements.audit()?
            + self.traffic.audit()?
            + self.traffic.suspects.audit()?
            + self.state.audit()?
            + self.settings.audit()?
            + self.references.poll(&self.maps)?;
        let mut repairs = self.maps.audit()?;
        repairs.entries += entries;
        if repairs.entries > 0 {
            // Flows may have been sent to a backend that was never ours.
            self.state.turn_udp_epoch();
        }
        Ok(repairs + self.sockets.audit(&self.pins)?)
    }
}

/// How many things an audit found wrong and put right.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Repairs {
    pub entries: u64,
    pub links: u64,
    pub pins: u64,
}

impl std::ops::Add for Repairs {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            entries: self.entries + other.entries,
            links: self.links + other.links,
            pins: self.pins + other.pins,
        }
    }
}

impl Repairs {
    pub fn log(self) {
        if self != Self::default() {
            tracing::warn!(
                entries = self.entries,
                links = self.links,
                pins = self.pins,
                "repaired kernel state that something else had changed"
            );
        }
    }
}
