//! The sockets by which an agent reaches the others on its link.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpStream, UdpSocket};

use super::{Link, message::Ends};

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

pub struct Sockets {
    /// On the node's address. Everything is sent from it.
    own: UdpSocket,
    hellos: UdpSocket,
    address: IpAddr,
    everybody: SocketAddr,
}

impl Sockets {
    pub fn open(link: &Link, port: u16) -> io::Result<Self> {
        let everybody = match link.address {
            IpAddr::V4(_) => SocketAddr::from((Ipv4Addr::BROADCAST, port)),
            IpAddr::V6(_) => SocketAddrV6::new(ALL_NODES, port, 0, link.ifindex).into(),
        };
        let bind = |address: SocketAddr| {
            let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
            socket.set_nonblocking(true)?;
            socket.set_broadcast(true)?;
            socket.bind_device(Some(link.name.as_bytes()))?;
            socket.bind(&address.into())?;
            UdpSocket::from_std(socket.into())
        };
        Ok(Self {
            own: bind((link.address, port).into())?,
            hellos: bind(everybody)?,
            address: link.address,
            everybody,
        })
    }

    /// With `None` it goes to everybody. A datagram that cannot be sent is lost like any other.
    pub fn send(&self, datagram: &[u8], to: Option<IpAddr>) {
        let to = to.map_or(self.everybody, |to| (to, self.everybody.port()).into());
        let _ = socket2::SockRef::from(&self.own).send_to(datagram, &to.into());
    }

    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Ends)> {
        loop {
            let (socket, to) = tokio::select! {
                ready = self.own.readable() => ready.map(|()| (&self.own, Some(self.address)))?,
                ready = self.hellos.readable() => ready.map(|()| (&self.hellos, None))?,
            };
            match socket.try_recv_from(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => {
                    return result.map(|(length, from)| {
                        (
                            length,
                            Ends {
                                from: from.ip(),
                                to,
                            },
                        )
                    });
                }
            }
        }
    }
}

/// Whether a node's kernel answers a SYN, which it does however its agent fares.
pub async fn probe(address: SocketAddr, patience: Duration) -> bool {
    match tokio::time::timeout(patience, TcpStream::connect(address)).await {
        Ok(Ok(_)) => true,
        Ok(Err(error)) => error.kind() == io::ErrorKind::ConnectionRefused,
        Err(_) => false,
    }
}
