//! The clock that maps are stamped with.

use bytemuck::{Pod, Zeroable};

/// A reading of `CLOCK_MONOTONIC_COARSE` in units of 2²⁰ ns, about a millisecond.
///
/// It wraps after 52 days, so only differences mean anything. Zero is "never".
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Ticks {
    pub ticks: u32,
}

const SHIFT: u32 = 20;

/// A stamp that another CPU wrote after this one read the clock lies slightly in the future.
const CLOCK_SLACK: u32 = 1 << 16;

impl Ticks {
    pub const NEVER: Self = Self { ticks: 0 };

    #[inline(always)]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self {
            ticks: (nanos >> SHIFT) as u32 | 1,
        }
    }

    #[inline(always)]
    pub const fn later(a: Self, b: Self) -> Self {
        if a.ticks.wrapping_sub(b.ticks).cast_signed() > 0 {
            a
        } else {
            b
        }
    }

    /// Milliseconds from `earlier` to this reading; the largest value if it never happened.
    #[inline(always)]
    pub const fn millis_since(self, earlier: Self) -> u64 {
        let elapsed = self.ticks.wrapping_sub(earlier.ticks);
        if earlier.ticks == 0 {
            u64::MAX
        } else if elapsed > u32::MAX - CLOCK_SLACK {
            0
        } else {
            ((elapsed as u64) << SHIFT) / 1_000_000
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn differences_hold_across_the_wrap() {
        let wrap = 1 << (32 + SHIFT);
        let elapsed =
            Ticks::from_nanos(wrap + SECOND).millis_since(Ticks::from_nanos(wrap - SECOND));
        assert!(elapsed.abs_diff(2000) <= 2, "{elapsed}");
    }

    #[test]
    fn a_stamp_from_the_near_future_is_fresh_and_never_is_ancient() {
        let now = Ticks::from_nanos(5 * SECOND);
        assert_eq!(now.millis_since(Ticks::from_nanos(6 * SECOND)), 0);
        assert_eq!(now.millis_since(Ticks::NEVER), u64::MAX);
    }
}
