//! The hashes that place things in maps. What they placed is pinned, so they are a stored format.

use crate::{Family, FlowKey, Hook};

/// 2⁶⁴ over the golden ratio, which spreads neighbouring inputs far apart.
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// `lb_sieve` has two to the power of this many marks, and `lb_vip_filter` as many bits.
pub const FILTER_BITS: u32 = 18;

#[inline(always)]
pub const fn mix(state: u64, input: u64) -> u64 {
    let product = (state ^ input).wrapping_mul(GOLDEN_RATIO);
    product ^ (product >> 32)
}

/// Mixes in every word. A sum of the words would let a sender choose addresses that collide.
#[inline(always)]
pub fn address<A: Family>(state: u64, address: &A) -> u64 {
    let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    let [a, b, c, d] = *address.widen().words();
    if A::IS_V6 {
        mix(mix(state, pair(a, b)), pair(c, d))
    } else {
        mix(state, d.into())
    }
}

/// The hash of a key's source address, and that of the whole key.
#[inline(always)]
pub fn flow_key<A: Family>(secret: u64, key: &FlowKey<A>) -> (u64, u64) {
    let source = address(secret, &key.tuple.source);
    let ports = key.tuple.ports;
    let rest = u64::from(ports.source)
        | u64::from(ports.destination) << 16
        | u64::from(key.protocol) << 32
        | u64::from(key.hook) << 40;
    (source, mix(address(source, &key.tuple.destination), rest))
}

/// Maps the range of `hash` onto `0..count` in order, without a division.
#[inline(always)]
pub const fn scale(hash: u32, count: u32) -> u32 {
    ((hash as u64 * count as u64) >> u32::BITS) as u32
}

/// The mark in `lb_sieve` for packets at a [`Hook`] that go to this server, or come from it.
#[inline(always)]
pub fn flow_filter<A: Family>(server: &A, port: u16, hook: u8, is_request: bool) -> usize {
    const { assert!(Hook::INGRESS | Hook::EGRESS == 1) };
    let host = server.word_sum() << 2 | u64::from(hook) << 1 | u64::from(is_request);
    let hash = host.wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - FILTER_BITS);
    // A client's next port is near its last, and so mostly in the same cache line.
    (hash as usize + usize::from(port)) % (1 << FILTER_BITS)
}

/// The bit in `lb_vip_filter` for a frontend's address.
#[inline(always)]
pub fn vip_filter(address: &crate::Address) -> u32 {
    (address.word_sum().wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - FILTER_BITS)) as u32
}

/// A permutation of the 16-bit numbers that `key` selects: a Feistel network of four rounds.
/// Counting through it visits every port once before any comes again, in no visible order.
#[inline(always)]
pub const fn shuffle(key: u64, number: u16) -> u16 {
    let (mut left, mut right) = ((number >> 8) as u64, (number & 0xff) as u64);
    let mut round = 0;
    while round < 4 {
        let noise = mix(mix(key.rotate_left(16 * round), right), key) >> 56;
        (left, right) = (right, left ^ noise);
        round += 1;
    }
    (left << 8 | right) as u16
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn under_every_key_a_short_run_of_a_shuffle_spreads_over_all_ports() {
        let mut rng = fastrand::Rng::with_seed(6056);
        // Those with many leading zeros or ones are poor multipliers.
        let odd_keys = (0..16).flat_map(|bits| [u64::MAX >> bits, !(u64::MAX >> bits)]);
        for key in odd_keys.chain((0..1000).map(|_| rng.u64(..))) {
            let parts = (0..3000).map(|number| shuffle(key, number) >> 10);
            assert_eq!(BTreeSet::from_iter(parts).len(), 64, "{key:x}");
        }
    }

    #[test]
    fn a_shuffle_visits_every_port_once_and_in_steps_that_seldom_repeat() {
        let mut rng = fastrand::Rng::with_seed(6056);
        for _ in 0..8 {
            let key = mix(rng.u64(..), 0);
            let ports: Vec<_> = (0..=u16::MAX).map(|number| shuffle(key, number)).collect();
            assert_eq!(BTreeSet::from_iter(&ports).len(), 1 << 16);
            let steps = ports.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
            // Random steps would take 63% of all values, and a counter's only one.
            assert!(BTreeSet::from_iter(steps).len() > 1 << 15, "{key:x}");
        }
    }
}
