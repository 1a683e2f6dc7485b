//! The kernel programs of the benchmarks: the floor that Holdfast is measured against, and the
//! programs that feed packets to either and count what comes out.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]

mod shared;

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action::*},
    helpers::{bpf_ktime_get_ns, bpf_redirect},
    macros::{classifier, map, xdp},
    maps::{Array, HashMap, ProgramArray},
    programs::{TcContext, XdpContext},
};
use bytemuck::Pod;

use crate::shared::*;

const SHORTEST_TCP_FRAME: usize = TRANSPORT_V4 + 20;
const ETHERTYPE: usize = 12;
const IPV4_VERSION: usize = 14;
const IPV4_ID: usize = 18;
const IPV4_TTL: usize = 22;
const IPV4_PROTOCOL: usize = 23;
const IPV4_CHECKSUM: usize = 24;
const IPV4_SOURCE: usize = 26;
const IPV4_DESTINATION: usize = 30;
const IPV6_DESTINATION: usize = 38;
// From the start of the transport header.
const DESTINATION_PORT: usize = 2;
const TCP_FLAGS: usize = 13;
const TCP_WINDOW: usize = 14;
const TCP_CHECKSUM: usize = 16;
const TCP_URGENT: usize = 18;

const ETHERTYPE_IPV4: u16 = 0x0800_u16.to_be();
const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
const TCP: u8 = 6;

#[map]
static FLOWS: HashMap<FloorKey, FloorFlow> = HashMap::with_max_entries(1 << 17, 0);
#[map]
static SCRIPT: Array<Script> = Array::with_max_entries(1, 0);
#[map]
static STAMPS: Array<u64> = Array::with_max_entries(BLOCKS + 1, 0);
#[map]
static TARGET: ProgramArray = ProgramArray::with_max_entries(1, 0);
#[map]
static OUTLET: Array<u32> = Array::with_max_entries(1, 0);
#[map]
static SINK: Array<Sink> = Array::with_max_entries(1, 0);

/// The least that a stateful balancer can do: one lookup, a new destination, and back out.
#[xdp]
pub fn floor(ctx: XdpContext) -> u32 {
    balance(&ctx).unwrap_or(XDP_PASS)
}

#[inline(always)]
fn balance(ctx: &XdpContext) -> Option<u32> {
    let frame = Frame::<{ TRANSPORT_V4 + 20 }>::new(ctx.data(), ctx.data_end())?;
    if frame.get::<u16>(ETHERTYPE) != ETHERTYPE_IPV4
        || frame.get::<u8>(IPV4_VERSION) != IPV4_WITHOUT_OPTIONS
        || frame.get::<u8>(IPV4_PROTOCOL) != TCP
    {
        return None;
    }
    let [source, destination, ports] = frame.get::<[u32; 3]>(IPV4_SOURCE);
    // SAFETY: nothing changes the map while packets are timed.
    let flow = unsafe { FLOWS.get([source, destination, ports, TCP.into()]) }?;
    frame.set(IPV4_DESTINATION, flow.address);
    frame.set(TRANSPORT_V4 + DESTINATION_PORT, flow.port);
    frame.add(IPV4_CHECKSUM, flow.ip_delta);
    frame.add(TRANSPORT_V4 + TCP_CHECKSUM, flow.tcp_delta);

    let to = (frame.get::<u32>(0), frame.get::<u16>(4));
    let from = (frame.get::<u32>(6), frame.get::<u16>(10));
    frame.set(0, from.0);
    frame.set(4, from.1);
    frame.set(6, to.0);
    frame.set(10, to.1);
    Some(XDP_TX)
}

/// Hands the packet to the target as it is.
#[xdp]
pub fn relay(ctx: XdpContext) -> u32 {
    call_target(&ctx)
}

/// Hands the script's next packet to the target. A test run does not restore the packet between
/// repeats, so without this a rewriting program would be timed on its own output.
#[xdp]
pub fn replay4(ctx: XdpContext) -> u32 {
    next_packet::<FRAME_V4, TRANSPORT_V4>(&ctx).map_or(XDP_ABORTED, |()| call_target(&ctx))
}

#[xdp]
pub fn replay6(ctx: XdpContext) -> u32 {
    next_packet::<FRAME_V6, TRANSPORT_V6>(&ctx).map_or(XDP_ABORTED, |()| call_target(&ctx))
}

#[inline(always)]
fn next_packet<const LENGTH: usize, const TRANSPORT: usize>(ctx: &XdpContext) -> Option<()> {
    let script = value(&SCRIPT, 0)?;
    let sent = script.sent;
    script.sent += 1;
    if sent.is_multiple_of(BLOCK) {
        // SAFETY: the helper takes no arguments and cannot fail.
        *value(&STAMPS, sent / BLOCK)? = unsafe { bpf_ktime_get_ns() };
    }
    let mut random = script.random;
    random ^= random << 13;
    random ^= random >> 17;
    random ^= random << 5;
    script.random = random;
    let drawn = ((u64::from(random) * u64::from(script.flows)) >> 32) as u32;
    let (host, port) = source_of(script.first_flow + if script.flows == 0 { sent } else { drawn });

    // Each number has its complement in a field that nobody reads, so the checksums stay right.
    let (host, port) = (host.to_be(), port.to_be());
    let frame = Frame::<LENGTH>::new(ctx.data(), ctx.data_end())?;
    for word in 0..LENGTH / 8 {
        frame.set(8 * word, script.frame[word]);
    }
    if TRANSPORT == TRANSPORT_V4 {
        frame.set(IPV4_DESTINATION - 2, host);
        frame.set(IPV4_ID, !host);
    } else {
        frame.set(IPV6_DESTINATION - 2, host);
    }
    frame.set(TRANSPORT + TCP_URGENT, !host);
    frame.set(TRANSPORT, port);
    frame.set(TRANSPORT + TCP_WINDOW, !port);
    Some(())
}

/// Redirects to the outlet, whose peer then finds frames in its ring, not ready-made skbs.
#[xdp]
pub fn feed(_: XdpContext) -> u32 {
    // SAFETY: the helper only records the target.
    OUTLET
        .get(0)
        .map_or(XDP_ABORTED, |&outlet| unsafe { bpf_redirect(outlet, 0) }
            as u32)
}

/// Counts and drops the packets that the sink expects.
#[xdp]
pub fn sink_xdp(ctx: XdpContext) -> u32 {
    count(ctx.data(), ctx.data_end(), true).map_or(XDP_PASS, |()| XDP_DROP)
}

#[classifier]
pub fn sink_tc(ctx: TcContext) -> i32 {
    count(ctx.data(), ctx.data_end(), false).map_or(TC_ACT_UNSPEC, |()| TC_ACT_SHOT)
}

#[inline(always)]
fn count(start: usize, end: usize, is_xdp: bool) -> Option<()> {
    let (sink, frame) = (
        value(&SINK, 0)?,
        Frame::<SHORTEST_TCP_FRAME>::new(start, end)?,
    );
    if sink.port == 0 {
        let is_forwarded = frame.get::<[u8; 2]>(IPV4_TTL) == [FORWARDED_TTL, 6];
        // A packet socket, which comes between XDP and TC, is to see the ports that SYNs were given.
        let is_syn = frame.get::<u8>(TRANSPORT_V4 + TCP_FLAGS) == 0x02;
        return (is_forwarded && !(is_xdp && is_syn)).then(|| sink.packets += 1);
    }
    let frame = Frame::<FRAME_V4>::new(start, end)?;
    let destination = |transport| {
        (
            frame.get(transport - 4),
            frame.get(transport + DESTINATION_PORT),
        )
    };
    let found = if sink.is_v6 == 0 {
        destination(TRANSPORT_V4)
    } else {
        destination(TRANSPORT_V6)
    };
    (found == (sink.address, sink.port)).then(|| sink.packets += 1)
}

#[inline(always)]
fn call_target(ctx: &XdpContext) -> u32 {
    // SAFETY: nothing here has a destructor that the jump would skip.
    unsafe { TARGET.tail_call(ctx, 0) };
    XDP_ABORTED
}

#[inline(always)]
fn value<T>(array: &Array<T>, index: u32) -> Option<&'static mut T> {
    // SAFETY: an array's values outlive the program, and each copy of these maps serves one CPU.
    array.get_ptr_mut(index).map(|value| unsafe { &mut *value })
}

/// The first `LENGTH` bytes of a packet.
struct Frame<const LENGTH: usize>(usize);

impl<const LENGTH: usize> Frame<LENGTH> {
    #[inline(always)]
    fn new(start: usize, end: usize) -> Option<Self> {
        (start + LENGTH <= end).then_some(Self(start))
    }

    #[inline(always)]
    fn get<T: Pod>(&self, offset: usize) -> T {
        // SAFETY: the verifier refuses an access past `LENGTH`, and BPF allows unaligned ones.
        unsafe { ((self.0 + offset) as *const T).read() }
    }

    #[inline(always)]
    fn set<T: Pod>(&self, offset: usize, value: T) {
        // SAFETY: as in `get`.
        unsafe { ((self.0 + offset) as *mut T).write(value) }
    }

    /// Adds to a checksum, with the carry wrapped around.
    #[inline(always)]
    fn add(&self, offset: usize, delta: u16) {
        let sum = u32::from(self.get::<u16>(offset)) + u32::from(delta);
        self.set(offset, (sum + (sum >> 16)) as u16);
    }
}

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
