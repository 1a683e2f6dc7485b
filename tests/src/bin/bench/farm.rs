//! Thousands of live backends for the price of one socket: a node that answers for a whole subnet.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::{io, thread};

use lb_tests::{Addresses, Endpoint, Family, Lab, Node};
use serde_json::json;
use socket2::{Domain, Socket, Type};

/// Parts of the cluster CIDR that no node's pods use.
const V4: Ipv4Addr = Ipv4Addr::new(10, 244, 128, 0);
const V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0x244, 0x8000, 0, 0, 0, 0, 0);
/// How many addresses of each family a farm has.
pub const SIZE: usize = 32_000;

/// Its TCP servers speak the lab's protocol, each under the name of the address that was dialled.
pub struct Farm {
    node_name: String,
    listeners: Vec<Socket>,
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
        let serve = |port| listen(node, port).expect("serve a farm");
        Self {
            node_name: node.name().to_owned(),
            listeners: ports.into_iter().map(serve).collect(),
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

impl Drop for Farm {
    fn drop(&mut self) {
        for listener in &self.listeners {
            // This fails `accept`, which ends the listener's thread.
            let _ = listener.shutdown(Shutdown::Both);
        }
    }
}

fn listen(node: &Node, port: u16) -> io::Result<Socket> {
    let socket = node.socket(Domain::IPV6, Type::STREAM, None)?;
    socket.set_only_v6(false)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    socket.listen(1024)?;
    let listener = TcpListener::from(socket.try_clone()?);
    thread::spawn(move || {
        while let Ok((stream, peer)) = listener.accept() {
            thread::spawn(move || greet(&stream, peer));
        }
    });
    Ok(socket)
}

fn greet(mut stream: &TcpStream, peer: SocketAddr) -> io::Result<()> {
    let greeting = format!("{} {peer}\n", stream.local_addr()?.ip().to_canonical());
    while stream.read(&mut [0; 64])? > 0 {
        stream.write_all(greeting.as_bytes())?;
    }
    Ok(())
}
