//! The flow table.
//!
//! A flow starts in `young`, an array in which it costs no allocation and can be evicted until it
//! is established. If it lasts, it moves to `established`, a hash map that the fast path reads. It
//! moves back when it closes. `table` is what the stages use of both.

mod established;
pub mod filter;
pub mod handoffs;
mod ports;
mod replies;
pub mod sweep;
pub mod table;
mod young;
