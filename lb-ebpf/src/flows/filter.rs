//! Spares other people's packets the flow tables.
//!
//! Each direction of a flow has a server at one end: a request's destination, a reply's source.
//! Before a flow is stored, those ends are marked in `lb_sieve`, so a packet with no mark at either
//! end has no flow. Marks are never cleared. There are only as many as servers that the node has
//! talked to, and a stale one costs no more than the look-ups that it would have saved.

use lb_common::{Family, FlowFlags, FlowKey, Hook, Record, Tuple, hash::flow_filter};

use crate::maps::{declared::FLOW_FILTER, table::Find};

/// Whether there may be a flow for `key`.
#[inline(always)]
pub fn admits<A: Family>(key: &FlowKey<A>) -> bool {
    FLOW_FILTER
        .get(0)
        .is_none_or(|marks| marks[as_reply(key)] | marks[as_request(key)] != 0)
}

#[inline(always)]
pub(super) fn admits_request<A: Family>(key: &FlowKey<A>) -> bool {
    FLOW_FILTER
        .get(0)
        .is_none_or(|marks| marks[as_request(key)] != 0)
}

#[inline(always)]
pub(super) fn admits_reply<A: Family>(key: &FlowKey<A>) -> bool {
    FLOW_FILTER
        .get(0)
        .is_none_or(|marks| marks[as_reply(key)] != 0)
}

/// Admits both directions of a flow from now on, and the flow that is to masquerade it.
#[inline(never)]
pub(super) fn mark<A: Family>(flow: &Record<A>) {
    let Some(marks) = FLOW_FILTER.find(&0) else {
        return;
    };
    let mut mark_server = |request: &Tuple<A>, hook, is_request| {
        let port = request.ports.destination;
        let mark = &mut marks[flow_filter(&request.destination, port, hook, is_request)];
        // A write would take the cache line from every other CPU.
        if *mark == 0 {
            *mark = 1;
        }
    };
    mark_server(&flow.from, flow.request_hook(), true);
    mark_server(&flow.to, flow.reply_hook(), false);
    if flow.is(FlowFlags::MASQUERADE) {
        mark_server(&flow.to, Hook::EGRESS, true);
    }
}

#[inline(always)]
fn as_request<A: Family>(key: &FlowKey<A>) -> usize {
    let tuple = &key.tuple;
    flow_filter(&tuple.destination, tuple.ports.destination, key.hook, true)
}

#[inline(always)]
fn as_reply<A: Family>(key: &FlowKey<A>) -> usize {
    flow_filter(&key.tuple.source, key.tuple.ports.source, key.hook, false)
}
