//! Servers that say who they are and whom they saw.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use socket2::{SockRef, Socket};

use super::poller::Stop;
use super::{LARGEST_DATAGRAM, Poller, Protocol, QUESTION};
use crate::{Addresses, Family, Host};

const BACKLOG: i32 = 1024;

/// A handle to a server on both of a host's addresses. It runs until stopped, or until its host goes.
#[derive(Clone)]
pub struct Server {
    state: Arc<State>,
    poller: Arc<Mutex<Option<Poller>>>,
}

struct State {
    name: String,
    replies: bool,
    accepts: AtomicUsize,
    datagrams: AtomicUsize,
}

impl Host {
    /// Serves TCP and UDP on a port, under the host's name.
    pub fn serve(&self, port: u16) -> Server {
        self.serve_as(self.name(), &Protocol::BOTH, port)
    }

    /// Serves some protocols on a port, under another name.
    pub fn serve_as(&self, name: &str, protocols: &[Protocol], port: u16) -> Server {
        Server::start(self, name, protocols, self.addresses(), port, true)
    }

    /// Serves TCP and UDP on further addresses of the host.
    pub fn serve_at(&self, name: &str, addresses: Addresses, port: u16) -> Server {
        Server::start(self, name, &Protocol::BOTH, addresses, port, true)
    }

    /// Counts datagrams on a port and never replies, like statsd.
    pub fn serve_silently(&self, port: u16) -> Server {
        Server::start(
            self,
            self.name(),
            &[Protocol::Udp],
            self.addresses(),
            port,
            false,
        )
    }
}

impl Server {
    fn start(
        host: &Host,
        name: &str,
        protocols: &[Protocol],
        addresses: Addresses,
        port: u16,
        replies: bool,
    ) -> Self {
        let sockets = |protocol| {
            let families = Family::BOTH
                .into_iter()
                .filter(move |_| protocols.contains(&protocol));
            families.map(move |family| {
                let address = (addresses.of(family), port).into();
                bind(host, protocol, address)
                    .unwrap_or_else(|error| panic!("{name} cannot serve {address}: {error}"))
            })
        };
        let listeners: Vec<_> = sockets(Protocol::Tcp)
            .chain(sockets(Protocol::Sctp))
            .map(TcpListener::from)
            .collect();
        let udp: Vec<_> = sockets(Protocol::Udp).map(UdpSocket::from).collect();

        let state = Arc::new(State {
            name: name.to_owned(),
            replies,
            accepts: AtomicUsize::new(0),
            datagrams: AtomicUsize::new(0),
        });
        let shared = Arc::clone(&state);
        let poller = Poller::spawn(move |stop| shared.run(&stop, &listeners, &udp));
        let server = Self {
            state,
            poller: Arc::new(Mutex::new(Some(poller))),
        };
        host.keep(server.clone());
        server
    }

    /// Closes its ports and its connections, as the death of its process would.
    pub fn stop(&self) {
        self.poller.lock().expect("not poisoned").take();
    }

    /// How often `accept` has returned.
    pub fn accepts(&self) -> usize {
        self.state.accepts.load(Ordering::Relaxed)
    }

    /// How many datagrams have arrived.
    pub fn datagrams(&self) -> usize {
        self.state.datagrams.load(Ordering::Relaxed)
    }
}

pub(super) fn bind(host: &Host, protocol: Protocol, address: SocketAddr) -> io::Result<Socket> {
    let socket = protocol.socket(host, address)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    if protocol != Protocol::Udp {
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

impl State {
    /// A failure on one connection or datagram is left for its client to notice.
    fn run(self: Arc<Self>, stop: &Stop, listeners: &[TcpListener], udp: &[UdpSocket]) {
        let files = || {
            listeners
                .iter()
                .map(AsFd::as_fd)
                .chain(udp.iter().map(AsFd::as_fd))
        };
        let mut connections: Vec<Weak<TcpStream>> = Vec::new();
        let mut buffer = vec![0; LARGEST_DATAGRAM];

        while stop.wait_for(files()).is_some() {
            for (stream, peer) in listeners
                .iter()
                .filter_map(|listener| listener.accept().ok())
            {
                self.accepts.fetch_add(1, Ordering::Relaxed);
                let (stream, greeting) = (Arc::new(stream), self.greeting(peer));
                connections.retain(|connection| connection.strong_count() > 0);
                connections.push(Arc::downgrade(&stream));
                thread::spawn(move || converse(&stream, &greeting));
            }
            for socket in udp {
                let _ = self.reply(socket, &mut buffer);
            }
        }

        // Closing alone is not enough: a child between fork and exec holds copies of these.
        for listener in listeners {
            let _ = SockRef::from(listener).shutdown(Shutdown::Both);
        }
        for connection in connections.iter().filter_map(Weak::upgrade) {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }

    fn reply(&self, socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<()> {
        let (length, peer) = socket.recv_from(buffer)?;
        self.datagrams.fetch_add(1, Ordering::Relaxed);
        match &buffer[..length] {
            _ if !self.replies => 0,
            QUESTION => socket.send_to(self.greeting(peer).as_bytes(), peer)?,
            other => socket.send_to(other, peer)?,
        };
        Ok(())
    }

    fn greeting(&self, peer: SocketAddr) -> String {
        format!("{} {peer}\n", self.name)
    }
}

fn converse(mut stream: &TcpStream, greeting: &str) -> io::Result<()> {
    // SCTP has no such option.
    let _ = stream.set_nodelay(true);
    let mut reader = BufReader::new(stream);
    loop {
        let received = reader.fill_buf()?;
        match received {
            [] => return Ok(()),
            QUESTION => stream.write_all(greeting.as_bytes())?,
            [b'G', b'E', b'T', b' ', b'/', ..] => {
                reader.lines().map_while(Result::ok).find(String::is_empty);
                let head = format!("HTTP/1.0 200 OK\r\nContent-Length: {}", greeting.len());
                return stream.write_all(format!("{head}\r\n\r\n{greeting}").as_bytes());
            }
            other => stream.write_all(other)?,
        }
        let length = received.len();
        reader.consume(length);
    }
}
