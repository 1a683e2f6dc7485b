//! A proxy's node, seen from its port on the switch.
//!
//! The switch puts bursts of raw frames into the node's receive ring, as a network card would. A
//! kernel thread of its own serves that ring, and so does all the node's work on them. A program on
//! the switch counts and drops what the node sends on.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{fs, thread};

use lb_tests::{Host, Lab, Node, SETTLE};
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::bind;
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};

use crate::Options;
use crate::frames::Device;
use crate::measure::{pin_task_to_core, task_cpu_time};
use crate::programs::{Hook, Programs};

/// Three full polls, which a veth's ring has room for.
pub const BURST: usize = 192;

pub struct Lane {
    /// The node's.
    pub uplink: Device,
    programs: Programs,
    sender: Socket,
    receiver: Pid,
    sent: u64,
}

impl Lane {
    /// A sink belongs where the node's packets arrive with no conversion between frames and skbs.
    pub fn open(lab: &Lab, node: &Node, sinks: &[Hook], options: &Options) -> Self {
        // A veth has a receive ring only with GRO or XDP.
        node.run("ethtool -K eth0 gro on");
        let port = Device::find(lab.router(), node.name());
        let mut programs = Programs::load(&options.floor, port);
        // Until it is told what to expect, the sink takes nothing that the lab sends.
        programs.expect(([0; 4], 1).into());
        let [near, far] = ["near", "far"].map(|end| format!("{end}-{}", node.name()));
        // With no link-local addresses the pair carries nothing of its own.
        lab.router().ip(&format!(
            "link add {near} type veth peer name {far}
             link set {near} addrgenmode none
             link set {far} addrgenmode none
             link set {near} up
             link set {far} up"
        ));
        let sender = lab.router().enter(|| {
            for &sink in sinks {
                programs.attach_sink(node.name(), sink);
            }
            programs.attach_feed(&far);
            packet_socket(&near, 0)
        });
        Self {
            uplink: Device::find(node, "eth0"),
            programs,
            sender,
            receiver: receive_on_own_thread(node, "eth0"),
            sent: 0,
        }
    }

    /// Makes the sink take the packets for `backend`. With port 0 it takes all that are forwarded.
    pub fn expect(&mut self, backend: SocketAddr) {
        self.programs.expect(backend);
        self.sent = 0;
    }

    /// Sends a burst, and waits until the sink has all of it.
    pub fn relay(&mut self, frames: impl Iterator<Item = impl AsRef<[u8]>>) {
        for frame in frames {
            self.sender.send(frame.as_ref()).expect("send a frame");
            self.sent += 1;
        }
        let start = Instant::now();
        while let delivered = self.programs.delivered()
            && delivered < self.sent
        {
            assert!(
                start.elapsed() < SETTLE,
                "{delivered} of {} packets left the node",
                self.sent
            );
            thread::sleep(Duration::from_micros(500));
        }
    }

    /// The seconds that the node has spent on its packets.
    pub fn cpu_time(&self) -> f64 {
        task_cpu_time(self.receiver)
    }
}

/// It receives the frames of `protocol`, an `ETH_P_*`, or with zero none.
pub fn packet_socket(device: &str, protocol: i32) -> Socket {
    let addresses = getifaddrs().expect("list the devices");
    let mut addresses = addresses.filter(|entry| entry.interface_name == device);
    let address = addresses.find_map(|entry| entry.address?.as_link_addr().copied());
    let protocol = Some(i32::from((protocol as u16).to_be()).into());
    let socket = Socket::new(Domain::PACKET, Type::RAW, protocol).expect("make a packet socket");
    bind(socket.as_raw_fd(), &address.expect("a link address")).expect("bind to a device");
    socket
}

/// Gives a veth's ring a kernel thread. It shares the sender's core and does not interrupt the
/// sender, so it finds whole bursts, as it would under load.
pub fn receive_on_own_thread(node: &Host, device: &str) -> Pid {
    let prefix = format!("napi/{device}-");
    let threads = || -> BTreeSet<i32> {
        let processes = fs::read_dir("/proc").expect("list the processes").flatten();
        let pollers = processes.filter(|process| {
            fs::read(process.path().join("comm"))
                .is_ok_and(|name| name.starts_with(prefix.as_bytes()))
        });
        pollers
            .filter_map(|process| process.file_name().to_str()?.parse().ok())
            .collect()
    };
    let others = threads();
    set_device(node, device, "threaded", 1);
    let [pid] = Vec::from_iter(&threads() - &others)[..] else {
        panic!("{} did not get exactly one new receive thread", node.name());
    };
    node.run(&format!("chrt --batch --pid 0 {pid}"));
    pin_task_to_core(Pid::from_raw(pid), 0);
    Pid::from_raw(pid)
}

/// Only a sysfs that is mounted inside the host shows its devices.
pub fn set_device(host: &Host, device: &str, setting: &str, value: u32) {
    let write = format!("echo {value} > /sys/class/net/{device}/{setting}");
    host.run(&format!(
        "unshare --mount sh -c 'mount -t sysfs sysfs /sys && {write}'"
    ));
}
