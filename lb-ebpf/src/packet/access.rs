//! What the stages can do with a packet, in TC and XDP alike.

use core::ffi::c_void;

use aya_ebpf::helpers::bpf_fib_lookup;
use bytemuck::{Pod, Zeroable};
use lb_common::{Address, Delta, NextHop};

pub const ETHERNET_HEADER: u32 = 14;
pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_ARP: u16 = 0x0806;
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

    #[inline(always)]
    pub fn swapped(&self) -> Self {
        let [destination, source] = *self.split();
        bytemuck::cast([source, destination])
    }

    /// Destination and source.
    #[inline(always)]
    pub fn split(&self) -> &[[u8; 6]; 2] {
        bytemuck::cast_ref(self)
    }
}

#[inline(always)]
pub fn is_same_mac(a: &[u8; 6], b: &[u8; 6]) -> bool {
    (0..6).fold(0, |difference, i| difference | (a[i] ^ b[i])) == 0
}

/// `struct bpf_fib_lookup`, without its unions. An IPv4 address takes the first word of its field.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FibQuery {
    pub family: u8,
    pub protocol: u8,
    pub source_port: u16,
    pub destination_port: u16,
    pub total_length: u16,
    pub ifindex: u32,
    pub tos: u32,
    pub source: Address,
    pub destination: Address,
    pub vlan: u32,
    pub source_mac: [u8; 6],
    pub destination_mac: [u8; 6],
}

const _: () = assert!(size_of::<FibQuery>() == size_of::<aya_ebpf::bindings::bpf_fib_lookup>());

/// A note from our ingress program to our egress program, which clears it. It travels in the
/// packet's `tc_index`, which outlasts routing and bridging and which firewalls do not use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mark(pub(super) u32);

impl Mark {
    pub const NONE: Self = Self(0);
    /// Nothing is left to translate.
    pub const TRANSLATED: Self = Self(0x4801);
    /// A reply whose masquerade is undone. It still has the backend's address as its source.
    pub const HALF_TRANSLATED: Self = Self(0x4802);
    /// The clone of a packet that was dropped in its favour.
    pub const CLONE: Self = Self(0x4803);
    /// A segment of the agent's, which the egress program is to send out of another device.
    pub const RELAYED: Self = Self(0x4804);
    /// A segment that has no flow here, and whose owner this node cannot ask for.
    pub const OWNER_UNKNOWN: Self = Self(0x4805);

    /// A segment for a frontend that has no flow here. `digest` stands for its destination.
    #[inline(always)]
    pub fn stray(digest: u8) -> Self {
        Self(0x4900 | u32::from(digest))
    }

    #[inline(always)]
    pub fn is_ours(self) -> bool {
        self.0 >> 9 == 0x4800 >> 9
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

    /// Whether the frame's destination is this MAC address.
    #[inline(always)]
    fn is_addressed_to(&self, mac: &[u8; 6]) -> bool {
        self.macs()
            .is_some_and(|macs| is_same_mac(&macs.split()[0], mac))
    }

    // XDP has none of the following, and leaves to TC whatever would need them.

    #[inline(always)]
    fn mark(&self) -> Mark {
        Mark::NONE
    }

    #[inline(always)]
    fn set_mark(&self, _mark: Mark) {}

    /// Sends the packet out of a device and lets the kernel find the neighbour.
    #[inline(always)]
    fn send_unresolved(&self, _ifindex: u32) -> Verdict {
        Verdict::Drop
    }

    /// Follows `send_unresolved`, and names the next hop in this answer of the routing table.
    /// Otherwise the kernel would route the packet again, by its new source.
    #[inline(always)]
    fn name_next_hop(&self, _answer: &FibQuery) {}

    /// Addresses the frame to `hop`, and makes that device receive it.
    #[inline(always)]
    fn inject(&self, _hop: &NextHop) -> Verdict {
        Verdict::Drop
    }

    /// Cuts or pads the packet to `length`.
    #[inline(always)]
    fn resize(&self, _length: u32) -> Option<()> {
        None
    }

    /// Sends the packet back the way it came: out of its device, or at egress into it.
    #[inline(always)]
    fn turn_around(&self) -> Verdict {
        Verdict::Drop
    }

    /// Makes the device receive a copy of the packet, marked as a clone.
    #[inline(always)]
    fn receive_clone(&self) -> bool {
        false
    }

    /// Asks the routing table; the answer overwrites `query`. Returns a `BPF_FIB_LKUP_RET_*`.
    #[inline(always)]
    fn look_up_route(&self, query: &mut FibQuery, flags: u32) -> u32 {
        let length = size_of::<FibQuery>() as i32;
        // SAFETY: `FibQuery` has the layout of `struct bpf_fib_lookup`.
        unsafe {
            bpf_fib_lookup(
                self.context(),
                core::ptr::from_mut(query).cast(),
                length,
                flags,
            ) as u32
        }
    }
}

pub(super) const IPV4_CHECKSUM: u32 = 10;
