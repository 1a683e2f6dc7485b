//! Has the agent ask the other nodes who owns a flow.

use bytemuck::Zeroable;
use lb_common::Inquiry;

use crate::{
    context::{header::Header, scratch::Scratch},
    maps::{
        declared::{INQUIRIES, Ip},
        memory::copy,
    },
};

/// A resolver has no session to lose.
const DNS: u16 = 53;

/// If the ring is full, the agent is down or at its limit, and the client will send again.
#[inline(never)]
pub fn inquire<A: Ip>(header: &Header<A>, scratch: &Scratch<A>) {
    if header.is_udp() && header.key.tuple.ports.destination == DNS {
        return;
    }
    let Some(mut record) = INQUIRIES.reserve(0) else {
        return;
    };
    let (inquiry, tuple) = (record.write(Inquiry::zeroed()), &header.key.tuple);
    copy(&mut inquiry.tuple.source, &tuple.source.widen());
    copy(&mut inquiry.tuple.destination, &tuple.destination.widen());
    copy(&mut inquiry.last_hop, &scratch.direct.sender);
    inquiry.tuple.ports = tuple.ports;
    (inquiry.sequence, inquiry.acknowledgement) = (header.sequence, header.acknowledgement);
    (inquiry.protocol, inquiry.tcp_flags) = (header.key.protocol, header.tcp_flags);
    record.submit(0);
}
