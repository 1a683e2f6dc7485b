//! Where a packet enters the node bound for a frontend: gives its flow a backend.

use lb_common::{
    Address, Backend, Counter, Flow, FlowFlags, FlowKey, Frontend, Masquerade, NodePorts, Role,
    Tuple,
};

use crate::{
    flows,
    maps::{self, INTERFACES, Ip, Scratch, Table, copy},
    packet::Packet,
    parse::Header,
    pipeline::{Step, Visit},
    report, route,
    select::{self, Choice},
    traffic,
};

/// 2⁶⁴ over the golden ratio, the multiplier of our hashes.
pub const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
const MAX_RETRIES: u8 = 2;
/// Each retry moves on by a third of the backends: neighbouring slots often share a node.
const RETRY_STRIDE: u32 = u32::MAX / 3;

/// What became of a packet at ingress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    /// It is to have a new flow, by `Scratch::choice` and `Scratch::selection`.
    Selected,
    /// It stays with the flow it had.
    Kept,
    NoFrontend,
    /// XDP has changed nothing, and TC will come to the same choice.
    LeftToTc,
    Denied,
}

/// What governs a new flow, besides its backend.
#[repr(C)]
pub struct Selection {
    pub decision: Counter,
    retries: u8,
    masquerades: bool,
    has_fallback: bool,
}

/// Selects a backend for the packet, or reconsiders its `current` flow: an unanswered TCP flow
/// whose SYN came again, or a UDP flow whose frontend may have changed.
#[inline(never)]
pub fn enter<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    current: Option<&mut Flow<A>>,
    scratch: &mut Scratch<A>,
) -> Entry {
    let (header, key) = (visit.header, &visit.header.key);
    let Scratch {
        choice, selection, ..
    } = scratch;
    let Some(frontend) = find_frontend(&key.tuple, key.protocol, choice) else {
        return without_frontend(visit, current);
    };
    copy(&mut choice.client, &key.tuple.source.widen());
    if frontend.source_ranges != 0
        && !maps::is_source_admitted(&choice.member.frontend, &choice.client)
    {
        return deny(Counter::DropSourceRange, key);
    }
    let is_origin_moot = frontend.masquerade == Masquerade::ALWAYS && frontend.has_inside == 0;
    let origin = if is_origin_moot {
        Origin::Outside
    } else {
        origin::<A>(visit.packet.ifindex(), &choice.client)
    };
    let frontend = if origin == Origin::LocalPod {
        select::for_inside(frontend, &mut choice.member.frontend)
    } else {
        frontend
    };
    selection.masquerades = frontend.masquerade == Masquerade::ALWAYS
        || (frontend.masquerade == Masquerade::OFF_CLUSTER && origin == Origin::Outside);
    (selection.decision, selection.retries) = (Counter::Selected, 0);

    if let Some(flow) = current {
        if header.is_tcp() {
            if !should_retry(visit, frontend, flow, choice) {
                return Entry::Kept;
            }
            (selection.decision, selection.retries) = (Counter::Retried, flow.retries + 1);
        } else {
            choose_as_before(choice, flow);
            if flow.is(FlowFlags::SERVICE) && select::still_serves(choice) {
                return Entry::Kept;
            }
            if P::IS_XDP {
                return Entry::LeftToTc;
            }
            selection.decision = Counter::Moved;
        }
        flows::remove_masquerade(key, flow);
        flows::remove(key, flow);
    }
    if selection.decision != Counter::Retried
        && !select::backend(choice, frontend, hash(header), visit.now)
    {
        if frontend.drop_when_empty != 0 {
            return deny(Counter::DropNoLocalBackend, key);
        }
        selection.decision = Counter::Refused;
    }
    selection.has_fallback = allows_retry(header, frontend)
        && frontend.affinity_seconds == 0
        && frontend.fail_open == 0
        && selection.retries < MAX_RETRIES
        && u32::from(selection.retries) + 1 < frontend.backends;
    Entry::Selected
}

/// The frontend that `tuple` is bound for.
#[inline(never)]
pub fn find_frontend<A: Ip>(
    tuple: &Tuple<A>,
    protocol: u8,
    choice: &mut Choice,
) -> Option<&'static Frontend> {
    choice.member.backend = destination(tuple, protocol);
    select::frontend(
        &choice.member.backend,
        NodePorts::ANYONE,
        &mut choice.member.frontend,
    )
}

#[inline(always)]
fn choose_as_before<A: Ip>(choice: &mut Choice, flow: &Flow<A>) {
    copy(
        &mut choice.member.backend.address,
        &flow.to.destination.widen(),
    );
    choice.member.backend.port = flow.to.ports.destination;
}

/// A SYN with data may have been acted on already, so it is never sent to a second backend.
#[inline(always)]
fn allows_retry<A: Ip>(header: &Header<A>, frontend: &Frontend) -> bool {
    header.is_tcp()
        && !header.has_tcp_payload()
        && maps::state().is_some_and(|state| state.retry & frontend.retry != 0)
}

#[inline(always)]
fn without_frontend<P: Packet, A: Ip>(visit: &Visit<P, A>, current: Option<&mut Flow<A>>) -> Entry {
    match current {
        Some(flow) if flow.is(FlowFlags::SERVICE) && !visit.header.is_tcp() => {
            flows::remove_masquerade(&visit.header.key, flow);
            flows::remove(&visit.header.key, flow);
            Entry::NoFrontend
        }
        Some(_) => Entry::Kept,
        None => Entry::NoFrontend,
    }
}

/// Whether an unanswered flow should start over, with the backend that this leaves in `choice`.
#[inline(always)]
fn should_retry<P: Packet, A: Ip>(
    visit: &Visit<P, A>,
    frontend: &Frontend,
    flow: &mut Flow<A>,
    choice: &mut Choice,
) -> bool {
    let header = visit.header;
    // XDP leaves repeated SYNs to TC.
    if P::IS_XDP {
        return false;
    }
    if flow.retries < MAX_RETRIES {
        if flow.is(FlowFlags::CLASHED) {
            // The backend is fine; only the source port must change.
            choose_as_before(choice, flow);
            return true;
        }
        traffic::unanswered(&header.key, flow, visit.now);
        let hash = hash(header).wrapping_add(RETRY_STRIDE * u32::from(flow.retries + 1));
        let mut finds_another = |hash| {
            select::backend(choice, frontend, hash, visit.now)
                && !is_backend_of(flow, &choice.member.backend)
        };
        // Half the range further on is another slot, however short the list has become.
        if allows_retry(header, frontend)
            && (finds_another(hash) || finds_another(hash ^ (1 << 31)))
        {
            return true;
        }
    }
    // Nowhere else to go, so the next refusal must reach the client.
    if let Some(reply) = flows::partner(&header.key, flow) {
        reply.set(FlowFlags::HAS_FALLBACK, false);
    }
    false
}

#[inline(never)]
fn is_backend_of<A: Ip>(flow: &Flow<A>, backend: &Backend) -> bool {
    flow.to.ports.destination == backend.port && flow.to.destination == A::narrow(&backend.address)
}

/// Drafts the flow to the selected backend, and decides once and for all how it travels.
#[inline(never)]
pub fn draft<P: Packet, A: Ip>(visit: &Visit<P, A>, scratch: &mut Scratch<A>) -> Step {
    let key = &visit.header.key;
    let Some(interface) = INTERFACES.find(&visit.packet.ifindex()) else {
        return Step::Pass;
    };
    flows::draft(visit, scratch);
    let Scratch {
        flow,
        choice,
        selection,
        ..
    } = scratch;
    let (address, port) = match selection.decision {
        // Nothing can listen on port 0, so the node's stack refuses for us.
        Counter::Refused => (&interface.addresses[A::INDEX], 0),
        _ => (&choice.member.backend.address, choice.member.backend.port),
    };
    if address.is_zero() {
        report::request(Counter::DropNoAddress, key, None);
        return Step::Drop;
    }
    copy(&mut flow.to.destination, &A::narrow(address));
    flow.to.ports.destination = port;
    flow.retries = selection.retries;

    let is_own_backend = flow.to.destination == key.tuple.source;
    let path = if is_own_backend && interface.role == Role::POD {
        copy(&mut flow.to.source, &key.tuple.destination);
        route::hairpin(visit.packet, scratch);
        FlowFlags::DIRECT | FlowFlags::HAIRPIN
    } else if port == 0 || !(selection.masquerades || is_own_backend) {
        FlowFlags::NONE
    } else if route::plan_direct(visit, interface, scratch) {
        FlowFlags::DIRECT
    } else {
        FlowFlags::MASQUERADE
    };
    let Scratch {
        flow,
        reply,
        selection,
        keep_port,
        ..
    } = scratch;
    flow.set(FlowFlags::SERVICE | path, true);
    reply.set(
        FlowFlags::SERVICE | path | FlowFlags::HAS_FALLBACK.when(selection.has_fallback),
        true,
    );
    // After a retry the old backend may yet answer, and must not find the new flow.
    *keep_port = flow.retries == 0 && !flow.is(FlowFlags::DIRECT);
    if route::can_send(visit.packet, flow) {
        Step::Translate
    } else {
        Step::Pass
    }
}

#[inline(always)]
fn deny<A: Ip>(reason: Counter, key: &FlowKey<A>) -> Entry {
    report::request(reason, key, None);
    Entry::Denied
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    LocalPod,
    RemotePod,
    Outside,
}

/// Pods are told by their address, or without a cluster CIDR by their interface.
#[inline(never)]
fn origin<A: Ip>(ifindex: u32, client: &Address) -> Origin {
    let is_on_pod_link = INTERFACES
        .find(&ifindex)
        .is_some_and(|interface| interface.role == Role::POD);
    let is_pod = match maps::state() {
        Some(state) if state.pod_masks[A::INDEX].words()[0] != 0 => {
            client.is_within(&state.pod_networks[A::INDEX], &state.pod_masks[A::INDEX])
        }
        _ => is_on_pod_link,
    };
    match (is_pod, is_on_pod_link) {
        (true, true) => Origin::LocalPod,
        (true, false) => Origin::RemotePod,
        (false, _) => Origin::Outside,
    }
}

/// The same for XDP and TC, and for a SYN and its retransmissions, but not for the next connection
/// from the same port.
#[inline(never)]
fn hash<A: Ip>(header: &Header<A>) -> u32 {
    let mix = |state: u64, input: u64| {
        let product = (state ^ input).wrapping_mul(GOLDEN_RATIO);
        product ^ (product >> 32)
    };
    let tuple = &header.key.tuple;
    let ports = bytemuck::cast::<_, u32>(tuple.ports);
    let hash = mix(
        maps::state().map_or(0, |state| state.seed).into(),
        tuple.source.word_sum(),
    );
    let hash = mix(hash, u64::from(ports) << 32 | u64::from(header.sequence));
    mix(hash, tuple.destination.word_sum()) as u32
}

#[inline(always)]
pub fn destination<A: Ip>(tuple: &Tuple<A>, protocol: u8) -> Backend {
    Backend::new(tuple.destination.widen(), tuple.ports.destination, protocol)
}
