//! Holdfast's kernel programs. This file holds their entry points.
//!
//! ```text
//! TC, XDP:  parse ── find the flow ──┬─ known ── track ──────────── rewrite ── forward
//!                                    └─ new ── select ── plan ── open ──┘
//! sockets:  select ── rewrite the address in the call
//! ```
//!
//! The modules are layers, and each imports only those below it: this file, `pipeline`, `stages`,
//! `flows`, `context`, and at the bottom `packet` and `maps`.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]
// BPF has atomic operations, but Rust offers them only as intrinsics.
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch, core_intrinsics))]
#![cfg_attr(target_arch = "bpf", expect(internal_features, reason = "see above"))]

mod context;
mod flows;
mod maps;
mod packet;
mod pipeline;
mod stages;

use aya_ebpf::{
    bindings::TC_ACT_UNSPEC,
    macros::{cgroup_sock, cgroup_sock_addr, classifier, xdp},
    programs::{SockAddrContext, SockContext, TcContext, XdpContext},
};
use lb_common::{Address, Hook, Ipv4, young::SweepRequest};

use crate::{
    flows::sweep,
    packet::{
        access::{ETHERNET_HEADER, ETHERTYPE_IPV6, Packet},
        skb::Skb,
        socket::Socket,
        xdp::Xdp,
    },
    stages::{announce, nudge, socket},
};

#[classifier]
pub fn lb_ingress(ctx: TcContext) -> i32 {
    pipeline::tc_ingress(&Skb::<_, ETHERNET_HEADER>::new(ctx))
}

#[classifier]
pub fn lb_egress(ctx: TcContext) -> i32 {
    pipeline::tc_egress(&Skb::<_, ETHERNET_HEADER>::new(ctx))
}

/// For devices whose packets start with the IP header.
#[classifier]
pub fn lb_ingress_l3(ctx: TcContext) -> i32 {
    pipeline::tc_ingress(&Skb::<_, 0>::new(ctx))
}

#[classifier]
pub fn lb_egress_l3(ctx: TcContext) -> i32 {
    pipeline::tc_egress(&Skb::<_, 0>::new(ctx))
}

/// For a device on which the node has a macvlan. That has the programs too, and its frames are
/// left to them.
#[classifier]
pub fn lb_ingress_mv(ctx: TcContext) -> i32 {
    let skb = Skb::<_, ETHERNET_HEADER>::new(ctx);
    if skb.is_for_other_host() {
        return TC_ACT_UNSPEC;
    }
    pipeline::tc_ingress(&skb)
}

#[classifier]
pub fn lb_egress_mv(ctx: TcContext) -> i32 {
    let skb = Skb::<_, ETHERNET_HEADER>::new(ctx);
    if pipeline::is_from_macvlan(&skb) {
        return TC_ACT_UNSPEC;
    }
    pipeline::tc_egress(&skb)
}

/// Never attached. The agent runs it on a frame that holds its request.
#[classifier]
pub fn lb_sweep(ctx: TcContext) -> i32 {
    let frame = Skb::<{ Hook::INGRESS }, ETHERNET_HEADER>::new(ctx);
    let unfinished = match frame.read::<SweepRequest>(0) {
        Some(request) if request.is_v6 != 0 => sweep::run::<Address>(request),
        Some(request) => sweep::run::<Ipv4>(request),
        None => 0,
    };
    unfinished.cast_signed()
}

/// Never attached. The agent runs it on a frame that is to be sent.
#[classifier]
pub fn lb_nudge(ctx: TcContext) -> i32 {
    let frame = Skb::new(ctx);
    let is_sent = match frame.ethertype() {
        Some(ETHERTYPE_IPV6) => nudge::send::<Address>(&frame),
        _ => nudge::send::<Ipv4>(&frame),
    };
    is_sent.into()
}

/// Never attached. The agent runs it on an ARP or NDP frame that is to be sent.
#[classifier]
pub fn lb_announce(ctx: TcContext) -> i32 {
    announce::send(&Skb::new(ctx)).into()
}

#[xdp]
pub fn lb_xdp(ctx: XdpContext) -> u32 {
    pipeline::xdp(&Xdp::new(ctx))
}

#[cgroup_sock_addr(connect4)]
pub fn lb_connect4(ctx: SockAddrContext) -> i32 {
    socket::connect(&Socket::<Ipv4>::new(ctx))
}

#[cgroup_sock_addr(connect6)]
pub fn lb_connect6(ctx: SockAddrContext) -> i32 {
    socket::connect(&Socket::<Address>::new(ctx))
}

#[cgroup_sock_addr(sendmsg4)]
pub fn lb_sendmsg4(ctx: SockAddrContext) -> i32 {
    socket::send(&Socket::<Ipv4>::new(ctx))
}

#[cgroup_sock_addr(sendmsg6)]
pub fn lb_sendmsg6(ctx: SockAddrContext) -> i32 {
    socket::send(&Socket::<Address>::new(ctx))
}

#[cgroup_sock_addr(recvmsg4)]
pub fn lb_recvmsg4(ctx: SockAddrContext) -> i32 {
    socket::restore_peer(&Socket::<Ipv4>::new(ctx))
}

#[cgroup_sock_addr(recvmsg6)]
pub fn lb_recvmsg6(ctx: SockAddrContext) -> i32 {
    socket::restore_peer(&Socket::<Address>::new(ctx))
}

#[cgroup_sock_addr(getpeername4)]
pub fn lb_peername4(ctx: SockAddrContext) -> i32 {
    socket::restore_peer(&Socket::<Ipv4>::new(ctx))
}

#[cgroup_sock_addr(getpeername6)]
pub fn lb_peername6(ctx: SockAddrContext) -> i32 {
    socket::restore_peer(&Socket::<Address>::new(ctx))
}

#[cgroup_sock(sock_release)]
pub fn lb_release(ctx: SockContext) -> i32 {
    socket::release(&ctx)
}

/// The kernel offers `bpf_fib_lookup` only to programs under a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Never reached: the verifier rejects a program with a path to this loop.
#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

/// Lets `cargo check --workspace` and editors read this crate with the host's target.
#[cfg(not(target_arch = "bpf"))]
fn main() {}
