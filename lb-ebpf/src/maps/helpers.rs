//! The kernel's helpers that need no packet: clocks, random numbers and loops.

use core::{ffi::c_void, ptr};

use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_jiffies64, bpf_ktime_get_coarse_ns, bpf_loop};
use lb_common::Ticks;

#[inline(always)]
pub fn now() -> Ticks {
    // SAFETY: the helper takes no arguments and cannot fail.
    Ticks::from_nanos(unsafe { bpf_ktime_get_coarse_ns() })
}

/// A single load, where the clock above is a chain of calls.
#[inline(always)]
pub fn jiffies() -> u64 {
    // SAFETY: the helper takes no arguments and cannot fail.
    unsafe { bpf_jiffies64() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments and cannot fail.
    unsafe { bpf_get_prandom_u32() }
}

/// The body of a loop. It gets all else that it needs from the scratch memory.
pub trait LoopBody {
    /// True ends the loop.
    fn run(round: u32) -> bool;
}

/// Runs a body at most `rounds` times. The verifier checks it once, where it would check the body
/// of an ordinary loop once for each round.
#[inline(always)]
pub fn repeat<Body: LoopBody>(rounds: u32) {
    extern "C" fn callback<Body: LoopBody>(round: u32, _: *mut c_void) -> u64 {
        // The verifier must see that the result is 0 or 1.
        if Body::run(round) { 1 } else { 0 }
    }
    // SAFETY: the callback has the signature that the helper calls, and ignores its context.
    unsafe { bpf_loop(rounds, callback::<Body> as *mut c_void, ptr::null_mut(), 0) };
}
