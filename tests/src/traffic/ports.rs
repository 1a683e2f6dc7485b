//! Source ports for UDP clients.
//!
//! The kernel draws a UDP socket's port at random, so a new socket may get that of a closed one. A
//! proxy then takes it for the same flow and keeps its backend, where a test expects a new choice.

use std::collections::VecDeque;
use std::io;
use std::sync::Mutex;

use socket2::Socket;

/// More flows than a test opens from one host in the 30 s for which a proxy remembers one.
const REMEMBERED: usize = 2048;
const MOST_DRAWS: usize = 100;

/// The ports that a host's UDP clients have had lately.
#[derive(Default)]
pub(crate) struct RecentPorts(Mutex<VecDeque<u16>>);

impl RecentPorts {
    /// Calls `bind` until it gives a socket with another port than these.
    pub(super) fn avoid(&self, bind: impl Fn() -> io::Result<Socket>) -> io::Result<Socket> {
        for _ in 0..MOST_DRAWS {
            let socket = bind()?;
            let port = socket.local_addr()?.as_socket().expect("bound").port();
            let mut recent = self.0.lock().expect("not poisoned");
            if !recent.contains(&port) {
                recent.truncate(REMEMBERED - 1);
                recent.push_front(port);
                return Ok(socket);
            }
        }
        Err(io::Error::other("the host has used all its ports lately"))
    }
}
