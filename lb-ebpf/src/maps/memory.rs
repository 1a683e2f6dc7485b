//! Reading and writing memory that other CPUs use at the same time.
//!
//! Rust's atomic types lack compare-and-swap on BPF, so this uses the compiler's intrinsics. The
//! crate is also checked with the host's target, where the stand-ins at the end take their place.

/// Copies word by word. Where the two might overlap, an assignment goes through the stack or calls
/// `memmove`, a byte-wise loop that is slow to run and slower to verify.
#[inline(always)]
pub fn copy<T: Copy>(to: &mut T, from: &T) {
    const { assert!(align_of::<T>() >= 4) };
    let (to, from) = (
        core::ptr::from_mut(to).cast::<u32>(),
        core::ptr::from_ref(from).cast::<u32>(),
    );
    for word in 0..size_of::<T>() / 4 {
        // SAFETY: both are aligned and in bounds, and no type that is copied has padding.
        unsafe { to.add(word).write_volatile(from.add(word).read_volatile()) };
    }
}

/// A word that is read and written whole.
pub trait Word: Copy + PartialEq {}
impl Word for u32 {}
impl Word for u64 {}

#[inline(always)]
pub fn load<T: Word>(word: &T) -> T {
    // SAFETY: a reference is valid and aligned.
    unsafe { core::ptr::read_volatile(word) }
}

/// Starts to bring a word into the cache. BPF has no instruction for that, but the processor runs on
/// past a load whose result nothing uses, so that this miss overlaps with the next.
#[inline(always)]
pub fn prefetch<T: Word>(word: &T) {
    load(word);
}

#[inline(always)]
pub fn store<T: Word>(word: &mut T, value: T) {
    // SAFETY: a reference is valid and aligned.
    unsafe { core::ptr::write_volatile(word, value) }
}

/// Keeps earlier loads before later loads, and earlier stores before later stores.
///
/// x86 does that by itself. BPF has no barrier instruction for other processors, but its atomic
/// operations that return a value are full barriers.
#[inline(always)]
pub fn fence() {
    if !cfg!(bpf_target_arch = "x86_64") {
        compare_and_swap(core::hint::black_box(&mut 0u64), 0, 0);
    }
}

pub use self::target::{compare_and_swap, opaque};

#[cfg(target_arch = "bpf")]
mod target {
    use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};

    /// True if `word` held `old` and now holds `new`. It is a full barrier.
    #[inline(always)]
    pub fn compare_and_swap<T: super::Word>(word: &mut T, old: T, new: T) -> bool {
        // SAFETY: a reference is valid and aligned, and a `Word` is an integer.
        unsafe { atomic_cxchg::<T, { SeqCst }, { SeqCst }>(word, old, new).0 == old }
    }

    /// Returns `value`, about which the optimiser then knows nothing. Nor does it keep what it has
    /// loaded across this, which would take much of the stack.
    #[inline(always)]
    pub fn opaque(mut value: u64) -> u64 {
        // SAFETY: the instruction changes nothing. Without one, the kernel rejects the line table.
        unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nostack)) };
        value
    }
}

#[cfg(not(target_arch = "bpf"))]
mod target {
    pub use core::hint::black_box as opaque;

    pub fn compare_and_swap<T: super::Word>(_: &mut T, _: T, _: T) -> bool {
        unreachable!("the programs run only as BPF")
    }
}
