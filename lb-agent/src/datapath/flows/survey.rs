//! Finding the open connections of some backends, and making one of their ends speak.
//!
//! It walks the hash maps, so it belongs on a blocking thread. A connection is there from its third
//! second on.

use std::{
    collections::BTreeMap,
    io,
    net::IpAddr,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use etherparse::PacketBuilder;
use lb_common::{
    Family, Flow, FlowFlags, FlowKey, Frontend, FrontendKey, HOST_LINK_MAC, Hook, Phase, Tuple,
    maps, protocol,
    tcp::{ACK, RST, SYN},
};

use super::{FlowTables, Tables};
use crate::{
    datapath::{
        encode,
        maps::{
            Maps,
            table::{Map, Table},
        },
        sys,
    },
    health::{Errand, Found, Survey},
    model::{Backend, Protocol, SocketAddress},
};

/// A living backend answers on each, so a few are enough to outweigh a lost packet or a firewall
/// that has forgotten one. They are those that were last in use.
const KEEPALIVES: usize = 3;
const TTL: u8 = 64;
const WINDOW: u16 = 1024;

#[derive(Clone)]
pub struct Surveyor {
    tables: FlowTables,
    frontends: Table<FrontendKey, Frontend>,
    /// `lb_nudge`.
    program: Arc<OwnedFd>,
}

/// The entry of a connection's requests.
type Requests<A> = (FlowKey<A>, Flow<A>);

/// A TCP segment without data.
struct Segment<A> {
    tuple: Tuple<A>,
    /// One of `SYN`, `RST` and `ACK`.
    flag: u8,
    sequence: u32,
    acknowledgement: u32,
}

impl Surveyor {
    pub fn new(maps: &Maps, program: OwnedFd) -> Self {
        Self {
            tables: FlowTables::new(maps),
            frontends: maps.table(maps::FRONTENDS),
            program: program.into(),
        }
    }

    /// `relay` is any device that has our programs.
    pub fn run(&self, survey: &Survey, relay: u32) -> io::Result<BTreeMap<Backend, Found>> {
        let mut done = self.run_in(&self.tables.v4, survey, relay)?;
        done.extend(self.run_in(&self.tables.v6, survey, relay)?);
        Ok(done)
    }

    fn run_in<A: Family>(
        &self,
        tables: &Tables<A>,
        survey: &Survey,
        relay: u32,
    ) -> io::Result<BTreeMap<Backend, Found>> {
        let mut connections = BTreeMap::<_, Vec<_>>::new();
        if survey
            .keys()
            .any(|backend| backend.address.is_ipv6() == A::IS_V6)
        {
            tables.established.scan(&mut |key, entry| {
                let is_request =
                    entry.flags.only(FlowFlags::SERVICE | FlowFlags::REPLY) == FlowFlags::SERVICE;
                let backend = destination(&entry.to);
                if is_request
                    && key.protocol == protocol::TCP
                    && entry.phase == Phase::ESTABLISHED
                    && survey.contains_key(&backend)
                {
                    connections.entry(backend).or_default().push((key, entry));
                }
            })?;
        }
        let now = encode::now();
        let do_errand = |(backend, mut open): (Backend, Vec<Requests<A>>)| {
            open.sort_by_key(|(_, entry)| now.millis_since(entry.seen_at));
            let is_sent = |segment: &Segment<A>| self.send(segment, relay);
            let resettable = open
                .iter()
                .filter(|(key, _)| self.allows_resets(&key.tuple));
            let done = match survey[&backend] {
                Errand::Count => open.len(),
                Errand::Keepalive => (open
                    .iter()
                    .filter_map(|(key, entry)| tables.keepalive(key, entry)))
                .filter(is_sent)
                .take(KEEPALIVES)
                .count(),
                Errand::Wake => resettable
                    .filter_map(|(key, entry)| tables.wake_up(key, entry))
                    .filter(is_sent)
                    .count(),
                Errand::CountResettable => resettable.count(),
            };
            let open = open.len();
            (backend, Found { open, done })
        };
        Ok(connections.into_iter().map(do_errand).collect())
    }

    /// Sends a reset to a client that expects this sequence number.
    pub fn reset<A: Family>(&self, tuple: Tuple<A>, sequence: u32, relay: u32) -> bool {
        let segment = Segment {
            tuple,
            flag: RST,
            sequence,
            acknowledgement: 0,
        };
        self.send(&segment, relay)
    }

    /// Whether the Service allows a reset and has another backend, or no longer exists.
    pub fn allows_resets<A: Family>(&self, request: &Tuple<A>) -> bool {
        let dialled = destination(request);
        let keys = [dialled, dialled.as_node_port()].map(|key| encode::frontend_keys(&key));
        let mut entries = (keys.as_flattened().iter())
            .filter_map(|key| self.frontends.get(key))
            .peekable();
        entries.peek().is_none()
            || entries.any(|frontend| frontend.allows_resets() && frontend.fail_open == 0)
    }

    fn send<A: Family>(&self, segment: &Segment<A>, relay: u32) -> bool {
        let Segment { tuple, .. } = segment;
        let mut source_mac = [0; 6];
        source_mac[..4].copy_from_slice(&relay.to_ne_bytes());
        let link = PacketBuilder::ethernet2(source_mac, HOST_LINK_MAC);
        let network =
            match [tuple.source, tuple.destination].map(|address| IpAddr::from(address.widen())) {
                [IpAddr::V4(from), IpAddr::V4(to)] => link.ipv4(from.octets(), to.octets(), TTL),
                [IpAddr::V6(from), IpAddr::V6(to)] => link.ipv6(from.octets(), to.octets(), TTL),
                _ => return false,
            };
        let tcp = network
            .tcp(
                tuple.ports.source,
                tuple.ports.destination,
                segment.sequence,
                WINDOW,
            )
            .ack(segment.acknowledgement);
        let mut frame = Vec::new();
        let tcp = match segment.flag {
            SYN => tcp.syn(),
            RST => tcp.rst(),
            _ => tcp,
        };
        tcp.write(&mut frame, &[]).is_ok()
            && sys::run_program(self.program.as_fd(), &frame).is_ok_and(|is_sent| is_sent != 0)
    }
}

/// `spare` is what an entry's sender has acknowledged.
impl<A: Family> Tables<A> {
    /// As from the client, one byte before what the backend expects. Its kernel acknowledges that,
    /// however busy the application is, and a NetworkPolicy admits it as part of the connection.
    fn keepalive(&self, key: &FlowKey<A>, request: &Flow<A>) -> Option<Segment<A>> {
        let reply = self.established.get(&key.reverse_key(request))?;
        let at_egress = FlowKey {
            tuple: request.to,
            hook: Hook::EGRESS,
            ..*key
        };
        let masquerade = self.established.get(&at_egress);
        Some(Segment {
            tuple: masquerade.map_or(request.to, |masquerade| masquerade.to),
            flag: ACK,
            sequence: reply.spare.wrapping_sub(1),
            acknowledgement: request.spare,
        })
    }

    /// A SYN-ACK as from the frontend. The client answers with an ACK (RFC 5961), which the programs
    /// turn into a reset with the one sequence number that it accepts.
    fn wake_up(&self, key: &FlowKey<A>, request: &Flow<A>) -> Option<Segment<A>> {
        let reply = self.established.get(&key.reverse_key(request))?;
        Some(Segment {
            tuple: key.tuple.reversed(),
            flag: SYN,
            sequence: request.spare,
            acknowledgement: reply.spare,
        })
    }
}

fn destination<A: Family>(tuple: &Tuple<A>) -> SocketAddress {
    SocketAddress::new(
        tuple.destination.widen().into(),
        tuple.ports.destination,
        Protocol::Tcp,
    )
}
