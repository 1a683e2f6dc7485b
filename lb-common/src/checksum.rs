//! Incremental updates of Internet checksums (RFC 1624).
//!
//! One's-complement sums do not depend on byte order, so words are added just as they lie in the
//! packet and checksums are taken and returned in network order.

use core::ops::Add;

/// By how much an edit changes the one's-complement sum of the bytes it touches.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delta(u32);

/// A multiple of 0xffff, so zero in one's complement, and above any sum of a header's words.
const LARGE_ZERO: u64 = 0xffff << 24;

impl Delta {
    pub const NONE: Self = Self(0);

    /// The edit that turns words summing to `old` into words summing to `new`.
    #[inline(always)]
    pub const fn between(old: u64, new: u64) -> Self {
        let sum = LARGE_ZERO - old + new;
        Self((sum as u32 & 0xffff) + (sum as u32 >> 16) + (sum >> 32) as u32)
    }

    #[inline(always)]
    pub const fn from_folded(folded: u16) -> Self {
        Self(folded as u32)
    }

    /// The change in 16 bits, as flows store it and the kernel's checksum helpers take it.
    #[inline(always)]
    pub const fn folded(self) -> u16 {
        let sum = (self.0 & 0xffff) + (self.0 >> 16);
        (sum + (sum >> 16)) as u16
    }

    /// The checksum that covers the edited bytes.
    #[inline(always)]
    pub const fn apply(self, checksum: u16) -> u16 {
        !Self(self.0 + !checksum as u32).folded()
    }

    /// As [`apply`](Self::apply), under UDP's rule that zero means "no checksum".
    #[inline(always)]
    pub const fn apply_udp(self, checksum: u16) -> u16 {
        if checksum == 0 {
            return 0;
        }
        match self.apply(checksum) {
            0 => 0xffff,
            updated => updated,
        }
    }
}

impl Add for Delta {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(words: &[u32]) -> u64 {
        words.iter().copied().map(u64::from).sum()
    }

    /// The checksum from its definition: the complement of the sum modulo 0xffff.
    fn checksum(words: &[u32]) -> u16 {
        !(((sum(words) - 1) % 0xffff + 1) as u16)
    }

    #[test]
    fn an_update_equals_a_recomputation() {
        let mut rng = fastrand::Rng::with_seed(1624);
        let mut word = || [0, u32::MAX, rng.u32(..), rng.u32(..)][rng.usize(..4)];
        for _ in 0..100_000 {
            let old: [u32; 10] = core::array::from_fn(|i| if i == 0 { 0x45 } else { word() });
            let new: [u32; 10] = core::array::from_fn(|i| if i == 0 { 0x45 } else { word() });
            let delta = Delta::between(sum(&old[..9]), sum(&new[..9]))
                + Delta::between(old[9].into(), new[9].into());
            assert_eq!(
                delta.apply(checksum(&old)),
                checksum(&new),
                "{old:x?} {new:x?}"
            );
        }
    }

    #[test]
    fn udp_keeps_an_absent_checksum_and_never_makes_one() {
        assert_eq!(Delta::between(1, 2).apply_udp(0), 0);
        assert_eq!(Delta::between(0, 1).apply(1), 0);
        assert_eq!(Delta::between(0, 1).apply_udp(1), 0xffff);
    }
}
