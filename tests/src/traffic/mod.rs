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
mod rate;
mod server;

pub use client::{Answer, Connection, Dial, Failure, Outcome};
pub use habit::{Habit, HabitServer};
pub use http::Response;
pub use load::{Attempt, Load, Timeline};
pub(crate) use poller::Poller;
pub use rate::{Rate, Tally, nth_source};
pub use server::Server;

const QUESTION: &[u8] = b"who?\n";
const LARGEST_DATAGRAM: usize = 65_535;

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    /// The name that Kubernetes uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        }
    }

    fn socket_type(self) -> socket2::Type {
        match self {
            Self::Tcp => socket2::Type::STREAM,
            Self::Udp => socket2::Type::DGRAM,
        }
    }
}
