//! The maps, and the only code that dereferences pointers into them.
//!
//! Other CPUs and the agent write to the same values. Every field is plain data that is valid in
//! any state, and the verifier keeps each access within its value, so a race can give a stale
//! answer but never an unsafe one.

pub mod declared;
pub mod helpers;
pub mod memory;
pub mod table;
