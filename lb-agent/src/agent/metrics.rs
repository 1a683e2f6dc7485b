//! Reading the agent's state into the metrics, at each scrape.

use std::collections::BTreeMap;

use lb_common::Usage;
use strum::VariantArray;

use super::Agent;
use crate::{
    announce::Reason,
    datapath::{COUNTERS, Tally, TcStatus, XdpStatus},
    health::{Cause, Mode, Moment, Outcome},
    reconciler::CHECK_FAILED,
    serve::metrics::{encode_held, encode_usage, set_total},
    view::{self, Holding},
};

impl Agent {
    pub(super) fn scrape(&mut self) -> String {
        let mut services = BTreeMap::<_, Usage>::new();
        self.datapath.usage().read(|frontend, share| {
            let Some(service) = self.reconciler.router().service_at(frontend) else {
                return false;
            };
            let total = services.entry(service.clone()).or_default();
            for direction in 0..2 {
                total.packets[direction] += share.packets[direction];
                total.bytes[direction] += share.bytes[direction];
            }
            true
        });
        let mut status = self.status();
        let holders = self.read_announcement(&status.announcement.take().unwrap_or_default());
        self.encode_metrics(&status) + &holders + &encode_usage(&services)
    }

    /// Returns the series that name the addresses which this node holds.
    fn read_announcement(&self, announcement: &view::Announcement) -> String {
        let (metrics, addresses) = (&self.metrics, &announcement.addresses);
        let in_state = |state| addresses.iter().filter(move |it| it.state == state);
        for &state in Holding::VARIANTS {
            (metrics.announced_addresses.with(state.into())).set(in_state(state).count() as i64);
        }
        for reason in Reason::VARIANTS {
            let total = announcement.takeovers.get(reason).copied().unwrap_or(0);
            set_total(&metrics.takeovers.with(reason.into()), total);
        }
        let contested = addresses.iter().filter(|it| it.rival.is_some());
        metrics.contested_addresses.set(contested.count() as i64);
        set_total(&metrics.duplicate_holders, announcement.duplicates);
        (metrics.watched_holders).set(announcement.watched_nodes as i64);
        encode_held(in_state(Holding::Held).map(|it| it.address))
    }

    fn encode_metrics(&self, status: &view::Status) -> String {
        let (metrics, source) = (&self.metrics, self.source_status.get());
        metrics.build_info.with(&status.version).set(1);
        metrics.ready.set(status.ready.into());
        for mode in [Mode::Enforce, Mode::Observe, Mode::Off] {
            metrics
                .health_mode
                .with(mode.name())
                .set((mode == status.health_mode).into());
        }
        let uptime = self.clock.now().since(Moment::START).as_secs_f64();
        metrics
            .source_staleness_seconds
            .set(status.source.seconds_since_contact.unwrap_or(uptime));
        metrics.source_connected.set(source.is_connected.into());
        set_total(&metrics.source_errors, source.errors);
        set_total(&metrics.malformed_objects, source.malformed_objects);

        metrics.services.set(status.services as i64);
        metrics.unsupported_ports.set(0);
        metrics.conflicts.set(status.conflicts.len() as i64);
        metrics
            .overflowing_frontends
            .set(self.reconciler.overflowing_frontends() as i64);
        metrics
            .fail_open_frontends
            .set(self.reconciler.fail_open_frontends() as i64);
        let monitor = self.reconciler.monitor();
        metrics
            .answering_nodes
            .set(monitor.answering_nodes() as i64);
        metrics
            .silent_nodes
            .set(monitor.silent_nodes().count() as i64);
        metrics.dead_backends.set(monitor.dead_backends() as i64);
        metrics
            .failing_checks
            .set(monitor.failed_checks().count() as i64);
        metrics
            .unprobeable_nodes
            .set(status.unprobeable_nodes.len() as i64);
        for (state, count) in &status.backends {
            metrics.backends.with(state).set(*count as i64);
        }
        // A series that starts at zero lets `increase` see its first event.
        Cause::ALL
            .iter()
            .for_each(|cause| _ = metrics.evictions.with(cause.name()));
        metrics.evictions.with(CHECK_FAILED);
        Outcome::NAMES
            .iter()
            .for_each(|outcome| _ = metrics.probes.with(outcome));

        for (counter, tally, name) in COUNTERS {
            let metric = match tally {
                Tally::Packets => metrics.packets.with(name),
                Tally::Flows => metrics.flows.with(name),
                Tally::Drops => metrics.drops.with(name),
                Tally::Resets => metrics.resets.clone(),
                Tally::Retries => metrics.retries.clone(),
                Tally::PortClashes => metrics.port_clashes.clone(),
                Tally::EvictedWaiting => metrics.waiting_flows_evicted.clone(),
                Tally::FlowTableFull => metrics.flow_table_full.clone(),
            };
            set_total(&metric, self.datapath.counter(counter));
        }
        for map in &status.maps {
            metrics.map_entries.with(&map.name).set(map.entries as i64);
            metrics
                .map_capacity
                .with(&map.name)
                .set(map.capacity as i64);
        }
        let repairs = self.repairs + self.network.repairs;
        for (kind, total) in [
            ("entry", repairs.entries),
            ("link", repairs.links),
            ("pin", repairs.pins),
        ] {
            set_total(&metrics.repairs.with(kind), total);
        }
        for mode in [TcStatus::Tcx, TcStatus::Clsact, TcStatus::Failed] {
            metrics.tc_interfaces.with(mode.into()).set(
                status
                    .interfaces
                    .iter()
                    .filter(|interface| interface.tc == mode)
                    .count() as i64,
            );
        }
        for mode in [XdpStatus::Native, XdpStatus::Generic, XdpStatus::Failed] {
            metrics.xdp_interfaces.with(mode.into()).set(
                status
                    .interfaces
                    .iter()
                    .filter(|interface| interface.xdp == mode)
                    .count() as i64,
            );
        }
        self.measure_peers(status.segment.as_ref());
        metrics.encode()
    }
}
