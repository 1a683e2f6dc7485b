//! Decides, once for a flow's whole life, how it travels to its backend.

use lb_common::{Counter, FlowFlags, Role, lifecycle::Status};

use super::{entry, route, track::prepare_flow};
use crate::{
    context::{
        packet_context::{Outcome, PacketContext},
        scratch::{Duty, Scratch, SourcePort},
    },
    maps::{
        declared::{self, ADDRESSES, Ip},
        memory::copy,
        table::Find,
    },
    packet::access::Packet,
};

/// Prepares the flow to the selected backend.
#[inline(never)]
pub fn path<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> Outcome {
    prepare_flow(context, scratch);
    let Scratch {
        flow,
        choice,
        selection,
        ..
    } = scratch;
    let backend = &choice.member.backend;
    copy(&mut flow.to.destination, &A::narrow(&backend.address));
    (flow.to.ports.destination, flow.retries) = (backend.port, selection.retries);
    flow.state.status = (flow.state.status).with(Status::HAS_FALLBACK, selection.has_fallback);
    if scratch.direct.duty == Duty::Entry && entry::hand_over(context, scratch) {
        return Outcome::Handed;
    }

    let role = scratch.interface.role;
    let is_own_backend = is_own_backend(scratch);
    let path = if P::IS_XDP {
        if !(scratch.selection.masquerades || is_own_backend) || !is_direct(context, scratch) {
            return Outcome::Pass;
        }
        FlowFlags::DIRECT
    } else if is_own_backend && matches!(role, Role::POD | Role::HOST) {
        copy(&mut scratch.flow.to.source, &scratch.flow.from.destination);
        FlowFlags::DIRECT | FlowFlags::HAIRPIN | FlowFlags::HOST.when(role == Role::HOST)
    } else if role == Role::HOST {
        leave_host(context, scratch);
        FlowFlags::DIRECT | FlowFlags::HOST
    } else if !(scratch.selection.masquerades || is_own_backend) {
        FlowFlags::NONE
    } else if is_direct(context, scratch) {
        FlowFlags::DIRECT
    } else {
        FlowFlags::MASQUERADE
    };
    scratch.flow.flags = FlowFlags::SERVICE | path;
    // After a retry the old backend may yet answer, and must not find the new flow.
    let is_shared_source = path.only(FlowFlags::DIRECT | FlowFlags::HOST) == FlowFlags::DIRECT;
    if is_shared_source || scratch.selection.decision == Counter::Retried {
        scratch.opening.source_port = SourcePort::Any;
    }
    Outcome::Open
}

/// Whether the backend is the client itself. For the node's sockets, that is any of its addresses.
#[inline(never)]
fn is_own_backend<A: Ip>(scratch: &Scratch<A>) -> bool {
    if scratch.interface.role == Role::HOST {
        let backend = &scratch.choice.member.backend;
        ADDRESSES.find(&backend.address).is_some()
    } else {
        scratch.flow.to.destination == scratch.flow.from.source
    }
}

/// The node's socket takes the address of the device that leads to the backend, as it would if it
/// had connected there itself. With no route it stays as it is, and a retry may find one.
#[inline(always)]
fn leave_host<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) {
    if route::look_up(context, scratch, context.packet.ifindex(), false) {
        let source = &scratch.route.device.addresses[A::INDEX];
        if !source.is_zero() {
            copy(&mut scratch.flow.to.source, &A::narrow(source));
        }
    }
}

/// Whether the flow can go from an uplink straight to another node and back. If so, gives it its
/// source address.
#[inline(always)]
fn is_direct<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> bool {
    let (ifindex, ingress) = (context.packet.ifindex(), &scratch.interface);
    let is_enabled = declared::state().is_some_and(|state| state.direct != 0);
    if !is_enabled
        || ingress.role != Role::UPLINK
        || ingress.direct == 0
        || !context.packet.is_addressed_to(&ingress.mac)
        || context.header.ttl <= 1
        || !route::look_up(context, scratch, ifindex, false)
    {
        return false;
    }
    let (egress, device) = (scratch.route.next_hop.ifindex, &scratch.route.device);
    let source = &device.addresses[A::INDEX];
    // The MTUs must be equal, since nobody would be there to fragment or to complain.
    if device.direct == 0 || device.mtu != scratch.interface.mtu || source.is_zero() {
        return false;
    }
    if P::IS_XDP && !(scratch.is_resolved && (egress == ifindex || device.xdp != 0)) {
        return false;
    }
    copy(&mut scratch.flow.to.source, &A::narrow(source));
    // Replies must leave the way the request came, which is also what `rp_filter` would check.
    let is_symmetric =
        route::look_up(context, scratch, egress, true) && scratch.route.next_hop.ifindex == ifindex;
    if !is_symmetric {
        copy(&mut scratch.flow.to.source, &scratch.flow.from.source);
    }
    is_symmetric
}
