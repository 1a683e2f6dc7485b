//! Spares other people's packets the flow tables.
//!
//! Each half of a flow has a server at one end: a request's destination, a reply's source. Before a
//! flow is stored, those ends are marked in `lb_sieve`, so a packet with no mark at either end has
//! no flow. Marks are never cleared. There are only as many as servers that the node has talked to,
//! and a stale one costs no more than the look-ups that it would have saved.

use lb_common::{Family, FlowKey};

use crate::{
    balance::GOLDEN_RATIO,
    maps::{self, SIEVE_BITS},
};

#[derive(Clone, Copy)]
pub enum End {
    Source,
    Destination,
}

/// Whether there may be a flow for `key`.
#[inline(always)]
pub fn admits<A: Family>(key: &FlowKey<A>) -> bool {
    maps::sieve().is_none_or(|marks| {
        marks[place(key, End::Source)] | marks[place(key, End::Destination)] != 0
    })
}

/// Admits from now on all keys that share their hook and this end with `key`.
#[inline(always)]
pub fn mark<A: Family>(key: &FlowKey<A>, server: End) {
    // A write would take the cache line from every other CPU.
    if let Some(marks) = maps::sieve()
        && let mark = &mut marks[place(key, server)]
        && *mark == 0
    {
        *mark = 1;
    }
}

#[inline(always)]
fn place<A: Family>(key: &FlowKey<A>, end: End) -> usize {
    let tuple = &key.tuple;
    let (address, port) = match end {
        End::Source => (&tuple.source, tuple.ports.source),
        End::Destination => (&tuple.destination, tuple.ports.destination),
    };
    let host = address.word_sum() << 2 | u64::from(key.hook) << 1 | end as u64;
    let hash = host.wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - SIEVE_BITS);
    // A client's next port is near its last, and so mostly in the same cache line.
    (hash as usize + usize::from(port)) % (1 << SIEVE_BITS)
}
