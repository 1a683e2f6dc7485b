//! Steady attempts from one thread. With a thread for each attempt, as the lab's loads have, so
//! many clients would take the CPU from the agents that they are timing.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use lb_tests::{Host, Protocol};
use nix::poll::{PollFd, PollFlags, poll};
use simple_dns::{CLASS, Name, Packet, Question, TYPE};
use socket2::{Domain, Socket, Type};

pub const INTERVAL: Duration = Duration::from_millis(20);

/// Makes TCP handshakes, or DNS queries over UDP.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub host: &'a Host,
    pub protocol: Protocol,
    pub to: SocketAddr,
    pub timeout: Duration,
}

impl Caller<'_> {
    /// Starts attempts until `end` and sees them through. Returns when each failed one started.
    pub fn failures(self, end: Instant) -> Vec<Instant> {
        self.host.enter(|| {
            let (mut due, mut failures) = (Instant::now(), Vec::new());
            let mut pending: Vec<(Instant, Socket)> = Vec::new();
            while due < end || !pending.is_empty() {
                let now = Instant::now();
                if due <= now && due < end {
                    due += INTERVAL;
                    match self.start() {
                        Ok(socket) => pending.push((now, socket)),
                        Err(_) => failures.push(now),
                    }
                }
                let pause = due.checked_duration_since(now).filter(|_| due < end);
                let mut ready = self.wait(&pending, pause.unwrap_or_default()).into_iter();
                pending.retain(|(started, socket)| {
                    let is_ready = ready.next() == Some(true);
                    let is_late = started.elapsed() > self.timeout;
                    let has_failed = if is_ready {
                        !self.succeeded(socket)
                    } else {
                        is_late
                    };
                    if has_failed {
                        failures.push(*started);
                    }
                    !is_ready && !is_late
                });
            }
            failures
        })
    }

    fn start(self) -> io::Result<Socket> {
        let kind = match self.protocol {
            Protocol::Tcp | Protocol::Sctp => Type::STREAM,
            Protocol::Udp => Type::DGRAM,
        };
        let socket = Socket::new(Domain::IPV4, kind.nonblocking(), None).expect("make a socket");
        match socket.connect(&self.to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ if self.protocol == Protocol::Udp => socket.send(&query())?,
            _ => 0,
        };
        Ok(socket)
    }

    /// Says which attempts have their answer, once one has or `pause` is over.
    fn wait(self, pending: &[(Instant, Socket)], pause: Duration) -> Vec<bool> {
        let event = match self.protocol {
            Protocol::Tcp | Protocol::Sctp => PollFlags::POLLOUT,
            Protocol::Udp => PollFlags::POLLIN,
        };
        let sockets = pending
            .iter()
            .map(|(_, socket)| PollFd::new(socket.as_fd(), event));
        let mut sockets: Vec<_> = sockets.collect();
        poll(&mut sockets, pause.as_millis() as u16 + 1).expect("wait for sockets");
        sockets
            .iter()
            .map(|socket| socket.any() == Some(true))
            .collect()
    }

    fn succeeded(self, mut socket: &Socket) -> bool {
        match self.protocol {
            // A reset is the end of a connection that was made; a refusal has another code.
            Protocol::Tcp | Protocol::Sctp => socket.take_error().is_ok_and(|error| {
                error.is_none_or(|error| error.kind() == io::ErrorKind::ConnectionReset)
            }),
            Protocol::Udp => {
                let mut reply = [0; 512];
                socket.read(&mut reply).is_ok_and(|length| {
                    Packet::parse(&reply[..length]).is_ok_and(|reply| !reply.answers.is_empty())
                })
            }
        }
    }
}

/// For the record that the lab's CoreDNS has.
fn query() -> Vec<u8> {
    let mut query = Packet::new_query(fastrand::u16(..));
    let name = Name::new_unchecked("who.lab");
    let question = Question::new(name, TYPE::TXT.into(), CLASS::IN.into(), false);
    query.questions.push(question);
    query.build_bytes_vec().expect("a valid query")
}
