//! The flow tables, seen from the agent: listing them, and sweeping flows that have timed out.
//!
//! Both walk whole tables, so they belong on a blocking thread.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::Result;
use lb_common::{Address, Backend, Family, Flow, FlowFlags, FlowKey, Ipv4, Phase, Ticks};

use super::{
    Fill, encode,
    load::Maps,
    table::{Map, Table},
};
use crate::model::SocketAddress;

#[derive(Clone)]
pub struct FlowTables {
    v4: Tables<Ipv4>,
    v6: Tables<Address>,
}

#[derive(Clone)]
struct Tables<A> {
    established: Table<FlowKey<A>, Flow<A>>,
    recent: Table<FlowKey<A>, Flow<A>>,
}

/// A flow from a client to a Service.
pub struct FlowInfo {
    pub client: SocketAddr,
    pub dialled: SocketAddress,
    pub backend: SocketAddress,
    pub phase: &'static str,
    pub path: &'static str,
    pub retries: u8,
    pub idle: Duration,
}

impl FlowTables {
    pub(super) fn new(maps: &Maps) -> Result<Self> {
        Ok(Self {
            v4: Tables {
                established: maps.table("lb_flows4")?,
                recent: maps.table("lb_recent4")?,
            },
            v6: Tables {
                established: maps.table("lb_flows6")?,
                recent: maps.table("lb_recent6")?,
            },
        })
    }

    /// Removes established flows that have idled too long, and says how full that leaves the tables.
    /// The programs expire the other flows themselves.
    pub fn sweep(&self) -> io::Result<[Fill; 2]> {
        Ok([self.v4.sweep("lb_flows4")?, self.v6.sweep("lb_flows6")?])
    }

    pub fn list(&self, visit: &mut dyn FnMut(FlowInfo)) -> io::Result<()> {
        self.v4.list(visit)?;
        self.v6.list(visit)
    }
}

impl<A: Family> Tables<A> {
    fn sweep(&self, map: &'static str) -> io::Result<Fill> {
        let (mut entries, mut idle) = (0, Vec::new());
        let now = encode::now();
        self.established.scan(&mut |key, flow| {
            entries += 1;
            if flow.has_idled(key.protocol, now) {
                idle.push(key);
            }
        })?;
        for key in idle {
            // Read again, since a packet may have come meanwhile.
            let now = encode::now();
            let Some(flow) = self
                .established
                .get(&key)
                .filter(|flow| flow.has_idled(key.protocol, now))
            else {
                continue;
            };
            let partner_key = key.partner(&flow);
            let partner = self
                .established
                .get(&partner_key)
                .filter(|partner| partner.to.reversed() == key.tuple);
            // One FIN shortens the time-out of both halves.
            let has_idled = |mut partner: Flow<A>| {
                partner.set(FlowFlags::FINISHED.when(flow.is(FlowFlags::FINISHED)), true);
                partner.has_idled(key.protocol, now)
            };
            if partner.is_none_or(has_idled) {
                for key in partner.map(|_| partner_key).into_iter().chain([key]) {
                    // The copy from before its promotion goes first, lest it show through.
                    self.recent.delete(&key)?;
                    self.established.delete(&key)?;
                    entries -= 1;
                }
            }
        }
        Ok(Fill {
            map,
            entries: usize::try_from(entries).unwrap_or(0),
            capacity: self.established.capacity(),
        })
    }

    fn list(&self, visit: &mut dyn FnMut(FlowInfo)) -> io::Result<()> {
        let now = encode::now();
        let is_request = |flow: &Flow<A>| flow.is(FlowFlags::SERVICE) && !flow.is(FlowFlags::REPLY);
        self.established.scan(&mut |key, flow| {
            if is_request(&flow) {
                visit(describe(&key, &flow, now));
            }
        })?;
        self.recent.scan(&mut |key, flow| {
            if is_request(&flow)
                && !flow.has_idled(key.protocol, now)
                && self.established.get(&key).is_none()
            {
                visit(describe(&key, &flow, now));
            }
        })
    }
}

fn describe<A: Family>(key: &FlowKey<A>, flow: &Flow<A>, now: Ticks) -> FlowInfo {
    let destination = |tuple: &lb_common::Tuple<A>| {
        encode::socket_address(&Backend::new(
            tuple.destination.widen(),
            tuple.ports.destination,
            key.protocol,
        ))
    };
    let paths = [
        (FlowFlags::HAIRPIN, "hairpin"),
        (FlowFlags::DIRECT, "direct"),
        (FlowFlags::MASQUERADE, "masquerade"),
    ];
    FlowInfo {
        client: SocketAddr::new(key.tuple.source.widen().into(), key.tuple.ports.source),
        dialled: destination(&key.tuple),
        backend: destination(&flow.to),
        phase: match flow.phase {
            Phase::OPENING => "opening",
            Phase::ANSWERED => "answered",
            Phase::ESTABLISHED => "established",
            _ => "closed",
        },
        path: paths
            .iter()
            .find(|(flag, _)| flow.is(*flag))
            .map_or("stack", |(_, path)| path),
        retries: flow.retries,
        idle: Duration::from_millis(now.millis_since(flow.seen_at)),
    }
}
