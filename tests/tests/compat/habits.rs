//! The ways in which clients set up their sockets, for the differential test.

use std::net::{IpAddr, SocketAddr};

use lb_tests::{Dial, Protocol};

use crate::call::Path;
use crate::world::World;

#[derive(Clone, Copy, Debug)]
pub enum Habit {
    Plain,
    BindsItsAddress,
    BindsAPort,
    BindsItsDevice,
    /// An IPv6 socket, even for IPv4.
    DualStack,
}

impl Habit {
    pub const ALL: [Self; 5] = [
        Self::Plain,
        Self::BindsItsAddress,
        Self::BindsAPort,
        Self::BindsItsDevice,
        Self::DualStack,
    ];

    pub fn dial<'a>(self, w: &World, path: Path<'a>) -> Dial<'a> {
        let is_node = path.client.name() == w.here().name();
        match (self, path.to.ip()) {
            (Self::BindsItsAddress, _) => {
                path.dial().source_address(path.client.address(path.family))
            }
            (Self::BindsAPort, _) => path.dial().source_port(w.fresh_port()),
            // A node's device does not lead to every backend.
            (Self::BindsItsDevice, _) if !is_node => path.dial().device("eth0"),
            (Self::DualStack, IpAddr::V4(address)) => {
                let mapped = SocketAddr::from((address.to_ipv6_mapped(), path.to.port()));
                let port = if path.protocol == Protocol::Udp {
                    w.fresh_port()
                } else {
                    0
                };
                path.client.dial(path.protocol, mapped).source_port(port)
            }
            _ => path.dial(),
        }
    }
}
