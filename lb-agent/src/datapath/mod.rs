//! The kernel's side: loading and attaching the programs, and writing and auditing their maps.

mod cleanup;
mod encode;
mod flows;
pub mod inspect;
mod link;
mod load;
mod network;
mod observe;
mod options;
mod pins;
mod preflight;
mod services;
mod sockets;
mod state;
mod sys;
mod table;
mod usage;

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use tokio::sync::watch;

pub use self::{
    cleanup::cleanup,
    flows::FlowTables,
    network::{InterfaceStatus, Network},
    observe::{COUNTERS, Decision, Rings, Tally},
    options::{Options, PinOptions},
    services::Overflow,
};
use self::{
    load::Loaded,
    observe::{Counters, TrafficNotes},
    pins::Pins,
    services::ServiceMaps,
    sockets::SocketHooks,
    state::SharedState,
    usage::UsageMap,
};
use crate::model::{Backend, Frontend, Protocol, SocketAddress};

pub struct Datapath {
    pins: Pins,
    maps: load::Maps,
    state: SharedState,
    services: ServiceMaps,
    traffic: TrafficNotes,
    counters: Counters,
    usage: UsageMap,
    flows: FlowTables,
    sockets: SocketHooks,
    node_addresses: watch::Sender<Vec<IpAddr>>,
    /// UDP frontends changed since the last commit.
    changed_udp: BTreeSet<SocketAddress>,
}

/// How full a map is.
pub struct Fill {
    pub map: &'static str,
    pub entries: usize,
    pub capacity: usize,
}

/// Proof that the node has what the datapath needs, and that no other agent is using it.
pub struct Permit {
    cgroup: preflight::Cgroup,
    pins: Pins,
}

impl Datapath {
    pub fn prepare(options: &Options) -> Result<Permit> {
        preflight::check_privileges()?;
        Ok(Permit {
            cgroup: preflight::open_cgroup(options.cgroup_root.as_deref())?,
            pins: Pins::create(&options.pins.bpffs)?,
        })
    }

    /// Loads the programs over whatever maps are pinned, and attaches them in place of any older
    /// ones. Everything that can fail for want of privileges or kernel features fails before the
    /// first attachment.
    pub async fn open(
        permit: Permit,
        options: &Options,
        node_addresses: Vec<IpAddr>,
    ) -> Result<(Self, Rings, watch::Receiver<Network>)> {
        let Permit { cgroup, pins } = permit;
        let Loaded { mut ebpf, maps } = load::load(options, &pins)?;

        let state = SharedState::adopt(maps.table("lb_state")?, options)?;
        let services = ServiceMaps::adopt(&maps)?;
        let rings = Rings::open(&maps, &mut ebpf)?;
        let (traffic, counters, flows) = (
            TrafficNotes::new(&maps)?,
            Counters::new(&maps)?,
            FlowTables::new(&maps)?,
        );

        let usage = UsageMap::new(&maps)?;

        maps.pin(&pins)?;
        let sockets = SocketHooks::attach(&ebpf, cgroup, &maps, &pins)?;
        let (node_addresses, addresses) = watch::channel(node_addresses);
        let network = network::spawn(
            ebpf,
            &maps,
            pins.clone(),
            state.clone(),
            options.clone(),
            addresses,
        )
        .await?;
        let datapath = Self {
            pins,
            maps,
            state,
            services,
            traffic,
            counters,
            usage,
            flows,
            sockets,
            node_addresses,
            changed_udp: BTreeSet::new(),
        };
        Ok((datapath, rings, network))
    }

    /// Returns what did not fit, if anything.
    pub fn program(&mut self, frontend: &Frontend) -> Option<Overflow> {
        let (changed, overflow) = self.services.program(frontend);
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

    pub fn withdraw(&mut self, address: &SocketAddress) {
        self.services.withdraw(address);
        if address.protocol == Protocol::Udp {
            self.changed_udp.insert(*address);
        }
    }

    /// Ends a batch of changes: UDP flows and sockets whose backend has gone are made to move.
    pub fn commit(&mut self) {
        let changed = std::mem::take(&mut self.changed_udp);
        if !changed.is_empty() {
            self.state
                .edit(|state| state.udp_epoch = state.udp_epoch.wrapping_add(1));
            self.sockets.disconnect_stale(|key, backend| {
                changed.contains(&encode::frontend_address(key))
                    && !self.services.serves(key, backend)
            });
        }
    }

    /// What the maps hold, which at start is what an earlier agent left.
    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.services.frontends()
    }

    pub fn holds(&self, frontend: &Frontend) -> bool {
        self.services.holds(frontend)
    }

    /// The backends of a frontend as the kernel has them now, not as we believe it does.
    pub fn read_backends(&self, address: &SocketAddress) -> Vec<Backend> {
        self.services.read_backends(address)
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

    pub fn counter(&self, counter: lb_common::Counter) -> u64 {
        self.counters.total(counter)
    }

    pub fn set_node_addresses(&self, addresses: &[IpAddr]) {
        self.node_addresses.send_replace(addresses.to_vec());
    }

    pub fn set_retry(&self, on: bool) {
        self.state.edit(|state| state.retry = on.into());
    }

    pub fn set_tracing(&self, on: bool) {
        self.state.edit(|state| state.tracing = on.into());
    }

    pub fn revision(&self) -> u64 {
        self.state.get().revision
    }

    /// Call it before the maps change, so that a crash midway leaves them marked as ahead.
    pub fn set_revision(&self, revision: u64) {
        self.state.edit(|state| state.revision = revision);
    }

    pub fn verdicts(&self) -> u64 {
        self.state.get().verdicts
    }

    /// Like [`Self::set_revision`], call it before the maps change.
    pub fn set_verdicts(&self, verdicts: u64) {
        self.state.edit(|state| state.verdicts = verdicts);
    }

    /// Whether the maps have ever held a complete set of Services.
    pub fn is_synced(&self) -> bool {
        self.state.get().synced != 0
    }

    pub fn set_synced(&self) {
        self.state.edit(|state| state.synced = 1);
    }

    /// Why the socket hooks cannot serve the node's processes, if they cannot.
    pub fn cgroup_problem(&self) -> Option<&str> {
        self.sockets.problem()
    }

    pub fn fill(&self) -> Vec<Fill> {
        self.services.fill()
    }

    /// Compares maps, pins and socket hooks with what they should be and repairs them. Interfaces
    /// are audited by their own task.
    pub fn audit(&mut self) -> Result<Repairs> {
        let entries = self.services.audit()?
            + self.traffic.audit()?
            + self.state.audit()?
            + self.maps.audit_layout()?;
        if entries > 0 {
            // Flows may have been sent to a backend that was never ours.
            self.state
                .edit(|state| state.udp_epoch = state.udp_epoch.wrapping_add(1));
        }
        Ok(Repairs {
            entries,
            pins: self.maps.restore_pins(&self.pins)?,
            links: 0,
        } + self.sockets.audit(&self.pins)?)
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
