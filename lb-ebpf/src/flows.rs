//! The flow tables.
//!
//! Every flow starts in the LRU map `lb_recent*`, where floods can push it out, and is copied to
//! `lb_flows*` once it has proved real. Lookups try `lb_flows*` first. A promoted flow's old copy
//! is left to age out, and a closing flow is written back before it is deleted, so a packet on
//! another CPU finds the flow at every moment.

use lb_common::{Counter, Flow, FlowFlags, FlowKey, Hook, Phase, Ticks, Tuple};

use crate::{
    maps::{self, Ip, Scratch, Table},
    packet::random,
    parse::Header,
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
    find(&key.partner(flow)).filter(|partner| leads_back(partner, &key.tuple))
}

#[inline(always)]
fn leads_back<A: Ip>(partner: &Flow<A>, tuple: &Tuple<A>) -> bool {
    partner.to.reversed() == *tuple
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

/// Removes a Service flow, given its request half, and the flow that masquerades it.
#[inline(never)]
pub fn remove_with_masquerade<A: Ip>(key: &FlowKey<A>, flow: &Flow<A>) {
    if flow.is(FlowFlags::MASQUERADE) {
        let leaving = FlowKey {
            tuple: flow.to,
            hook: Hook::EGRESS,
            ..*key
        };
        if let Some(masquerade) = find(&leaving) {
            remove(&leaving, masquerade);
        }
    }
    remove(key, flow);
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
        Some(copy) => *copy = *flow,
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
#[inline(always)]
pub fn draft<A: Ip>(scratch: &mut Scratch<A>, header: &Header<A>, now: Ticks, epoch: u32) {
    scratch.flow = Flow {
        to: header.key.tuple,
        seen_at: now,
        opened_at: now,
        checked: epoch,
        isn: header.sequence,
        ..bytemuck::Zeroable::zeroed()
    };
    scratch.reply = Flow {
        to: header.key.tuple.reversed(),
        flags: FlowFlags::REPLY,
        ..scratch.flow
    };
}

/// Stores the drafted flow under `key`, with a source port that no other flow's replies use.
/// False if none was found.
///
/// On success `scratch.flow` is the flow in the table, which is another CPU's if that was faster.
#[inline(never)]
pub fn claim<A: Ip>(key: &FlowKey<A>, scratch: &mut Scratch<A>, keep_port: bool) -> bool {
    let privileged = key.tuple.ports.source < UNPRIVILEGED_PORTS;
    let (start, end) = if privileged {
        (PRIVILEGED_PORTS, UNPRIVILEGED_PORTS)
    } else {
        (UNPRIVILEGED_PORTS, PORTS_END)
    };
    for attempt in 0..CLAIM_ATTEMPTS {
        if attempt > 0 || !keep_port {
            scratch.flow.to.ports.source = start + (random() % u32::from(end - start)) as u16;
        }
        scratch.reply_key = key.partner(&scratch.flow);
        if claim_reply_key(key, scratch, attempt >= ATTEMPTS_BEFORE_REUSE) {
            if keep_port && attempt > 0 {
                maps::count(Counter::PortClash);
            }
            return publish(key, scratch);
        }
    }
    false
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

#[inline(always)]
fn publish<A: Ip>(key: &FlowKey<A>, scratch: &mut Scratch<A>) -> bool {
    if A::recent().put_new(key, &scratch.flow) {
        return true;
    }
    let Some(winner) = A::recent().find(key) else {
        return false;
    };
    if winner.to != scratch.flow.to {
        A::recent().delete(&scratch.reply_key);
    }
    scratch.flow = *winner;
    true
}
