//! Where a packet enters the node bound for a frontend: gives its flow a backend.

use lb_common::{
    Address, Backend, Counter, Flow, FlowFlags, FlowKey, Frontend, Interface, Masquerade,
    NodePorts, Role, State,
};

use crate::{
    flows,
    maps::{self, INTERFACES, Ip, Scratch, Table},
    packet::Packet,
    parse::Header,
    pipeline::Visit,
    report, route,
    select::{self, Choice},
    traffic,
};

const MAX_RETRIES: u8 = 2;
/// Each retry moves on by a third of the backends: neighbouring slots often share a node.
const RETRY_STRIDE: u32 = u32::MAX / 3;

/// What became of a packet at ingress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    /// `Scratch::flow` is its new flow.
    Opened,
    /// It stays with the flow it had.
    Kept,
    NoFrontend,
    /// XDP has changed nothing, and TC will come to the same choice.
    LeftToTc,
    Denied,
}

/// Opens a flow for the packet, or reconsiders its `current` one: an unanswered TCP flow whose SYN
/// came again, or a UDP flow whose frontend may have changed.
#[inline(never)]
pub fn enter<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    current: Option<&mut Flow<A>>,
    scratch: &mut Scratch<A>,
) -> Entry {
    let key = &visit.header.key;
    let choice = &mut scratch.choice;
    choice.member.backend = destination(&key.tuple, key.protocol);
    let Some(frontend) = select::frontend(
        &choice.member.backend,
        NodePorts::ANYONE,
        &mut choice.member.frontend,
    ) else {
        return without_frontend(visit, current);
    };
    let (Some(state), Some(interface)) = (maps::state(), INTERFACES.find(&visit.packet.ifindex()))
    else {
        return Entry::LeftToTc;
    };
    choice.client = key.tuple.source.widen();
    if frontend.source_ranges != 0
        && !maps::is_source_admitted(&choice.member.frontend, &choice.client)
    {
        return deny(Counter::DropSourceRange, key);
    }
    let is_pod = is_pod::<A>(state, interface, &choice.client);
    let frontend = if is_pod && interface.role == Role::POD {
        select::for_inside(frontend, &mut choice.member.frontend)
    } else {
        frontend
    };
    let selection = Selection {
        state,
        interface,
        frontend,
        is_pod,
    };

    let mut decision = Counter::Selected;
    let mut retries = 0;
    let found = match current {
        None => select::backend(choice, frontend, hash(&visit.header, state), visit.now),
        Some(flow) if visit.header.is_tcp() => {
            if !should_retry(visit, &selection, flow, choice) {
                return Entry::Kept;
            }
            (decision, retries) = (Counter::Retried, flow.retries + 1);
            flows::remove_with_masquerade(key, flow);
            true
        }
        Some(flow) => {
            choice.member.backend = destination(&flow.to, key.protocol);
            if flow.is(FlowFlags::SERVICE) && select::still_serves(choice) {
                return Entry::Kept;
            }
            if P::IS_XDP {
                return Entry::LeftToTc;
            }
            decision = Counter::Moved;
            flows::remove_with_masquerade(key, flow);
            select::backend(choice, frontend, hash(&visit.header, state), visit.now)
        }
    };
    if !found && frontend.drop_when_empty != 0 {
        return deny(Counter::DropNoLocalBackend, key);
    }
    flows::draft(scratch, &visit.header, visit.now, visit.epoch);
    scratch.flow.retries = retries;
    open(
        visit,
        &selection,
        if found { decision } else { Counter::Refused },
        scratch,
    )
}

/// The settings that govern a new flow.
struct Selection {
    state: &'static State,
    interface: &'static Interface,
    frontend: &'static Frontend,
    is_pod: bool,
}

impl Selection {
    /// A SYN with data may have been acted on already, so it is never sent to a second backend.
    #[inline(always)]
    fn allows_retry<A: Ip>(&self, header: &Header<A>) -> bool {
        self.state.retry & self.frontend.retry != 0 && header.is_tcp() && !header.has_tcp_payload()
    }
}

#[inline(always)]
fn without_frontend<P: Packet, A: Ip>(visit: &Visit<P, A>, current: Option<&mut Flow<A>>) -> Entry {
    match current {
        Some(flow) if flow.is(FlowFlags::SERVICE) && !visit.header.is_tcp() => {
            flows::remove_with_masquerade(&visit.header.key, flow);
            Entry::NoFrontend
        }
        Some(_) => Entry::Kept,
        None => Entry::NoFrontend,
    }
}

/// Whether an unanswered flow should start over, with the backend that this leaves in `choice`.
#[inline(never)]
fn should_retry<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    selection: &Selection,
    flow: &mut Flow<A>,
    choice: &mut Choice,
) -> bool {
    let (header, frontend) = (&visit.header, selection.frontend);
    let failed = destination(&flow.to, header.key.protocol);
    if flow.retries < MAX_RETRIES {
        if flow.is(FlowFlags::CLASHED) {
            // The backend is fine; only the source port must change.
            choice.member.backend = failed;
            return true;
        }
        traffic::unanswered(&header.key, flow, visit.now);
        if selection.allows_retry(header) {
            let hash = hash(header, selection.state)
                .wrapping_add(RETRY_STRIDE * u32::from(flow.retries + 1));
            // Half the range further on is another slot, however short the list has become.
            for hash in [hash, hash ^ (1 << 31)] {
                if select::backend(choice, frontend, hash, visit.now)
                    && choice.member.backend != failed
                {
                    return true;
                }
            }
        }
    }
    // Nowhere else to go, so the next refusal must reach the client.
    if let Some(reply) = flows::partner(&header.key, flow) {
        reply.set(FlowFlags::HAS_FALLBACK, false);
    }
    false
}

/// Decides how the drafted flow travels, once and for all, and stores it.
#[inline(never)]
fn open<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    selection: &Selection,
    decision: Counter,
    scratch: &mut Scratch<A>,
) -> Entry {
    let key = &visit.header.key;
    let Selection {
        state,
        interface,
        frontend,
        is_pod,
    } = *selection;
    let backend = &mut scratch.choice.member.backend;
    let mut flags = FlowFlags::SERVICE;
    if decision == Counter::Refused {
        // Nothing can listen on port 0, so the node's stack refuses for us.
        *backend = Backend::new(interface.addresses[A::INDEX], 0, key.protocol);
        if backend.address == bytemuck::Zeroable::zeroed() {
            return deny(Counter::DropNoAddress, key);
        }
    }
    scratch.flow.to.destination = A::narrow(&backend.address);
    scratch.flow.to.ports.destination = backend.port;

    let is_own_backend = scratch.flow.to.destination == key.tuple.source;
    let masquerades = frontend.masquerade == Masquerade::ALWAYS
        || (frontend.masquerade == Masquerade::OFF_CLUSTER && !is_pod)
        || is_own_backend;
    if is_own_backend && interface.role == Role::POD {
        route::hairpin(visit.packet, scratch);
        scratch.flow.to.source = key.tuple.destination;
        flags = flags | FlowFlags::DIRECT | FlowFlags::HAIRPIN;
    } else if masquerades && decision != Counter::Refused {
        let is_direct = state.direct != 0 && route::plan_direct(visit, interface, scratch);
        flags = flags
            | if is_direct {
                FlowFlags::DIRECT
            } else {
                FlowFlags::MASQUERADE
            };
    }
    let retries = scratch.flow.retries;
    let has_fallback = selection.allows_retry(&visit.header)
        && frontend.affinity_seconds == 0
        && frontend.fail_open == 0
        && retries < MAX_RETRIES
        && u32::from(retries) + 1 < frontend.backends;
    scratch.flow.set(flags, true);
    scratch
        .reply
        .set(flags | FlowFlags::HAS_FALLBACK.when(has_fallback), true);
    if !route::can_send(visit.packet, &scratch.flow) {
        return Entry::LeftToTc;
    }

    // After a retry the old backend may yet answer, and must not find the new flow.
    let keep_port = retries == 0 && !scratch.flow.is(FlowFlags::DIRECT);
    if !flows::claim(key, scratch, keep_port) {
        return deny(Counter::DropPortsExhausted, key);
    }
    traffic::asked(key, &scratch.flow, visit.now);
    report::request(decision, key, Some(&scratch.flow));
    Entry::Opened
}

#[inline(always)]
fn deny<A: Ip>(reason: Counter, key: &FlowKey<A>) -> Entry {
    report::request(reason, key, None);
    Entry::Denied
}

/// Pods are told by their address, or without a cluster CIDR by their interface.
#[inline(always)]
fn is_pod<A: Ip>(state: &State, interface: &Interface, client: &Address) -> bool {
    let mask = &state.pod_masks[A::INDEX];
    if mask.words()[0] == 0 {
        interface.role == Role::POD
    } else {
        client.is_within(&state.pod_networks[A::INDEX], mask)
    }
}

/// The same for XDP and TC, and for a SYN and its retransmissions, but not for the next connection
/// from the same port.
#[inline(always)]
fn hash<A: Ip>(header: &Header<A>, state: &State) -> u32 {
    /// 2⁶⁴ over the golden ratio.
    const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |state: u64, input: u64| {
        let product = (state ^ input).wrapping_mul(MULTIPLIER);
        product ^ (product >> 32)
    };
    let tuple = &header.key.tuple;
    let ports = bytemuck::cast::<_, u32>(tuple.ports);
    let hash = mix(state.seed.into(), tuple.source.word_sum());
    let hash = mix(hash, u64::from(ports) << 32 | u64::from(header.sequence));
    mix(hash, tuple.destination.word_sum()) as u32
}

#[inline(always)]
pub fn destination<A: Ip>(tuple: &lb_common::Tuple<A>, protocol: u8) -> Backend {
    Backend::new(tuple.destination.widen(), tuple.ports.destination, protocol)
}
