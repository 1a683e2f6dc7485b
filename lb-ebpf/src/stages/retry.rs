//! Starts an unanswered connection over at another backend, when its SYN comes again.

use lb_common::{Backend, Counter, Frontend, Record, hash, lifecycle::Status};

use super::{choose, evidence};
use crate::{
    context::{header::Header, packet_context::PacketContext, scratch::Scratch},
    flows::table,
    maps::{
        declared::{self, Ip},
        memory::copy,
    },
    packet::access::Packet,
};

const MAX_RETRIES: u8 = 2;
/// Each retry moves on by a third of the backends, since neighbouring slots often share a node.
const RETRY_STRIDE: u32 = u32::MAX / 3;

/// Whether the flow is to start over, with the backend that this leaves in `choice`.
#[inline(never)]
pub fn starts_over<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) -> bool {
    let Scratch {
        flow,
        choice,
        selection,
        ..
    } = scratch;
    (selection.decision, selection.retries) = (Counter::Retried, flow.retries);
    if flow.state.status.has(Status::CLASHED) {
        // The backend is fine, and only the source port must change.
        choose::as_before(choice, flow);
        return true;
    }
    if flow.retries < MAX_RETRIES {
        selection.retries += 1;
        evidence::unanswered(flow, context.now);
        if is_allowed(context.header, &choice.frontend) {
            let stride = RETRY_STRIDE * u32::from(selection.retries);
            let first = hash(context.header).wrapping_add(stride);
            // Half the range further on is another slot, however short the list has become.
            for hash in [first, first ^ (1 << 31)] {
                if choose::backend(choice, hash, context.now)
                    && !is_backend_of(flow, &choice.member.backend)
                {
                    return true;
                }
            }
        }
    }
    // There is nowhere else to go, so the next refusal must reach the client.
    copy(&mut scratch.before, &scratch.flow.state);
    let status = &mut scratch.flow.state.status;
    *status = status.with(Status::HAS_FALLBACK, false);
    table::store_state(scratch, context.now);
    false
}

/// Whether a refusal of this attempt can be followed by a retry.
#[inline(always)]
pub fn has_fallback<A: Ip>(header: &Header<A>, frontend: &Frontend, retries: u8) -> bool {
    is_allowed(header, frontend)
        && frontend.affinity_seconds == 0
        && frontend.fail_open == 0
        && retries < MAX_RETRIES
        && u32::from(retries) + 1 < frontend.backends
}

/// A SYN with data may have been acted on already, so it is never sent to a second backend.
#[inline(always)]
fn is_allowed<A: Ip>(header: &Header<A>, frontend: &Frontend) -> bool {
    !header.is_udp()
        && !header.has_tcp_payload()
        && declared::state().is_some_and(|state| state.retry & frontend.retry != 0)
}

#[inline(never)]
fn is_backend_of<A: Ip>(flow: &Record<A>, backend: &Backend) -> bool {
    flow.to.ports.destination == backend.port && flow.to.destination == A::narrow(&backend.address)
}

/// What the first backend is chosen by. It is the same for XDP and TC, and for a SYN and its
/// retransmissions, but not for the next connection from the same port.
#[inline(never)]
pub fn hash<A: Ip>(header: &Header<A>) -> u32 {
    let tuple = &header.key.tuple;
    let ports = bytemuck::cast::<_, u32>(tuple.ports);
    let seed = declared::state().map_or(0, |state| state.seed);
    let hash = hash::mix(seed.into(), tuple.source.word_sum());
    let hash = hash::mix(hash, u64::from(ports) << 32 | u64::from(header.sequence));
    hash::mix(hash, tuple.destination.word_sum()) as u32
}
