//! What the programs report: traffic notes, counters, signals, traces and logs.

use std::{collections::BTreeSet, net::SocketAddr, os::fd::AsRawFd, time::Duration};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{MapData, PerCpuArray, RingBuf},
};
use bytemuck::{Pod, Zeroable};
use lb_common::{Counter, Ticks, Trace, maps};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    encode,
    maps::{
        Maps,
        table::{Map, SetDigest, Table},
    },
};
use crate::{
    health::{Moment, Observer, Traffic},
    model::{Backend, SocketAddress},
};

/// The kind of thing that a counter counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Tally {
    Packets,
    Flows,
    Drops,
    Retries,
    PortClashes,
    FlowTableFull,
    EvictedWaiting,
}

/// Every counter with its name, which is its label in metrics and its word in traces.
pub const COUNTERS: [(Counter, Tally, &str); 24] = [
    (Counter::PacketXdp, Tally::Packets, "xdp"),
    (Counter::PacketTcDirect, Tally::Packets, "tc_direct"),
    (Counter::PacketTc, Tally::Packets, "tc"),
    (Counter::Selected, Tally::Flows, "selected"),
    (Counter::SocketSelected, Tally::Flows, "socket"),
    (Counter::Moved, Tally::Flows, "moved"),
    (Counter::Refused, Tally::Flows, "no_endpoints"),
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

/// `lb_traffic`. The keys are ours; the values are the programs'.
pub struct TrafficNotes {
    table: Table<lb_common::Backend, lb_common::Traffic>,
    wanted: BTreeSet<lb_common::Backend>,
    /// Backends for which there is no room, here or in `lb_backends`. Probes alone judge them.
    waiting: BTreeSet<lb_common::Backend>,
}

impl TrafficNotes {
    pub(super) fn new(maps: &Maps) -> Self {
        Self {
            table: maps.table(maps::TRAFFIC),
            wanted: BTreeSet::new(),
            waiting: BTreeSet::new(),
        }
    }

    pub fn watch(&mut self, backend: &Backend) {
        self.add(encode::backend(backend));
    }

    pub fn unwatch(&mut self, backend: &Backend) {
        let key = encode::backend(backend);
        self.remove(&key);
        self.waiting.remove(&key);
    }

    fn add(&mut self, key: lb_common::Backend) {
        if self.wanted.len() < self.table.capacity() && self.wanted.insert(key) {
            self.waiting.remove(&key);
            // If this fails, the audit tries again.
            let _ = self.table.put_new(&key, &Zeroable::zeroed());
        } else if !self.wanted.contains(&key) {
            self.waiting.insert(key);
        }
    }

    fn remove(&mut self, key: &lb_common::Backend) {
        if self.wanted.remove(key) {
            let _ = self.table.delete(key);
        }
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Of a frontend's backends, only those that got a slot are to take up room here.
    pub(super) fn make_room<'a>(
        &mut self,
        backends: impl Iterator<Item = &'a Backend>,
        in_slots: &BTreeSet<lb_common::Backend>,
    ) {
        for key in backends
            .map(encode::backend)
            .filter(|key| !in_slots.contains(key))
        {
            self.remove(&key);
            self.waiting.insert(key);
        }
        in_slots.iter().for_each(|key| self.add(*key));
    }

    pub(super) fn audit(&self) -> Result<u64> {
        let mut digest = SetDigest::default();
        self.wanted.iter().for_each(|key| digest.add(key, &()));
        self.table.scan(&mut |key, _| digest.subtract(&key, &()))?;
        if digest.is_even() {
            return Ok(0);
        }
        let (mut present, mut strays) = (0, Vec::new());
        self.table.scan(&mut |key, _| {
            if self.wanted.contains(&key) {
                present += 1
            } else {
                strays.push(key)
            }
        })?;
        strays.iter().try_for_each(|key| self.table.delete(key))?;
        if present < self.wanted.len() {
            self.wanted
                .iter()
                .try_for_each(|key| self.table.put_new(key, &Zeroable::zeroed()))?;
        }
        Ok((strays.len() + self.wanted.len().saturating_sub(present)) as u64)
    }
}

impl Observer for TrafficNotes {
    fn traffic(&self, backend: &Backend, now: Moment) -> Traffic {
        let Some(notes) = self.table.get(&encode::backend(backend)) else {
            return Traffic::default();
        };
        let ticks = encode::now();
        let moment = |at: Ticks| now - Duration::from_millis(ticks.millis_since(at));
        Traffic {
            used_at: moment(notes.used_at),
            answered_at: moment(notes.answered_at),
            refused_at: moment(notes.refused_at),
            stalled_at: moment(notes.stalled_at),
            witnessed_at: moment(notes.witnessed_at),
            witnesses: notes.witnesses,
            vouched_at: moment(notes.vouched_at),
        }
    }
}

/// One decision of the programs about a flow.
pub struct Decision {
    pub name: &'static str,
    pub is_drop: bool,
    /// `None` for the node's own sockets.
    pub client: Option<SocketAddr>,
    pub original_destination: SocketAddress,
    pub backend: Option<Backend>,
}

/// The ring buffers.
pub struct Rings {
    pub signals: Signals,
    pub trace: Traces,
}

pub struct Signals(AsyncFd<RingBuf<MapData>>);
pub struct Traces(AsyncFd<RingBuf<MapData>>);

impl Rings {
    pub(super) fn open(maps: &Maps, ebpf: &mut Ebpf) -> Result<Self> {
        let mut logger = register(aya_log::EbpfLogger::init(ebpf)?)?;
        tokio::spawn(async move {
            while let Ok(mut ready) = logger.readable_mut().await {
                ready.get_inner_mut().flush();
                ready.clear_ready();
            }
        });
        let ring = |map: aya::maps::Map| register(RingBuf::try_from(map)?);
        Ok(Self {
            signals: Signals(ring(maps.aya(maps::SIGNALS)?)?),
            trace: Traces(ring(maps.aya(maps::TRACE)?)?),
        })
    }
}

fn register<T: AsRawFd>(ring: T) -> Result<AsyncFd<T>> {
    // SAFETY: aya's ring buffers own their descriptor and never change it.
    Ok(
        unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }
            .map_err(std::io::Error::from)?,
    )
}

impl Signals {
    /// The backends that the programs want looked at.
    pub async fn next(&mut self) -> impl Iterator<Item = Backend> + use<> {
        drain(&mut self.0)
            .await
            .into_iter()
            .map(|backend| encode::socket_address(&backend))
    }
}

impl Traces {
    pub async fn next(&mut self) -> impl Iterator<Item = Decision> + use<> {
        drain(&mut self.0)
            .await
            .into_iter()
            .filter_map(|trace: Trace| {
                let (_, tally, name) = COUNTERS
                    .iter()
                    .find(|(counter, ..)| *counter as u16 == trace.decision)?;
                let client = SocketAddr::new(trace.caller.client.into(), trace.client_port);
                Some(Decision {
                    name,
                    is_drop: *tally == Tally::Drops,
                    client: Some(client).filter(|client| !client.ip().is_unspecified()),
                    original_destination: encode::socket_address(&trace.caller.dialled),
                    backend: (trace.backend.port != 0)
                        .then(|| encode::socket_address(&trace.backend)),
                })
            })
    }
}

/// Waits for records and takes them, but not so many that a busy ring starves other work.
async fn drain<T: Pod>(ring: &mut AsyncFd<RingBuf<MapData>>) -> Vec<T> {
    const MAX_RECORDS: usize = 1024;
    let Ok(mut ready) = ring.readable_mut().await else {
        return std::future::pending().await;
    };
    let mut records = Vec::new();
    for _ in 0..MAX_RECORDS {
        let Some(record) = ready
            .get_inner_mut()
            .next()
            .map(|bytes| bytemuck::try_pod_read_unaligned::<T>(&bytes).ok())
        else {
            ready.clear_ready();
            break;
        };
        records.extend(record);
    }
    records
}
