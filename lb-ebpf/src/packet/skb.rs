//! Packets in TC.
//!
//! Writes go through helpers. They cope with paged data and offloaded checksums, and a
//! program that writes directly makes the kernel unshare every packet, ours or not.

use core::{ffi::c_void, mem::MaybeUninit, ptr};

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR},
    helpers::{
        bpf_clone_redirect, bpf_csum_update, bpf_l3_csum_replace, bpf_l4_csum_replace,
        bpf_redirect, bpf_redirect_neigh, bpf_skb_change_head, bpf_skb_change_tail,
        bpf_skb_load_bytes, bpf_skb_store_bytes,
    },
    programs::TcContext,
};
use bytemuck::Pod;
use lb_common::{Address, Delta, Hook, NextHop};

use super::access::{ETHERNET_HEADER, FibQuery, IPV4_CHECKSUM, Macs, Mark, Packet, Verdict};

/// Left in the control block by a redirect, so that our egress program lets the packet be. The IP
/// stack clears these two words, so the mark cannot outlive the redirect.
const REDIRECTED: [u32; 2] = [u32::from_be_bytes(*b"hold"), u32::from_be_bytes(*b"fast")];

const VLAN_ID: u32 = 0x0fff;
const PACKET_OTHERHOST: u32 = 3;

/// Where the transport header of a plain IPv6 packet starts. Reads up to here are of every packet,
/// so they spare the helper if they can.
const LAST_PLAIN_HEADER: u32 = 54;

/// `IP_HEADER` is where that header starts: after Ethernet's, or at 0 on a device without one.
pub struct Skb<const HOOK: u8, const IP_HEADER: u32> {
    skb: *mut __sk_buff,
}

/// Reads a field of the context. Volatile, as the verifier allows only whole, direct accesses.
macro_rules! field {
    ($self:ident.$($field:tt)+) => {
        // SAFETY: the context is valid for as long as the program runs.
        unsafe { (&raw const (*$self.skb).$($field)+).read_volatile() }
    };
}

impl<const HOOK: u8, const IP_HEADER: u32> Skb<HOOK, IP_HEADER> {
    #[inline(always)]
    pub fn new(ctx: TcContext) -> Self {
        Self { skb: ctx.skb.skb }
    }

    /// `None` for a tagged frame: it is translated on its VLAN device, and only there. A tag for
    /// VLAN 0 only carries a priority.
    #[inline(always)]
    pub fn ethertype(&self) -> Option<u16> {
        let is_untagged = field!(self.vlan_present) == 0 || field!(self.vlan_tci) & VLAN_ID == 0;
        is_untagged.then(|| u16::from_be(field!(self.protocol) as u16))
    }

    /// Whether the frame has arrived for another MAC address than the device's.
    #[inline(always)]
    pub fn is_for_other_host(&self) -> bool {
        field!(self.pkt_type) == PACKET_OTHERHOST
    }

    /// Whether our ingress program sent this packet here. Says so only once.
    #[inline(always)]
    pub fn take_redirect_mark(&self) -> bool {
        let marked = field!(self.cb[0]) == REDIRECTED[0] && field!(self.cb[1]) == REDIRECTED[1];
        if marked {
            self.set_control_block([0, 0]);
        }
        marked
    }

    /// The device for a packet that has [`Mark::RELAYED`].
    #[inline(always)]
    pub fn relay_target(&self) -> u32 {
        field!(self.cb[2])
    }

    #[inline(always)]
    pub fn set_relay_target(&self, ifindex: u32) {
        // SAFETY: the context is valid, and `cb` is the program's to write.
        unsafe { (&raw mut (*self.skb).cb[2]).write_volatile(ifindex) };
    }

    #[inline(always)]
    pub fn send_clone(&self, ifindex: u32, mark: Mark) -> bool {
        self.set_mark(mark);
        // SAFETY: the context is valid.
        let status = unsafe { bpf_clone_redirect(self.skb, ifindex, 0) };
        status == 0
    }

    #[inline(always)]
    fn set_control_block(&self, [first, second]: [u32; 2]) {
        // SAFETY: the context is valid, and `cb` is the program's to write.
        unsafe {
            (&raw mut (*self.skb).cb[0]).write_volatile(first);
            (&raw mut (*self.skb).cb[1]).write_volatile(second);
        }
    }

    #[inline(always)]
    fn redirect(&self, ifindex: u32, flags: u32) -> Verdict {
        if flags & BPF_F_INGRESS == 0 {
            self.set_control_block(REDIRECTED);
        }
        // SAFETY: the helper only records the target.
        unsafe { bpf_redirect(ifindex, flags.into()) };
        Verdict::Redirect
    }

    #[inline(always)]
    fn redirect_to(&self, hop: &NextHop, flags: u32) -> Verdict {
        let addressed = self
            .add_link_header()
            .and_then(|()| self.store(0, &Macs::of(hop)));
        addressed.map_or(Verdict::Drop, |()| self.redirect(hop.ifindex, flags))
    }

    /// A redirect needs an Ethernet header. The kernel removes it for a device that has none.
    #[inline(always)]
    fn add_link_header(&self) -> Option<()> {
        if IP_HEADER != 0 {
            return Some(());
        }
        // SAFETY: the context is valid.
        done(unsafe { bpf_skb_change_head(self.skb, ETHERNET_HEADER, 0) })?;
        self.store(size_of::<Macs>() as u32, &(field!(self.protocol) as u16))
    }

    #[inline(always)]
    fn load<T: Pod>(&self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper writes all of `value`, zeros on failure, and any bytes are a valid `T`.
        unsafe {
            let length = size_of::<T>() as u32;
            let status =
                bpf_skb_load_bytes(self.skb.cast(), offset, value.as_mut_ptr().cast(), length);
            (status == 0).then_some(value.assume_init())
        }
    }

    #[inline(always)]
    fn store<T: Pod>(&self, offset: u32, value: &T) -> Option<()> {
        let length = size_of::<T>() as u32;
        // SAFETY: `value` is `length` initialised bytes; the helper checks the offset.
        done(unsafe {
            bpf_skb_store_bytes(self.skb, offset, ptr::from_ref(value).cast(), length, 0)
        })
    }
}

impl<const HOOK: u8, const IP_HEADER: u32> Packet for Skb<HOOK, IP_HEADER> {
    const IS_XDP: bool = false;
    const HOOK: u8 = HOOK;

    #[inline(always)]
    fn context(&self) -> *mut c_void {
        self.skb.cast()
    }

    #[inline(always)]
    fn ifindex(&self) -> u32 {
        field!(self.ifindex)
    }

    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        let offset = IP_HEADER + offset;
        if offset <= LAST_PLAIN_HEADER
            && let start = field!(self.data) as usize + offset as usize
            && start + size_of::<T>() <= field!(self.data_end) as usize
        {
            // SAFETY: the bounds were just checked, any bytes are a valid `T`, and BPF allows
            // unaligned packet access.
            return Some(unsafe { (start as *const T).read() });
        }
        self.load(offset)
    }

    #[inline(always)]
    fn write<T: Pod>(&self, offset: u32, value: &T) -> Option<()> {
        self.store(IP_HEADER + offset, value)
    }

    #[inline(always)]
    fn macs(&self) -> Option<Macs> {
        if IP_HEADER == 0 { None } else { self.load(0) }
    }

    #[inline(always)]
    fn update_ipv4_checksum(&self, delta: Delta) -> Option<()> {
        let offset = IP_HEADER + IPV4_CHECKSUM;
        // SAFETY: the helper checks the offset.
        done(unsafe { bpf_l3_csum_replace(self.skb, offset, 0, delta.folded().into(), 0) })
    }

    /// Keeps right the sum over the whole packet that some devices deliver.
    #[inline(always)]
    fn note_ipv6_edit(&self, delta: Delta) {
        // SAFETY: the context is valid. The helper does nothing if there is no such sum.
        unsafe { bpf_csum_update(self.skb, delta.folded().into()) };
    }

    /// Two steps, because an offloaded checksum covers only the pseudo-header so far.
    #[inline(always)]
    fn update_checksum(&self, offset: u32, pseudo: Delta, body: Delta, is_udp: bool) -> Option<()> {
        let udp = if is_udp { BPF_F_MARK_MANGLED_0 } else { 0 };
        let update = |delta: Delta, flags: u32| {
            let offset = IP_HEADER + offset;
            // SAFETY: the helper checks the offset.
            done(unsafe {
                bpf_l4_csum_replace(self.skb, offset, 0, delta.folded().into(), flags.into())
            })
        };
        update(pseudo, udp | BPF_F_PSEUDO_HDR)?;
        update(body, udp)
    }

    #[inline(always)]
    fn send(&self, hop: &NextHop) -> Verdict {
        self.redirect_to(hop, 0)
    }

    #[inline(always)]
    fn inject(&self, hop: &NextHop) -> Verdict {
        self.redirect_to(hop, BPF_F_INGRESS)
    }

    #[inline(always)]
    fn send_unresolved(&self, ifindex: u32) -> Verdict {
        if self.add_link_header().is_none() {
            return Verdict::Drop;
        }
        // The device may be a bridge, which clears the control block on the way to its port.
        self.set_control_block(REDIRECTED);
        self.set_mark(Mark::TRANSLATED);
        // SAFETY: the helper only records the target, and takes a null next hop.
        unsafe { bpf_redirect_neigh(ifindex, ptr::null_mut(), 0, 0) };
        Verdict::Redirect
    }

    #[inline(never)]
    fn name_next_hop(&self, answer: &FibQuery) {
        /// `struct bpf_redir_neigh`.
        #[repr(C)]
        struct Neighbour(u32, Address);

        let mut neighbour = Neighbour(answer.family.into(), answer.destination);
        let length = size_of::<Neighbour>() as i32;
        // SAFETY: `neighbour` is `length` initialised bytes, which the helper only records.
        unsafe { bpf_redirect_neigh(answer.ifindex, (&raw mut neighbour).cast(), length, 0) };
    }

    #[inline(always)]
    fn mark(&self) -> Mark {
        Mark(field!(self.tc_index))
    }

    #[inline(always)]
    fn set_mark(&self, mark: Mark) {
        // SAFETY: the context is valid, and `tc_index` is the program's to write.
        unsafe { (&raw mut (*self.skb).tc_index).write_volatile(mark.0) };
    }

    #[inline(always)]
    fn resize(&self, length: u32) -> Option<()> {
        // SAFETY: the helper checks the length.
        done(unsafe { bpf_skb_change_tail(self.skb, IP_HEADER + length, 0) })
    }

    #[inline(always)]
    fn turn_around(&self) -> Verdict {
        let addressed = match self.macs() {
            Some(macs) => self.store(0, &macs.swapped()),
            None => self.add_link_header(),
        };
        let into_device = if HOOK == Hook::EGRESS {
            BPF_F_INGRESS
        } else {
            0
        };
        self.set_mark(Mark::NONE);
        addressed.map_or(Verdict::Drop, |()| {
            self.redirect(self.ifindex(), into_device)
        })
    }

    #[inline(always)]
    fn receive_clone(&self) -> bool {
        self.set_mark(Mark::CLONE);
        // SAFETY: the context is valid. The clone is queued, so this program does not nest.
        unsafe { bpf_clone_redirect(self.skb, self.ifindex(), BPF_F_INGRESS.into()) == 0 }
    }
}

#[inline(always)]
fn done(status: i64) -> Option<()> {
    (status == 0).then_some(())
}
