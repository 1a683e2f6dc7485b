//! The address that a socket call names.

use core::marker::PhantomData;

use aya_ebpf::{
    bindings::bpf_sock_addr,
    helpers::{bpf_get_netns_cookie, bpf_get_socket_cookie},
    programs::{SockAddrContext, SockContext},
};
use lb_common::{Address, Family, Ipv4, L4Address};

/// A call on a socket of family `A`. An IPv6 socket may name a mapped IPv4 address, which is
/// exactly how the maps spell IPv4.
///
/// Accesses are volatile, as the verifier allows only whole, direct ones on a context.
pub struct Socket<A> {
    call: *mut bpf_sock_addr,
    family: PhantomData<A>,
}

impl<A: Family> Socket<A> {
    #[inline(always)]
    pub fn new(ctx: SockAddrContext) -> Self {
        Self {
            call: ctx.sock_addr,
            family: PhantomData,
        }
    }

    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        // SAFETY: the context is valid for as long as the program runs.
        unsafe { bpf_get_socket_cookie(self.call.cast()) }
    }

    #[inline(always)]
    pub fn netns_cookie(&self) -> u64 {
        // SAFETY: the context is valid for as long as the program runs.
        unsafe { bpf_get_netns_cookie(self.call.cast()) }
    }

    /// Whether the socket is bound to a device or to a loopback address, so that its packets cannot
    /// follow a route to another device.
    #[inline(always)]
    pub fn is_confined(&self) -> bool {
        // SAFETY: the context and its socket are valid for as long as the program runs.
        unsafe {
            let socket = (&raw const (*self.call).__bindgen_anon_1.sk).read_volatile();
            let is_global_v6 = A::IS_V6 && (&raw const (*socket).src_ip6[0]).read_volatile() != 0;
            let is_v4_loopback =
                u32::from_be((&raw const (*socket).src_ip4).read_volatile()) >> 24 == 127;
            // An IPv6 socket with an IPv6 source has 127.0.0.6 in the field for IPv4.
            (is_v4_loopback && !is_global_v6)
                || (&raw const (*socket).bound_dev_if).read_volatile() != 0
        }
    }

    #[inline(always)]
    pub fn peer(&self) -> L4Address {
        // SAFETY: the context is valid, and only the fields of this hook's family are read.
        unsafe {
            let word = |i: usize| (&raw const (*self.call).user_ip6[i]).read_volatile();
            let address = if A::IS_V6 {
                Address::from_words([word(0), word(1), word(2), word(3)])
            } else {
                bytemuck::cast::<u32, Ipv4>((&raw const (*self.call).user_ip4).read_volatile())
                    .widen()
            };
            let port = u16::from_be((&raw const (*self.call).user_port).read_volatile() as u16);
            L4Address::new(
                address,
                port,
                (&raw const (*self.call).protocol).read_volatile() as u8,
            )
        }
    }

    #[inline(always)]
    pub fn set_peer(&self, peer: &L4Address) {
        let words = peer.address.words();
        // SAFETY: the context is valid, and only the fields of this hook's family are written.
        unsafe {
            let set = |i: usize| (&raw mut (*self.call).user_ip6[i]).write_volatile(words[i]);
            if A::IS_V6 {
                set(0);
                set(1);
                set(2);
                set(3);
            } else {
                (&raw mut (*self.call).user_ip4).write_volatile(words[3]);
            }
            (&raw mut (*self.call).user_port).write_volatile(peer.port.to_be().into());
        }
    }
}

/// The cookie of a socket that is being closed, if it is in the namespace `netns_cookie`.
#[inline(always)]
pub fn released_cookie(ctx: &SockContext, netns_cookie: u64) -> Option<u64> {
    let socket = ctx.sock.cast();
    // SAFETY: the context is valid for as long as the program runs.
    unsafe { (bpf_get_netns_cookie(socket) == netns_cookie).then(|| bpf_get_socket_cookie(socket)) }
}
