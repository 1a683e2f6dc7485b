//! New flows that are not bound for a frontend here: those to be masqueraded on their way out, and
//! other people's, whose replies must not be taken for ours.
//!
//! A TCP bystander is left alone unless its reply tuple is taken; a Service flow that comes later
//! finds out from the sequence numbers. UDP has no such tell, so a datagram that could ever share
//! a reply tuple with a Service flow reserves it, with a flow that changes nothing.

use lb_common::{Counter, FlowFlags, FlowKey, Hook, Phase};

use crate::{
    balance::{destination, find_frontend},
    flows::{self, Holder},
    maps::{self, ADDRESSES, INTERFACES, Ip, Scratch, TRAFFIC, Table, copy},
    packet::Packet,
    pipeline::{Step, Visit},
    sieve,
};

/// Drafts a flow for the packet, if it needs one.
#[inline(never)]
pub fn draft<P: Packet, A: Ip>(visit: &Visit<P, A>, scratch: &mut Scratch<A>) -> Step {
    let key = &visit.header.key;
    let reply_key = &mut scratch.reply_key;
    flows::answering(reply_key, &key.tuple, key.protocol, P::HOOK ^ 1);
    if P::HOOK == Hook::EGRESS && !is_from_node(key) {
        if !sieve::admits(key) {
            return Step::Pass;
        }
        reply_key.hook = Hook::EGRESS;
        let reply = flows::find(reply_key).filter(|reply| reply.phase != Phase::CLOSED);
        let is_marked =
            reply.is_some_and(|reply| reply.is(FlowFlags::MASQUERADE | FlowFlags::REPLY));
        return if is_marked {
            masquerade(visit, scratch)
        } else {
            Step::Pass
        };
    }
    let may_clash = may_clash::<P, A>(key);
    let needs_flow = if visit.header.is_tcp() {
        may_clash
            && sieve::admits(reply_key)
            && flows::holder(reply_key, visit.now) != Holder::Nobody
    } else {
        // The answer to a datagram from a frontend's port would look like a new client.
        (may_clash && is_for_backend(key))
            || (P::HOOK == Hook::EGRESS
                && find_frontend(&reply_key.tuple, key.protocol, &mut scratch.choice).is_some())
    };
    if !needs_flow {
        return Step::Pass;
    }
    flows::draft(visit, scratch);
    scratch.keep_port = true;
    Step::Translate
}

/// At ingress, a client may be reaching a backend directly from a port that it also uses for a
/// Service. At egress, the node's sockets and netfilter may pick a port that we hand out.
#[inline(always)]
pub fn may_clash<P: Packet, A: Ip>(key: &FlowKey<A>) -> bool {
    P::HOOK == Hook::INGRESS || key.tuple.ports.source < flows::PORTS_END
}

#[inline(never)]
fn is_from_node<A: Ip>(key: &FlowKey<A>) -> bool {
    ADDRESSES.find(&key.tuple.source.widen()).is_some()
}

#[inline(never)]
fn is_for_backend<A: Ip>(key: &FlowKey<A>) -> bool {
    TRAFFIC
        .find(&destination(&key.tuple, key.protocol))
        .is_some()
}

/// The source becomes the address of the device that the packet leaves by, as a peer's reverse
/// path filter expects.
#[inline(always)]
fn masquerade<P: Packet, A: Ip>(visit: &Visit<P, A>, scratch: &mut Scratch<A>) -> Step {
    let address = INTERFACES
        .find(&visit.packet.ifindex())
        .map(|interface| &interface.addresses[A::INDEX]);
    let Some(address) = address.filter(|address| !address.is_zero()) else {
        maps::count(Counter::DropNoAddress);
        return Step::Drop;
    };
    flows::draft(visit, scratch);
    copy(&mut scratch.flow.to.source, &A::narrow(address));
    scratch.keep_port = false;
    Step::Translate
}
