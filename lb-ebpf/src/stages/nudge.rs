//! Sending a segment that the agent has made, without the privilege for a raw socket.
//!
//! A program that the agent runs can send only clones, and cannot have the kernel find a neighbour
//! for them. So the clone goes to the egress program of some other device, the *relay*, which can.

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_NOT_FWDED, BPF_FIB_LKUP_RET_SUCCESS,
};
use bytemuck::Zeroable;
use lb_common::Hook;

use super::route;
use crate::{
    context::header::Header,
    maps::declared::{Ip, SETTINGS},
    packet::{
        access::{ETHERNET_HEADER, FibQuery, Mark, Packet},
        skb::Skb,
    },
};

/// The frame's source MAC address starts with the relay's index. True if it is on its way.
#[inline(never)]
pub fn send<A: Ip>(frame: &Skb<{ Hook::INGRESS }, ETHERNET_HEADER>) -> bool {
    let mut header = Header::<A>::zeroed();
    let (Some(macs), Some(())) = (frame.macs(), header.read_network(frame, 0)) else {
        return false;
    };
    let [a, b, c, d, ..] = macs.split()[1];
    let (relay, tuple) = (u32::from_ne_bytes([a, b, c, d]), &header.key.tuple);
    let mut query = FibQuery::zeroed();
    route::set_query(&mut query, &tuple.source, &tuple.destination, relay);
    query.protocol = header.key.protocol;
    match frame.look_up_route(&mut query, 0) {
        BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH => {
            frame.set_relay_target(query.ifindex);
            frame.send_clone(relay, Mark::RELAYED)
        }
        // It is for one of the node's own sockets.
        BPF_FIB_LKUP_RET_NOT_FWDED => SETTINGS
            .get(0)
            .is_some_and(|settings| frame.send_clone(settings.host_ifindex, Mark::TRANSLATED)),
        _ => false,
    }
}
