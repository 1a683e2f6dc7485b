//! Taking over from whatever an earlier agent has left in the kernel.
//!
//! The old programs forward throughout, and a crash at any step leaves a state from which the next
//! agent can start:
//!
//! 1. Load the new programs. Nothing that is pinned or attached changes.
//! 2. Pin the new maps. If the table of young flows is a new one, have flows open in the hash maps,
//!    which old and new programs share.
//! 3. Swap the programs, one hook at a time.
//! 4. Resize the maps, and copy the flows of those that are replaced.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use lb_common::{
    Settings, State,
    maps::{CLUSTER_IPS, PLACEMENTS, SETTINGS, STATE},
};
use tokio::sync::{mpsc, watch};

use super::{
    AnnouncedAddresses, Datapath, FlowTables, Network, Options, Rings, Surveyor,
    cluster_ips::ClusterIps,
    counters::Counters,
    flows::{self, SharedReport},
    leftovers::{self, Leftover},
    load, lock,
    maps::{Inheritance, is_young},
    network,
    pins::Pins,
    placements::Placements,
    preflight,
    services::ServiceMaps,
    sockets::SocketHooks,
    state::Shared,
    traffic::TrafficNotes,
    usage::UsageMap,
    vips::Vips,
};

/// Proof that the node has what the datapath needs, and that no other agent is using it.
pub struct Preflight {
    cgroup: preflight::Cgroup,
    pins: Pins,
    leftovers: Vec<Leftover>,
}

impl Datapath {
    pub fn prepare(options: &Options) -> Result<Preflight> {
        preflight::check_privileges()?;
        let (cgroup, bpffs) = (
            preflight::open_cgroup(options.cgroup_root.as_deref())?,
            &options.pins.bpffs,
        );
        lock::take(bpffs)??;
        let leftovers = leftovers::find(bpffs);
        if let Some(problem) = leftovers.iter().find_map(Leftover::running_agent) {
            return Err(problem.into());
        }
        for problem in leftovers.iter().filter_map(Leftover::problem) {
            tracing::warn!("{problem}");
        }
        preflight::raise_descriptor_limit()?;
        let pins = Pins::create(bpffs)?;
        Ok(Preflight {
            cgroup,
            pins,
            leftovers,
        })
    }

    /// Everything that can fail for want of privileges or kernel features fails before the first
    /// attachment.
    pub async fn open(
        Preflight {
            cgroup,
            pins,
            leftovers,
        }: Preflight,
        options: &Options,
        node_addresses: Vec<IpAddr>,
    ) -> Result<(Self, Rings, watch::Receiver<Network>)> {
        pins.remove_drafts()?;
        let inheritance = Inheritance::open(options, &pins)?;
        let old_buckets = inheritance.pinned_young_buckets();
        let old_buckets = old_buckets.filter(|&old| old != inheritance.young_buckets());
        let has_other_young_table = old_buckets.is_some() || inheritance.has_retired_maps();
        let (mut ebpf, maps) = load::load(options, inheritance).await?;
        let sweep = load::program_fd(&ebpf, load::SWEEP)?.try_clone_to_owned()?;
        let nudge = load::program_fd(&ebpf, load::NUDGE)?.try_clone_to_owned()?;
        let announce = load::program_fd(&ebpf, load::ANNOUNCE)?.try_clone_to_owned()?;

        let state = Shared::<State>::adopt(maps.table(STATE), options)?;
        let settings = Shared::<Settings>::adopt(maps.table(SETTINGS))?;
        settings.edit(|settings| {
            settings.masquerades_all = options.masquerade_all.into();
            settings.opens_in_hash |= u8::from(has_other_young_table);
            settings.is_draining = maps.iter().any(|map| map.previous().is_some()).into();
        });
        maps.install(|spec| !is_young(spec))?;
        if let Some(buckets) = old_buckets {
            let old = Inheritance::open(options, &pins)?.with_young_buckets(buckets);
            flows::empty_young_table(load::load_sweep(options, &old)?, buckets)?;
        }
        maps.install(is_young)?;
        let services = ServiceMaps::adopt(&maps)?;
        let cluster_ips = ClusterIps::adopt(maps.table(CLUSTER_IPS))?;
        let vips = Vips::adopt(&maps, &services, cluster_ips.clone())?;

        let rings = Rings::open(&maps, &mut ebpf)?;
        let sockets = SocketHooks::attach(&ebpf, cgroup, &maps, &pins)?;
        let flow_report = SharedReport::default();
        let (node_addresses, address_changes) = watch::channel(node_addresses);
        let (cluster_ip_sender, cluster_ip_changes) = mpsc::unbounded_channel();
        let inputs = network::Inputs {
            options: options.clone(),
            state: state.clone(),
            settings: settings.clone(),
            flows: flow_report.clone(),
            node_addresses: address_changes,
            cluster_ips,
            cluster_ip_changes,
        };
        let network = network::spawn(ebpf, &maps, pins.clone(), inputs).await?;

        settings.edit(|settings| settings.opens_in_hash = 0);
        // Programs of layout 1 let some flows take the fast path that these programs must see.
        state.turn_route_epoch();
        maps.shrink()?;
        flows::spawn_upkeep(&maps, sweep, settings.clone(), flow_report.clone())?;
        let datapath = Self {
            traffic: TrafficNotes::new(&maps)?,
            surveyor: Surveyor::new(&maps, nudge),
            announced: AnnouncedAddresses::adopt(&maps, announce)?,
            counters: Counters::new(&maps)?,
            usage: UsageMap::new(&maps)?,
            flows: FlowTables::new(&maps),
            placements: Placements::new(maps.table(PLACEMENTS)),
            has_direct_return: false,
            pins,
            leftovers,
            maps,
            references: Default::default(),
            state,
            settings,
            services,
            vips,
            flow_report,
            sockets,
            node_addresses,
            cluster_ips: cluster_ip_sender,
            changed_udp: BTreeSet::new(),
        };
        Ok((datapath, rings, network))
    }
}
