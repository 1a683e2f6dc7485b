//! The table of young flows. `lb_common::young` describes its layout.
//!
//! Nothing here takes a lock. A writer claims a way by swapping its tag, writes the record and then
//! publishes a new tag. A reader copies the record between two readings of the tag. A flow's status
//! lives in its tag, so a change of status can never land on the way's next flow.

use lb_common::{
    Counter, FlowKey, Record, Ticks, hash,
    young::{self, Name, Tag, WAYS},
};

use super::{
    established,
    replies::{self, YOUNG_BUCKETS},
};
use crate::{
    context::scratch::{Opening, Place, Scratch},
    maps::{
        declared::{Ip, count},
        memory::{compare_and_swap, copy, fence, load, opaque, prefetch, store},
        table::Find,
    },
};

/// How often a swap is tried. It fails only if another CPU changes the same tag at that moment.
const SWAP_ATTEMPTS: u32 = 3;
/// How many flows with the right name are compared. About one flow in 30,000 shares its name with
/// another of its bucket.
const NAMESAKES: u32 = 2;
const NO_SLOT: u32 = u32::MAX;

#[inline(always)]
fn way<A: Ip>(slot: u32) -> Option<(&'static mut u64, &'static mut Record<A>)> {
    let bucket = A::young().find(&(slot / WAYS as u32))?;
    let way = slot as usize % WAYS;
    Some((&mut bucket.tags[way].bits, &mut bucket.records[way]))
}

/// Empty if there is no such slot.
#[inline(always)]
pub fn tag_at<A: Ip>(slot: u32) -> Tag {
    way::<A>(slot).map_or(Tag::EMPTY, |(tag, _)| Tag { bits: load(tag) })
}

/// Sets `opening.name` for the request key `key`, and returns the number of its bucket.
#[inline(always)]
fn locate<A: Ip>(scratch: &mut Scratch<A>) -> u32 {
    let (client, hash) = hash::flow_key(scratch.settings.secret, &scratch.key);
    scratch.opening.name = Name::new(client, hash);
    hash::scale(hash as u32, YOUNG_BUCKETS.load())
}

#[inline(never)]
pub fn prefetch_bucket<A: Ip>(scratch: &mut Scratch<A>) {
    if let Some(bucket) = A::young().find(&locate(scratch)) {
        prefetch(&bucket.tags[0].bits);
    }
}

/// Copies the flow whose requests have the key `key`.
#[inline(never)]
pub fn find_request<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    let number = locate(scratch);
    let Some(bucket) = A::young().find(&number) else {
        return false;
    };
    scratch.place.slot = NO_SLOT;
    for _ in 0..NAMESAKES {
        let (name, slot) = (scratch.opening.name, &mut scratch.place.slot);
        if !find_other_slot(&bucket.tags, number, name, NO_SLOT, slot) {
            return false;
        }
        if read(scratch) && is_request(&scratch.flow, &scratch.key) {
            return true;
        }
    }
    false
}

/// Changes `slot` to the first other one that has this name and is not `own`.
#[inline(never)]
fn find_other_slot(tags: &[Tag; WAYS], bucket: u32, name: Name, own: u32, slot: &mut u32) -> bool {
    for (way, tag) in (0..).zip(tags) {
        let found = bucket * WAYS as u32 + way;
        let bits = load(&tag.bits);
        if (Tag { bits }).has_name(name) && found != own && found != *slot {
            *slot = found;
            return true;
        }
    }
    false
}

/// Copies the flow whose replies have the key `key`.
#[inline(always)]
pub fn find_reply<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    replies::find(scratch) && read(scratch) && is_reply(&scratch.flow, &scratch.key)
}

// These two are out of line, or the words of all the addresses would be on the stack at once.
#[inline(never)]
fn is_request<A: Ip>(flow: &Record<A>, key: &FlowKey<A>) -> bool {
    flow.is_request(key)
}

#[inline(never)]
fn is_reply<A: Ip>(flow: &Record<A>, key: &FlowKey<A>) -> bool {
    flow.is_reply(key)
}

/// Copies the flow in `place.slot`. False if there is none, or it was replaced meanwhile.
#[inline(never)]
pub fn read<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    let Some((word, record)) = way::<A>(scratch.place.slot) else {
        return false;
    };
    let tag = Tag { bits: load(word) };
    fence();
    copy(&mut scratch.flow, record);
    fence();
    (scratch.place.tag, scratch.flow.state.status) = (tag, tag.status());
    tag.is_published() && tag.is_same_flow(Tag { bits: load(word) })
}

/// Stores the change from `before` to the state of `flow`. False if other CPUs were in the way.
///
/// If the flow is evicted at this very moment, the plain stores land on a flow that has just
/// opened. They do no harm there, because its first answer sets those fields anew.
#[inline(never)]
pub fn update<A: Ip>(scratch: &mut Scratch<A>, now: Ticks) -> bool {
    let Some((word, record)) = way::<A>(scratch.place.slot) else {
        return false;
    };
    let (old, new, stored) = (&scratch.before, &scratch.flow.state, &mut record.state);
    store(&mut stored.seen_at.ticks, new.seen_at.ticks);
    // The other direction may be changing its own fields on another CPU.
    let write = |field: &mut u32, old: u32, new: u32| {
        if old != new {
            store(field, new);
        }
    };
    write(&mut stored.server.isn, old.server.isn, new.server.isn);
    write(
        &mut stored.server.acknowledged,
        old.server.acknowledged,
        new.server.acknowledged,
    );
    write(
        &mut stored.client.acknowledged,
        old.client.acknowledged,
        new.client.acknowledged,
    );
    // This tag lacks what other CPUs have changed, so `remove` spares a flow that they have changed.
    scratch.place.tag = scratch.place.tag.updated(new.status, now);
    for _ in 0..SWAP_ATTEMPTS {
        let tag = Tag { bits: load(word) };
        if !tag.is_same_flow(scratch.place.tag) {
            return false;
        }
        let updated = tag.updated(tag.status().merge(old.status, new.status), now);
        if updated == tag || compare_and_swap(word, tag.bits, updated.bits) {
            return true;
        }
    }
    false
}

#[inline(always)]
pub fn mark_checked<A: Ip>(slot: u32, epoch: u32) {
    if let Some((_, record)) = way::<A>(slot) {
        record.checked = epoch;
    }
}

#[inline(never)]
pub fn is_crowded<A: Ip>(slot: u32) -> bool {
    A::young()
        .find(&(slot / WAYS as u32))
        .is_some_and(|bucket| young::is_crowded(&bucket.tags))
}

/// Frees a slot, unless it has another flow by now or the flow's status has changed.
#[inline(never)]
pub fn remove<A: Ip>(slot: u32, expected: Tag) -> bool {
    let Some((word, record)) = way::<A>(slot) else {
        return false;
    };
    let tag = Tag { bits: load(word) };
    let is_unchanged = tag.is_same_flow(expected) && tag.status() == expected.status();
    if !(is_unchanged && compare_and_swap(word, tag.bits, tag.claimed().bits)) {
        return false;
    }
    replies::remove::<A>(load(&record.reply_position));
    fence();
    store(word, tag.claimed().vacated().bits);
    true
}

/// Frees the slot of a flow that has timed out, or has been finished for `rest_millis`.
#[inline(never)]
pub fn remove_if_over<A: Ip>(slot: u32, now: Ticks, rest_millis: u32) -> bool {
    let Some((word, record)) = way::<A>(slot) else {
        return false;
    };
    let tag = Tag { bits: load(word) };
    let mut limit = tag.status().timeout_millis();
    if tag.status().is_finished() {
        limit = limit.min(rest_millis.into());
    }
    tag.is_published() && now.millis_since(record.state.seen_at) >= limit && remove::<A>(slot, tag)
}

/// Claims a way for the request key `key`, and sets `place`. False if every way of its bucket
/// holds an established flow.
#[inline(never)]
pub fn reserve<A: Ip>(scratch: &mut Scratch<A>, now: Ticks) -> bool {
    let number = locate(scratch);
    let Some(bucket) = A::young().find(&number) else {
        return false;
    };
    for _ in 0..SWAP_ATTEMPTS {
        // The swap is to fail if the chosen way has taken another flow since it was judged.
        for (copy, tag) in scratch.opening.tags.iter_mut().zip(&bucket.tags) {
            copy.bits = load(&tag.bits);
        }
        if !choose_way(&scratch.opening, now, &mut scratch.place) {
            return false;
        }
        scratch.place.slot += number * WAYS as u32;
        if evict(scratch, now) {
            return true;
        }
    }
    false
}

#[inline(never)]
fn choose_way(opening: &Opening, now: Ticks, place: &mut Place) -> bool {
    young::victim(&opening.tags, opening.name, now, opaque)
        .map(|way| (place.slot, place.tag) = (way as u32, opening.tags[way % WAYS]))
        .is_some()
}

#[inline(never)]
fn evict<A: Ip>(scratch: &mut Scratch<A>, now: Ticks) -> bool {
    let Some((word, record)) = way::<A>(scratch.place.slot) else {
        return false;
    };
    let tag = scratch.place.tag;
    if !compare_and_swap(word, tag.bits, tag.claimed().bits) {
        return false;
    }
    scratch.place.tag = tag.claimed();
    if tag.is_published() && tag.is_waiting(now) {
        count(Counter::EvictedWaiting);
    }
    // Its entry in the index is removed last, so that nothing waits for these two cache misses.
    scratch.opening.has_victim = tag.is_published();
    scratch.opening.victim_position = load(&record.reply_position);
    true
}

/// Writes `flow` into the way that was reserved, or frees that way if it got no reply key.
#[inline(never)]
pub fn publish<A: Ip>(scratch: &mut Scratch<A>, now: Ticks) {
    let Some((word, record)) = way::<A>(scratch.place.slot) else {
        return;
    };
    let claimed = scratch.place.tag;
    scratch.place.tag = if scratch.opening.has_reply_key {
        copy(record, &scratch.flow);
        let named = claimed.named(scratch.opening.name);
        named.updated(scratch.flow.state.status, now)
    } else {
        claimed.vacated()
    };
    // Nobody else writes a claimed tag. The swap is for its barrier, which `has_twin` relies on.
    compare_and_swap(word, claimed.bits, scratch.place.tag.bits);
    if scratch.opening.has_victim {
        replies::remove::<A>(scratch.opening.victim_position);
    }
}

/// Whether another CPU has opened the same flow as the one that was just published.
#[inline(never)]
pub fn has_twin<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    let number = scratch.place.slot / WAYS as u32;
    let Some(bucket) = A::young().find(&number) else {
        return false;
    };
    scratch.opening.rival_slot = NO_SLOT;
    for _ in 0..NAMESAKES {
        let (name, own) = (scratch.opening.name, scratch.place.slot);
        let rival_slot = &mut scratch.opening.rival_slot;
        if !find_other_slot(&bucket.tags, number, name, own, rival_slot) {
            return false;
        }
        let rival = &bucket.records[load(rival_slot) as usize % WAYS];
        established::set_key(&mut scratch.key, &scratch.flow, false);
        if is_request(rival, &scratch.key) {
            return true;
        }
    }
    false
}
