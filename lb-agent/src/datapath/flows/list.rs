//! Listing the flows. It walks whole tables, so it belongs on a blocking thread.

use std::{io, net::SocketAddr, time::Duration};

use lb_common::{
    Family, FlowFlags, Handoff, Hook, L4Address, Phase, Record, Ticks, Tuple, lifecycle::Status,
};

use super::{FlowTables, Tables};
use crate::{
    datapath::{encode, maps::table::Map},
    model::SocketAddress,
};

/// A flow from a client to a Service.
pub struct FlowInfo {
    pub client: SocketAddr,
    pub original_destination: SocketAddress,
    pub backend: SocketAddress,
    pub phase: &'static str,
    pub path: &'static str,
    pub retries: u8,
    pub idle: Duration,
}

/// What both kinds of table say of a flow's requests.
struct Requests<A> {
    from: Tuple<A>,
    to: Tuple<A>,
    protocol: u8,
    flags: FlowFlags,
    phase: u8,
    retries: u8,
    seen_at: Ticks,
}

impl FlowTables {
    pub fn list(&self, visit: &mut dyn FnMut(FlowInfo)) -> io::Result<()> {
        self.v4.list(visit)?;
        self.v6.list(visit)
    }
}

impl<A: Family> Tables<A> {
    fn list(&self, visit: &mut dyn FnMut(FlowInfo)) -> io::Result<()> {
        let now = encode::now();
        self.handoffs.scan(&mut |key, Handoff { flow, peer, .. }| {
            // The entry node does not see the backend's FIN, and never removes a flow.
            let status = flow.state.status;
            let is_over = status.has_any(Status::CLIENT_FIN | Status::CLOSED);
            if key.hook == Hook::INGRESS
                && !(peer.is_zero() || is_over || flow.state.has_idled(now))
            {
                visit(FlowInfo {
                    path: "handed",
                    ..Requests::of(&flow).describe(now)
                });
            }
        })?;
        let mut show = |requests: Requests<A>| {
            if requests.flags.only(FlowFlags::SERVICE | FlowFlags::REPLY) == FlowFlags::SERVICE {
                visit(requests.describe(now));
            }
        };
        self.young.scan(&mut |_, bucket| {
            for (tag, mut flow) in bucket.tags.into_iter().zip(bucket.records) {
                flow.state.status = tag.status();
                if tag.is_published() && !flow.state.has_idled(now) {
                    show(Requests::of(&flow));
                }
            }
        })?;
        self.established.scan(&mut |key, entry| {
            show(Requests {
                from: key.tuple,
                to: entry.to,
                protocol: key.protocol,
                flags: entry.flags,
                phase: entry.phase,
                retries: entry.retries,
                seen_at: entry.seen_at,
            });
        })
    }
}

impl<A: Family> Requests<A> {
    fn of(flow: &Record<A>) -> Self {
        Self {
            from: flow.from,
            to: flow.to,
            protocol: flow.protocol,
            flags: flow.flags,
            phase: flow.state.status.phase(),
            retries: flow.retries,
            seen_at: flow.state.seen_at,
        }
    }

    fn describe(&self, now: Ticks) -> FlowInfo {
        let destination = |tuple: &Tuple<A>| {
            let (address, port) = (tuple.destination.widen(), tuple.ports.destination);
            encode::socket_address(&L4Address::new(address, port, self.protocol))
        };
        let paths = [
            (FlowFlags::HOST, "node"),
            (FlowFlags::HAIRPIN, "hairpin"),
            (FlowFlags::DIRECT, "direct"),
            (FlowFlags::MASQUERADE, "masquerade"),
        ];
        FlowInfo {
            client: SocketAddr::new(self.from.source.widen().into(), self.from.ports.source),
            original_destination: destination(&self.from),
            backend: destination(&self.to),
            phase: match self.phase {
                Phase::OPENING => "opening",
                Phase::ANSWERED => "answered",
                Phase::ESTABLISHED => "established",
                _ => "closed",
            },
            path: paths
                .iter()
                .find(|(flag, _)| self.flags.contains(*flag))
                .map_or("stack", |(_, path)| path),
            retries: self.retries,
            idle: Duration::from_millis(now.millis_since(self.seen_at)),
        }
    }
}
