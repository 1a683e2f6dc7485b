//! The flow tables.
//!
//! Every flow starts in the LRU map `lb_recent*`, where floods can push it out, and is copied to
//! `lb_flows*` once it has proved real. Lookups try `lb_flows*` first. A promoted flow's old copy
//! is left to age out, and a closing flow is written back before it is deleted, so a packet on
//! another CPU finds the flow at every moment.

use bytemuck::Zeroable;
use lb_common::{Counter, Flow, FlowFlags, FlowKey, Hook, Phase, Ticks, Tuple};

use crate::{
    maps::{self, Ip, Scratch, Table, copy},
    nat,
    packet::random,
    pipeline::Visit,
    sieve::{self, End},
};

/// Source ports that we hand out end below the NodePort and ephemeral ranges, which makes clashes
/// rare. Nothing depends on it.
pub const PORTS_END: u16 = 30_000;
const UNPRIVILEGED_PORTS: u16 = 1024;
/// As in netfilter, a privileged port stays privileged, for servers such as NFS that check.
const PRIVILEGED_PORTS: u16 = 600;

const CLAIM_ATTEMPTS: u32 = 12;
/// The backend may hold a closed flow's tuple in TIME_WAIT, so free ports are tried first.
const ATTEMPTS_BEFORE_REUSE: u32 = 3;

#[inline(always)]
pub fn find<A: Ip>(key: &FlowKey<A>) -> Option<&'static mut Flow<A>> {
    A::established().find(key).or_else(|| A::recent().find(key))
}

/// The other half of `flow`, unless it is lost or its key has passed to another flow.
#[inline(never)]
pub fn partner<A: Ip>(key: &FlowKey<A>, flow: &Flow<A>) -> Option<&'static mut Flow<A>> {
    let partner_key = key.partner(flow);
    // Until a flow is promoted, looking for it among the established ones would only miss.
    let is_young = flow.phase < Phase::ESTABLISHED;
    let young = is_young.then(|| A::recent().find(&partner_key)).flatten();
    young
        .or_else(|| find(&partner_key))
        .filter(|partner| leads_back(partner, &key.tuple))
}

#[inline(never)]
fn leads_back<A: Ip>(partner: &Flow<A>, tuple: &Tuple<A>) -> bool {
    partner.to.reversed() == *tuple
}

/// Sets `key` to that under which answers to `sent` arrive at `hook`.
#[inline(always)]
pub fn answering<A: Ip>(key: &mut FlowKey<A>, sent: &Tuple<A>, protocol: u8, hook: u8) {
    reverse(&mut key.tuple, sent);
    (key.protocol, key.hook, key.spare) = (protocol, hook, 0);
}

#[inline(always)]
pub fn reverse<A: Ip>(to: &mut Tuple<A>, from: &Tuple<A>) {
    copy(&mut to.source, &from.destination);
    copy(&mut to.destination, &from.source);
    to.ports = from.reversed().ports;
}

#[inline(always)]
pub fn remove_half<A: Ip>(key: &FlowKey<A>) {
    A::recent().delete(key);
    A::established().delete(key);
}

#[inline(never)]
pub fn remove<A: Ip>(key: &FlowKey<A>, flow: &Flow<A>) {
    let partner_key = key.partner(flow);
    if find(&partner_key).is_some_and(|partner| leads_back(partner, &key.tuple)) {
        remove_half(&partner_key);
    }
    remove_half(key);
}

/// Removes the flow that masquerades a Service flow, given that one's request half.
#[inline(never)]
pub fn remove_masquerade<A: Ip>(key: &FlowKey<A>, flow: &Flow<A>) {
    if flow.is(FlowFlags::MASQUERADE) {
        let leaving = leaving(key, flow);
        if let Some(masquerade) = find(&leaving) {
            remove(&leaving, masquerade);
        }
    }
}

/// The key with which the packets of a request half leave the node.
#[inline(always)]
fn leaving<A: Ip>(key: &FlowKey<A>, flow: &Flow<A>) -> FlowKey<A> {
    FlowKey {
        tuple: flow.to,
        hook: Hook::EGRESS,
        ..*key
    }
}

/// Copies both halves to where floods cannot reach. If there is no room, both stay where they are.
#[inline(never)]
pub fn promote<A: Ip>(key: &FlowKey<A>, flow: &mut Flow<A>, partner: &mut Flow<A>) {
    let partner_key = key.partner(flow);
    flow.phase = Phase::ESTABLISHED;
    partner.phase = Phase::ESTABLISHED;
    if !(A::established().put(&partner_key, partner) && A::established().put(key, flow)) {
        A::established().delete(&partner_key);
        maps::count(Counter::FlowTableFull);
    }
}

/// Hands both halves back to the LRU map, where they see out the last packets.
#[inline(never)]
pub fn close<A: Ip>(key: &FlowKey<A>, flow: &mut Flow<A>, partner: Option<&mut Flow<A>>) {
    if let Some(partner) = partner {
        close_half(&key.partner(flow), partner);
    }
    close_half(key, flow);
}

#[inline(always)]
fn close_half<A: Ip>(key: &FlowKey<A>, flow: &mut Flow<A>) {
    flow.phase = Phase::CLOSED;
    match A::recent().find(key) {
        Some(stale) => copy(stale, flow),
        None => _ = A::recent().put(key, flow),
    }
    A::established().delete(key);
}

/// Who has a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Nobody,
    Closed,
    Live,
}

/// Looks `key` up, and frees it if its flow has timed out.
#[inline(never)]
pub fn holder<A: Ip>(key: &FlowKey<A>, now: Ticks) -> Holder {
    if A::established().find(key).is_some() {
        return Holder::Live;
    }
    let Some(flow) = A::recent().find(key) else {
        return Holder::Nobody;
    };
    if flow.has_idled(key.protocol, now)
        && partner(key, flow).is_none_or(|other| other.has_idled(key.protocol, now))
    {
        remove(key, flow);
        return Holder::Nobody;
    }
    if flow.phase == Phase::CLOSED {
        Holder::Closed
    } else {
        Holder::Live
    }
}

/// Starts both halves of a flow in `scratch`, as one that changes nothing.
#[inline(never)]
pub fn draft<P, A: Ip>(visit: &Visit<P, A>, scratch: &mut Scratch<A>) {
    let Scratch { flow, reply, .. } = scratch;
    for (half, flags) in [
        (&mut *flow, FlowFlags::NONE),
        (&mut *reply, FlowFlags::REPLY),
    ] {
        (half.flags, half.phase, half.retries) = (flags, Phase::OPENING, 0);
        (half.seen_at, half.opened_at, half.checked) = (visit.now, visit.now, visit.epoch);
        (half.isn, half.next_hop, half.spare) = (visit.header.sequence, Zeroable::zeroed(), 0);
    }
    copy(&mut flow.to, &visit.header.key.tuple);
    reverse(&mut reply.to, &visit.header.key.tuple);
}

/// Marks in the sieve both halves of a drafted flow, and the flow that is to masquerade it.
#[inline(never)]
pub fn announce<A: Ip>(key: &FlowKey<A>, flow: &Flow<A>) {
    sieve::mark(key, End::Destination);
    sieve::mark(&key.partner(flow), End::Source);
    if flow.is(FlowFlags::MASQUERADE) {
        sieve::mark(&leaving(key, flow), End::Destination);
    }
}

/// Stores the drafted flow under `key`, with a source port that no other flow's replies use.
/// False if none was found.
///
/// On success `scratch.flow` is the flow in the table, which is another CPU's if that was faster.
#[inline(never)]
pub fn claim<A: Ip>(key: &FlowKey<A>, scratch: &mut Scratch<A>) -> bool {
    for attempt in 0..CLAIM_ATTEMPTS {
        propose(key, scratch, attempt == 0 && scratch.keep_port);
        if claim_reply_key(key, scratch, attempt >= ATTEMPTS_BEFORE_REUSE) {
            return publish(key, scratch);
        }
    }
    false
}

/// Gives the drafted flow a source port to try, and sets the key that its replies would have.
#[inline(never)]
fn propose<A: Ip>(key: &FlowKey<A>, scratch: &mut Scratch<A>, keep_port: bool) {
    let Scratch {
        flow,
        reply,
        reply_key,
        ..
    } = scratch;
    if !keep_port {
        let privileged = key.tuple.ports.source < UNPRIVILEGED_PORTS;
        let (start, end) = if privileged {
            (PRIVILEGED_PORTS, UNPRIVILEGED_PORTS)
        } else {
            (UNPRIVILEGED_PORTS, PORTS_END)
        };
        flow.to.ports.source = start + (random() % u32::from(end - start)) as u16;
    }
    answering(reply_key, &flow.to, key.protocol, key.partner_hook(flow));
    flow.address_delta = nat::address_delta(&key.tuple, &flow.to).folded();
    flow.port_delta = nat::port_delta(key.tuple.ports, flow.to.ports).folded();
    // Replies undo the same change, and in one's complement the opposite is the complement.
    (reply.address_delta, reply.port_delta) = (!flow.address_delta, !flow.port_delta);
}

#[inline(always)]
fn claim_reply_key<A: Ip>(key: &FlowKey<A>, scratch: &mut Scratch<A>, reuse_closed: bool) -> bool {
    let Scratch {
        reply, reply_key, ..
    } = scratch;
    let holder = holder(reply_key, reply.opened_at);
    match holder {
        Holder::Nobody => {}
        Holder::Live => return false,
        Holder::Closed => match A::recent().find(reply_key) {
            Some(closed) if reuse_closed || leads_back(closed, &key.tuple) => {
                remove(reply_key, closed)
            }
            _ => return false,
        },
    }
    reply.set(FlowFlags::INHERITED, holder == Holder::Closed);
    A::recent().put_new(reply_key, reply)
}

#[inline(never)]
fn publish<A: Ip>(key: &FlowKey<A>, scratch: &mut Scratch<A>) -> bool {
    let Scratch {
        flow,
        reply_key,
        keep_port,
        ..
    } = scratch;
    if *keep_port && flow.to.ports.source != key.tuple.ports.source {
        maps::count(Counter::PortClash);
    }
    if A::recent().put_new(key, flow) {
        return true;
    }
    let Some(winner) = A::recent().find(key) else {
        return false;
    };
    if !leads_back(winner, &reply_key.tuple) {
        A::recent().delete(reply_key);
    }
    copy(flow, winner);
    true
}
