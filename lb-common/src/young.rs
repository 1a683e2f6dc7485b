//! The layout of the table of young flows, and its choice of which flow makes way.
//!
//! The table is set-associative: the key of a flow's requests selects one [`Bucket`], and the flow
//! takes one of its ways. Replies find the flow through an index of [`ReplyLine`]s.

use bytemuck::{Pod, Zeroable};

use crate::{Family, Record, Ticks, lifecycle::Status};

pub const WAYS: usize = 8;
pub const REPLY_WAYS: usize = 16;
/// With four entries in an average line, about one line in 200,000 is full.
pub const REPLY_LINES_PER_BUCKET: u32 = 2;
/// An entry of the index holds a slot's number, and needs the other bits for its fingerprint.
pub const MAX_FLOWS: u32 = 1 << 24;

/// Value of `lb_young*`. The tags fill one cache line.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct Bucket<A> {
    pub tags: [Tag; WAYS],
    pub records: [Record<A>; WAYS],
}

// SAFETY: `repr(C)` over `Pod` fields, whose sizes are multiples of the alignment.
unsafe impl<A: Family> Pod for Bucket<A> {}

/// Value of `lb_replies*`. An entry is zero, or a fingerprint of a reply key above the number of
/// the slot that holds its flow. No two entries of a line have the same fingerprint.
pub type ReplyLine = [u32; REPLY_WAYS];

/// How many slots one run of the program `lb_sweep` covers. It holds up packets on its CPU.
pub const SWEEP_SLOTS: u32 = 1024;

/// What the agent asks of `lb_sweep`, as the payload of an Ethernet frame.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SweepRequest {
    pub first_slot: u32,
    pub is_v6: u16,
    /// Move every flow that has not closed to the hash map, because the table is to be replaced.
    pub moves_all: u16,
}

/// Says what a way holds, in one word that CPUs change atomically. An empty way has only a
/// generation, which grows with each flow that the way takes.
///
/// ```text
/// | fingerprint 18 | client 6 | generation 4 | status 12 | keep until 24 |
/// ```
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Tag {
    pub bits: u64,
}

const TIME_BITS: u32 = 24;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;
/// A tag counts time in units of four ticks, and so wraps after 19 hours.
const TIME_SHIFT: u32 = 2;
const STATUS_MASK: u64 = (1 << Status::WIDTH) - 1;
const GENERATION_SHIFT: u32 = TIME_BITS + Status::WIDTH;
const GENERATION_MASK: u64 = 0xf << GENERATION_SHIFT;
const CLIENT_SHIFT: u32 = GENERATION_SHIFT + 4;
const CLIENT_MASK: u64 = 0x3f << CLIENT_SHIFT;
const FINGERPRINT_SHIFT: u32 = CLIENT_SHIFT + 6;

const SECOND: u64 = 1000 >> TIME_SHIFT;
/// For this long, a flow that awaits a packet outranks every finished one.
const PATIENCE: u64 = 15 * SECOND;
/// No tag is to be kept for longer. The margin is for the clocks of other CPUs.
const HORIZON: u64 = PATIENCE + SECOND;
/// A client with this many ways of a bucket gives up its own flows before those of others. Its
/// established flows do not count, or it would have to give up a handshake that has just begun.
const FAIR_SHARE: u64 = 3;
const GREED_PENALTY: u64 = 10 * SECOND;

/// The bits of a tag that come from a flow's request key.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable)]
pub struct Name(u64);

impl Name {
    /// From the results of [`crate::hash::flow_key`]. The low half of `key` selects the bucket.
    #[inline(always)]
    pub const fn new(client: u64, key: u64) -> Self {
        let fingerprint = (key >> FINGERPRINT_SHIFT | 1) << FINGERPRINT_SHIFT;
        Self(fingerprint | client & CLIENT_MASK)
    }
}

impl Tag {
    pub const EMPTY: Self = Self { bits: 0 };

    #[inline(always)]
    pub const fn has_name(self, name: Name) -> bool {
        (self.bits ^ name.0) >> CLIENT_SHIFT == 0
    }

    /// Whether it holds a flow, as opposed to being empty or being written.
    #[inline(always)]
    pub const fn is_published(self) -> bool {
        self.bits >> FINGERPRINT_SHIFT != 0
    }

    /// Whether both are tags of one flow, at any two moments of its life.
    #[inline(always)]
    pub const fn is_same_flow(self, other: Self) -> bool {
        (self.bits ^ other.bits) >> GENERATION_SHIFT == 0
    }

    #[inline(always)]
    pub const fn status(self) -> Status {
        Status {
            bits: (self.bits >> TIME_BITS & STATUS_MASK) as u32,
        }
    }

    /// The tag under which this way is rewritten. It matches no key, and is never evicted.
    #[inline(always)]
    #[must_use]
    pub const fn claimed(self) -> Self {
        let generation = self.bits.wrapping_add(1 << GENERATION_SHIFT) & GENERATION_MASK;
        Self {
            bits: generation | (Status::ESTABLISHED.bits as u64) << TIME_BITS,
        }
    }

    /// The tag of this way once it is empty again.
    #[inline(always)]
    #[must_use]
    pub const fn vacated(self) -> Self {
        Self {
            bits: self.bits & GENERATION_MASK,
        }
    }

    /// Whether its flow expects a packet, and has not yet run out of patience.
    #[inline(always)]
    pub const fn is_waiting(self, now: Ticks) -> bool {
        !self.status().is_finished() && self.bits.wrapping_sub(time(now)) & TIME_MASK <= HORIZON
    }

    /// Gives a claimed tag its name.
    #[inline(always)]
    #[must_use]
    pub const fn named(self, name: Name) -> Self {
        Self {
            bits: self.bits | name.0,
        }
    }

    /// The same flow after a packet at `now`.
    #[inline(always)]
    #[must_use]
    pub const fn updated(self, status: Status, now: Ticks) -> Self {
        let patience = if status.is_finished() { 0 } else { PATIENCE };
        let keep_until = (time(now) + patience) & TIME_MASK;
        let identity = self.bits >> GENERATION_SHIFT << GENERATION_SHIFT;
        Self {
            bits: identity | (status.bits as u64 & STATUS_MASK) << TIME_BITS | keep_until,
        }
    }

    /// 1 if it may not be evicted, and else 0.
    #[inline(always)]
    const fn pinned(self) -> u64 {
        let status = self.bits >> TIME_BITS;
        const { assert!(Status::ESTABLISHED.bits == 2 && Status::CLOSED.bits == 4) };
        status >> 1 & !(status >> 2) & 1
    }
}

#[inline(always)]
const fn time(now: Ticks) -> u64 {
    (now.ticks >> TIME_SHIFT) as u64
}

/// Whether established flows fill more than half of a bucket, and so crowd out new ones.
#[inline(always)]
pub fn is_crowded(tags: &[Tag; WAYS]) -> bool {
    tags.iter().map(|tag| tag.pinned()).sum::<u64>() > WAYS as u64 / 2
}

/// The way that a new flow is to take, unless all hold established flows.
///
/// Empty ways go first, then finished flows, and last those that await a packet. Within each kind
/// the oldest goes. `opaque` must return its argument, and hide it from the optimiser: the choice
/// is arithmetic because branches on these values would be mispredicted.
#[inline(always)]
pub fn victim(
    tags: &[Tag; WAYS],
    newcomer: Name,
    now: Ticks,
    opaque: impl Fn(u64) -> u64,
) -> Option<usize> {
    // 1 if `bits`, whose top bit is clear, is zero. With a mask of all ones in its place, the
    // verifier would follow both of its values, for each way.
    let if_zero = |bits: u64| opaque(opaque(bits.wrapping_sub(1)) >> 63);
    let if_same_client = |tag: &Tag| if_zero((tag.bits ^ newcomer.0) & CLIENT_MASK);
    let if_own = |tag: &Tag| if_same_client(tag) & !tag.pinned();
    let own: u64 = tags.iter().map(if_own).sum();
    let penalty = if own >= FAIR_SHARE { GREED_PENALTY } else { 0 };
    // Flows of the same age go in an order that depends on the newcomer.
    let turn = newcomer.0 >> 61;
    let start = time(now) + HORIZON;

    let mut least = 1 << 62;
    for (way, tag) in (0..).zip(tags) {
        let deadline = tag.bits.wrapping_sub(penalty * if_same_client(tag));
        let if_published = opaque(tag.bits >> FINGERPRINT_SHIFT & 1);
        let rank = (deadline.wrapping_sub(start) & TIME_MASK) * if_published;
        let score = (tag.pinned() << TIME_BITS | rank) << 3 | (way ^ turn);
        let gain = score.wrapping_sub(least);
        least = least.wrapping_add(gain & opaque((gain.cast_signed() >> 63).cast_unsigned()));
    }
    // Linux 6.1 loses the bounds of a value in an exclusive or, so that must come before the mask.
    (least >> (TIME_BITS + 3) == 0).then_some(opaque(least ^ turn) as usize % WAYS)
}

#[cfg(test)]
mod tests {
    use std::{array, convert::identity};

    use fastrand::Rng;

    use super::*;

    const WAITING: Status = Status::AWAITS_REPLY;

    fn at(millis: u64) -> Ticks {
        Ticks::from_nanos(millis * 1_000_000)
    }

    fn name(client: u64, rng: &mut Rng) -> Name {
        Name::new(client << CLIENT_SHIFT, rng.u64(..))
    }

    fn tag(name: Name, status: Status, millis: u64) -> Tag {
        Tag::EMPTY.claimed().named(name).updated(status, at(millis))
    }

    #[test]
    fn empty_ways_go_first_then_finished_flows_then_waiting_ones_and_never_established_ones() {
        const STATUSES: [Status; 3] = [Status::CLOSED, WAITING, Status::ESTABLISHED];
        let rng = &mut Rng::with_seed(1);
        for _ in 0..20_000 {
            // The tags' clock wraps within this range.
            let now = rng.u64(20_000..200_000_000);
            let least_kind = rng.usize(..4);
            let ways: [_; WAYS] =
                array::from_fn(|_| (rng.usize(least_kind..4), 10 * rng.u64(..1400)));
            let tags = array::from_fn(|way| match ways[way] {
                (0, _) => Tag::EMPTY.claimed().vacated(),
                (kind, age) => tag(name(way as u64, rng), STATUSES[kind - 1], now - age),
            });
            let rank = |(kind, age): (usize, u64)| (kind, if kind == 0 { 0 } else { !age });
            let expected = ways
                .into_iter()
                .filter(|(kind, _)| *kind < 3)
                .map(rank)
                .min();
            let chosen = victim(&tags, name(63, rng), at(now), identity);
            assert_eq!(chosen.map(|way| rank(ways[way])), expected, "{ways:?}");
        }
    }

    #[test]
    fn a_client_that_floods_gives_up_its_own_flows_before_older_ones_of_others() {
        let rng = &mut Rng::with_seed(2);
        let tags = array::from_fn(|way| match way {
            0..3 => tag(name(9, rng), WAITING, 59_000),
            _ => tag(name(way as u64, rng), WAITING, 55_000),
        });
        assert!(victim(&tags, name(9, rng), at(60_000), identity) < Some(3));
        assert!(victim(&tags, name(10, rng), at(60_000), identity) >= Some(3));
    }

    /// A masqueraded connection has two flows, and the second must not take the place of the first.
    #[test]
    fn established_flows_do_not_make_their_client_a_flooder() {
        let rng = &mut Rng::with_seed(4);
        let tags = array::from_fn(|way| match way {
            0 => tag(name(9, rng), WAITING, 60_000),
            1..4 => tag(name(9, rng), Status::ESTABLISHED, 59_000),
            _ => tag(name(way as u64, rng), WAITING, 59_000),
        });
        assert!(victim(&tags, name(9, rng), at(60_000), identity) >= Some(4));
    }

    #[test]
    fn a_way_that_is_being_written_is_neither_found_nor_evicted_nor_taken_for_its_last_flow() {
        let name = name(1, &mut Rng::with_seed(3));
        let old = tag(name, WAITING, 0);
        let claimed = old.claimed();
        assert!(old.has_name(name) && !claimed.has_name(name) && !claimed.is_published());
        assert_eq!(victim(&[claimed; WAYS], name, at(0), identity), None);
        assert!(
            !claimed
                .named(name)
                .updated(WAITING, at(0))
                .is_same_flow(old)
        );
    }
}
