//! Servers, clients and background load.
//!
//! Clients and servers share one protocol over TCP and UDP: to the question `who?` a server
//! answers with its name and the peer address that it saw, and anything else it echoes.

mod client;
mod dns;
mod habit;
mod http;
mod load;
mod poller;
mod ports;
mod rate;
mod server;

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

use crate::Host;
pub use client::{Answer, Connection, Dial, Failure, Outcome};
pub use habit::{Habit, HabitServer};
pub use http::Response;
pub use load::{Attempt, Load, Timeline};
pub(crate) use poller::Poller;
pub(crate) use ports::RecentPorts;
pub use rate::{Rate, Tally, nth_source};
pub use server::Server;

const QUESTION: &[u8] = b"who?\n";
const LARGEST_DATAGRAM: usize = 65_535;

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    Udp,
    /// Only a [`Guest`](crate::Guest) is sure to have it.
    Sctp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    /// The name that Kubernetes uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }

    /// A socket for talking to, or listening on, `address`.
    fn socket(self, host: &Host, address: SocketAddr) -> io::Result<Socket> {
        let (kind, protocol) = self.socket_arguments();
        host.socket(Domain::for_address(address), kind, protocol)
    }

    fn socket_arguments(self) -> (Type, Option<socket2::Protocol>) {
        match self {
            Self::Tcp => (Type::STREAM, None),
            Self::Udp => (Type::DGRAM, None),
            Self::Sctp => (Type::STREAM, Some(socket2::Protocol::SCTP)),
        }
    }
}
