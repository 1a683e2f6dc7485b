//! Thousands of live backends for the price of one socket: a node that answers for a whole subnet.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener};
use std::thread;

use lb_tests::{Addresses, Endpoint, Family, Host, Lab, Node};
use serde_json::json;
use socket2::{Domain, Socket, Type};

/// Parts of the cluster CIDR that no node's pods use.
const V4: Ipv4Addr = Ipv4Addr::new(10, 244, 128, 0);
const V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0x244, 0x8000, 0, 0, 0, 0, 0);
/// How many addresses of each family a farm has.
pub const SIZE: usize = 32_000;

/// Connections that a greeter keeps open, so that their clients can finish.
const KEPT_OPEN: usize = 256;

/// A TCP server on all addresses of a host, until dropped. It answers the lab's question before it
/// is asked, under the name of the address that was dialled, and so needs only one thread.
pub struct Greeter(Socket);

pub struct Farm {
    pub node_addresses: Addresses,
    node_name: String,
    _greeters: Vec<Greeter>,
}

impl Farm {
    pub fn start(lab: &Lab, node: &Node, ports: impl IntoIterator<Item = u16>) -> Self {
        for (family, subnet) in Family::BOTH
            .into_iter()
            .zip([format!("{V4}/17"), format!("{V6}/64")])
        {
            node.ip(&format!("route add local {subnet} dev lo"));
            let via = node.address(family);
            for other in lab
                .nodes()
                .iter()
                .filter(|other| other.name() != node.name())
            {
                other.ip(&format!("route add {subnet} via {via}"));
            }
        }
        let serve = |port| Greeter::start(node, port);
        Self {
            node_addresses: node.addresses(),
            node_name: node.name().to_owned(),
            _greeters: ports.into_iter().map(serve).collect(),
        }
    }

    pub fn addresses(number: usize) -> Addresses {
        assert!(number < SIZE, "a farm has no backend {number}");
        Addresses {
            v4: Ipv4Addr::from_bits(V4.to_bits() + 1 + number as u32),
            v6: Ipv6Addr::from_bits(V6.to_bits() + 1 + number as u128),
        }
    }

    pub fn endpoint(&self, number: usize) -> Endpoint {
        Endpoint::at(Self::addresses(number)).patch(json!({ "nodeName": self.node_name }))
    }
}

impl Greeter {
    pub fn start(host: &Host, port: u16) -> Self {
        let listen = || {
            let socket = host.socket(Domain::IPV6, Type::STREAM, None)?;
            socket.set_only_v6(false)?;
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
            socket.listen(libc::SOMAXCONN)?;
            io::Result::Ok((socket.try_clone()?.into(), socket))
        };
        let (listener, socket) = listen().expect("listen");
        thread::spawn(move || greet(&listener));
        Self(socket)
    }

    /// Closes the port, which fails `accept` and so ends the thread.
    pub fn stop(&self) {
        // It fails only if the port is closed already.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Drop for Greeter {
    fn drop(&mut self) {
        self.stop();
    }
}

fn greet(listener: &TcpListener) {
    let mut open = VecDeque::new();
    while let Ok((mut stream, peer)) = listener.accept() {
        if let Ok(dialled) = stream.local_addr() {
            // A client that has gone needs no answer.
            let _ =
                stream.write_all(format!("{} {peer}\n", dialled.ip().to_canonical()).as_bytes());
        }
        open.push_front(stream);
        open.truncate(KEPT_OPEN);
    }
}
