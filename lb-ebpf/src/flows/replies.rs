//! The index by which replies find a young flow, and by which a reply key belongs to one flow only.
//!
//! Only the CPU that has claimed a flow's slot removes that flow's entry.

use aya_ebpf::Global;
use lb_common::{
    FlowKey, hash,
    young::{REPLY_LINES_PER_BUCKET, REPLY_WAYS, ReplyLine},
};

use crate::{
    context::scratch::Scratch,
    maps::{
        declared::Ip,
        memory::{compare_and_swap, load, prefetch, store},
        table::Find,
    },
};

/// Set by the loader: how many buckets the table has, and the bits that a slot's number needs.
#[unsafe(no_mangle)]
pub static YOUNG_BUCKETS: Global<u32> = Global::new(1);
#[unsafe(no_mangle)]
static SLOT_MASK: Global<u32> = Global::new(7);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Won,
    /// The flow in `Opening::rival_slot` has the key, or one with the same fingerprint.
    Taken,
    /// The line is full, or another CPU is claiming the same key.
    Failed,
}

/// The number of a key's line, and its fingerprint, which is never zero.
#[inline(always)]
fn locate<A: Ip>(secret: u64, key: &FlowKey<A>) -> (u32, u32) {
    let (_, hash) = hash::flow_key(secret, key);
    let lines = YOUNG_BUCKETS.load() * REPLY_LINES_PER_BUCKET;
    let fingerprint = ((hash >> 32) as u32 | 1 << 31) & !SLOT_MASK.load();
    (hash::scale(hash as u32, lines), fingerprint)
}

/// Sets `slot` from the entry with this fingerprint, if there is one other than `own`.
#[inline(never)]
fn scan(line: &ReplyLine, fingerprint: u32, own: u32, slot: &mut u32) -> bool {
    let slots = SLOT_MASK.load();
    for entry in line {
        let entry = load(entry);
        if entry ^ fingerprint <= slots && entry != own {
            *slot = entry & slots;
            return true;
        }
    }
    false
}

/// Sets `place.slot` to that of the one flow which may have the reply key `key`.
#[inline(never)]
pub fn find<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    let (number, fingerprint) = locate(scratch.settings.secret, &scratch.key);
    A::replies()
        .find(&number)
        .is_some_and(|line| scan(line, fingerprint, 0, &mut scratch.place.slot))
}

#[inline(never)]
pub fn prefetch_line<A: Ip>(scratch: &Scratch<A>) {
    let (number, _) = locate(scratch.settings.secret, &scratch.key);
    if let Some(line) = A::replies().find(&number) {
        prefetch(&line[0]);
    }
}

/// Points the reply key `key` to `place.slot`, and sets `flow.reply_position`.
///
/// Two CPUs that claim one key each write an entry and then look for the other's. At least one of
/// them sees it and gives way.
#[inline(never)]
pub fn claim<A: Ip>(scratch: &mut Scratch<A>) -> Claim {
    let (number, fingerprint) = locate(scratch.settings.secret, &scratch.key);
    let Some(line) = A::replies().find(&number) else {
        return Claim::Failed;
    };
    let own = fingerprint | scratch.place.slot;
    if scan(line, fingerprint, 0, &mut scratch.opening.rival_slot) {
        return Claim::Taken;
    }
    let position = &mut scratch.flow.reply_position;
    if !insert(line, own, position) {
        return Claim::Failed;
    }
    *position += number * REPLY_WAYS as u32;
    if scan(line, fingerprint, own, &mut scratch.opening.rival_slot) {
        remove::<A>(scratch.flow.reply_position);
        return Claim::Failed;
    }
    Claim::Won
}

/// Starts at a way that depends on the entry, since that one is more often free than the first.
#[inline(never)]
fn insert(line: &mut ReplyLine, entry: u32, taken_way: &mut u32) -> bool {
    for step in 0..REPLY_WAYS {
        let way = ((entry >> 24) as usize + step) % REPLY_WAYS;
        if load(&line[way]) == 0 && compare_and_swap(&mut line[way], 0, entry) {
            *taken_way = way as u32;
            return true;
        }
    }
    false
}

#[inline(always)]
pub fn remove<A: Ip>(position: u32) {
    if let Some(line) = A::replies().find(&(position / REPLY_WAYS as u32)) {
        store(&mut line[position as usize % REPLY_WAYS], 0);
    }
}
