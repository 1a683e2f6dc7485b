//! The node's own sockets. Their packets are routed before TC sees them, so the address is
//! changed in the socket call instead, and changed back wherever the application can see it.

use aya_ebpf::programs::SockContext;
use lb_common::{
    Backend, Connection, Counter, DatagramKey, Family, Frontend, MemberKey, NodePorts, protocol,
};

use crate::{
    maps::{self, CONNECTED, DATAGRAMS, Table},
    packet::{Socket, random, released_cookie},
    report,
    select::{self, Choice},
    traffic,
};

const PROCEED: i32 = 1;
/// The call fails with `EPERM`.
const FORBID: i32 = 0;

#[inline(always)]
pub fn connect<A: Family>(socket: &Socket<A>) -> i32 {
    let Some(dialled) = peer(socket) else {
        return PROCEED;
    };
    let mut choice = choice_for(&dialled);
    let Some(frontend) =
        select::frontend(&dialled, NodePorts::SOCKETS, &mut choice.member.frontend)
    else {
        // A UDP socket can connect again.
        if dialled.protocol == protocol::UDP {
            CONNECTED.delete(&socket.cookie());
        }
        return PROCEED;
    };
    let Some(frontend) = admit(frontend, &dialled, &mut choice) else {
        return FORBID;
    };
    if !choose(frontend, &dialled, &mut choice) {
        if frontend.drop_when_empty != 0 {
            return FORBID;
        }
        // Nothing can listen on port 0, so the node's stack refuses for us.
        choice.member.backend = Backend::new(dialled.address.loopback(), 0, dialled.protocol);
    }
    let MemberKey { frontend, backend } = choice.member;
    CONNECTED.put(
        &socket.cookie(),
        &Connection {
            dialled,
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
    let Some(dialled) = peer(socket) else {
        return PROCEED;
    };
    let cookie = socket.cookie();
    let mut choice = choice_for(&dialled);
    let Some(frontend) =
        select::frontend(&dialled, NodePorts::SOCKETS, &mut choice.member.frontend)
    else {
        // If this is a backend, the socket now speaks to it directly and expects to hear from it.
        DATAGRAMS.delete(&datagram(cookie, &dialled, true));
        return PROCEED;
    };
    let Some(frontend) = admit(frontend, &dialled, &mut choice) else {
        return FORBID;
    };
    let last = match CONNECTED.find(&cookie) {
        Some(connection) if connection.dialled == dialled => Some(&mut connection.backend),
        _ => DATAGRAMS.find(&datagram(cookie, &dialled, false)),
    };
    let keeps_backend = last.is_some_and(|last| {
        choice.member.backend = *last;
        select::still_serves(&choice)
    });
    let backend = if keeps_backend {
        &choice.member.backend
    } else if choose(frontend, &dialled, &mut choice) {
        DATAGRAMS.put(&datagram(cookie, &dialled, false), &choice.member.backend);
        &choice.member.backend
    } else {
        return FORBID;
    };
    let way_back = datagram(cookie, backend, true);
    if DATAGRAMS
        .find(&way_back)
        .is_none_or(|known| *known != dialled)
    {
        DATAGRAMS.put(&way_back, &dialled);
    }
    socket.set_peer(backend);
    PROCEED
}

/// Shows the address that was dialled in place of the backend's.
#[inline(always)]
pub fn restore_peer<A: Family>(socket: &Socket<A>) -> i32 {
    let Some(backend) = peer(socket) else {
        return PROCEED;
    };
    let cookie = socket.cookie();
    let dialled = match CONNECTED.find(&cookie) {
        Some(connection) if connection.backend == backend => Some(&mut connection.dialled),
        Some(_) | None => DATAGRAMS.find(&datagram(cookie, &backend, true)),
    };
    if let Some(dialled) = dialled {
        socket.set_peer(dialled);
    }
    PROCEED
}

/// Forgets a closed socket, so that churn does not push out the long-lived ones.
#[inline(always)]
pub fn release(ctx: &SockContext) -> i32 {
    if let Some(cookie) = maps::state().and_then(|state| released_cookie(ctx, state.netns_cookie)) {
        CONNECTED.delete(&cookie);
    }
    PROCEED
}

/// `None` if the socket is not ours to touch. Pods are under the same cgroup, but get packet NAT.
#[inline(always)]
fn peer<A: Family>(socket: &Socket<A>) -> Option<Backend> {
    if socket.netns_cookie() != maps::state()?.netns_cookie {
        return None;
    }
    Some(socket.peer()).filter(|peer| matches!(peer.protocol, protocol::TCP | protocol::UDP))
}

/// For affinity, all the node's sockets are one client.
#[inline(always)]
fn choice_for(dialled: &Backend) -> Choice {
    Choice {
        client: dialled.address.wildcard(),
        member: bytemuck::Zeroable::zeroed(),
    }
}

#[inline(always)]
fn admit(
    frontend: &'static Frontend,
    dialled: &Backend,
    choice: &mut Choice,
) -> Option<&'static Frontend> {
    if frontend.node_denied != 0 {
        report::socket(Counter::DropSourceRange, dialled, None);
        return None;
    }
    Some(select::for_inside(frontend, &mut choice.member.frontend))
}

#[inline(never)]
fn choose(frontend: &Frontend, dialled: &Backend, choice: &mut Choice) -> bool {
    let now = maps::now();
    if !select::backend(choice, frontend, random(), now) {
        let reason = if frontend.drop_when_empty != 0 {
            Counter::DropNoLocalBackend
        } else {
            Counter::Refused
        };
        report::socket(reason, dialled, None);
        return false;
    }
    traffic::dialled(&choice.member.backend, now);
    report::socket(
        Counter::SocketSelected,
        dialled,
        Some(&choice.member.backend),
    );
    true
}

#[inline(always)]
fn datagram(cookie: u64, peer: &Backend, peer_is_backend: bool) -> DatagramKey {
    DatagramKey {
        cookie,
        peer: *peer,
        peer_is_backend: peer_is_backend.into(),
    }
}
