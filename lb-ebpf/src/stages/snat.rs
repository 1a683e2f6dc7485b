//! New flows that are not bound for a frontend here: those to be masqueraded on their way out, and
//! other people's, whose replies must not be taken for ours.
//!
//! Another TCP connection is left alone unless its reply tuple is taken. A Service flow that comes
//! later finds out from the sequence numbers. UDP has no sequence numbers to tell two flows' replies
//! apart, so a datagram that could ever share a reply tuple with a Service flow reserves that tuple,
//! with a flow that changes nothing.

use lb_common::{ClusterIp, Counter, FlowFlags, FlowKey, Hook};

use super::{choose, route, select::find_frontend, track::prepare_flow};
use crate::{
    context::{
        header::destination,
        packet_context::{Outcome, PacketContext},
        scratch::{Scratch, SourcePort},
    },
    flows::table,
    maps::{
        declared::{ADDRESSES, INTERFACES, Ip, TRAFFIC, count},
        memory::copy,
        table::Find,
    },
    packet::access::{Packet, is_same_mac},
};

/// Prepares a flow for the packet, if it needs one.
#[inline(never)]
pub fn prepare<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) -> Outcome {
    let key = &context.header.key;
    let is_forwarded = P::HOOK == Hook::EGRESS && !is_from_node(key);
    if P::HOOK == Hook::EGRESS && !is_forwarded && context.header.is_udp() && is_misrouted(key) {
        return Outcome::Misrouted;
    }
    // The replies to a forwarded packet leave the node again, and the others end or start in it.
    let reply_hook = if is_forwarded {
        Hook::EGRESS
    } else {
        P::HOOK ^ 1
    };
    table::set_reply_key(&mut scratch.key, &key.tuple, key.protocol, reply_hook);

    let is_held = (is_forwarded || !context.header.is_udp()) && table::find_by_reply_key(scratch);
    let holder = &scratch.flow;
    if is_forwarded
        && is_held
        && holder.is(FlowFlags::MASQUERADE)
        && !holder.state.status.is_closed()
    {
        return masquerade(context, scratch);
    }
    let needs_flow = if is_forwarded {
        false
    } else if !context.header.is_udp() {
        is_held
    } else {
        // The answer to a datagram from a frontend's port would look like a new client.
        is_for_backend(key)
            || (P::HOOK == Hook::EGRESS
                && find_frontend(&scratch.key.tuple, key.protocol, &mut scratch.choice))
    };
    // Only a new flow can take the place of the established one that has this packet's key.
    if !(needs_flow || scratch.place.is_contested) {
        return Outcome::Pass;
    }
    prepare_flow(context, scratch);
    Outcome::Open
}

#[inline(never)]
fn is_from_node<A: Ip>(key: &FlowKey<A>) -> bool {
    ADDRESSES.find(&key.tuple.source.widen()).is_some()
}

/// A datagram can name its device, with `IP_UNICAST_IF` or `IP_PKTINFO`, where no socket hook sees it.
#[inline(never)]
fn is_misrouted<A: Ip>(key: &FlowKey<A>) -> bool {
    choose::cluster_ip(&key.tuple.destination.widen()) == Some(&ClusterIp::ROUTED)
}

#[inline(never)]
fn is_for_backend<A: Ip>(key: &FlowKey<A>) -> bool {
    TRAFFIC
        .find(&destination(&key.tuple, key.protocol))
        .is_some()
}

/// The source becomes an address of the device that the packet leaves by, as a peer's reverse
/// path filter expects.
#[inline(always)]
fn masquerade<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    scratch: &mut Scratch<A>,
) -> Outcome {
    prepare_flow(context, scratch);
    let ifindex = context.packet.ifindex();
    let is_routed =
        scratch.settings.has_subnets != 0 && route::look_up(context, scratch, ifindex, false);
    let route = &scratch.route;
    let address = INTERFACES.find(&ifindex).map(|device| {
        // A bridge's port has the bridge's MAC address here.
        let is_same = route.next_hop.ifindex == ifindex
            || (route.device.direct == 0 && is_same_mac(&route.device.mac, &device.mac));
        let device = if is_routed && is_same {
            &route.device
        } else {
            &*device
        };
        &device.addresses[A::INDEX]
    });
    let Some(address) = address.filter(|address| !address.is_zero()) else {
        count(Counter::DropNoAddress);
        return Outcome::Drop;
    };
    copy(&mut scratch.flow.to.source, &A::narrow(address));
    scratch.flow.flags = scratch.flow.flags | FlowFlags::MASQUERADE;
    scratch.opening.source_port = SourcePort::Any;
    Outcome::Open
}
