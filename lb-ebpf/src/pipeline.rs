//! A packet's way through the datapath, the same in TC and XDP and for both families.

use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action};
use bytemuck::Zeroable;
use lb_common::{Address, Counter, Flow, FlowFlags, Hook, Ipv4, State, Ticks};

use crate::{
    balance, bystander, fragments, icmp, lifecycle,
    maps::{self, Ip, Scratch, Table},
    nat,
    packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, Packet, Skb, Verdict, Xdp},
    parse::{FIN, Header, Part, RST, SYN},
    route,
};

/// A packet at a hook.
#[repr(C)]
pub struct Visit<'a, P, A> {
    pub header: Header<A>,
    pub now: Ticks,
    /// A flow that was checked in another epoch must be checked again.
    pub epoch: u32,
    pub packet: &'a P,
}

/// What the slow path makes of a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Pass,
    Drop,
    /// Translate it by `Scratch::flow`.
    Translate,
}

/// Epochs also turn with time, every 17 s, so that next hops follow the routing table even while
/// the agent is down.
const EPOCH_SHIFT: u32 = 14;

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

#[inline(never)]
fn handle<P: Packet, A: Ip>(packet: &P) -> Verdict {
    let mut visit = Visit {
        header: Header::<A>::zeroed(),
        now: Ticks::NEVER,
        epoch: 0,
        packet,
    };
    visit.header.key.hook = P::HOOK;
    process(&mut visit).unwrap_or(Verdict::Pass)
}

/// `None` for a packet that is not ours.
#[inline(always)]
fn process<P: Packet, A: Ip>(visit: &mut Visit<P, A>) -> Option<Verdict> {
    let packet = visit.packet;
    visit.header.read_network(packet, 0)?;
    if !P::IS_XDP {
        if icmp::is_icmp(&visit.header) {
            return Some(icmp::translate(visit));
        }
        if visit.header.part == Part::Later {
            return Some(fragments::follow_first(visit));
        }
    }
    visit.header.read_transport(packet)?;
    if !P::IS_XDP && visit.header.part == Part::First {
        fragments::remember(&visit.header);
    }

    let established = A::established().find(&visit.header.key);
    let flow = match established {
        // The path of nearly every packet: one lookup, and no write that another CPU shares.
        Some(flow) if visit.read_clock()? == flow.checked && !visit.header.has(SYN | FIN | RST) => {
            if flow.seen_at != visit.now {
                flow.seen_at = visit.now;
            }
            flow
        }
        _ => {
            let known = established.or_else(|| A::recent().find(&visit.header.key));
            if known.is_none() && !visit.header.may_open_flow() {
                return None;
            }
            visit.read_clock()?;
            let scratch = A::scratch()?;
            match track(visit, known, scratch) {
                Step::Pass => return None,
                Step::Drop => return Some(Verdict::Drop),
                Step::Translate => &mut scratch.flow,
            }
        }
    };
    Some(forward(visit, flow))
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
            lifecycle::Next::Pass => return Step::Pass,
            lifecycle::Next::Drop => return Step::Drop,
            lifecycle::Next::Continue => return route::revalidate(visit, scratch),
            lifecycle::Next::Reconsider => current = Some(flow),
            lifecycle::Next::Reopen => {}
        }
    }
    if P::HOOK == Hook::EGRESS {
        return bystander::leave(visit, scratch);
    }
    match balance::enter(visit, current, scratch) {
        balance::Entry::Opened => Step::Translate,
        balance::Entry::Kept => route::revalidate(visit, scratch),
        balance::Entry::NoFrontend if !P::IS_XDP => bystander::enter(visit, scratch),
        balance::Entry::NoFrontend | balance::Entry::LeftToTc => Step::Pass,
        balance::Entry::Denied => Step::Drop,
    }
}

#[inline(always)]
fn forward<P: Packet, A: Ip>(visit: &Visit<P, A>, flow: &Flow<A>) -> Verdict {
    if !route::can_send(visit.packet, flow) {
        return Verdict::Pass;
    }
    match nat::rewrite(visit.packet, &visit.header, &flow.to) {
        Some(()) => route::send(visit.packet, &visit.header, flow),
        None => drop_as(Counter::DropRewrite),
    }
}

#[inline(always)]
pub fn drop_as(reason: Counter) -> Verdict {
    maps::count(reason);
    Verdict::Drop
}

impl<P, A: Ip> Visit<'_, P, A> {
    /// Sets `now` and `epoch`, and returns the latter. Packets that are not ours never pay for it.
    #[inline(always)]
    pub fn read_clock(&mut self) -> Option<u32> {
        let State {
            route_epoch,
            udp_epoch,
            ..
        } = maps::state()?;
        self.now = maps::now();
        let backends = if self.header.is_tcp() { 0 } else { *udp_epoch };
        self.epoch = route_epoch
            .wrapping_add(backends)
            .wrapping_add(self.now.ticks >> EPOCH_SHIFT);
        Some(self.epoch)
    }
}
