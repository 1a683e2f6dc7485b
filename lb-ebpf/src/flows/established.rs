//! Flows in the hash maps, as one entry for each direction.
//!
//! While the agent replaces a hash map, a flow may still be in the previous one, or in the LRU map
//! of layout 1. Look-ups fall back on those, and new entries go to the current map.

use aya_ebpf::Global;
use bytemuck::Zeroable;
use lb_common::{
    Counter, Delta, Flow, FlowFlags, FlowKey, Hook, Ports, Record, Ticks, Tuple,
    lifecycle::{Status, TcpEnd},
    maps::{CURRENT, PREVIOUS},
};

use crate::{
    context::{header::swap_order, scratch::Scratch},
    maps::{
        declared::{Ip, count},
        memory::copy,
        table::{Find, Table, delete_everywhere},
    },
};

/// Set by the loader if there are maps of layout 1. Otherwise the verifier removes their code.
#[unsafe(no_mangle)]
static HAS_RECENT: Global<u8> = Global::new(0);

#[inline(always)]
fn recent<A: Ip>() -> Option<&'static impl Table<FlowKey<A>, Flow<A>>> {
    A::recent().get(PREVIOUS)
}

#[inline(never)]
pub fn entry<A: Ip>(key: &FlowKey<A>) -> Option<&'static mut Flow<A>> {
    let find_in = |slot| A::flows().get(slot)?.find(key);
    let find_recent = || (HAS_RECENT.load() != 0).then(recent::<A>)??.find(key);
    find_in(CURRENT)
        .or_else(|| find_in(PREVIOUS))
        .or_else(find_recent)
}

/// Sets `key` to that of the flow's requests or replies.
#[inline(never)]
pub fn set_key<A: Ip>(key: &mut FlowKey<A>, flow: &Record<A>, is_reply: bool) {
    if is_reply {
        reverse(&mut key.tuple, &flow.to);
        key.hook = flow.reply_hook();
    } else {
        copy(&mut key.tuple, &flow.from);
        key.hook = flow.request_hook();
    }
    (key.protocol, key.spare) = (flow.protocol, 0);
}

#[inline(always)]
pub fn reverse<A: Ip>(to: &mut Tuple<A>, from: &Tuple<A>) {
    copy(&mut to.source, &from.destination);
    copy(&mut to.destination, &from.source);
    to.ports = from.reversed().ports;
}

/// Sets `entry` to one direction of `flow`, with no next hop yet.
#[inline(never)]
pub fn set_entry<A: Ip>(entry: &mut Flow<A>, flow: &Record<A>, is_reply: bool) {
    let sum = |tuple: &Tuple<A>| tuple.source.word_sum() + tuple.destination.word_sum();
    let word = |ports| bytemuck::cast::<Ports, u32>(swap_order(ports)).into();
    entry.address_delta = Delta::between(sum(&flow.from), sum(&flow.to)).folded();
    entry.port_delta = Delta::between(word(flow.from.ports), word(flow.to.ports)).folded();
    let state = &flow.state;
    let end = if is_reply {
        reverse(&mut entry.to, &flow.from);
        // Replies undo the same change, and in one's complement the opposite is the complement.
        (entry.address_delta, entry.port_delta) = (!entry.address_delta, !entry.port_delta);
        state.server
    } else {
        copy(&mut entry.to, &flow.to);
        state.client
    };
    entry.flags = flow.flags.only(FlowFlags::PATH) | FlowFlags::REPLY.when(is_reply);
    (entry.isn, entry.spare) = (end.isn, end.acknowledged);
    (entry.seen_at, entry.opened_at) = (state.seen_at, state.opened_at);
    // No epoch to come has this number, so the next packet takes the slow path and finds its hop.
    entry.checked = flow.checked.wrapping_sub(1);
    (entry.retries, entry.next_hop) = (flow.retries, Zeroable::zeroed());
}

/// Copies the flow that has an entry under `key`. It changes `key` and `entry`.
#[inline(never)]
pub fn read<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    let Scratch {
        flow,
        key,
        entry: own,
        place,
        ..
    } = scratch;
    let Some(found) = entry(key) else {
        return false;
    };
    // A deleted entry's memory is reused at once, so no pointer is kept across the next look-up.
    copy(own, found);
    place.is_reply = own.is(FlowFlags::REPLY);
    set_path(flow, key, own);
    set_key(key, flow, !place.is_reply);
    // The other entry is missing for a moment while a flow is inserted or removed.
    let other = entry(key).map_or(&*own, |other| &*other);
    if place.is_reply {
        set_state(flow, other, own);
    } else {
        set_state(flow, own, other);
    }
    true
}

#[inline(never)]
fn set_path<A: Ip>(flow: &mut Record<A>, key: &FlowKey<A>, entry: &Flow<A>) {
    let request_hook = if entry.is(FlowFlags::REPLY) {
        reverse(&mut flow.from, &entry.to);
        reverse(&mut flow.to, &key.tuple);
        key.reverse_hook(entry)
    } else {
        copy(&mut flow.from, &key.tuple);
        copy(&mut flow.to, &entry.to);
        key.hook
    };
    flow.flags = entry.flags.only(FlowFlags::PATH)
        | FlowFlags::OPENED_AT_EGRESS.when(request_hook == Hook::EGRESS);
    flow.protocol = key.protocol;
}

#[inline(never)]
fn set_state<A: Ip>(flow: &mut Record<A>, request: &Flow<A>, reply: &Flow<A>) {
    let end = |entry: &Flow<A>| TcpEnd {
        isn: entry.isn,
        acknowledged: entry.spare,
    };
    (flow.retries, flow.checked) = (request.retries, request.checked);
    let state = &mut flow.state;
    state.status = Status::of_entries(flow.protocol, request, reply);
    (state.client, state.server) = (end(request), end(reply));
    state.opened_at = request.opened_at;
    state.seen_at = Ticks::later(request.seen_at, reply.seen_at);
}

/// Stores `flow` in the current map. False if that is full, or has either of its keys.
#[inline(never)]
pub fn insert<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    // The reply's key comes first, as it is the one that no two flows may share.
    if !insert_entry(scratch, true) {
        return false;
    }
    if insert_entry(scratch, false) {
        count(Counter::Promoted);
        return true;
    }
    set_key(&mut scratch.key, &scratch.flow, true);
    delete(&scratch.key);
    false
}

#[inline(never)]
fn insert_entry<A: Ip>(scratch: &mut Scratch<A>, is_reply: bool) -> bool {
    let Scratch {
        flow, key, entry, ..
    } = scratch;
    set_key(key, flow, is_reply);
    set_entry(entry, flow, is_reply);
    entry.phase = flow.state.status.phase();
    entry.set(flow.state.status.entry_flags(is_reply), true);
    A::flows()
        .get(CURRENT)
        .is_some_and(|flows| flows.put_new(key, entry))
}

/// Stores the change from `before` to the state of `flow`.
#[inline(never)]
pub fn update<A: Ip>(scratch: &mut Scratch<A>) {
    let has_new_status = scratch.before.status != scratch.flow.state.status;
    update_entry(scratch, has_new_status, scratch.place.is_reply);
    if has_new_status {
        update_entry(scratch, has_new_status, !scratch.place.is_reply);
    }
}

#[inline(never)]
fn update_entry<A: Ip>(scratch: &mut Scratch<A>, has_new_status: bool, is_reply: bool) {
    if has_new_status && scratch.settings.is_draining != 0 {
        // It fails if the entry is in the current map already.
        insert_entry(scratch, is_reply);
    }
    set_key(&mut scratch.key, &scratch.flow, is_reply);
    let Some(entry) = entry(&scratch.key) else {
        return;
    };
    let (old, new) = (&scratch.before, &scratch.flow.state);
    let end = if is_reply { &new.server } else { &new.client };
    (entry.isn, entry.spare, entry.seen_at) = (end.isn, end.acknowledged, new.seen_at);
    if has_new_status {
        let flags = new.status.entry_flags(is_reply);
        let changed = flags.bits ^ old.status.entry_flags(is_reply).bits;
        entry.flags.bits = entry.flags.bits & !changed | flags.bits & changed;
        entry.phase = new.status.phase();
    }
}

/// Removes both entries of the flow that has one under `key`. It changes `key`.
#[inline(never)]
pub fn remove<A: Ip>(scratch: &mut Scratch<A>) {
    let Scratch {
        key, entry: own, ..
    } = scratch;
    let Some(found) = entry(key) else {
        return;
    };
    copy(own, found);
    delete(key);
    key.hook = key.reverse_hook(own);
    reverse(&mut key.tuple, &own.to);
    delete(key);
}

#[inline(never)]
fn delete<A: Ip>(key: &FlowKey<A>) {
    if HAS_RECENT.load() != 0 {
        A::recent().delete(key);
    }
    delete_everywhere(A::flows(), key);
}
