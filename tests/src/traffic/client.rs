//! Clients: one question, or a connection that stays open.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use socket2::{SockAddr, SockAddrStorage, Socket};

use super::{LARGEST_DATAGRAM, Protocol, QUESTION};
use crate::guest::patience;
use crate::{Family, Host};

/// Long enough for one retransmitted SYN.
const DEFAULT_TIMEOUT: Duration = Duration::from_millis(2500);

/// What came of a question.
pub type Outcome = Result<Answer, Failure>;

/// What a server said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// Its name.
    pub server: String,
    /// The client's address, as it saw it.
    pub peer: SocketAddr,
}

/// Why there was no answer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    /// A reset or a port-unreachable error in answer to the first packet.
    Refused,
    /// Silence.
    TimedOut,
    /// The client's own kernel said `EPERM`.
    Denied,
    /// The socket was destroyed under the client: `ECONNABORTED`.
    Aborted,
    Other(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Self::TimedOut,
            ErrorKind::PermissionDenied => Self::Denied,
            ErrorKind::ConnectionAborted => Self::Aborted,
            _ => Self::Other(error.to_string()),
        }
    }
}

impl Host {
    /// Asks who is at an address, from a new socket.
    pub fn ask(&self, protocol: Protocol, to: SocketAddr) -> Outcome {
        self.dial(protocol, to).ask()
    }

    /// Prepares a connection.
    pub fn dial(&self, protocol: Protocol, to: SocketAddr) -> Dial<'_> {
        let any = match (protocol, to.is_ipv4()) {
            // An SCTP socket that is not bound offers its peer all the host's addresses.
            (Protocol::Sctp, true) => self.address(Family::V4),
            (Protocol::Sctp, false) => self.address(Family::V6),
            (_, true) => Ipv4Addr::UNSPECIFIED.into(),
            (_, false) => Ipv6Addr::UNSPECIFIED.into(),
        };
        Dial {
            host: self,
            protocol,
            from: (any, 0).into(),
            to,
            device: None,
            timeout: DEFAULT_TIMEOUT,
        }
    }
}

/// A connection yet to be made.
#[derive(Clone, Copy)]
pub struct Dial<'a> {
    host: &'a Host,
    protocol: Protocol,
    from: SocketAddr,
    to: SocketAddr,
    device: Option<&'static str>,
    timeout: Duration,
}

impl Dial<'_> {
    /// Fixes the source port, which other sockets may share.
    pub fn source_port(mut self, port: u16) -> Self {
        self.from.set_port(port);
        self
    }

    /// Fixes the source address.
    pub fn source_address(mut self, address: IpAddr) -> Self {
        self.from.set_ip(address);
        self
    }

    /// Binds the socket to a device.
    pub fn device(self, name: &'static str) -> Self {
        Self {
            device: Some(name),
            ..self
        }
    }

    /// Bounds the handshake, and each later read and write.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Connects, asks once and closes.
    pub fn ask(self) -> Outcome {
        self.connect()?.ask()
    }

    /// Unless its source port is fixed, a UDP socket gets one that makes it a new flow.
    pub fn connect(self) -> Result<Connection, Failure> {
        let (protocol, timeout) = (self.protocol, patience(self.timeout));
        let socket = if protocol == Protocol::Udp && self.from.port() == 0 {
            self.host.udp_ports().avoid(|| self.bind())?
        } else {
            self.bind()?
        };
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        socket.connect_timeout(&self.to.into(), timeout)?;
        Ok(Connection { socket, protocol })
    }

    /// Whether no other socket of the host keeps it from its source address and port.
    pub fn has_free_source(self) -> bool {
        !self
            .bind()
            .is_err_and(|it| it.kind() == ErrorKind::AddrInUse)
    }

    fn bind(self) -> io::Result<Socket> {
        let (socket, from) = (self.protocol.socket(self.host, self.to)?, self.from);
        if let Some(device) = self.device {
            socket.bind_device(Some(device.as_bytes()))?;
        }
        if self.protocol == Protocol::Udp || from.port() != 0 || !from.ip().is_unspecified() {
            socket.set_reuse_address(from.port() != 0)?;
            socket.bind(&from.into())?;
        }
        Ok(socket)
    }
}

/// A TCP connection or a connected UDP socket.
#[derive(Debug)]
pub struct Connection {
    socket: Socket,
    protocol: Protocol,
}

impl Connection {
    /// Asks who is at the other end.
    pub fn ask(&self) -> Outcome {
        self.send(QUESTION)?;
        let mut line = String::new();
        BufReader::new(&self.socket).read_line(&mut line)?;
        let answer = line.trim_end().split_once(' ').and_then(|(server, peer)| {
            Some(Answer {
                server: server.to_owned(),
                peer: peer.parse().ok()?,
            })
        });
        answer.ok_or_else(|| Failure::Other(format!("unexpected answer {line:?}")))
    }

    /// Sends random bytes, as one datagram if this is UDP, and checks that they all come back.
    pub fn echo(&self, length: usize) -> Result<(), Failure> {
        let mut sent = vec![0; length];
        // For megabytes, the kernel is far quicker than a generator in this unoptimised crate.
        File::open("/dev/urandom")?.read_exact(&mut sent)?;
        let received = match self.protocol {
            Protocol::Udp => self.send(&sent).and_then(|()| self.receive())?,
            Protocol::Tcp | Protocol::Sctp => thread::scope(|scope| {
                scope.spawn(|| self.send(&sent));
                let mut received = vec![0; length];
                (&self.socket).read_exact(&mut received).map(|()| received)
            })?,
        };
        if received != sent {
            return Err(Failure::Other(format!("{length} bytes came back changed")));
        }
        Ok(())
    }

    /// Sends without waiting for a reply.
    pub fn send(&self, bytes: &[u8]) -> Result<(), Failure> {
        Ok((&self.socket).write_all(bytes)?)
    }

    /// Waits for a datagram.
    pub fn receive(&self) -> Result<Vec<u8>, Failure> {
        let mut datagram = vec![0; LARGEST_DATAGRAM];
        let length = (&self.socket).read(&mut datagram)?;
        datagram.truncate(length);
        Ok(datagram)
    }

    /// Ends a TCP connection with a reset, which frees its addresses and ports at once.
    pub fn reset(self) {
        // SAFETY: zeroed storage is a valid address of the family AF_UNSPEC.
        let nowhere = unsafe { SockAddr::new(SockAddrStorage::zeroed(), 16) };
        self.socket
            .connect(&nowhere)
            .expect("dissolve a connection");
    }

    /// What `getsockname` says.
    pub fn local_address(&self) -> SocketAddr {
        self.socket
            .local_addr()
            .ok()
            .and_then(|address| address.as_socket())
            .expect("bound")
    }

    /// What `getpeername` says.
    pub fn peer_address(&self) -> SocketAddr {
        self.socket
            .peer_addr()
            .ok()
            .and_then(|address| address.as_socket())
            .expect("connected")
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }
}
