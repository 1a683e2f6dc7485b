//! A tunnel with no Ethernet header: a TUN device whose packets cross the node network in UDP.
//!
//! It stands in for IPIP and WireGuard, which not every kernel is built with.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::socket::{setsockopt, sockopt};

use super::{PODS, node_addresses};
use crate::traffic::Poller;
use crate::{Family, Host};

const DEVICE: &str = "tun0";
const PORT: u16 = 8285;
const RECEIVE_BUFFER: usize = 8 << 20;

/// Relays until dropped.
pub(crate) struct Tunnel {
    _relay: Poller,
}

impl Tunnel {
    pub(super) fn open(node: &Host) -> Self {
        // Made outside the node's cgroup: socket hooks do not see a kernel tunnel either.
        let (device, socket) = node.netns().enter(|| {
            let socket = UdpSocket::bind(node.port(Family::V4, PORT)).expect("bind the tunnel");
            setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER).expect("size a buffer");
            (create_device().expect("make a TUN device"), socket)
        });
        let relay = Poller::spawn(move |stop| {
            let mut packet = [0; 2048];
            while let Some(ready) = stop.wait_for([device.as_fd(), socket.as_fd()]) {
                // A packet that cannot be passed on is lost, as on any link.
                if ready[0]
                    && let Ok(length) = (&device).read(&mut packet)
                    && let Some(peer) = peer_for(&packet[..length])
                {
                    let _ = socket.send_to(&packet[..length], (node_addresses(peer).v4, PORT));
                }
                if ready[1]
                    && let Ok(length) = socket.recv(&mut packet)
                {
                    let _ = (&device).write(&packet[..length]);
                }
            }
        });
        Self { _relay: relay }
    }
}

fn create_device() -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    let ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags },
    };
    request.ifr_name[..DEVICE.len()].copy_from_slice(bytemuck::cast_slice(DEVICE.as_bytes()));
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The node whose pod subnet a packet is addressed to.
fn peer_for(packet: &[u8]) -> Option<u8> {
    let (destination, node, family) = if packet.first()? >> 4 == 4 {
        let address = Ipv4Addr::from_octets(*packet.get(16..)?.first_chunk()?);
        (address.into(), address.octets()[2], Family::V4)
    } else {
        let address = Ipv6Addr::from_octets(*packet.get(24..)?.first_chunk()?);
        (address.into(), address.octets()[5], Family::V6)
    };
    PODS.of(family)
        .contains::<&IpAddr>(&destination)
        .then_some(node)
}
