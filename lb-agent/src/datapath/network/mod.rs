//! The node's interfaces: follows them, tells the programs about them and attaches to them.
//!
//! This runs on a thread of its own. Attaching waits for the kernel for milliseconds at a time, and
//! a new pod must not wait for the agent to finish a large sync.

mod attach;
mod clsact;
mod roles;
mod sysctls;
mod topology;

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use aya::Ebpf;
use bytemuck::Pod;
use lb_common::{Address, Interface, NodePorts};
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};

use self::{attach::Attacher, roles::Plan, topology::Watcher};
pub use self::{attach::has_tcx, clsact::detach_all};
use super::{
    Repairs,
    load::Maps,
    options::Options,
    pins::Pins,
    state::SharedState,
    table::{Map, Table, reconcile},
};

const AUDIT_INTERVAL: Duration = Duration::from_millis(500);

/// What the interface task has found and done.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub interfaces: Vec<InterfaceStatus>,
    pub node_port_addresses: Vec<IpAddr>,
    pub problems: Vec<String>,
    /// How often an uplink has come back up.
    pub uplinks_restored: u64,
    /// Since the agent started.
    pub repairs: Repairs,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InterfaceStatus {
    pub name: String,
    pub index: u32,
    pub role: String,
    /// `tcx`, `clsact` or `failed`.
    pub tc: String,
    /// `off`, `native`, `generic` or `failed`.
    pub xdp: String,
    pub problem: Option<String>,
}

/// Returns once the interfaces that exist now are attached.
pub async fn spawn(
    ebpf: Ebpf,
    maps: &Maps,
    pins: Pins,
    state: SharedState,
    options: Options,
    node_addresses: watch::Receiver<Vec<IpAddr>>,
) -> Result<watch::Receiver<Network>> {
    let (interfaces, addresses) = (
        Mirror::new(maps.table("lb_interfaces")?),
        Mirror::new(maps.table("lb_addresses")?),
    );
    let (status, network) = watch::channel(Network::default());
    let (started, has_started) = oneshot::channel();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let run = async move {
        let start = async {
            let watcher = Watcher::start()
                .await
                .context("cannot list the node's interfaces")?;
            let attacher = Attacher::new(ebpf, pins, &options, watcher.handle())?;
            let mut task = Task {
                watcher,
                attacher,
                interfaces,
                addresses,
                state,
                options,
                node_addresses,
                status,
                plan: Plan::default(),
            };
            task.apply().await;
            task.attacher.warn_of_kept_attachments();
            // Whatever an earlier agent left for interfaces and addresses that are gone.
            task.attacher.sweep().await?;
            task.interfaces.audit()?;
            task.addresses.audit()?;
            anyhow::Ok(task)
        };
        match start.await {
            Ok(task) => {
                let _ = started.send(Ok(()));
                task.run().await;
            }
            Err(error) => _ = started.send(Err(error)),
        }
    };
    std::thread::Builder::new()
        .name("interfaces".into())
        .spawn(move || runtime.block_on(run))?;
    has_started.await??;
    Ok(network)
}

/// Without a cluster CIDR to go by, IPv6 counts as in use where the node has no IPv4.
pub async fn needed_sysctls() -> Result<Vec<sysctls::Sysctl>> {
    let topology = topology::read(&topology::connect()?).await?;
    let has_v4 = topology
        .addresses
        .iter()
        .any(|address| address.is_global && address.address.is_ipv4());
    Ok(sysctls::needed(&topology, [has_v4, !has_v4]))
}

struct Task {
    watcher: Watcher,
    attacher: Attacher,
    interfaces: Mirror<u32, Interface>,
    addresses: Mirror<Address, u32>,
    state: SharedState,
    options: Options,
    node_addresses: watch::Receiver<Vec<IpAddr>>,
    status: watch::Sender<Network>,
    plan: Plan,
}

impl Task {
    /// Ending closes the status channel, which ends the agent.
    async fn run(mut self) {
        let mut audit = tokio::time::interval(AUDIT_INTERVAL);
        audit.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut last_error = String::new();
        loop {
            let result = tokio::select! {
                event = self.watcher.next_event() => match event {
                    Some(event) => self.on_events(event).await,
                    None => return,
                },
                changed = self.node_addresses.changed() => match changed {
                    Ok(()) => {
                        self.apply().await;
                        Ok(())
                    }
                    Err(_) => return,
                },
                _ = audit.tick() => self.audit().await,
            };
            if let Err(error) = result.map_err(|error| format!("{error:#}"))
                && error != last_error
            {
                tracing::error!("cannot keep the interfaces in order: {error}");
                last_error = error;
            }
        }
    }

    async fn on_events(&mut self, first: topology::Event) -> Result<()> {
        let changes = self.watcher.absorb(first).await?;
        if changes.interfaces {
            self.apply().await;
        }
        if changes.next_hops {
            self.forget_next_hops();
        }
        self.attacher.suspect(changes.filters);
        if changes.came_up.iter().any(|index| {
            self.plan
                .devices
                .get(index)
                .is_some_and(|device| device.is_uplink())
        }) {
            self.status
                .send_modify(|status| status.uplinks_restored += 1);
        }
        Ok(())
    }

    async fn apply(&mut self) {
        let node_addresses = self.node_addresses.borrow_and_update().clone();
        self.plan = roles::plan(
            self.watcher.topology(),
            &node_addresses,
            &self.options,
            |index| self.attacher.has(index),
        );
        // A program must find its interface in the map from its first packet on.
        self.addresses.set(
            self.plan
                .addresses
                .iter()
                .map(|(&address, &access)| (address.into(), access))
                .collect(),
        );
        self.write_interfaces();
        self.attacher.apply(&self.plan.devices).await;
        self.write_interfaces();
        self.publish(Repairs::default());
    }

    fn write_interfaces(&mut self) {
        let xdp_targets = |mirror: &Mirror<u32, Interface>| {
            mirror
                .wanted
                .values()
                .filter(|interface| interface.xdp != 0)
                .count()
        };
        let before = xdp_targets(&self.interfaces);
        let devices = self.plan.devices.iter();
        self.interfaces.set(
            devices
                .map(|(&index, device)| {
                    (
                        index,
                        Interface {
                            xdp: self.attacher.has_xdp(index).into(),
                            ..device.interface
                        },
                    )
                })
                .collect(),
        );
        // Flows remember whether their next hop takes frames from XDP.
        if xdp_targets(&self.interfaces) != before {
            self.forget_next_hops();
        }
    }

    fn forget_next_hops(&self) {
        self.state
            .edit(|state| state.route_epoch = state.route_epoch.wrapping_add(1));
    }

    async fn audit(&mut self) -> Result<()> {
        if self.watcher.is_stale() {
            self.on_events(topology::Event::Lost).await?;
        }
        let entries = self.interfaces.audit()? + self.addresses.audit()?;
        let repairs = Repairs {
            entries,
            ..Repairs::default()
        } + self.attacher.audit().await;
        repairs.log();
        self.write_interfaces();
        self.publish(repairs);
        Ok(())
    }

    fn publish(&self, repairs: Repairs) {
        let open = self
            .plan
            .addresses
            .iter()
            .filter(|(_, access)| **access == NodePorts::ANYONE);
        let has_v6 = self
            .options
            .cluster_cidr
            .iter()
            .any(|cidr| cidr.addr().is_ipv6());
        let has_v4 = !has_v6 || self.options.cluster_cidr.len() > 1;
        let off = sysctls::needed(self.watcher.topology(), [has_v4, has_v6])
            .into_iter()
            .filter(|sysctl| !sysctl.is_on());
        let problems = self
            .plan
            .problems
            .iter()
            .cloned()
            .chain(off.map(|sysctl| sysctl.problem()));
        self.status.send_if_modified(|status| {
            let new = Network {
                interfaces: self.attacher.status(),
                node_port_addresses: open.map(|(address, _)| *address).collect(),
                problems: problems.collect(),
                uplinks_restored: status.uplinks_restored,
                repairs: status.repairs + repairs,
            };
            for problem in new
                .problems
                .iter()
                .filter(|problem| !status.problems.contains(problem))
            {
                tracing::warn!("{problem}");
            }
            std::mem::replace(status, new) != *status
        });
    }
}

/// A small map, and what it should hold.
struct Mirror<K, V> {
    table: Table<K, V>,
    wanted: BTreeMap<K, V>,
}

impl<K: Pod + Ord, V: Pod + PartialEq> Mirror<K, V> {
    fn new(table: Table<K, V>) -> Self {
        Self {
            table,
            wanted: BTreeMap::new(),
        }
    }

    /// A write that fails is left to the audit, which reports it.
    fn set(&mut self, wanted: BTreeMap<K, V>) {
        for (key, value) in wanted
            .iter()
            .filter(|(key, value)| self.wanted.get(key) != Some(value))
        {
            let _ = self.table.put(key, value);
        }
        for key in self.wanted.keys().filter(|key| !wanted.contains_key(key)) {
            let _ = self.table.delete(key);
        }
        self.wanted = wanted;
    }

    fn audit(&self) -> std::io::Result<u64> {
        reconcile(&self.table, || {
            self.wanted.iter().map(|(key, value)| (*key, *value))
        })
    }
}
