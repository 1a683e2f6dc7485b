//! What a packet does to the flow that it belongs to, as a pure function: [`step`].
//!
//! ```text
//! opening ── first answer ──> answered ── client goes on ──> established ── FINs, RST ──> closed
//! ```

mod exchange;
mod identity;
mod status;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

pub use self::{exchange::Exchange, status::Status};
use crate::{
    Ticks,
    tcp::{ACK, FIN, RST, SYN},
};

/// How far past an ISN the acknowledgement of a handshake can lie, since data may ride along.
const HANDSHAKE_WINDOW: u32 = 1 << 16;
/// How far a reset can lie past what its receiver has acknowledged. A sender with more in flight is
/// believed when it resets again, in answer to the acknowledgements of that data.
const RESET_WINDOW: u32 = 1 << 17;
/// The same for a FIN, which is not repeated, so this covers all that can be in flight.
const FIN_WINDOW: u32 = 1 << 26;
/// A SYN that comes again sooner is the network's duplicate, not the client's retransmission.
const MIN_RETRANSMISSION_MILLIS: u64 = 100;
/// A flow that is older is no longer a short one. If it is UDP, it is a stream and not a query.
const SHORT_FLOW_MILLIS: u64 = 2000;

/// All that changes in the life of a flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowState {
    pub status: Status,
    pub opened_at: Ticks,
    pub seen_at: Ticks,
    pub client: TcpEnd,
    pub server: TcpEnd,
}

/// What one end of a TCP connection has sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct TcpEnd {
    /// Its initial sequence number.
    pub isn: u32,
    /// Its latest acknowledgement number, or zero if that is not known.
    pub acknowledged: u32,
}

/// A packet of the flow. For UDP only the direction counts, and SCTP is told in TCP's terms.
#[derive(Clone, Copy, Debug, Default)]
pub struct Event {
    pub is_reply: bool,
    pub flags: u8,
    pub has_payload: bool,
    pub sequence: u32,
    pub acknowledgement: u32,
}

/// What the datapath is to do with the packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Translate,
    /// Translate it. It is the backend's first answer.
    Answered,
    /// Translate it. It is a datagram to a backend that has not answered yet.
    AskedAgain,
    /// The backend refuses. Translate that, unless the flow has a fallback.
    Refused,
    /// The client has sent its SYN again, so the flow may need another backend or port.
    Retransmitted,
    /// Leave it alone. It belongs to another connection with the same tuple.
    Pass,
    Drop,
    /// The flow is over, and the packet starts a new one.
    Reopen,
    /// The packet starts a new flow, but this one stays until the new one is established. A SYN
    /// on a live connection may be forged.
    Contest,
}

impl FlowState {
    #[inline(always)]
    pub const fn open(is_connection: bool, isn: u32, now: Ticks) -> Self {
        let end = TcpEnd {
            isn,
            acknowledged: 0,
        };
        Self {
            status: Status::AWAITS_REPLY.with(Status::DATAGRAMS, !is_connection),
            opened_at: now,
            seen_at: now,
            client: end,
            server: end,
        }
    }

    /// Whether it has idled past its time-out.
    #[inline(always)]
    pub fn has_idled(&self, now: Ticks) -> bool {
        now.millis_since(self.seen_at) > self.status.timeout_millis()
    }

    /// Whether it is established and old enough to be likely to go on.
    #[inline(always)]
    pub fn has_lasted(&self, now: Ticks) -> bool {
        self.status.is_established() && !self.is_short(now)
    }

    #[inline(always)]
    fn is_short(&self, now: Ticks) -> bool {
        now.millis_since(self.opened_at) <= SHORT_FLOW_MILLIS
    }

    /// Whether this is the client's ACK that completes the handshake.
    #[inline(always)]
    pub fn is_completed_by(&self, event: &Event) -> bool {
        !event.is_reply
            && self.status.has(Status::ANSWERED)
            && !event.has(SYN | RST)
            && event.acknowledges(self.server.isn)
    }
}

impl Event {
    /// Whether any of the flags is set.
    #[inline(always)]
    fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    #[inline(always)]
    fn is_only(&self, flag: u8) -> bool {
        self.flags & (SYN | ACK | FIN | RST) == flag
    }

    #[inline(always)]
    fn acknowledges(&self, isn: u32) -> bool {
        self.has(ACK) && self.acknowledgement.wrapping_sub(isn).wrapping_sub(1) < HANDSHAKE_WINDOW
    }
}

/// The state after one packet, and what becomes of the packet.
#[inline(always)]
pub fn step(mut state: FlowState, event: &Event, now: Ticks) -> (FlowState, Action) {
    let action = if state.status.has(Status::DATAGRAMS) {
        datagram(&mut state, event, now)
    } else if event.is_only(SYN) {
        syn(&mut state, event, now)
    } else if state.status.has_any(Status::ANSWERED | Status::CLOSED) {
        segment(&mut state, event, now)
    } else if event.is_reply {
        first_reply(&mut state, event, now)
    } else {
        early_request(&mut state, event)
    };
    (state, action)
}

#[inline(always)]
fn syn(state: &mut FlowState, event: &Event, now: Ticks) -> Action {
    let status = state.status;
    if event.is_reply {
        return Action::Pass;
    }
    if status.has(Status::CLOSED) {
        return Action::Reopen;
    }
    if event.sequence != state.client.isn {
        return if status.has(Status::ESTABLISHED) {
            Action::Contest
        } else {
            Action::Reopen
        };
    }
    if status.has(Status::ANSWERED) {
        return Action::Translate;
    }
    state.status = status | Status::AWAITS_REPLY;
    if status.has(Status::CLASHED) || now.millis_since(state.seen_at) >= MIN_RETRANSMISSION_MILLIS {
        Action::Retransmitted
    } else {
        Action::Translate
    }
}

/// Until the backend has acknowledged our SYN, the reply tuple may belong to a connection that we
/// know nothing of.
#[inline(always)]
fn first_reply(state: &mut FlowState, event: &Event, now: Ticks) -> Action {
    let status = state.status;
    if !(event.has(SYN | RST) && event.acknowledges(state.client.isn)) {
        // A backend that knows the tuple answers each SYN with a challenge ACK (RFC 5961). Seeing
        // it makes the client send its SYN again at once, which then gets another port.
        let is_challenge = event.is_only(ACK) && !event.has_payload;
        state.status = status | Status::CLASHED;
        if !(is_challenge && status.has(Status::AWAITS_REPLY)) {
            return Action::Pass;
        }
        state.status = state.status.with(Status::AWAITS_REPLY, false);
        return Action::Translate;
    }
    if event.has(RST) {
        state.status = status.with(Status::CLOSED, !status.has(Status::HAS_FALLBACK));
        return Action::Refused;
    }
    state.status = status | Status::ANSWERED;
    state.seen_at = now;
    note_syn_ack(state, event);
    Action::Answered
}

#[inline(always)]
fn note_syn_ack(state: &mut FlowState, event: &Event) {
    state.server = TcpEnd {
        isn: event.sequence,
        acknowledged: event.acknowledgement,
    };
    state.client.acknowledged = event.sequence.wrapping_add(1);
}

/// A segment other than a SYN, from a client that has had no answer.
#[inline(always)]
fn early_request(state: &mut FlowState, event: &Event) -> Action {
    if !event.has(RST) {
        return Action::Pass;
    }
    if event.sequence == state.client.isn.wrapping_add(1) {
        state.status = state.status | Status::CLOSED;
    } else if state.status.has(Status::CLASHED) {
        // It answers a challenge ACK, and would end the other connection that has this tuple.
        return Action::Drop;
    }
    Action::Translate
}

#[inline(always)]
fn segment(state: &mut FlowState, event: &Event, now: Ticks) -> Action {
    let (expected, fin) = if event.is_reply {
        (state.client.acknowledged, Status::SERVER_FIN)
    } else {
        (state.server.acknowledged, Status::CLIENT_FIN)
    };
    let ahead = event.sequence.wrapping_sub(expected);
    let mut status = state.status;
    if event.has(RST) {
        // The receiver takes only an exact reset. It challenges a near one, and that segment then
        // restores the flow.
        if ahead == 0 {
            status = (status | Status::CLOSED).with(Status::RESET_IN_DOUBT, false);
        } else if (ahead < RESET_WINDOW || expected == 0) && !status.has(Status::CLOSED) {
            status = status | Status::CLOSED | Status::RESET_IN_DOUBT;
        } else {
            return Action::Translate;
        }
    } else if event.has(SYN) {
        // A backend that uses SYN cookies may answer a repeated SYN with another number.
        if event.is_reply
            && !status.has(Status::ESTABLISHED)
            && event.acknowledges(state.client.isn)
        {
            note_syn_ack(state, event);
        }
    } else if event.has(ACK) {
        if status.has(Status::RESET_IN_DOUBT) {
            status = status.with(Status::CLOSED | Status::RESET_IN_DOUBT, false);
        }
        if state.is_completed_by(event) {
            status = status | Status::ESTABLISHED;
        }
        // A FIN that is sent again may start before what has been acknowledged.
        if event.has(FIN) && (ahead.wrapping_add(RESET_WINDOW) < FIN_WINDOW || expected == 0) {
            status = status | fin;
        }
        // One FIN is not enough, as the other end may go on sending for hours.
        if status.has(Status::CLIENT_FIN | Status::SERVER_FIN) {
            status = status | Status::CLOSED;
        }
        if event.is_reply {
            state.server.acknowledged = event.acknowledgement;
        } else {
            state.client.acknowledged = event.acknowledgement;
        }
    }
    (state.status, state.seen_at) = (status, now);
    Action::Translate
}

#[inline(always)]
fn datagram(state: &mut FlowState, event: &Event, now: Ticks) -> Action {
    if !event.is_reply && state.has_idled(now) {
        return Action::Reopen;
    }
    let old = state.status;
    let was_answered = old.has(Status::ANSWERED);
    // A resolver sends two questions from one socket, and waits for both answers.
    let (mut status, action) = if event.is_reply {
        let status = (old | Status::ANSWERED)
            .with(Status::AWAITS_REPLY, old.has(Status::AWAITS_SECOND_REPLY))
            .with(Status::AWAITS_SECOND_REPLY, false);
        (status, Action::Answered)
    } else {
        let status = (old | Status::AWAITS_REPLY)
            .with(Status::AWAITS_SECOND_REPLY, old.has(Status::AWAITS_REPLY));
        (status, Action::AskedAgain)
    };
    if was_answered && !(event.is_reply && old.has(Status::AWAITS_REPLY)) {
        status = status | Status::STREAM;
        if !state.is_short(now) {
            status = status | Status::ESTABLISHED;
        }
    }
    (state.status, state.seen_at) = (status, now);
    if was_answered {
        Action::Translate
    } else {
        action
    }
}
