//! The programs' counters, and their names.

use anyhow::Result;
use aya::maps::{MapData, PerCpuArray};
use lb_common::{Counter, maps};

use super::maps::Maps;

/// The kind of thing that a counter counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Tally {
    Packets,
    Flows,
    Drops,
    Retries,
    Resets,
    PortClashes,
    FlowTableFull,
    EvictedWaiting,
}

/// Every counter with its name, which is its label in metrics and its word in traces.
pub const COUNTERS: [(Counter, Tally, &str); 30] = [
    (Counter::PacketXdp, Tally::Packets, "xdp"),
    (Counter::PacketTcDirect, Tally::Packets, "tc_direct"),
    (Counter::PacketTc, Tally::Packets, "tc"),
    (Counter::PacketXdpHanded, Tally::Packets, "xdp_handed"),
    (Counter::PacketTcHanded, Tally::Packets, "tc_handed"),
    (Counter::Selected, Tally::Flows, "selected"),
    (Counter::SocketSelected, Tally::Flows, "socket"),
    (Counter::Moved, Tally::Flows, "moved"),
    (Counter::Refused, Tally::Flows, "no_endpoints"),
    (Counter::Lent, Tally::Flows, "lent"),
    (Counter::ResetDead, Tally::Resets, "reset"),
    (Counter::Retried, Tally::Retries, "retried"),
    (
        Counter::DropNoLocalBackend,
        Tally::Drops,
        "no_local_backend",
    ),
    (Counter::DropSourceRange, Tally::Drops, "source_range"),
    (Counter::DropRefusal, Tally::Drops, "refusal_before_retry"),
    (Counter::DropPortsExhausted, Tally::Drops, "ports_exhausted"),
    (Counter::DropNoAddress, Tally::Drops, "no_node_address"),
    (Counter::DropNoRoute, Tally::Drops, "no_route"),
    (Counter::DropTtl, Tally::Drops, "ttl_exceeded"),
    (Counter::DropRewrite, Tally::Drops, "rewrite_failed"),
    (Counter::RefusedPort, Tally::Drops, "closed_port"),
    (Counter::ResetStray, Tally::Drops, "unknown_connection"),
    (Counter::DropOrphanReply, Tally::Drops, "orphaned_reply"),
    (Counter::DropOpeningRace, Tally::Drops, "opening_race"),
    (Counter::DropOwnerUnknown, Tally::Drops, "owner_unknown"),
    (Counter::DropStaleAnswer, Tally::Drops, "stale_answer"),
    (Counter::DropNoRoom, Tally::Drops, "no_room"),
    (
        Counter::EvictedWaiting,
        Tally::EvictedWaiting,
        "evicted_waiting",
    ),
    (Counter::PortClash, Tally::PortClashes, "port_clash"),
    (
        Counter::FlowTableFull,
        Tally::FlowTableFull,
        "flow_table_full",
    ),
];

pub struct Counters(PerCpuArray<MapData, u64>);

impl Counters {
    pub fn new(maps: &Maps) -> Result<Self> {
        Ok(Self(maps.aya(maps::COUNTERS)?.try_into()?))
    }

    pub fn total(&self, counter: Counter) -> u64 {
        self.0
            .get(&(counter as u32), 0)
            .map_or(0, |per_cpu| per_cpu.iter().sum())
    }
}
