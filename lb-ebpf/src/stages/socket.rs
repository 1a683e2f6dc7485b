//! The node's own sockets, where no route leads their packets to the TC programs. The address is
//! changed in the socket call instead, and changed back wherever the application can see it.

use aya_ebpf::programs::SockContext;
use bytemuck::Zeroable;
use lb_common::{
    ClusterIp, Connection, Counter, DatagramKey, Family, L4Address, MemberKey, NodePorts, protocol,
};

use super::{choose, evidence, report};
use crate::{
    context::scratch::Choice,
    maps::{
        declared::{self, CONNECTED, DATAGRAMS},
        helpers::{now, random},
        table::{Find, Table},
    },
    packet::socket::{Socket, released_cookie},
};

const PROCEED: i32 = 1;
/// The call fails with `EPERM`.
const FORBID: i32 = 0;

#[inline(always)]
pub fn connect<A: Family>(socket: &Socket<A>) -> i32 {
    let Some(original) = peer(socket) else {
        return PROCEED;
    };
    let cluster_ip = choose::cluster_ip(&original.address);
    let mut choice = choice_for(&original);
    let is_per_packet = is_translated_per_packet(socket, cluster_ip);
    let is_frontend = !is_per_packet && choose::frontend(&mut choice, NodePorts::SOCKETS);
    if is_per_packet || !(is_frontend || cluster_ip.is_some()) {
        // A UDP socket can connect again.
        if original.protocol == protocol::UDP {
            CONNECTED.delete(&socket.cookie());
        }
        return PROCEED;
    }
    if is_frontend && !admit(&original, &mut choice) {
        return FORBID;
    }
    if !is_frontend {
        report::socket(Counter::RefusedPort, &original, None);
    }
    if !(is_frontend && choose_backend(&original, &mut choice)) {
        if choice.frontend.drop_when_empty != 0 {
            return FORBID;
        }
        // Nothing can listen on port 0, so the node's stack refuses for us.
        choice.member.backend = L4Address::new(original.address.loopback(), 0, original.protocol);
    }
    let MemberKey { frontend, backend } = choice.member;
    CONNECTED.put(
        &socket.cookie(),
        &Connection {
            dialled: original,
            frontend,
            backend,
        },
    );
    socket.set_peer(&backend);
    PROCEED
}

/// A datagram sent to an explicit address. The socket keeps its backend while that serves.
#[inline(always)]
pub fn send<A: Family>(socket: &Socket<A>) -> i32 {
    let Some(original) = peer(socket) else {
        return PROCEED;
    };
    let cookie = socket.cookie();
    let cluster_ip = choose::cluster_ip(&original.address);
    let is_per_packet = is_translated_per_packet(socket, cluster_ip);
    let mut choice = choice_for(&original);
    if !choose::frontend(&mut choice, NodePorts::SOCKETS) {
        if cluster_ip.is_some() && !is_per_packet {
            report::socket(Counter::RefusedPort, &original, None);
            return FORBID;
        }
        // If this is a backend, the socket now speaks to it directly and expects to hear from it.
        DATAGRAMS.delete(&datagram(cookie, &original, true));
        return PROCEED;
    }
    if !admit(&original, &mut choice) {
        return FORBID;
    }
    let last = match CONNECTED.find(&cookie) {
        Some(connection) if connection.dialled == original => Some(&mut connection.backend),
        _ => DATAGRAMS.find(&datagram(cookie, &original, false)),
    };
    let keeps_backend = last.is_some_and(|last| {
        choice.member.backend = *last;
        choose::still_serves(&choice)
    });
    if !keeps_backend {
        if is_per_packet {
            return PROCEED;
        }
        if !choose_backend(&original, &mut choice) {
            return FORBID;
        }
        DATAGRAMS.put(&datagram(cookie, &original, false), &choice.member.backend);
    }
    let backend = &choice.member.backend;
    let way_back = datagram(cookie, backend, true);
    if DATAGRAMS
        .find(&way_back)
        .is_none_or(|known| *known != original)
    {
        DATAGRAMS.put(&way_back, &original);
    }
    socket.set_peer(backend);
    PROCEED
}

#[inline(always)]
fn is_translated_per_packet<A: Family>(socket: &Socket<A>, cluster_ip: Option<&u32>) -> bool {
    cluster_ip == Some(&ClusterIp::ROUTED) && !socket.is_confined()
}

/// Shows the original destination in place of the backend's.
#[inline(always)]
pub fn restore_peer<A: Family>(socket: &Socket<A>) -> i32 {
    let Some(backend) = peer(socket) else {
        return PROCEED;
    };
    let cookie = socket.cookie();
    let original = match CONNECTED.find(&cookie) {
        Some(connection) if connection.backend == backend => Some(&mut connection.dialled),
        Some(_) | None => DATAGRAMS.find(&datagram(cookie, &backend, true)),
    };
    if let Some(original) = original {
        socket.set_peer(original);
    }
    PROCEED
}

/// Forgets a closed socket, so that churn does not push out the long-lived ones.
#[inline(always)]
pub fn release(ctx: &SockContext) -> i32 {
    if let Some(cookie) =
        declared::state().and_then(|state| released_cookie(ctx, state.netns_cookie))
    {
        CONNECTED.delete(&cookie);
    }
    PROCEED
}

/// `None` if the socket is not ours to touch. Pods are under the same cgroup, but get packet NAT.
#[inline(always)]
fn peer<A: Family>(socket: &Socket<A>) -> Option<L4Address> {
    if socket.netns_cookie() != declared::state()?.netns_cookie {
        return None;
    }
    Some(socket.peer()).filter(|peer| matches!(peer.protocol, protocol::TCP | protocol::UDP))
}

/// For affinity, all the node's sockets are one client.
#[inline(always)]
fn choice_for(original: &L4Address) -> Choice {
    Choice {
        frontend: Zeroable::zeroed(),
        client: original.address.wildcard(),
        member: MemberKey {
            frontend: Zeroable::zeroed(),
            backend: *original,
        },
        is_lent: false,
    }
}

#[inline(always)]
fn admit(original: &L4Address, choice: &mut Choice) -> bool {
    if choice.frontend.node_denied != 0 {
        report::socket(Counter::DropSourceRange, original, None);
        return false;
    }
    choose::for_inside(choice);
    true
}

#[inline(never)]
fn choose_backend(original: &L4Address, choice: &mut Choice) -> bool {
    let now = now();
    if !choose::backend(choice, random(), now) {
        let reason = if choice.frontend.drop_when_empty != 0 {
            Counter::DropNoLocalBackend
        } else {
            Counter::Refused
        };
        report::socket(reason, original, None);
        return false;
    }
    let backend = &choice.member.backend;
    evidence::used(backend, now);
    report::socket(Counter::SocketSelected, original, Some(backend));
    true
}

#[inline(always)]
fn datagram(cookie: u64, peer: &L4Address, peer_is_backend: bool) -> DatagramKey {
    DatagramKey {
        cookie,
        peer: *peer,
        peer_is_backend: peer_is_backend.into(),
    }
}
