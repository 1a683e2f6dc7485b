//! Access to what a program is handed: a packet or a socket address. Raw pointers stay in here.

mod skb;
mod socket;
mod xdp;

use core::ffi::c_void;

use aya_ebpf::helpers::{bpf_fib_lookup, bpf_get_prandom_u32};
use bytemuck::{Pod, Zeroable};
use lb_common::{Delta, NextHop};

pub use self::{
    skb::Skb,
    socket::{Socket, released_cookie},
    xdp::Xdp,
};
use crate::route::FibQuery;

pub const ETHERNET_HEADER: u32 = 14;
pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;

/// The start of an Ethernet header: destination, then source.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Macs([u32; 3]);

impl Macs {
    #[inline(always)]
    pub fn of(hop: &NextHop) -> Self {
        let [_ifindex, macs @ ..] = *bytemuck::cast_ref::<NextHop, [u32; 4]>(hop);
        Self(macs)
    }

    /// Destination and source.
    #[inline(always)]
    pub fn split(&self) -> &[[u8; 6]; 2] {
        bytemuck::cast_ref(self)
    }
}

/// What becomes of a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// On to the next program and the stack, translated or not.
    Pass,
    Drop,
    /// Back out of the device it came in by. XDP only.
    Bounce,
    /// Out of the device that was named to the kernel.
    Redirect,
}

/// The two things that differ between TC and XDP: how bytes and how checksums are written.
///
/// Offsets count from the IP header. Checksums and their deltas are in network order.
pub trait Packet {
    /// XDP takes on only plain packets of direct flows, and passes the rest to TC unmodified.
    const IS_XDP: bool;
    /// A `Hook`. As a constant, it leaves each program with only the code that it can reach.
    const HOOK: u8;

    fn context(&self) -> *mut c_void;
    fn ifindex(&self) -> u32;
    fn read<T: Pod>(&self, offset: u32) -> Option<T>;
    fn write<T: Pod>(&self, offset: u32, value: &T) -> Option<()>;
    /// `None` on a device without an Ethernet header.
    fn macs(&self) -> Option<Macs>;

    /// Accounts for an edit of the IPv4 header.
    fn update_ipv4_checksum(&self, delta: Delta) -> Option<()>;
    /// Accounts for an edit of the IPv6 header, which has no checksum of its own.
    fn note_ipv6_edit(&self, delta: Delta);
    /// Updates the TCP, UDP or ICMP checksum at `offset` for edits of the pseudo-header and of the
    /// bytes after the IP header.
    fn update_checksum(&self, offset: u32, pseudo: Delta, body: Delta, is_udp: bool) -> Option<()>;

    /// Addresses the frame to `hop` and sends it there.
    fn send(&self, hop: &NextHop) -> Verdict;
    /// Sends the packet out of a device and lets the kernel find the neighbour.
    fn send_unresolved(&self, ifindex: u32) -> Verdict;

    /// Asks the routing table; the answer overwrites `query`. Returns a `BPF_FIB_LKUP_RET_*`.
    #[inline(always)]
    fn look_up_route(&self, query: &mut FibQuery) -> u32 {
        let length = size_of::<FibQuery>() as i32;
        // SAFETY: `FibQuery` has the layout of `struct bpf_fib_lookup`.
        unsafe {
            bpf_fib_lookup(self.context(), core::ptr::from_mut(query).cast(), length, 0) as u32
        }
    }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments and cannot fail.
    unsafe { bpf_get_prandom_u32() }
}

const IPV4_CHECKSUM: u32 = 10;
