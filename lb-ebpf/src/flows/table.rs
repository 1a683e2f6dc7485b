//! What the stages do with flows, wherever those are stored. All of it works on `Scratch::flow`.

use lb_common::{Counter, Flow, FlowFlags, FlowKey, Hook, Ticks, Tuple, lifecycle::FlowState};

pub use super::established::{reverse, set_entry};
use super::{established, filter, handoffs, ports, young};
use crate::{
    context::{
        header::Header,
        scratch::{Hint, Scratch, SourcePort},
    },
    maps::{
        declared::{Ip, count},
        memory::copy,
        table::Find,
    },
};

/// The fast path's one look-up.
#[inline(always)]
pub fn established_entry<A: Ip>(key: &FlowKey<A>) -> Option<&'static mut Flow<A>> {
    A::flows().find(key)
}

/// Sets `key` to that under which the answers to `sent` arrive at `hook`.
#[inline(always)]
pub fn set_reply_key<A: Ip>(key: &mut FlowKey<A>, sent: &Tuple<A>, protocol: u8, hook: u8) {
    reverse(&mut key.tuple, sent);
    (key.protocol, key.hook, key.spare) = (protocol, hook, 0);
}

/// Copies the flow that has the key `key` in either direction, and sets `place`.
///
/// A flow enters one table before it leaves the other, so a look at the young table before and after
/// the hash map cannot miss it.
/// `header` tells which of two flows with the same key the packet belongs to.
#[inline(never)]
pub fn find<A: Ip>(scratch: &mut Scratch<A>, header: &Header<A>) -> bool {
    scratch.place.is_contested = false;
    if !filter::admits(&scratch.key) {
        return false;
    }
    if scratch.hint == Hint::Deferred || scratch.settings.is_draining != 0 {
        young::prefetch_bucket(scratch);
        scratch.hint =
            established::entry(&scratch.key).map_or(Hint::Absent, |entry| Hint::of(entry));
    }
    scratch.place.is_young = find_young(scratch);
    scratch.place.is_contested = scratch.hint == Hint::Contested && scratch.place.is_young;
    if scratch.place.is_contested {
        scratch.place.is_young = header.is_bare_syn() || completes(header, &scratch.flow.state);
    }
    if !scratch.place.is_young {
        // The hash map has just been searched, and a SYN has no flow that could have moved since.
        let is_new = scratch.hint == Hint::Absent && header.is_bare_syn();
        if is_new {
            return false;
        }
        if !established::read(scratch) {
            // Only a connection's flow moves back, when it closes.
            if header.is_udp() || !find_young(scratch) {
                return false;
            }
            scratch.place.is_young = true;
        }
    }
    copy(&mut scratch.before, &scratch.flow.state);
    true
}

#[inline(never)]
fn completes<A: Ip>(header: &Header<A>, state: &FlowState) -> bool {
    state.is_completed_by(&header.event(state, false))
}

#[inline(never)]
fn find_young<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    let is_request = filter::admits_request(&scratch.key) && young::find_request(scratch);
    scratch.place.is_reply = !is_request;
    is_request || (filter::admits_reply(&scratch.key) && young::find_reply(scratch))
}

/// Copies the flow, if any, whose replies have the key `key`.
#[inline(never)]
pub fn find_by_reply_key<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    filter::admits_reply(&scratch.key)
        && (young::find_reply(scratch) || (established::read(scratch) && scratch.place.is_reply))
}

/// Stores the change from `before` to the state of `flow`, and sets `place.is_gone`.
#[inline(always)]
pub fn store_state<A: Ip>(scratch: &mut Scratch<A>, now: Ticks) {
    scratch.place.is_gone = false;
    if scratch.place.is_handed {
        handoffs::update(scratch);
    } else if scratch.place.is_young {
        scratch.place.is_gone = !young::update(scratch, now);
    } else {
        established::update(scratch);
    }
}

/// Stores the flow's new state, and moves the flow to the table where it now belongs.
#[inline(never)]
pub fn update<A: Ip>(scratch: &mut Scratch<A>, now: Ticks) {
    let (old, new) = (scratch.before.status, scratch.flow.state.status);
    store_state(scratch, now);
    if scratch.place.is_handed || scratch.place.is_gone {
        return;
    }
    if !scratch.place.is_young {
        if new.is_closed() && !old.is_closed() && scratch.settings.opens_in_hash == 0 {
            demote(scratch);
        }
        return;
    }
    if !new.is_established() {
        return;
    }
    if scratch.place.is_contested {
        scratch.place.is_contested = false;
        remove_established(scratch);
    }
    let crowds = !old.is_established() && young::is_crowded::<A>(scratch.place.slot);
    if crowds || scratch.flow.state.has_lasted(now) {
        promote(scratch);
    }
}

/// Moves a young flow to the hash map. If that is full the flow stays, and is tried again later.
#[inline(never)]
pub fn promote<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    if !established::insert(scratch) {
        // If the key is there, another CPU is promoting the same flow.
        if established::entry(&scratch.key).is_none() {
            count(Counter::FlowTableFull);
        }
        return false;
    }
    if young::remove::<A>(scratch.place.slot, scratch.place.tag) {
        scratch.place.is_young = false;
        return true;
    }
    // A packet on another CPU has changed the flow, so the copy is out of date.
    remove_established(scratch);
    false
}

/// Moves a closed flow back to the young table, where it sees out its last packets.
#[inline(always)]
fn demote<A: Ip>(scratch: &mut Scratch<A>) {
    // A flow that contests this one has its request key in the young table.
    if !scratch.place.is_contested {
        scratch.opening.source_port = SourcePort::Required;
        if insert_young(scratch).is_ok() {
            remove_established(scratch);
        }
    }
}

#[inline(always)]
fn remove_established<A: Ip>(scratch: &mut Scratch<A>) {
    established::set_key(&mut scratch.key, &scratch.flow, false);
    established::remove(scratch);
}

/// False if the flow stays, because it is young and another CPU has changed it since it was read.
#[inline(never)]
pub fn remove<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    if scratch.place.is_handed {
        scratch.place.is_handed = false;
        handoffs::remove(scratch, Hook::INGRESS);
    } else if scratch.place.is_young {
        let (slot, tag) = (scratch.place.slot, scratch.place.tag);
        return young::remove::<A>(slot, tag) || !young::tag_at::<A>(slot).is_same_flow(tag);
    } else {
        remove_established(scratch);
    }
    true
}

/// Keeps an established flow while a new one with the same request key shakes hands, and sends its
/// requests down the slow path meanwhile. False if there is no room for both.
#[inline(never)]
pub fn contest<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    if scratch.place.is_young && !promote(scratch) {
        return false;
    }
    scratch.place.is_contested = true;
    mark_contested(scratch)
}

#[inline(never)]
fn mark_contested<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    established::set_key(&mut scratch.key, &scratch.flow, false);
    established::entry(&scratch.key)
        .map(|entry| {
            entry.set(FlowFlags::CONTESTED, true);
            entry.checked = entry.checked.wrapping_sub(1);
        })
        .is_some()
}

/// Stores a new flow, with a source port that no other flow's replies use. The error is the reason
/// to drop its packet.
#[inline(never)]
pub fn open<A: Ip>(scratch: &mut Scratch<A>) -> Result<(), Counter> {
    filter::mark(&scratch.flow);
    insert_young(scratch)?;
    scratch.place.is_reply = false;
    if young::has_twin(scratch) {
        young::remove::<A>(scratch.place.slot, scratch.place.tag);
        // The twin may have given way too, and then the client must send again.
        return young::find_request(scratch)
            .then_some(())
            .ok_or(Counter::DropOpeningRace);
    }
    if scratch.place.is_contested {
        // A request on another CPU clears the mark if it finds no young flow, as there was none.
        mark_contested(scratch);
    } else if scratch.settings.opens_in_hash != 0 {
        promote(scratch);
    }
    Ok(())
}

#[inline(always)]
fn insert_young<A: Ip>(scratch: &mut Scratch<A>) -> Result<(), Counter> {
    let now = scratch.flow.state.seen_at;
    established::set_key(&mut scratch.key, &scratch.flow, false);
    if !young::reserve(scratch, now) {
        return Err(Counter::DropNoRoom);
    }
    ports::claim(scratch);
    young::publish(scratch, now);
    if !scratch.opening.has_reply_key {
        return Err(Counter::DropPortsExhausted);
    }
    scratch.place.is_young = true;
    Ok(())
}

/// Notes that the flow was found valid in `epoch`. For an established flow in the hash map, that
/// lets the packets with this `key` take the fast path, by the next hop in `entry`.
#[inline(never)]
pub fn mark_checked<A: Ip>(scratch: &mut Scratch<A>, key: &FlowKey<A>, epoch: u32) {
    let Scratch {
        flow, entry, place, ..
    } = scratch;
    if place.is_young {
        if !place.is_reply && flow.checked != epoch {
            young::mark_checked::<A>(place.slot, epoch);
        }
    } else if flow.state.status.is_established()
        && !place.is_contested
        && let Some(stored) = established_entry(key)
    {
        let hop = FlowFlags::XDP_TARGET | FlowFlags::UNRESOLVED;
        copy(&mut stored.next_hop, &entry.next_hop);
        stored.set(hop | FlowFlags::CONTESTED, false);
        stored.set(entry.flags.only(hop), true);
        stored.checked = epoch;
    }
}
