//! What a packet does to the flow it belongs to.
//!
//! ```text
//! Opening ── first answer ──> Answered ── client goes on ──> Established ── FINs, RST ──> Closed
//! ```

use lb_common::{Counter, Flow, FlowFlags, FlowKey, Hook, Phase, Ticks};

use crate::{
    flows,
    maps::{Ip, copy},
    packet::Packet,
    parse::{ACK, FIN, Header, RST, SYN},
    pipeline::Visit,
    report, traffic,
};

/// How far past an ISN the acknowledgement of a handshake can lie: data may ride along.
const HANDSHAKE_WINDOW: u32 = 1 << 16;
/// A SYN that comes again sooner is the network's duplicate, not the client's retransmission.
const MIN_RETRANSMISSION_MILLIS: u64 = 100;
/// An answered UDP flow that lasts longer is a stream rather than a query.
const UDP_STREAM_MILLIS: u64 = 2000;

/// What is left to do for the packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// It only looks like part of this flow, or XDP must leave it to TC.
    Pass,
    Drop,
    /// Translate it.
    Continue,
    /// The flow may need another backend.
    Reconsider,
    /// The flow is gone; the packet starts a new one.
    Reopen,
}

/// Leaves in `duplicate` what to translate the packet by, since the flow itself may be deleted.
#[inline(never)]
pub fn advance<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    flow: &mut Flow<A>,
    duplicate: &mut Flow<A>,
) -> Next {
    copy(duplicate, flow);
    let header = visit.header;
    let partner = flows::partner(&header.key, flow);
    match (header.is_tcp(), flow.is(FlowFlags::REPLY)) {
        (true, _) if header.is_bare_syn() && P::IS_XDP => Next::Pass,
        (true, false) if header.is_bare_syn() => repeated_syn(visit, flow, partner),
        (true, true) if flow.phase == Phase::OPENING => first_tcp_reply(visit, flow, partner),
        (true, _) => tcp_segment(header, visit.now, flow, partner),
        (false, false) => udp_request(visit, flow, partner),
        (false, true) => {
            flow.seen_at = visit.now;
            if flow.phase == Phase::OPENING {
                answer(&header.key, visit.now, flow, partner);
            }
            Next::Continue
        }
    }
}

#[inline(always)]
fn repeated_syn<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    flow: &mut Flow<A>,
    partner: Option<&mut Flow<A>>,
) -> Next {
    let key = &visit.header.key;
    let is_same_connection = visit.header.sequence == flow.isn && flow.phase != Phase::CLOSED;
    match partner {
        Some(partner) if is_same_connection => {
            if flow.phase != Phase::OPENING {
                return Next::Continue;
            }
            let clashed = partner.is(FlowFlags::CLASHED);
            if flow.is(FlowFlags::SERVICE)
                && (clashed || visit.now.millis_since(flow.seen_at) >= MIN_RETRANSMISSION_MILLIS)
            {
                flow.set(FlowFlags::CLASHED, clashed);
                return Next::Reconsider;
            }
            if !clashed {
                return Next::Continue;
            }
            flows::remove(key, flow);
        }
        // The backend may remember the old connection, so its reply half stays, closed, for the new
        // one to inherit.
        Some(partner) if flow.phase != Phase::OPENING => {
            flows::close(key, flow, Some(partner));
            flows::remove_half(key);
        }
        _ => flows::remove(key, flow),
    }
    Next::Reopen
}

/// Until the backend has acknowledged our SYN, the reply tuple may belong to a connection that we
/// know nothing of, whose packets must not be touched.
#[inline(always)]
fn first_tcp_reply<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    flow: &mut Flow<A>,
    partner: Option<&mut Flow<A>>,
) -> Next {
    let header = visit.header;
    // While a flow is opening, both halves hold the client's ISN.
    if !(header.has(SYN | RST) && acknowledges(header, flow.isn)) {
        // The challenge of a backend that remembers the tuple's last use: the client must see it.
        if flow.is(FlowFlags::INHERITED) {
            return Next::Continue;
        }
        flow.set(FlowFlags::CLASHED, true);
        return Next::Pass;
    }
    if header.has(RST) {
        if hides_refusal(&header.key, flow, visit.now) {
            return Next::Drop;
        }
        // TC sees the packet again if XDP cannot send it, and must find the flow.
        if !P::IS_XDP {
            flows::remove(&header.key, flow);
        }
        return Next::Continue;
    }
    flow.isn = header.sequence;
    flow.seen_at = visit.now;
    answer(&header.key, visit.now, flow, partner);
    Next::Continue
}

/// Notes that a backend refused the flow with this reply half. True if the client is to hear
/// nothing, so that it retransmits and is sent elsewhere.
#[inline(always)]
pub fn hides_refusal<A: Ip>(key: &FlowKey<A>, reply: &Flow<A>, now: Ticks) -> bool {
    if !reply.is(FlowFlags::SERVICE) {
        return false;
    }
    traffic::refused(key, reply, now);
    let hide = reply.is(FlowFlags::HAS_FALLBACK);
    if hide {
        report::reply(Counter::DropRefusal, key, reply);
    }
    hide
}

#[inline(always)]
fn answer<A: Ip>(key: &FlowKey<A>, now: Ticks, reply: &mut Flow<A>, request: Option<&mut Flow<A>>) {
    reply.phase = Phase::ANSWERED;
    if let Some(request) = request {
        request.phase = Phase::ANSWERED;
    }
    if reply.is(FlowFlags::SERVICE) {
        traffic::answered(key, reply, now);
    }
}

#[inline(always)]
fn tcp_segment<A: Ip>(
    header: &Header<A>,
    now: Ticks,
    flow: &mut Flow<A>,
    partner: Option<&mut Flow<A>>,
) -> Next {
    let key = &header.key;
    if flow.phase == Phase::OPENING {
        if !header.has(RST) {
            return Next::Pass;
        }
        flows::close(key, flow, partner);
        return Next::Continue;
    }
    flow.seen_at = now;
    if flow.phase == Phase::CLOSED {
        return Next::Continue;
    }
    if header.has(FIN) {
        flow.set(FlowFlags::FINISHED, true);
    }
    // One FIN is not enough: the other side may go on sending for hours.
    let both_finished = flow.is(FlowFlags::FINISHED)
        && partner
            .as_ref()
            .is_none_or(|other| other.is(FlowFlags::FINISHED));
    if header.has(RST) || both_finished {
        flows::close(key, flow, partner);
    } else if let Some(partner) = partner
        && flow.phase == Phase::ANSWERED
        && !flow.is(FlowFlags::REPLY)
        && acknowledges(header, partner.isn)
    {
        flows::promote(key, flow, partner);
    }
    Next::Continue
}

#[inline(always)]
fn udp_request<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    flow: &mut Flow<A>,
    partner: Option<&mut Flow<A>>,
) -> Next {
    let (key, now) = (&visit.header.key, visit.now);
    let partner = partner.filter(|partner| {
        !(flow.has_idled(key.protocol, now) && partner.has_idled(key.protocol, now))
    });
    let Some(partner) = partner else {
        if P::IS_XDP {
            return Next::Pass;
        }
        flows::remove_masquerade(key, flow);
        flows::remove(key, flow);
        return Next::Reopen;
    };
    flow.seen_at = now;
    if P::HOOK == Hook::INGRESS && flow.checked != visit.epoch {
        return Next::Reconsider;
    }
    if flow.phase == Phase::ANSWERED && now.millis_since(flow.opened_at) > UDP_STREAM_MILLIS {
        flows::promote(key, flow, partner);
    } else if flow.phase == Phase::OPENING && flow.is(FlowFlags::SERVICE) {
        traffic::asked(key, flow, now);
    }
    Next::Continue
}

#[inline(always)]
fn acknowledges<A: Ip>(header: &Header<A>, isn: u32) -> bool {
    header.has(ACK) && header.acknowledgement.wrapping_sub(isn).wrapping_sub(1) < HANDSHAKE_WINDOW
}
