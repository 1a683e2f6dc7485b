//! Whether this node has a flow that an entry node is asking about, in its tables or in conntrack.

use std::net::IpAddr;

use lb_common::{
    Address, Family, FlowFlags, FlowKey, Hook, Inquiry, L4Address, Ticks, Tuple, hash,
    lifecycle::{Event, FlowState, Status, TcpEnd},
    protocol,
};

use super::{FlowTables, Tables};
use crate::{
    datapath::{encode, maps::table::Map},
    netlink,
};

impl FlowTables {
    /// The flow's backend, if this node owns it. `secret` is that of the young flows' table.
    pub fn owned_backend(&self, inquiry: &Inquiry, secret: u64) -> Option<L4Address> {
        if inquiry.tuple.destination.is_v4() {
            self.v4.owned_backend(inquiry, secret)
        } else {
            self.v6.owned_backend(inquiry, secret)
        }
    }
}

pub fn request_key<A: Family>(inquiry: &Inquiry) -> FlowKey<A> {
    FlowKey {
        tuple: Tuple {
            source: A::narrow(&inquiry.tuple.source),
            destination: A::narrow(&inquiry.tuple.destination),
            ports: inquiry.tuple.ports,
        },
        protocol: inquiry.protocol,
        hook: Hook::INGRESS,
        spare: 0,
    }
}

impl<A: Family> Tables<A> {
    fn owned_backend(&self, inquiry: &Inquiry, secret: u64) -> Option<L4Address> {
        let (key, now) = (request_key(inquiry), encode::now());
        let event = Event {
            flags: inquiry.tcp_flags,
            sequence: inquiry.sequence,
            acknowledgement: inquiry.acknowledgement,
            ..Event::default()
        };
        let is_it = |(_, state): &(Tuple<A>, FlowState)| match inquiry.protocol {
            // The datagram that caused the question has opened a young flow somewhere.
            protocol::UDP => state.status.is_established() && !state.has_idled(now),
            _ if inquiry.tcp_flags == Inquiry::ERROR => {
                state.may_have_sent(inquiry.acknowledgement)
            }
            _ => state.may_own(&event),
        };
        // A flow enters one table before it leaves the other, and may move either way.
        let (to, _) = (self.established_flow(&key).filter(is_it))
            .or_else(|| self.young_flow(&key, secret).filter(is_it))
            .or_else(|| self.established_flow(&key).filter(is_it))?;
        let (address, port) = (to.destination.widen(), to.ports.destination);
        Some(L4Address::new(address, port, inquiry.protocol))
    }

    fn established_flow(&self, key: &FlowKey<A>) -> Option<(Tuple<A>, FlowState)> {
        let request = self.established.get(key)?;
        let reply = self.established.get(&key.reverse_key(&request))?;
        let [client, server] = [request, reply].map(|entry| TcpEnd {
            isn: entry.isn,
            acknowledged: entry.spare,
        });
        let state = FlowState {
            status: Status::of_entries(key.protocol, &request, &reply),
            opened_at: request.opened_at,
            seen_at: Ticks::later(request.seen_at, reply.seen_at),
            client,
            server,
        };
        request
            .is(FlowFlags::SERVICE)
            .then_some((request.to, state))
    }

    fn young_flow(&self, key: &FlowKey<A>, secret: u64) -> Option<(Tuple<A>, FlowState)> {
        let (_, hash) = hash::flow_key(secret, key);
        let bucket = (self.young).get(&hash::scale(hash as u32, self.young.managed().size()))?;
        let mut ways = bucket.tags.into_iter().zip(bucket.records);
        let (tag, flow) = ways.find(|(tag, flow)| {
            tag.is_published() && flow.is_request(key) && flow.is(FlowFlags::SERVICE)
        })?;
        let status = tag.status();
        Some((
            flow.to,
            FlowState {
                status,
                ..flow.state
            },
        ))
    }
}

/// Whether netfilter has seen the connection answered. It is then one that kube-proxy made, or one
/// to the node itself that is older than the Service.
pub fn is_in_conntrack(inquiry: &Inquiry) -> bool {
    // From `linux/netfilter/nfnetlink_conntrack.h`.
    const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
    const ORIGINAL: u16 = 1;
    const STATUS: u16 = 3;
    const ADDRESSES: u16 = 1;
    const TRANSPORT: u16 = 2;
    const SEEN_REPLY: u32 = 1 << 1;

    let tuple = &inquiry.tuple;
    let octets = |address: Address| match IpAddr::from(address) {
        IpAddr::V4(v4) => v4.octets().to_vec(),
        IpAddr::V6(v6) => v6.octets().to_vec(),
    };
    let (family, source) = if tuple.destination.is_v4() {
        (libc::AF_INET, 1)
    } else {
        (libc::AF_INET6, 3)
    };
    let addresses = netlink::nest([
        (source, octets(tuple.source)),
        (source + 1, octets(tuple.destination)),
    ]);
    let transport = netlink::nest([
        (1, vec![inquiry.protocol]),
        (2, tuple.ports.source.to_be_bytes().into()),
        (3, tuple.ports.destination.to_be_bytes().into()),
    ]);
    let nested = |kind: u16| kind | libc::NLA_F_NESTED as u16;
    let original = netlink::nest([
        (nested(ADDRESSES), addresses),
        (nested(TRANSPORT), transport),
    ]);
    let header = vec![family as u8, 0, 0, 0];
    let request = [
        header.clone(),
        netlink::nest([(nested(ORIGINAL), original)]),
    ]
    .concat();
    let protocol = libc::NETLINK_NETFILTER as isize;
    netlink::get(protocol, GET, &request).is_ok_and(|answer| {
        let status = netlink::find(answer.get(header.len()..).unwrap_or_default(), &[STATUS]);
        netlink::bytes_at(status, 0).is_some_and(|bits| u32::from_be_bytes(bits) & SEEN_REPLY != 0)
    })
}
