//! New flows that are not bound for a frontend here: those to be masqueraded on their way out, and
//! other people's, whose replies must not be taken for ours.
//!
//! A TCP bystander is left alone unless its reply tuple is taken; a Service flow that comes later
//! finds out from the sequence numbers. UDP has no such tell, so a datagram that could ever share
//! a reply tuple with a Service flow reserves it, with a flow that changes nothing.

use lb_common::{Counter, FlowFlags, FlowKey, Hook, NodePorts, Phase};

use crate::{
    balance::destination,
    flows::{self, Holder},
    maps::{self, ADDRESSES, INTERFACES, Ip, Scratch, TRAFFIC, Table},
    packet::Packet,
    pipeline::{Step, Visit},
    report, select,
};

/// At ingress: a client may be reaching a backend directly from a port that it also uses, or will
/// use, for a Service.
#[inline(never)]
pub fn enter<P: Packet, A: Ip>(visit: &Visit<P, A>, scratch: &mut Scratch<A>) -> Step {
    let needs_flow = if visit.header.is_tcp() {
        is_reply_taken(visit)
    } else {
        is_for_backend(&visit.header.key)
    };
    if needs_flow {
        reserve(visit, scratch)
    } else {
        Step::Pass
    }
}

/// At egress.
#[inline(never)]
pub fn leave<P: Packet, A: Ip>(visit: &Visit<P, A>, scratch: &mut Scratch<A>) -> Step {
    let key = &visit.header.key;
    if ADDRESSES.find(&key.tuple.source.widen()).is_none() {
        scratch.reply_key = FlowKey::answering(&key.tuple, key.protocol, Hook::EGRESS);
        return match flows::find(&scratch.reply_key) {
            Some(reply)
                if reply.is(FlowFlags::MASQUERADE | FlowFlags::REPLY)
                    && reply.phase != Phase::CLOSED =>
            {
                masquerade(visit, scratch)
            }
            _ => Step::Pass,
        };
    }
    // From the node's own sockets, or masqueraded by netfilter.
    let may_be_our_port = key.tuple.ports.source < flows::PORTS_END;
    let needs_flow = if visit.header.is_tcp() {
        may_be_our_port && is_reply_taken(visit)
    } else {
        (may_be_our_port && is_for_backend(key)) || is_from_frontend(key, scratch)
    };
    if needs_flow {
        reserve(visit, scratch)
    } else {
        Step::Pass
    }
}

#[inline(always)]
fn is_reply_taken<P, A: Ip>(visit: &Visit<P, A>) -> bool {
    let key = &visit.header.key;
    flows::holder(
        &FlowKey::answering(&key.tuple, key.protocol, key.hook ^ 1),
        visit.now,
    ) != Holder::Nobody
}

#[inline(always)]
fn is_for_backend<A: Ip>(key: &FlowKey<A>) -> bool {
    TRAFFIC
        .find(&destination(&key.tuple, key.protocol))
        .is_some()
}

/// The answer to such a datagram would look like a new client of the frontend.
#[inline(always)]
fn is_from_frontend<A: Ip>(key: &FlowKey<A>, scratch: &mut Scratch<A>) -> bool {
    let source = destination(&key.tuple.reversed(), key.protocol);
    select::frontend(
        &source,
        NodePorts::ANYONE,
        &mut scratch.choice.member.frontend,
    )
    .is_some()
}

#[inline(always)]
fn reserve<P: Packet, A: Ip>(visit: &Visit<P, A>, scratch: &mut Scratch<A>) -> Step {
    flows::draft(scratch, &visit.header, visit.now, visit.epoch);
    store(&visit.header.key, scratch, true)
}

/// The source becomes the address of the device that the packet leaves by, as a peer's reverse
/// path filter expects.
#[inline(always)]
fn masquerade<P: Packet, A: Ip>(visit: &Visit<P, A>, scratch: &mut Scratch<A>) -> Step {
    let address = INTERFACES
        .find(&visit.packet.ifindex())
        .map(|interface| &interface.addresses[A::INDEX]);
    let Some(address) = address.filter(|address| **address != bytemuck::Zeroable::zeroed()) else {
        maps::count(Counter::DropNoAddress);
        return Step::Drop;
    };
    flows::draft(scratch, &visit.header, visit.now, visit.epoch);
    scratch.flow.to.source = A::narrow(address);
    store(&visit.header.key, scratch, false)
}

#[inline(always)]
fn store<A: Ip>(key: &FlowKey<A>, scratch: &mut Scratch<A>, keep_port: bool) -> Step {
    if flows::claim(key, scratch, keep_port) {
        return Step::Translate;
    }
    report::request(Counter::DropPortsExhausted, key, None);
    Step::Drop
}
