//! Between the model's addresses and the maps'.

use lb_common::{Audience, Backend, FrontendKey, Ticks, protocol};
use nix::time::{ClockId, clock_gettime};

use crate::model::{Protocol, SocketAddress};

pub fn backend(address: &SocketAddress) -> Backend {
    let protocol = match address.protocol {
        Protocol::Tcp => protocol::TCP,
        Protocol::Udp => protocol::UDP,
        Protocol::Sctp => protocol::SCTP,
    };
    Backend::new(address.address.into(), address.port, protocol)
}

pub fn socket_address(backend: &Backend) -> SocketAddress {
    let protocol = match backend.protocol {
        protocol::TCP => Protocol::Tcp,
        protocol::UDP => Protocol::Udp,
        _ => Protocol::Sctp,
    };
    SocketAddress::new(backend.address.into(), backend.port, protocol)
}

/// The keys for anyone, for this node and its pods, and for its peers.
pub fn frontend_keys(address: &SocketAddress) -> [FrontendKey; 3] {
    let Backend {
        address,
        port,
        protocol,
        ..
    } = backend(address);
    [Audience::ANYONE, Audience::INSIDE, Audience::PEER].map(|audience| FrontendKey {
        address,
        port,
        protocol,
        audience,
    })
}

pub fn frontend_address(key: &FrontendKey) -> SocketAddress {
    socket_address(&Backend::new(key.address, key.port, key.protocol))
}

/// The programs' clock.
pub fn now() -> Ticks {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)
        .map(std::time::Duration::from)
        .unwrap_or_default();
    Ticks::from_nanos(time.as_nanos() as u64)
}
