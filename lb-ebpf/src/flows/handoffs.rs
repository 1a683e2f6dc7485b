//! The entry node's cache of the flows that it has handed to their owners.
//!
//! The stages work on such a flow as on any other. One that is lost from the cache is found again
//! by asking, so an LRU map and plain stores will do.

use lb_common::{FlowKey, Handoff, Hook, lifecycle::Status};

use super::established::reverse;
use crate::{
    context::{
        header::{Header, Part},
        scratch::{Arrival, Scratch},
    },
    maps::{
        declared::Ip,
        memory::copy,
        table::{Find, Table},
    },
};

/// Copies the flow of a client's packet, or of an answer from the flow's current owner.
#[inline(never)]
pub fn find<A: Ip>(scratch: &mut Scratch<A>, header: &Header<A>) -> bool {
    let Scratch { key, direct, .. } = scratch;
    let is_reply = direct.arrival == Arrival::FromPeer;
    if is_reply {
        reverse(&mut direct.key.tuple, &key.tuple);
    } else {
        copy(&mut direct.key.tuple, &key.tuple);
    }
    (direct.key.protocol, direct.key.hook) = (key.protocol, Hook::INGRESS);
    direct.key.spare = 0;
    let Some(found) = entry(&direct.key) else {
        return false;
    };
    copy(&mut direct.handoff, found);
    let is_foreign = if is_reply {
        !direct.handoff.peer.is(&direct.sender)
    } else {
        is_mid_life(header) && !is_continued(&direct.handoff, header)
    };
    if is_foreign {
        return false;
    }
    copy(&mut scratch.flow, &direct.handoff.flow);
    copy(&mut scratch.before, &scratch.flow.state);
    let place = &mut scratch.place;
    (place.is_handed, place.is_reply, place.is_contested) = (true, is_reply, false);
    true
}

/// Whether the packet has the numbers that tell which connection it is of.
#[inline(always)]
pub fn is_mid_life<A: Ip>(header: &Header<A>) -> bool {
    header.is_tcp() && header.part != Part::Later && !header.is_bare_syn()
}

#[inline(never)]
fn is_continued<A: Ip>(handoff: &Handoff<A>, header: &Header<A>) -> bool {
    let state = &handoff.flow.state;
    state.is_continued_by(&header.event(state, false))
}

#[inline(never)]
pub fn entry<A: Ip>(key: &FlowKey<A>) -> Option<&'static mut Handoff<A>> {
    A::handoffs().find(key)
}

/// Stores `flow` and the peer in `handoff`, under the key of its requests at `hook`.
#[inline(never)]
pub fn put<A: Ip>(scratch: &mut Scratch<A>, hook: u8) -> bool {
    set_key(scratch, hook);
    let direct = &mut scratch.direct;
    copy(&mut direct.handoff.flow, &scratch.flow);
    A::handoffs().put(&direct.key, &direct.handoff)
}

#[inline(never)]
pub fn remove<A: Ip>(scratch: &mut Scratch<A>, hook: u8) {
    set_key(scratch, hook);
    A::handoffs().delete(&scratch.direct.key);
}

#[inline(always)]
pub fn set_key<A: Ip>(scratch: &mut Scratch<A>, hook: u8) {
    let key = &mut scratch.direct.key;
    copy(&mut key.tuple, &scratch.flow.from);
    (key.protocol, key.hook, key.spare) = (scratch.flow.protocol, hook, 0);
}

/// Stores the change from `before` to the state of `flow`, which [`find`] has copied.
#[inline(never)]
pub fn update<A: Ip>(scratch: &mut Scratch<A>) {
    let Some(stored) = entry(&scratch.direct.key) else {
        return;
    };
    let (old, new) = (scratch.before.status, &mut scratch.flow.state);
    new.status = stored.flow.state.status.merge(old, new.status);
    copy(&mut stored.flow.state, new);
}

/// Notes that the packet which [`find`] was given is on its way.
#[inline(never)]
pub fn note_request<A: Ip>(scratch: &Scratch<A>, header: &Header<A>, epoch: u32) {
    let Some(stored) = entry(&scratch.direct.key) else {
        return;
    };
    stored.flow.checked = epoch;
    if is_mid_life(header) && stored.flow.state.status.has(Status::ANSWERED) {
        stored.flow.state.server.acknowledged = header.sequence;
    }
}
