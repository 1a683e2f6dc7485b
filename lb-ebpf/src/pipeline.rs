//! A packet's way through the datapath, the same in TC and XDP and for both families.

use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action};
use bytemuck::Zeroable;
use lb_common::{Address, Counter, Flow, FlowFlags, Hook, Ipv4, Ticks};

use crate::{
    balance::{self, Entry},
    bystander, flows, fragments, icmp,
    lifecycle::{self, Next},
    maps::{self, Ip, Scratch, Table, Workspace, copy},
    nat,
    packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Packet, Skb, Verdict, Xdp},
    parse::{FIN, Header, Part, RST, SYN},
    report, route, sieve, traffic,
};

/// A packet on the slow path.
pub struct Visit<'a, P, A> {
    pub packet: &'a P,
    pub header: &'a Header<A>,
    pub now: Ticks,
    /// A flow that was checked in another epoch must be checked again.
    pub epoch: u32,
}

/// How far the fast path got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Done(Verdict),
    /// The packet's header is in the workspace.
    Slow,
}

/// What the slow path makes of a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Pass,
    Drop,
    /// Translate it by `Scratch::flow`.
    Translate,
}

/// Epochs also turn with time, every 4,096 jiffies (4 to 41 s). So next hops follow the routing
/// table even while the agent is down, and the fast path need not note when it saw a flow.
const EPOCH_SHIFT: u32 = 12;

#[inline(always)]
pub fn tc_ingress(skb: &Skb<{ Hook::INGRESS }>) -> i32 {
    tc_action(dispatch(skb, skb.ethertype()))
}

#[inline(always)]
pub fn tc_egress(skb: &Skb<{ Hook::EGRESS }>) -> i32 {
    if skb.take_redirect_mark() {
        return TC_ACT_UNSPEC;
    }
    tc_action(dispatch(skb, skb.ethertype()))
}

#[inline(always)]
pub fn xdp(frame: &Xdp) -> u32 {
    match dispatch(frame, frame.ethertype()) {
        Verdict::Pass => xdp_action::XDP_PASS,
        Verdict::Drop => xdp_action::XDP_DROP,
        Verdict::Bounce => xdp_action::XDP_TX,
        Verdict::Redirect => xdp_action::XDP_REDIRECT,
    }
}

#[inline(always)]
fn tc_action(verdict: Verdict) -> i32 {
    match verdict {
        // Unlike `TC_ACT_OK`, this lets the CNI's programs run after us.
        Verdict::Pass => TC_ACT_UNSPEC,
        Verdict::Drop => TC_ACT_SHOT,
        Verdict::Bounce | Verdict::Redirect => TC_ACT_REDIRECT,
    }
}

#[inline(always)]
fn dispatch<P: Packet>(packet: &P, ethertype: Option<u16>) -> Verdict {
    match ethertype {
        Some(ETHERTYPE_IPV4) => handle::<P, Ipv4>(packet),
        Some(ETHERTYPE_IPV6) => handle::<P, Address>(packet),
        _ => Verdict::Pass,
    }
}

/// The stages are called one after the other rather than from each other, because all frames of a
/// call chain share 512 bytes of stack.
#[inline(always)]
fn handle<P: Packet, A: Ip>(packet: &P) -> Verdict {
    let mut known = None;
    // A call is dear beside a look-up, but IPv6's frame is too large to lie under the slow path's.
    let progress = if A::IS_V6 {
        fast_path_call::<P, A>(packet, &mut known)
    } else {
        fast_path::<P, A>(packet, &mut known)
    };
    match progress {
        Progress::Done(verdict) => verdict,
        Progress::Slow => slow_path(packet, known),
    }
}

/// Finishes the packets of established flows and those that are plainly not ours. For the others it
/// leaves their flow, if they have one, in `known`.
#[inline(always)]
fn fast_path<P: Packet, A: Ip>(packet: &P, known: &mut Option<&'static mut Flow<A>>) -> Progress {
    const NOT_OURS: Progress = Progress::Done(Verdict::Pass);
    let mut header = Header::<A>::zeroed();
    header.key.hook = P::HOOK;
    if header.read_network(packet, 0).is_none() {
        return NOT_OURS;
    }
    if P::IS_XDP || !(icmp::is_icmp(&header) || header.part == Part::Later) {
        if header.read_transport(packet).is_none() {
            return NOT_OURS;
        }
        let is_routine = !header.has(SYN | FIN | RST) && (P::IS_XDP || header.part == Part::Whole);
        // Most of what TC sees is not ours. XDP is attached where most is.
        if P::IS_XDP || sieve::admits(&header.key) {
            let established = A::established().find(&header.key);
            // The path of nearly every packet: one lookup, and no write to the flow.
            if let Some(flow) = &established
                && is_routine
                && flow.checked == epoch(&header)
            {
                return Progress::Done(forward(packet, &header, flow));
            }
            *known = established.or_else(|| A::recent().find(&header.key));
        } else if header.is_tcp()
            && header.part == Part::Whole
            && !bystander::may_clash::<P, A>(&header.key)
        {
            return NOT_OURS;
        }
        if known.is_none() && !header.may_open_flow() && header.part == Part::Whole {
            return NOT_OURS;
        }
    }
    let Some(workspace) = A::workspace() else {
        return NOT_OURS;
    };
    copy(&mut workspace.header, &header);
    Progress::Slow
}

#[inline(never)]
fn fast_path_call<P: Packet, A: Ip>(
    packet: &P,
    known: &mut Option<&'static mut Flow<A>>,
) -> Progress {
    fast_path(packet, known)
}

#[inline(never)]
fn slow_path<P: Packet, A: Ip>(packet: &P, known: Option<&mut Flow<A>>) -> Verdict {
    let Some(Workspace { header, scratch }) = A::workspace() else {
        return Verdict::Pass;
    };
    if !P::IS_XDP {
        if icmp::is_icmp(header) {
            return icmp::translate(packet, header, scratch);
        }
        match header.part {
            Part::Whole => {}
            Part::First => fragments::remember(header),
            Part::Later => return fragments::follow_first(packet, header),
        }
    }
    if known.is_none() && !header.may_open_flow() {
        return Verdict::Pass;
    }
    match track(
        &Visit {
            packet,
            header,
            now: maps::now(),
            epoch: epoch(header),
        },
        known,
        scratch,
    ) {
        Step::Pass => Verdict::Pass,
        Step::Drop => Verdict::Drop,
        Step::Translate => forward_slowly(packet, header, &scratch.flow),
    }
}

/// Everything but the steady state: opens, promotes, moves and closes flows.
#[inline(always)]
fn track<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    known: Option<&mut Flow<A>>,
    scratch: &mut Scratch<A>,
) -> Step {
    let mut current = None;
    if let Some(flow) = known {
        if P::IS_XDP && !flow.is(FlowFlags::DIRECT) {
            return Step::Pass;
        }
        match lifecycle::advance(visit, flow, &mut scratch.flow) {
            Next::Pass => return Step::Pass,
            Next::Drop => return Step::Drop,
            Next::Continue => return route::revalidate(visit, scratch),
            Next::Reconsider => current = Some(flow),
            Next::Reopen => {}
        }
    }
    let entry = if P::HOOK == Hook::INGRESS {
        balance::enter(visit, current, scratch)
    } else {
        Entry::NoFrontend
    };
    let is_drafted = match entry {
        Entry::Selected => balance::draft(visit, scratch),
        Entry::NoFrontend if !P::IS_XDP => bystander::draft(visit, scratch),
        Entry::Kept => return route::revalidate(visit, scratch),
        Entry::NoFrontend | Entry::LeftToTc => Step::Pass,
        Entry::Denied => Step::Drop,
    };
    if is_drafted != Step::Translate {
        return is_drafted;
    }
    let key = &visit.header.key;
    flows::announce(key, &scratch.flow);
    if !flows::claim(key, scratch) {
        report::request(Counter::DropPortsExhausted, key, None);
        return Step::Drop;
    }
    if scratch.flow.is(FlowFlags::SERVICE) {
        traffic::asked(key, &scratch.flow, visit.now);
        report::request(scratch.selection.decision, key, Some(&scratch.flow));
    }
    Step::Translate
}

#[inline(always)]
fn forward<P: Packet, A: Ip>(packet: &P, header: &Header<A>, flow: &Flow<A>) -> Verdict {
    if !route::can_send(packet, flow) {
        return Verdict::Pass;
    }
    report::packet(header, flow);
    match nat::rewrite(packet, header, flow) {
        Some(()) => route::send(packet, header, flow),
        None => drop_as(Counter::DropRewrite),
    }
}

#[inline(never)]
fn forward_slowly<P: Packet, A: Ip>(packet: &P, header: &Header<A>, flow: &Flow<A>) -> Verdict {
    forward(packet, header, flow)
}

#[inline(always)]
pub fn drop_as(reason: Counter) -> Verdict {
    maps::count(reason);
    Verdict::Drop
}

#[inline(always)]
fn epoch<A: Ip>(header: &Header<A>) -> u32 {
    let changes = maps::state().map_or(0, |state| {
        state
            .route_epoch
            .wrapping_add(if header.is_tcp() { 0 } else { state.udp_epoch })
    });
    changes.wrapping_add((maps::jiffies() >> EPOCH_SHIFT) as u32)
}
