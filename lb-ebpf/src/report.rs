//! Decisions about flows: always counted, traced on demand, and logged at debug level.

use aya_ebpf::Global;
use aya_log_ebpf::debug;
use bytemuck::Zeroable;
use lb_common::{Backend, Caller, Counter, Flow, FlowFlags, FlowKey, Trace, Usage};

use crate::{
    balance::destination,
    maps::{self, Ip, TRACE, Table, USAGE},
    parse::Header,
    traffic::caller,
};

/// Set by the loader. The verifier removes the counting when it is off.
#[unsafe(no_mangle)]
static COUNT_USAGE: Global<u8> = Global::new(0);

/// Counts a packet towards its Service, if that is asked for.
#[inline(always)]
pub fn packet<A: Ip>(header: &Header<A>, flow: &Flow<A>) {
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
    let dialled = Backend::new(address.widen(), port, key.protocol);
    let usage = USAGE.find(&dialled).or_else(|| {
        USAGE.put_new(&dialled, &Usage::zeroed());
        USAGE.find(&dialled)
    });
    if let Some(usage) = usage {
        usage.packets[usize::from(is_reply)] += 1;
        usage.bytes[usize::from(is_reply)] += u64::from(length);
    }
}

/// A decision about the packet with `key` from a client, and the flow it got, if any.
#[inline(never)]
pub fn request<A: Ip>(decision: Counter, key: &FlowKey<A>, flow: Option<&Flow<A>>) {
    log(
        decision,
        key.tuple.ports.source,
        key.tuple.ports.destination,
    );
    record(decision, |trace| {
        trace.caller = caller(&key.tuple, key.protocol);
        trace.client_port = key.tuple.ports.source;
        if let Some(flow) = flow {
            trace.backend = destination(&flow.to, key.protocol);
        }
    });
}

/// A decision about the packet with `key` from a backend.
#[inline(never)]
pub fn reply<A: Ip>(decision: Counter, key: &FlowKey<A>, flow: &Flow<A>) {
    record(decision, |trace| {
        trace.caller = caller(&flow.to.reversed(), key.protocol);
        trace.client_port = flow.to.ports.destination;
        trace.backend = destination(&key.tuple.reversed(), key.protocol);
    });
}

/// A decision about one of the node's sockets, which has no address of its own yet.
#[inline(never)]
pub fn socket(decision: Counter, dialled: &Backend, backend: Option<&Backend>) {
    record(decision, |trace| {
        trace.caller = Caller {
            client: dialled.address.wildcard(),
            dialled: *dialled,
        };
        if let Some(backend) = backend {
            trace.backend = *backend;
        }
    });
}

#[inline(always)]
fn record(decision: Counter, fill: impl FnOnce(&mut Trace)) {
    maps::count(decision);
    if maps::state().is_some_and(|state| state.tracing != 0)
        && let Some(mut entry) = TRACE.reserve(0)
    {
        fill(entry.write(Trace {
            decision: decision as u16,
            ..Zeroable::zeroed()
        }));
        entry.submit(0);
    }
}

/// The log level is a constant to the verifier, which removes this code when it is off.
#[inline(never)]
fn log(decision: Counter, client_port: u16, port: u16) {
    debug!(
        &(),
        "decision {} for a flow from port {} to port {}", decision as u16, client_port, port
    );
}
