//! Thousands of short flows a second, each from a source of its own.
//!
//! One thread plays both the clients and the server. So a stall of the machine delays the load
//! but overflows no queue, and whatever is lost was lost in between.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket};

use super::Protocol;
use crate::Host;

/// A connection that takes longer has waited for a SYN's time-out.
const LATE: Duration = Duration::from_millis(900);
const PATIENCE: Duration = Duration::from_secs(8);
/// Attempts that are not answered at once are looked at this often.
const SLOW_ROUND: Duration = Duration::from_millis(20);
/// Beyond this, the oldest are given up, lest the process run out of descriptors.
const MOST_WAITING: usize = 2000;
const FIRST_PORT: u16 = 1024;

/// A steady rate of flows: UDP questions with one answer, or connections that the server closes.
#[derive(Clone, Copy)]
pub struct Rate<'a> {
    pub protocol: Protocol,
    pub client: &'a Host,
    /// The client's addresses, which take turns.
    pub sources: &'a [IpAddr],
    pub frontend: SocketAddr,
    pub server: &'a Host,
    pub server_port: u16,
    /// How long the server takes over a UDP answer.
    pub delay: Duration,
    pub per_second: u32,
    pub seconds: u32,
}

/// What became of the flows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub started: u32,
    pub late: u32,
    pub failed: u32,
    /// How long it took to start them all.
    pub seconds: f64,
}

enum Server {
    Tcp(TcpListener),
    /// With the peers that await an answer, and when each is due.
    Udp(UdpSocket, VecDeque<(Instant, SocketAddr)>),
}

/// The `number`th of the pairs of a source address and an unprivileged port.
pub fn nth_source(addresses: &[IpAddr], number: u32) -> SocketAddr {
    let (round, turn) = (
        number / addresses.len() as u32,
        number as usize % addresses.len(),
    );
    let port = FIRST_PORT + (round % u32::from(u16::MAX - FIRST_PORT)) as u16;
    (addresses[turn], port).into()
}

impl Rate<'_> {
    pub fn run(self) -> Tally {
        let mut server = self.listen().expect("start the server");
        self.client.enter(|| self.drive(&mut server))
    }

    fn listen(self) -> io::Result<Server> {
        let address = self.server.addresses().both()[usize::from(self.frontend.is_ipv6())];
        let address = SocketAddr::new(address, self.server_port);
        let socket = self.protocol.socket(self.server, address)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        Ok(match self.protocol {
            Protocol::Tcp | Protocol::Sctp => socket
                .listen(libc::SOMAXCONN)
                .map(|()| Server::Tcp(socket.into()))?,
            Protocol::Udp => Server::Udp(socket.into(), VecDeque::new()),
        })
    }

    fn drive(self, server: &mut Server) -> Tally {
        let (start, all) = (Instant::now(), self.per_second * self.seconds);
        let (mut tally, mut waiting, mut next_round) = (Tally::default(), VecDeque::new(), start);
        while tally.started < all || !waiting.is_empty() {
            let due = start.elapsed().as_secs_f64() * f64::from(self.per_second);
            let attempt = (tally.started < all.min(due as u32)).then(|| {
                (tally.started, tally.seconds) = (tally.started + 1, start.elapsed().as_secs_f64());
                (
                    Instant::now(),
                    self.open(tally.started).expect("open a flow"),
                )
            });
            server.serve(self.delay);
            match attempt {
                Some(attempt) => {
                    waiting.extend(Some(attempt).filter(|new| !self.has_ended(new, &mut tally)));
                }
                None => thread::sleep(Duration::from_micros(500)),
            }
            if waiting.len() > MOST_WAITING {
                waiting.pop_front();
                tally.failed += 1;
            }
            if Instant::now() >= next_round {
                waiting.retain(|attempt| !self.has_ended(attempt, &mut tally));
                next_round = Instant::now() + SLOW_ROUND;
            }
        }
        tally
    }

    fn open(self, number: u32) -> io::Result<Socket> {
        let (kind, protocol) = self.protocol.socket_arguments();
        let domain = Domain::for_address(self.frontend);
        let socket = Socket::new(domain, kind.nonblocking(), protocol)?;
        socket.set_reuse_address(true)?;
        socket.bind(&nth_source(self.sources, number).into())?;
        match socket.connect(&self.frontend.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {}
            result => result.and_then(|()| socket.send(b"?")).map(drop)?,
        }
        Ok(socket)
    }

    /// An answer ends a UDP flow, and the server's FIN a connection.
    fn has_ended(self, (started, socket): &(Instant, Socket), tally: &mut Tally) -> bool {
        let took = started.elapsed().saturating_sub(self.delay);
        match (&*socket).read(&mut [0]) {
            Ok(_) => tally.late += u32::from(took > LATE),
            Err(error) if error.kind() == ErrorKind::WouldBlock && took < PATIENCE => return false,
            Err(_) => tally.failed += 1,
        }
        true
    }
}

impl Server {
    fn serve(&mut self, delay: Duration) {
        match self {
            Self::Tcp(listener) => while listener.accept().is_ok() {},
            Self::Udp(socket, asking) => {
                while let Ok((_, peer)) = socket.recv_from(&mut [0]) {
                    asking.push_back((Instant::now() + delay, peer));
                }
                while let Some((_, peer)) = asking.pop_front_if(|(due, _)| *due <= Instant::now()) {
                    socket.send_to(b"!", peer).expect("send an answer");
                }
            }
        }
    }
}
