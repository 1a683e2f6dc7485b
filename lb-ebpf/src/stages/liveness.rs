//! What open connections show of a backend, and what becomes of them once it is dead.
//!
//! The fast path notes nothing. So the flows of a backend that the agent suspects stay on the slow
//! path, as do replies until the backend's first data.

use lb_common::{
    Backend, Counter, FlowFlags, Hook, Role, Ticks,
    lifecycle::{Exchange, Status},
    tcp::{RST, SYN},
};

use super::{choose, select::find_frontend};
use crate::{
    context::{header::destination, packet_context::PacketContext, scratch::Scratch},
    flows::table,
    maps::{
        declared::{self, EXCHANGES, INTERFACES, Ip, SIGNALS, SUSPECTS},
        memory::copy,
        table::{Find, Table},
    },
    packet::access::Packet,
};

/// How often the agent hears of one backend.
const SIGNAL_GAP_MILLIS: u64 = 50;
/// After this long, a backend that has sent no data is taken to speak a one-way protocol.
const FIRST_DATA_MILLIS: u64 = 30_000;

/// Notes what a packet of a Service flow shows. True if its connection is to be reset.
#[inline(always)]
pub fn observe<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> bool {
    if !scratch.flow.is(FlowFlags::SERVICE) {
        return false;
    }
    if scratch.before.awaits_first_data() && context.header.is_tcp() {
        note_exchange(context, scratch);
    }
    // The owner resets the connections to a dead backend, and the agent those to a dead owner.
    scratch.settings.has_suspects != 0
        && !scratch.place.is_handed
        && is_dead(context, scratch)
        && (P::IS_XDP || can_reconnect(context, scratch))
}

#[inline(never)]
fn note_exchange<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) {
    let (is_reply, now) = (scratch.place.is_reply, context.now);
    scratch.stays_slow = is_reply && now.millis_since(scratch.before.opened_at) < FIRST_DATA_MILLIS;
    let event = context.header.event(&scratch.before, is_reply);
    let exchange = if P::HOOK == Hook::INGRESS && scratch.place.is_handed {
        scratch.before.exchange_without_replies(&event)
    } else {
        scratch.before.exchange(&event)
    };
    if exchange == Exchange::None {
        return;
    }
    let backend = destination(&scratch.flow.to, scratch.flow.protocol);
    let counts = EXCHANGES.find(&backend).or_else(|| {
        EXCHANGES.put_new(&backend, &bytemuck::Zeroable::zeroed());
        EXCHANGES.find(&backend)
    });
    let Some(counts) = counts else {
        return;
    };
    if exchange == Exchange::Served {
        (counts.served, counts.unanswered) = (counts.served.wrapping_add(1), 0);
        return;
    }
    counts.asked = counts.asked.wrapping_add(1);
    counts.unanswered = counts.unanswered.saturating_add(1);
    if counts.unanswered >= lb_common::Exchanges::SUSPICIOUS {
        tell(&mut counts.told_at, &backend, now);
    }
}

/// Whether the packet is a client's, on a connection to a dead backend. A reply shows that it lives.
#[inline(never)]
fn is_dead<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> bool {
    let backend = destination(&scratch.flow.to, scratch.flow.protocol);
    let Some(suspect) = SUSPECTS.find(&backend) else {
        return false;
    };
    scratch.stays_slow = true;
    if scratch.place.is_reply {
        (suspect.heard_at, suspect.resets) = (context.now, 0);
        tell(&mut suspect.told_at, &backend, context.now);
        return false;
    }
    suspect.resets != 0
        && context.header.is_tcp()
        && !context.header.has(SYN | RST)
        && scratch.flow.state.status.has(Status::ANSWERED)
}

/// Whether the Service allows a reset, and has another backend for this client or no longer exists.
#[inline(never)]
fn can_reconnect<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) -> bool {
    let (key, choice) = (&context.header.key, &mut scratch.choice);
    if declared::state().is_none_or(|state| state.retry == 0) {
        return false;
    }
    if !find_frontend(&key.tuple, key.protocol, choice) {
        return true;
    }
    let role = INTERFACES
        .find(&context.packet.ifindex())
        .map(|device| device.role);
    if matches!(role, Some(Role::POD | Role::HOST)) {
        choose::for_inside(choice);
    }
    choice.frontend.allows_resets() && choice.frontend.fail_open == 0
}

/// Closes the flow whose client is about to be reset. It stays, in case that reset is lost.
#[inline(always)]
pub fn close<A: Ip>(scratch: &mut Scratch<A>, now: Ticks) {
    copy(&mut scratch.before, &scratch.flow.state);
    let status = scratch.before.status;
    scratch.selection.decision = if status.is_closed() {
        Counter::ResetStray
    } else {
        Counter::ResetDead
    };
    scratch.flow.state.status = status | Status::CLOSED;
    table::store_state(scratch, now);
}

#[inline(always)]
fn tell(told_at: &mut Ticks, backend: &Backend, now: Ticks) {
    if now.millis_since(*told_at) >= SIGNAL_GAP_MILLIS {
        *told_at = now;
        // If the ring is full the agent is down or busy. It reads the maps before any verdict.
        let _ = SIGNALS.output(backend, 0);
    }
}
