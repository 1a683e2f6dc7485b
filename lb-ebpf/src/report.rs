//! Decisions about flows: always counted, traced on demand, and logged at debug level.

use aya_log_ebpf::debug;
use bytemuck::Zeroable;
use lb_common::{Backend, Caller, Counter, Flow, FlowKey, Trace};

use crate::{
    balance::destination,
    maps::{self, Ip, TRACE},
    traffic::caller,
};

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
