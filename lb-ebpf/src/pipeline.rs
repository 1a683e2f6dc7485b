//! A packet's way through the datapath, the same in TC and XDP and for both families.

use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action};
use bytemuck::Zeroable;
use lb_common::{
    Address, Counter, FlowFlags, Hook, Ipv4,
    tcp::{ACK, FIN, RST, SYN},
};

use crate::{
    context::{
        header::{Header, Part},
        packet_context::{Outcome, PacketContext, drop_as, epoch},
        scratch::{Arrival, Duty, Hint, Scratch, Workspace},
    },
    flows::{filter, table},
    maps::{
        declared::{INTERFACES, Ip, SETTINGS, may_be_vip},
        helpers::now,
        memory::copy,
        table::Find,
    },
    packet::{
        access::{
            ETHERTYPE_ARP, ETHERTYPE_IPV4, ETHERTYPE_IPV6, Macs, Mark, Packet, Verdict, is_same_mac,
        },
        skb::Skb,
        xdp::Xdp,
    },
    stages::{
        announce, entry, forward, fragments, icmp, liveness, owner, plan, refuse, sctp, select,
        snat, track,
    },
};

/// How far the fast path got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Done(Verdict),
    /// The packet's header is in the workspace.
    Slow,
}

#[inline(always)]
pub fn tc_ingress<const IP_HEADER: u32>(skb: &Skb<{ Hook::INGRESS }, IP_HEADER>) -> i32 {
    tc_action(dispatch(skb, skb.ethertype()))
}

#[inline(always)]
pub fn tc_egress<const IP_HEADER: u32>(skb: &Skb<{ Hook::EGRESS }, IP_HEADER>) -> i32 {
    let mut verdict = Verdict::Pass;
    if !skb.take_redirect_mark() && !matches!(skb.mark(), Mark::TRANSLATED | Mark::RELAYED) {
        verdict = dispatch(skb, skb.ethertype());
    }
    // A tagged frame was translated on its VLAN device, which also cleared its mark.
    let mark = skb.mark();
    if mark.is_ours() {
        skb.set_mark(Mark::NONE);
        if mark == Mark::HALF_TRANSLATED {
            verdict = drop_as(Counter::DropOrphanReply);
        } else if mark == Mark::RELAYED {
            verdict = skb.send_unresolved(skb.relay_target());
        }
    }
    tc_action(verdict)
}

/// Whether a frame on its way out is a macvlan's, and not the device's own.
#[inline(never)]
pub fn is_from_macvlan<P: Packet>(packet: &P) -> bool {
    let Some(device) = INTERFACES.find(&packet.ifindex()) else {
        return false;
    };
    let is_foreign = |macs: Macs| !is_same_mac(&macs.split()[1], &device.mac);
    !packet.mark().is_ours() && packet.macs().is_some_and(is_foreign)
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
        Some(ETHERTYPE_ARP) if !P::IS_XDP && P::HOOK == Hook::INGRESS => announce::arp(packet),
        _ => Verdict::Pass,
    }
}

/// The stages are called one after the other rather than from each other, because all frames of a
/// call chain share 512 bytes of stack.
#[inline(always)]
fn handle<P: Packet, A: Ip>(packet: &P) -> Verdict {
    // A call costs about as much as the map look-up, so XDP inlines this for IPv4. The other frames
    // are too large to lie under the slow path's.
    let progress = if P::IS_XDP && !A::IS_V6 {
        fast_path::<P, A>(packet)
    } else {
        fast_path_call::<P, A>(packet)
    };
    match progress {
        Progress::Done(verdict) => verdict,
        Progress::Slow => slow_path::<P, A>(packet),
    }
}

/// Finishes the packets of established flows, and those that are plainly not ours.
#[inline(always)]
fn fast_path<P: Packet, A: Ip>(packet: &P) -> Progress {
    const NOT_OURS: Progress = Progress::Done(Verdict::Pass);
    let mut header = Header::<A>::zeroed();
    header.key.hook = P::HOOK;
    if header.read_network(packet, 0).is_none() {
        return NOT_OURS;
    }
    let mut hint = Hint::Absent;
    if P::IS_XDP || !(icmp::is_icmp(&header) || header.is_sctp() || header.part == Part::Later) {
        if header.read_transport(packet).is_none() {
            return NOT_OURS;
        }
        let is_whole = P::IS_XDP || header.part == Part::Whole;
        // Most of what TC sees is not ours. XDP is attached where most is.
        if !(P::IS_XDP || filter::admits(&header.key)) {
            if is_whole && !header.may_open_flow() && !may_be_stray(packet, &header) {
                return NOT_OURS;
            }
        } else if header.is_bare_syn() {
            hint = Hint::Deferred;
        } else if let Some(entry) = table::established_entry(&header.key) {
            // The path of nearly every packet: one look-up, and one word noted for TCP.
            if is_whole && !header.has(SYN | FIN | RST) && entry.checked == epoch(&header) {
                if header.has(ACK) && entry.spare != header.acknowledgement {
                    entry.spare = header.acknowledgement;
                }
                // TC rewrites through helpers, during which a deleted entry could be reused.
                return Progress::Done(if P::IS_XDP {
                    forward::translate(packet, &header, entry)
                } else {
                    forward::translate(packet, &header, &{ *entry })
                });
            }
            hint = Hint::of(entry);
        }
    }
    let Some(workspace) = Workspace::<A>::get() else {
        return NOT_OURS;
    };
    copy(&mut workspace.header, &header);
    workspace.scratch.hint = hint;
    Progress::Slow
}

#[inline(never)]
fn fast_path_call<P: Packet, A: Ip>(packet: &P) -> Progress {
    fast_path::<P, A>(packet)
}

#[inline(always)]
fn may_be_stray<P: Packet, A: Ip>(packet: &P, header: &Header<A>) -> bool {
    if P::HOOK == Hook::EGRESS {
        packet.mark().is_ours()
    } else {
        // An owner's answer to a handshake has the frontend as its source.
        may_be_vip(&header.key.tuple.destination.widen())
            || (header.has(SYN | RST) && may_be_vip(&header.key.tuple.source.widen()))
    }
}

/// Everything but the steady state: opens, promotes, moves, closes and refuses flows.
#[inline(never)]
fn slow_path<P: Packet, A: Ip>(packet: &P) -> Verdict {
    let (Some(Workspace { header, scratch }), Some(settings)) = (Workspace::get(), SETTINGS.get(0))
    else {
        return Verdict::Pass;
    };
    copy(&mut scratch.settings, settings);
    (scratch.stays_slow, scratch.place.is_handed) = (false, false);
    (scratch.direct.arrival, scratch.direct.duty) = (Arrival::Elsewhere, Duty::None);
    if is_held_back(packet, header, scratch) {
        return Verdict::Drop;
    }
    if !set_key::<P, A>(packet, header, scratch) {
        if A::IS_V6 && P::HOOK == Hook::INGRESS && icmp::is_icmp(header) {
            return announce::ndp(packet, header);
        }
        return refuse::flowless_fragment::<P, A>(header);
    }
    let context = &PacketContext {
        packet,
        header,
        now: now(),
        epoch: epoch(header),
    };
    let has_flow = if P::HOOK == Hook::INGRESS {
        if is_on_segment(packet, scratch) {
            entry::classify(packet, scratch);
        }
        entry::find(scratch, header)
    } else {
        table::find(scratch, header)
    };
    // Errors and later fragments follow a flow, but have no part in its life.
    let is_error = !P::IS_XDP && icmp::is_icmp(header);
    let is_later_fragment = !P::IS_XDP && header.part == Part::Later;
    let outcome = match has_flow {
        true if is_error => icmp::note(context, scratch),
        true if is_later_fragment => Outcome::Translate,
        false if is_error && P::HOOK == Hook::INGRESS => entry::stray_error(scratch),
        false if is_error => Outcome::Pass,
        false if is_later_fragment => return refuse::flowless_fragment::<P, A>(header),
        _ => decide(context, has_flow, scratch),
    };
    match outcome {
        Outcome::Translate if P::HOOK == Hook::INGRESS && scratch.place.is_handed => {
            entry::pass_on(context, scratch)
        }
        Outcome::Translate => match deliver(context, scratch) {
            Verdict::Pass if !P::IS_XDP && is_on_segment(packet, scratch) => {
                owner::finish(context, scratch)
            }
            verdict => verdict,
        },
        Outcome::Refuse if !P::IS_XDP => refuse::answer(context, scratch),
        Outcome::Misrouted if P::HOOK == Hook::EGRESS => forward::to_host_link(packet, scratch),
        Outcome::Drop => Verdict::Drop,
        _ => Verdict::Pass,
    }
}

#[inline(always)]
fn is_on_segment<P: Packet, A: Ip>(packet: &P, scratch: &Scratch<A>) -> bool {
    packet.ifindex() == scratch.settings.segment_ifindex
}

/// A SYN of the node's own that waits for a dead neighbour would keep its socket from
/// retransmitting, and so from being retried. It is dropped, and a clone comes by in its place.
#[inline(always)]
fn is_held_back<P: Packet, A: Ip>(packet: &P, header: &Header<A>, scratch: &Scratch<A>) -> bool {
    !P::IS_XDP
        && P::HOOK == Hook::INGRESS
        && packet.ifindex() == scratch.settings.host_ifindex
        && header.is_bare_syn()
        && packet.mark() != Mark::CLONE
        && packet.receive_clone()
}

/// Sets the key by which the packet finds its flow. False if it can have none.
#[inline(always)]
fn set_key<P: Packet, A: Ip>(packet: &P, header: &mut Header<A>, scratch: &mut Scratch<A>) -> bool {
    if !P::IS_XDP {
        if icmp::is_icmp(header) {
            return icmp::set_key(packet, header, scratch);
        }
        if header.is_sctp() && header.part != Part::Later {
            scratch.hint = Hint::Deferred;
            if !header.read_sctp(packet) {
                return false;
            }
        }
        if header.part == Part::First {
            fragments::remember(header);
        } else if header.part == Part::Later && !fragments::recall(header) {
            return false;
        }
    }
    copy(&mut scratch.key, &header.key);
    true
}

/// Takes a packet through the stages that its flow needs.
#[inline(always)]
fn decide<P: Packet, A: Ip>(
    context: &PacketContext<P, A>,
    has_flow: bool,
    scratch: &mut Scratch<A>,
) -> Outcome {
    let mut outcome = if has_flow {
        track::advance(context, scratch)
    } else if context.header.may_open_flow() {
        Outcome::Select
    } else {
        Outcome::Stray
    };
    if matches!(outcome, Outcome::Translate | Outcome::Reselect)
        && liveness::observe(context, scratch)
    {
        if !P::IS_XDP {
            liveness::close(scratch, context.now);
        }
        return Outcome::Refuse;
    }
    if outcome == Outcome::Stray
        && !P::IS_XDP
        && P::HOOK == Hook::INGRESS
        && scratch.direct.arrival != Arrival::Elsewhere
    {
        outcome = entry::stray(context, scratch);
    }
    if outcome == Outcome::Stray && !P::IS_XDP && may_be_stray(context.packet, context.header) {
        outcome = refuse::stray(context, scratch);
    }
    if matches!(outcome, Outcome::Select | Outcome::Reselect) {
        outcome = if P::HOOK == Hook::INGRESS {
            select::backend(context, outcome == Outcome::Reselect, scratch)
        } else {
            Outcome::NoFrontend
        };
    }
    outcome = match outcome {
        Outcome::Plan => plan::path(context, scratch),
        Outcome::NoFrontend if P::IS_XDP => Outcome::Pass,
        Outcome::NoFrontend if P::HOOK == Hook::INGRESS && refuse::is_for_closed_port(scratch) => {
            Outcome::Refuse
        }
        Outcome::NoFrontend => snat::prepare(context, scratch),
        other => other,
    };
    if P::HOOK == Hook::INGRESS && matches!(outcome, Outcome::Open | Outcome::Handed) {
        entry::note_opening(context.header, scratch);
    }
    match outcome {
        Outcome::Open => track::open(context, scratch),
        Outcome::Handed => Outcome::Translate,
        other => other,
    }
}

#[inline(always)]
fn deliver<P: Packet, A: Ip>(context: &PacketContext<P, A>, scratch: &mut Scratch<A>) -> Verdict {
    let (packet, header) = (context.packet, context.header);
    if !forward::prepare(context, scratch) {
        return drop_as(Counter::DropNoRoute);
    }
    if !P::IS_XDP && icmp::is_icmp(header) {
        return icmp::translate(packet, header, scratch);
    }
    if !P::IS_XDP && header.part == Part::Later {
        return fragments::translate(packet, header, &scratch.entry);
    }
    // While the neighbour is unknown, every packet is to come this way and ask again.
    if scratch.is_resolved && !scratch.stays_slow {
        table::mark_checked(scratch, &header.key, context.epoch);
    }
    let verdict = if !P::IS_XDP && header.is_sctp() {
        sctp::translate(packet, header, &scratch.entry)
    } else {
        translate_call(packet, header, scratch)
    };
    // The node's own packets need the kernel's route, to hear that a neighbour is dead.
    if !P::IS_XDP && !scratch.is_resolved && !scratch.entry.is(FlowFlags::HOST) {
        packet.name_next_hop(&scratch.fib);
    }
    verdict
}

#[inline(never)]
fn translate_call<P: Packet, A: Ip>(
    packet: &P,
    header: &Header<A>,
    scratch: &Scratch<A>,
) -> Verdict {
    forward::translate(packet, header, &scratch.entry)
}
