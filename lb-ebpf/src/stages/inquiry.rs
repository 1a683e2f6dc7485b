//! Has the agent ask the other nodes who owns a flow.

use bytemuck::Zeroable;
use lb_common::{FlowKey, Inquiry, Mac, protocol};

use crate::{
    context::{header::Header, scratch::Scratch},
    maps::{
        declared::{INQUIRIES, Ip},
        memory::copy,
    },
};

/// A resolver has no session to lose.
const DNS: u16 = 53;

#[inline(always)]
pub fn inquire<A: Ip>(header: &Header<A>, scratch: &Scratch<A>) {
    let numbers = u64::from(header.sequence) << u32::BITS | u64::from(header.acknowledgement);
    send(
        &header.key,
        numbers,
        header.tcp_flags,
        &scratch.direct.sender,
    );
}

/// About the flow whose reply an ICMP error quotes.
#[inline(always)]
pub fn inquire_by_quote<A: Ip>(scratch: &Scratch<A>) {
    let numbers = scratch.quoted.sequence.into();
    send(
        &scratch.key,
        numbers,
        Inquiry::ERROR,
        &scratch.direct.sender,
    );
}

/// If the ring is full, the agent is down or at its limit, and the packet will be sent again.
#[inline(never)]
fn send<A: Ip>(key: &FlowKey<A>, numbers: u64, tcp_flags: u8, last_hop: &Mac) {
    if key.protocol == protocol::UDP && key.tuple.ports.destination == DNS {
        return;
    }
    let Some(mut record) = INQUIRIES.reserve(0) else {
        return;
    };
    let (inquiry, tuple) = (record.write(Inquiry::zeroed()), &key.tuple);
    copy(&mut inquiry.tuple.source, &tuple.source.widen());
    copy(&mut inquiry.tuple.destination, &tuple.destination.widen());
    copy(&mut inquiry.last_hop, last_hop);
    inquiry.tuple.ports = tuple.ports;
    (inquiry.sequence, inquiry.acknowledgement) = ((numbers >> u32::BITS) as u32, numbers as u32);
    (inquiry.protocol, inquiry.tcp_flags) = (key.protocol, tcp_flags);
    record.submit(0);
}
