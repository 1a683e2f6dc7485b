//! The node's interfaces: follows them, tells the programs about them and attaches to them.
//!
//! This runs on a thread of its own. Attaching waits for the kernel for milliseconds at a time, and
//! a new pod must not wait for the agent to finish a large sync.

mod attach;
mod bandwidth;
mod clsact;
mod conntrack;
mod groups;
mod host;
mod host_link;
mod host_routes;
mod ipsec;
mod kube_proxy;
mod links;
mod listings;
mod mirror;
mod roles;
mod rules;
mod status;
mod subnets;
mod sysctls;
mod topology;

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use aya::Ebpf;
use lb_common::{Address, Interface, NodePorts, Settings, State, maps};
use tokio::sync::{mpsc, oneshot, watch};

use self::{
    attach::Attacher, host::Host, host_link::HOOKED_END, host_routes::HostRoutes, mirror::Mirror,
    roles::Plan, subnets::Subnet, topology::Watcher,
};
pub use self::{
    attach::has_tcx,
    clsact::{detach_all, forget_filters},
    conntrack::Conntrack,
    groups::{Groups, leave_groups},
    host::NodeSockets,
    host_link::remove_host_link,
    links::Links,
    listings::network_listings,
    status::{InterfaceRole, InterfaceStatus, Network, TcStatus, XdpStatus},
};
use super::{
    Repairs,
    cluster_ips::ClusterIps,
    flows::SharedReport,
    maps::{Maps, table::Table},
    options::{NodePortAddresses, Options, Switch},
    pins::Pins,
    state::Shared,
};
use crate::problem::Problem;

const AUDIT_INTERVAL: Duration = Duration::from_millis(500);

/// What the interface task shares with the rest of the agent.
pub struct Inputs {
    pub options: Options,
    pub state: Shared<State>,
    pub settings: Shared<Settings>,
    pub flows: SharedReport,
    pub node_addresses: watch::Receiver<Vec<IpAddr>>,
    pub cluster_ips: ClusterIps,
    /// Addresses that have been added to those, or removed.
    pub cluster_ip_changes: mpsc::UnboundedReceiver<Vec<IpAddr>>,
}

/// Returns once the interfaces that exist now are attached.
pub async fn spawn(
    ebpf: Ebpf,
    maps: &Maps,
    pins: Pins,
    inputs: Inputs,
) -> Result<watch::Receiver<Network>> {
    let (interfaces, addresses) = (
        Mirror::new(maps.table(maps::INTERFACES)),
        Mirror::new(maps.table(maps::ADDRESSES)),
    );
    let subnets = Mirror::new(Table::new(maps.get(maps::SUBNETS).clone()));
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
            let attacher = Attacher::new(ebpf, pins, &inputs.options, watcher.handle())?;
            let routes = HostRoutes::new(watcher.handle(), inputs.cluster_ips.clone());
            let is_enabled = inputs.options.node_packet_nat == Switch::On;
            let mut task = Task {
                host: Host::new(watcher.handle(), routes, is_enabled),
                watcher,
                attacher,
                interfaces,
                addresses,
                subnets,
                conntrack: inputs.options.conntrack.apply(),
                inputs,
                status,
                plan: Plan::default(),
            };
            task.apply().await;
            task.attacher.warn_of_kept_attachments();
            // Whatever an earlier agent left for interfaces and addresses that are gone.
            (task.attacher.sweep().await)
                .context("cannot detach from devices that need no program")?;
            task.interfaces.audit()?;
            task.addresses.audit()?;
            task.subnets.audit()?;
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
    subnets: Mirror<Subnet, Address>,
    /// What could not be set. `None` until conntrack is loaded.
    conntrack: Option<Vec<Problem>>,
    host: Host,
    inputs: Inputs,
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
                changed = self.inputs.node_addresses.changed() => match changed {
                    Ok(()) => {
                        self.apply().await;
                        Ok(())
                    }
                    Err(_) => return,
                },
                changes = self.inputs.cluster_ip_changes.recv() => match changes {
                    Some(changes) => {
                        self.host.routes.review(changes);
                        Ok(())
                    }
                    None => return,
                },
                () = std::future::ready(()), if self.host.routes.has_work() => {
                    self.host.work().await;
                    Ok(())
                }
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
            self.inputs.state.turn_route_epoch();
        }
        let routes = &mut self.host.routes;
        let link = self.watcher.topology().named(HOOKED_END);
        if changes.host_routes
            || link.is_some_and(|(index, _)| changes.came_up.contains(&index))
            || changes
                .deleted_host_routes
                .iter()
                .any(|route| routes.misses(route))
        {
            routes.suspect();
        }
        if changes.rules {
            routes.suspect_rules();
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
        let node_addresses = self.inputs.node_addresses.borrow_and_update().clone();
        self.plan = roles::plan(
            self.watcher.topology(),
            &node_addresses,
            &self.inputs.options,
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
        let topology = self.watcher.topology();
        let host_ifindex = topology.named(HOOKED_END).map_or(0, |(index, _)| index);
        let subnets = subnets::sources(topology, &node_addresses);
        let has_subnets = !subnets.is_empty();
        let has_new_subnets = self.subnets.set(subnets);
        self.inputs.settings.edit(|settings| {
            settings.host_ifindex = host_ifindex;
            settings.has_subnets = has_subnets.into();
            settings.has_source_rules = topology.has_source_rules.into();
        });
        if has_new_subnets {
            self.inputs.state.turn_route_epoch();
        }
        self.attacher.apply(&self.plan.devices).await;
        self.host.apply(topology, &self.plan, &self.attacher).await;
        self.write_interfaces();
        self.publish(Repairs::default());
    }

    fn write_interfaces(&mut self) {
        let hooked = self.plan.devices.iter().map(|(&index, device)| {
            let xdp = self.attacher.has_xdp(index).into();
            (
                index,
                Interface {
                    xdp,
                    ..device.interface
                },
            )
        });
        let wanted = hooked.chain(self.plan.unhooked.clone()).collect();
        // Flows and cached routes hold what they need of their next hop's device.
        if self.interfaces.set(wanted) {
            self.inputs.state.turn_route_epoch();
        }
    }

    async fn audit(&mut self) -> Result<()> {
        if self.watcher.is_stale() {
            self.on_events(topology::Event::Lost).await?;
        }
        let mut entries = self.interfaces.audit()? + self.addresses.audit()?;
        if let Some(repaired) = self.host.review(&self.inputs.flows).await? {
            entries += repaired + self.subnets.audit()?;
            if !self.conntrack.as_ref().is_some_and(Vec::is_empty) {
                self.conntrack = self.inputs.options.conntrack.apply();
            }
            let topology = self.watcher.topology();
            self.host.apply(topology, &self.plan, &self.attacher).await;
        }
        let repairs = Repairs {
            entries,
            ..Repairs::default()
        } + self.attacher.audit().await;
        repairs.log();
        self.write_interfaces();
        self.publish(repairs);
        Ok(())
    }

    fn node_port_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let addresses = self.plan.addresses.iter();
        let open = addresses.filter(|(_, access)| **access == NodePorts::ANYONE);
        open.map(|(address, _)| *address)
    }

    fn health_check_addresses(&self) -> Vec<IpAddr> {
        let choices = self.inputs.options.nodeport_addresses.iter();
        let wildcards: Vec<_> = (choices.filter_map(|choice| match choice {
            NodePortAddresses::Within(range) if range.prefix_len() == 0 => Some(range.addr()),
            _ => None,
        }))
        .collect();
        let others = (self.node_port_addresses()).filter(|address| {
            wildcards
                .iter()
                .all(|any| any.is_ipv6() != address.is_ipv6())
        });
        others.chain(wildcards.iter().copied()).collect()
    }

    /// Only the uplinks that have an address of the family can get its traffic.
    fn lacks_forwarding(&self, is_v6: bool) -> bool {
        let mut uplinks = (self.watcher.topology().addresses.iter())
            .filter(|own| own.is_global && own.address.is_ipv6() == is_v6)
            .filter_map(|own| self.plan.devices.get(&own.link))
            .filter(|device| device.is_uplink())
            .peekable();
        // IPv6 has a setting for each device too, but that does not decide this.
        let forwards = |name| sysctls::forwards(if is_v6 { "all" } else { name }, is_v6);
        uplinks.peek().is_some() && !uplinks.any(|device| forwards(&device.name))
    }

    fn publish(&self, repairs: Repairs) {
        let has_v6 = self
            .inputs
            .options
            .cluster_cidr
            .iter()
            .any(|cidr| cidr.addr().is_ipv6());
        let has_v4 = !has_v6 || self.inputs.options.cluster_cidr.len() > 1;
        let off = sysctls::needed(self.watcher.topology(), [has_v4, has_v6])
            .into_iter()
            .filter(|sysctl| !sysctl.is_on());
        let problems = self
            .plan
            .problems
            .iter()
            .cloned()
            .chain(off.map(|sysctl| sysctl.problem()))
            .chain(self.conntrack.iter().flatten().cloned());
        let addresses = self.watcher.topology().addresses.iter();
        let global = addresses.filter(|address| address.is_global);
        self.status.send_if_modified(|status| {
            let new = Network {
                interfaces: self.attacher.status(),
                addresses: global.map(|address| address.address).collect(),
                gateways: self.watcher.topology().gateways.clone(),
                node_port_addresses: self.node_port_addresses().collect(),
                health_check_addresses: self.health_check_addresses(),
                lacks_forwarding: [false, true].map(|is_v6| self.lacks_forwarding(is_v6)),
                node_sockets: self.host.status(),
                segment_links: self.plan.segment_links(),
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
