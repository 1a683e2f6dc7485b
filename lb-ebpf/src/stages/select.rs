//! Where a packet enters the node bound for a frontend: gives its flow a backend.

use lb_common::{Audience, Counter, FlowFlags, FlowKey, Masquerade, NodePorts, Role, Tuple};

use super::{choose, rendezvous, report, retry};
use crate::{
    context::{
        header::destination,
        packet_context::{Outcome, PacketContext},
        scratch::{Arrival, Choice, Duty, Scratch},
    },
    flows::table,
    maps::{
        declared::{self, FRONTENDS, INTERFACES, Ip},
        memory::copy,
        table::Find,
    },
    packet::access::Packet,
};

/// Selects a backend for the packet. If it has a flow, that is an unanswered TCP flow whose SYN came
/// again or a UDP flow whose frontend may have changed, and it is kept or else removed.
#[inline(never)]
pub fn backend<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    has_flow: bool,
    scratch: &mut Scratch<A>,
) -> Outcome {
    let (header, key) = (context.header, &context.header.key);
    scratch.selection.has_flow = has_flow;
    if !find_frontend(&key.tuple, key.protocol, &mut scratch.choice) {
        return without_frontend(context, scratch);
    }
    let Some(interface) = INTERFACES.find(&context.packet.ifindex()) else {
        return Outcome::Pass;
    };
    copy(&mut scratch.interface, interface);
    if !admit(&key.tuple.source, scratch) {
        report::packet(Counter::DropSourceRange, key);
        return Outcome::Drop;
    }
    if scratch.direct.arrival != Arrival::Elsewhere && !assign_duty(scratch) {
        return Outcome::Pass;
    }

    if scratch.selection.has_flow {
        let moves = if !header.is_udp() {
            !P::IS_XDP && retry::starts_over(context, scratch)
        } else {
            must_move(scratch)
        };
        if !moves {
            return Outcome::Translate;
        }
        if P::IS_XDP {
            return Outcome::Pass;
        }
        if !table::remove(scratch) {
            // The backend may have answered just now, so the next packet is judged anew.
            scratch.stays_slow = true;
            return Outcome::Translate;
        }
    }
    let is_sticky = header.is_udp() || scratch.choice.frontend.affinity_seconds != 0;
    let hash = if scratch.direct.duty != Duty::None && is_sticky {
        rendezvous::hash(header, scratch)
    } else {
        retry::hash(header)
    };
    let Scratch {
        choice, selection, ..
    } = scratch;
    if selection.decision != Counter::Retried && !choose::backend(choice, hash, context.now) {
        return if choice.frontend.drop_when_empty != 0 {
            report::packet(Counter::DropNoLocalBackend, key);
            Outcome::Drop
        } else {
            selection.decision = Counter::Refused;
            Outcome::Refuse
        };
    }
    if choice.is_lent && selection.decision != Counter::Retried {
        selection.decision = Counter::Lent;
    }
    selection.has_fallback = retry::has_fallback(header, &choice.frontend, selection.retries);
    Outcome::Plan
}

/// Finds the frontend that `tuple` is bound for.
#[inline(never)]
pub(super) fn find_frontend<A: Ip>(tuple: &Tuple<A>, protocol: u8, choice: &mut Choice) -> bool {
    choice.member.backend = destination(tuple, protocol);
    choose::frontend(choice, NodePorts::ANYONE)
}

/// Whether the source ranges of a packet's frontend exclude its client.
#[inline(always)]
pub(super) fn is_excluded<A: Ip>(key: &FlowKey<A>, choice: &mut Choice) -> bool {
    copy(&mut choice.client, &key.tuple.source.widen());
    find_frontend(&key.tuple, key.protocol, choice)
        && choice.frontend.source_ranges != 0
        && !declared::is_source_admitted(&choice.member.frontend, &choice.client)
}

/// Applies the frontend's policies to a client. False if its source ranges exclude it.
#[inline(never)]
fn admit<A: Ip>(source: &A, scratch: &mut Scratch<A>) -> bool {
    let Scratch {
        choice,
        selection,
        interface,
        settings,
        ..
    } = scratch;
    copy(&mut choice.client, &source.widen());
    if choice.frontend.source_ranges != 0
        && !declared::is_source_admitted(&choice.member.frontend, &choice.client)
    {
        return false;
    }
    (selection.decision, selection.retries) = (Counter::Selected, 0);
    let is_on_pod_link = interface.role == Role::POD;
    // Pods are told by their address, or without a cluster CIDR by their interface.
    let is_pod = match declared::state() {
        Some(state) if state.pod_masks[A::INDEX].words()[0] != 0 => choice
            .client
            .is_within(&state.pod_networks[A::INDEX], &state.pod_masks[A::INDEX]),
        _ => is_on_pod_link,
    };
    if interface.role == Role::HOST {
        // For affinity all the node's sockets are one client, as they are to the socket hooks.
        choice.client = choice.client.wildcard();
        selection.decision = Counter::SocketSelected;
    }
    if is_pod && is_on_pod_link || interface.role == Role::HOST {
        choose::for_inside(choice);
    }
    let masquerade = choice.frontend.masquerade;
    let keeps_address = is_pod && settings.masquerades_all == 0;
    selection.masquerades = masquerade == Masquerade::ALWAYS
        || (masquerade == Masquerade::OFF_CLUSTER && !keeps_address);
    true
}

/// Finds this node's part, if the frontend has direct return. An owner chooses among its own backends
/// and so never hands a flow on. False if the frame is not this node's to act on.
#[inline(never)]
fn assign_duty<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    let (choice, direct) = (&mut scratch.choice, &mut scratch.direct);
    let key = &mut choice.member.frontend;
    let audience = core::mem::replace(&mut key.audience, Audience::PEER);
    let own = FRONTENDS.find(key);
    key.audience = audience;
    let Some(own) = own else {
        return true;
    };
    let masquerade = FlowFlags::DIRECT | FlowFlags::MASQUERADE;
    let is_masqueraded =
        scratch.selection.has_flow && scratch.flow.flags.only(masquerade) != FlowFlags::NONE;
    match direct.arrival {
        Arrival::FromClient => direct.duty = Duty::Entry,
        // This node masqueraded the flow while it was the entry node, and goes on doing so.
        Arrival::FromPeer if is_masqueraded => {}
        Arrival::FromPeer => {
            copy(&mut choice.frontend, own);
            (key.audience, direct.duty) = (Audience::PEER, Duty::Owner);
            scratch.selection.masquerades = false;
        }
        _ => return false,
    }
    true
}

/// Whether a UDP flow is to get another backend.
#[inline(never)]
fn must_move<A: Ip>(scratch: &mut Scratch<A>) -> bool {
    choose::as_before(&mut scratch.choice, &scratch.flow);
    scratch.selection.decision = Counter::Moved;
    !(scratch.flow.is(FlowFlags::SERVICE) && choose::still_serves(&scratch.choice))
}

/// A connection outlives its Service, and a UDP flow does not.
#[inline(always)]
fn without_frontend<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) -> Outcome {
    if scratch.selection.has_flow {
        if !context.header.is_udp() || !scratch.flow.is(FlowFlags::SERVICE) {
            return Outcome::Translate;
        }
        if !P::IS_XDP {
            table::remove(scratch);
        }
    }
    Outcome::NoFrontend
}
