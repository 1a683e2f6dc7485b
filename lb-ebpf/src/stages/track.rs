//! Takes a flow through its life: stores a new one, and applies each later packet to it.

use lb_common::{
    Counter, FlowFlags, Hook, Ticks,
    lifecycle::{self, Action, Status},
};

use super::{evidence, report};
use crate::{
    context::{
        packet_context::{Outcome, PacketContext},
        scratch::{Scratch, SourcePort},
    },
    flows::table,
    maps::{
        declared::{Ip, count},
        memory::copy,
    },
    packet::access::Packet,
};

/// Applies the packet to the flow that it belongs to.
#[inline(always)]
pub fn advance<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) -> Outcome {
    let is_over = scratch.flow.state.status.is_closed();
    let is_for_xdp =
        scratch.flow.flags.only(FlowFlags::DIRECT | FlowFlags::HOST) == FlowFlags::DIRECT;
    if P::IS_XDP && !(is_for_xdp && (is_over || !context.header.is_bare_syn())) {
        return Outcome::Pass;
    }
    step(context, scratch);
    if scratch.place.is_handed && scratch.action == Action::Contest {
        // If the SYN is forged, the connection's next segment has its owner asked for.
        scratch.action = Action::Reopen;
    }
    if !matches!(scratch.action, Action::Reopen | Action::Contest) {
        table::update(scratch, context.now);
    }
    act(context, scratch)
}

#[inline(never)]
fn step<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) {
    let event = (context.header).event(&scratch.before, scratch.place.is_reply);
    (scratch.flow.state, scratch.action) = lifecycle::step(scratch.before, &event, context.now);
}

#[inline(always)]
fn act<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> Outcome {
    let (flow, now) = (&scratch.flow, context.now);
    let is_service = flow.is(FlowFlags::SERVICE);
    match scratch.action {
        Action::Translate => {}
        Action::Pass if scratch.place.is_reply => return Outcome::Pass,
        Action::Pass => return Outcome::Stray,
        Action::Drop => return Outcome::Drop,
        // The connection has started over, and the client must wait for its new backend's answer.
        Action::Answered if scratch.place.is_gone && !context.header.is_udp() => {
            count(Counter::DropOpeningRace);
            return Outcome::Drop;
        }
        Action::Answered if is_service => evidence::answered(flow, now),
        // The owner may have given its first answer by another entry node.
        Action::AskedAgain if is_service && !scratch.place.is_handed => evidence::asked(flow, now),
        Action::Refused if hides_refusal(scratch, now) => return Outcome::Drop,
        Action::Retransmitted if is_service => return Outcome::Reselect,
        Action::Retransmitted if !flow.state.status.has(Status::CLASHED) => {}
        Action::Retransmitted | Action::Reopen => {
            table::remove(scratch);
            return Outcome::Select;
        }
        Action::Contest if P::IS_XDP => return Outcome::Pass,
        Action::Contest => {
            return if table::contest(scratch) {
                Outcome::Select
            } else {
                Outcome::Drop
            };
        }
        Action::Answered | Action::AskedAgain | Action::Refused => {}
    }
    // The frontend of a UDP flow may have changed, or may be new.
    let may_move = P::HOOK == Hook::INGRESS && context.header.is_udp() && !scratch.place.is_reply;
    if may_move && scratch.flow.checked != context.epoch {
        Outcome::Reselect
    } else {
        Outcome::Translate
    }
}

/// Notes that a backend refused the flow. True if the client is to hear nothing, so that it
/// retransmits and is sent elsewhere.
#[inline(always)]
pub(super) fn hides_refusal<A: Ip>(scratch: &Scratch<A>, now: Ticks) -> bool {
    let flow = &scratch.flow;
    if !flow.is(FlowFlags::SERVICE) {
        return false;
    }
    evidence::refused(flow, now);
    let hides = flow.state.status.has(Status::HAS_FALLBACK);
    if hides {
        report::flow(Counter::DropRefusal, flow);
    }
    hides
}

/// Stores the flow that was prepared for the packet.
#[inline(always)]
pub fn open<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> Outcome {
    if let Err(reason) = table::open(scratch) {
        report::packet(reason, &context.header.key);
        return Outcome::Drop;
    }
    let flow = &scratch.flow;
    if scratch.opening.source_port == SourcePort::Preferred
        && flow.to.ports.source != flow.from.ports.source
    {
        count(Counter::PortClash);
    }
    if flow.is(FlowFlags::SERVICE) {
        evidence::asked(flow, context.now);
        report::flow(scratch.selection.decision, flow);
    }
    Outcome::Translate
}

/// Starts the packet's flow in `scratch`, as one that changes nothing.
#[inline(never)]
pub(super) fn prepare_flow<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) {
    let (header, flow) = (context.header, &mut scratch.flow);
    copy(&mut flow.from, &header.key.tuple);
    copy(&mut flow.to, &header.key.tuple);
    flow.flags = FlowFlags::OPENED_AT_EGRESS.when(P::HOOK == Hook::EGRESS);
    (flow.protocol, flow.retries, flow.checked) = (header.key.protocol, 0, context.epoch);
    flow.state = lifecycle::FlowState::open(!header.is_udp(), header.sequence, context.now);
    scratch.opening.source_port = SourcePort::Preferred;
}
