//! Holdfast's kernel programs. This file holds their entry points.
//!
//! ```text
//! TC, XDP:  parse ── find the flow ──┬─ known ───────────────── rewrite ── forward
//!                                    └─ new ── select ── claim ──┘
//! sockets:  select ── rewrite the address that was dialled
//! ```

#![cfg_attr(target_arch = "bpf", no_std, no_main)]

mod balance;
mod bystander;
mod flows;
mod fragments;
mod icmp;
mod lifecycle;
mod maps;
mod nat;
mod packet;
mod parse;
mod pipeline;
mod report;
mod route;
mod select;
mod sieve;
mod socket;
mod traffic;

use aya_ebpf::{
    macros::{cgroup_sock, cgroup_sock_addr, classifier, xdp},
    programs::{SockAddrContext, SockContext, TcContext, XdpContext},
};
use lb_common::{Address, Ipv4};

use crate::packet::{ETHERNET_HEADER, Skb, Socket, Xdp};

#[classifier]
pub fn lb_ingress(ctx: TcContext) -> i32 {
    pipeline::tc_ingress(&Skb::new(ctx, ETHERNET_HEADER))
}

#[classifier]
pub fn lb_egress(ctx: TcContext) -> i32 {
    pipeline::tc_egress(&Skb::new(ctx, ETHERNET_HEADER))
}

/// For devices whose packets start with the IP header.
#[classifier]
pub fn lb_ingress_l3(ctx: TcContext) -> i32 {
    pipeline::tc_ingress(&Skb::new(ctx, 0))
}

#[classifier]
pub fn lb_egress_l3(ctx: TcContext) -> i32 {
    pipeline::tc_egress(&Skb::new(ctx, 0))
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
