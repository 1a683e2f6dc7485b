//! Decisions about flows: always counted, and traced on demand.

use aya_ebpf::Global;
use aya_log_ebpf::debug;
use bytemuck::Zeroable;
use lb_common::{
    Backend, ClientKey, Counter, Flow, FlowFlags, FlowKey, L4Address, Record, Trace, Usage,
};

use super::evidence::client_key;
use crate::{
    context::header::{Header, destination},
    maps::{
        declared::{self, Ip, TRACE, USAGE},
        table::{Find, Table},
    },
};

/// Set by the loader. The verifier removes the counting when it is off.
#[unsafe(no_mangle)]
static COUNT_USAGE: Global<u8> = Global::new(0);

/// Counts a packet towards its Service, if that is asked for.
#[inline(always)]
pub fn usage<A: Ip>(header: &Header<A>, flow: &Flow<A>) {
    if COUNT_USAGE.load() != 0 && flow.is(FlowFlags::SERVICE) {
        count_usage(&header.key, flow, header.transport_length);
    }
}

#[inline(never)]
fn count_usage<A: Ip>(key: &FlowKey<A>, flow: &Flow<A>, length: u32) {
    let is_reply = flow.is(FlowFlags::REPLY);
    let (address, port) = if is_reply {
        (&flow.to.source, flow.to.ports.source)
    } else {
        (&key.tuple.destination, key.tuple.ports.destination)
    };
    let frontend = L4Address::new(address.widen(), port, key.protocol);
    let usage = USAGE.find(&frontend).or_else(|| {
        USAGE.put_new(&frontend, &Usage::zeroed());
        USAGE.find(&frontend)
    });
    if let Some(usage) = usage {
        usage.packets[usize::from(is_reply)] += 1;
        usage.bytes[usize::from(is_reply)] += u64::from(length);
    }
}

/// A decision about the packet with `key` from a client, which got no flow.
#[inline(never)]
pub fn packet<A: Ip>(decision: Counter, key: &FlowKey<A>) {
    record(decision, |trace| {
        trace.caller = client_key(&key.tuple, key.protocol);
        trace.client_port = key.tuple.ports.source;
    });
}

#[inline(never)]
pub fn flow<A: Ip>(decision: Counter, flow: &Record<A>) {
    record(decision, |trace| {
        trace.caller = client_key(&flow.from, flow.protocol);
        trace.client_port = flow.from.ports.source;
        trace.backend = destination(&flow.to, flow.protocol);
        // Traces name no address for the node's own sockets.
        if flow.is(FlowFlags::HOST) {
            trace.caller.client = trace.caller.client.wildcard();
        }
    });
}

/// A decision about one of the node's sockets, which has no address of its own yet.
#[inline(never)]
pub fn socket(decision: Counter, original_destination: &L4Address, backend: Option<&Backend>) {
    // The log level is a constant to the verifier, which removes this code when it is off. The packet
    // programs would be too much for it with such code, so the agent logs their traces instead.
    debug!(
        &(),
        "decision {} for a socket that calls port {}", decision as u16, original_destination.port
    );
    record(decision, |trace| {
        trace.caller = ClientKey {
            client: original_destination.address.wildcard(),
            dialled: *original_destination,
        };
        if let Some(backend) = backend {
            trace.backend = *backend;
        }
    });
}

#[inline(always)]
fn record(decision: Counter, fill: impl FnOnce(&mut Trace)) {
    declared::count(decision);
    if declared::state().is_some_and(|state| state.tracing != 0)
        && let Some(mut entry) = TRACE.reserve(0)
    {
        fill(entry.write(Trace {
            decision: decision as u16,
            ..Zeroable::zeroed()
        }));
        entry.submit(0);
    }
}
