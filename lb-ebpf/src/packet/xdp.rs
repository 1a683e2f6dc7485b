//! Frames in XDP, read and written in place.

use core::ffi::c_void;

use aya_ebpf::{helpers::bpf_redirect, programs::XdpContext};
use bytemuck::Pod;
use lb_common::{Delta, Hook, NextHop};

use super::access::{ETHERNET_HEADER, IPV4_CHECKSUM, Macs, Packet, Verdict};

const ETHERTYPE: u32 = 12;

pub struct Xdp {
    ctx: XdpContext,
}

impl Xdp {
    #[inline(always)]
    pub fn new(ctx: XdpContext) -> Self {
        Self { ctx }
    }

    #[inline(always)]
    pub fn ethertype(&self) -> Option<u16> {
        self.load(ETHERTYPE).map(u16::from_be)
    }

    /// Headers are only 2-byte aligned, but BPF allows any packet access on the architectures we
    /// run on, and an honest `read_unaligned` would go byte by byte.
    #[inline(always)]
    fn at<T>(&self, offset: u32) -> Option<*mut T> {
        let start = self.ctx.data() + offset as usize;
        (start + size_of::<T>() <= self.ctx.data_end()).then_some(start as *mut T)
    }

    #[inline(always)]
    fn load<T: Pod>(&self, offset: u32) -> Option<T> {
        // SAFETY: `at` checked the bounds, and any bytes are a valid `T`.
        self.at::<T>(offset)
            .map(|pointer| unsafe { pointer.read() })
    }

    #[inline(always)]
    fn store<T: Pod>(&self, offset: u32, value: &T) -> Option<()> {
        // SAFETY: `at` checked the bounds, and the frame is the program's to write.
        self.at::<T>(offset)
            .map(|pointer| unsafe { pointer.write(*value) })
    }
}

impl Packet for Xdp {
    const IS_XDP: bool = true;
    const HOOK: u8 = Hook::INGRESS;

    #[inline(always)]
    fn context(&self) -> *mut c_void {
        self.ctx.ctx.cast()
    }

    #[inline(always)]
    fn ifindex(&self) -> u32 {
        self.ctx.ingress_ifindex() as u32
    }

    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        self.load(ETHERNET_HEADER + offset)
    }

    #[inline(always)]
    fn write<T: Pod>(&self, offset: u32, value: &T) -> Option<()> {
        self.store(ETHERNET_HEADER + offset, value)
    }

    #[inline(always)]
    fn macs(&self) -> Option<Macs> {
        self.load(0)
    }

    #[inline(always)]
    fn update_ipv4_checksum(&self, delta: Delta) -> Option<()> {
        self.write(IPV4_CHECKSUM, &delta.apply(self.read(IPV4_CHECKSUM)?))
    }

    #[inline(always)]
    fn note_ipv6_edit(&self, _: Delta) {}

    #[inline(always)]
    fn update_checksum(&self, offset: u32, pseudo: Delta, body: Delta, is_udp: bool) -> Option<()> {
        let (delta, old) = (pseudo + body, self.read(offset)?);
        self.write(
            offset,
            &if is_udp {
                delta.apply_udp(old)
            } else {
                delta.apply(old)
            },
        )
    }

    #[inline(always)]
    fn send(&self, hop: &NextHop) -> Verdict {
        if self.store(0, &Macs::of(hop)).is_none() {
            return Verdict::Drop;
        }
        if hop.ifindex == self.ifindex() {
            return Verdict::Bounce;
        }
        // SAFETY: the helper only records the target.
        unsafe { bpf_redirect(hop.ifindex, 0) };
        Verdict::Redirect
    }
}
