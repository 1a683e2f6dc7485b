//! Anything with a network stack of its own: a node, a pod, the router or the outside client.

use std::ffi::OsStr;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use ipnet::IpNet;
use socket2::{Domain, Socket, Type};

use crate::system::{Cgroup, Daemon, Netns, SocketFactory, output_of};
use crate::traffic::RecentPorts;
use crate::{Addresses, Family, Server};

/// A cheap handle to a host. Servers and daemons started on it last as long as the host does.
#[derive(Clone)]
pub struct Host(Arc<Inner>);

struct Inner {
    name: String,
    addresses: Addresses,
    netns: Netns,
    machine: Arc<Machine>,
    servers: Mutex<Vec<Server>>,
    daemons: Mutex<Vec<Arc<Daemon>>>,
    udp_ports: RecentPorts,
}

/// What a node shares with its pods.
pub(crate) struct Machine {
    /// Daemons, which lose power with the node.
    pub(crate) daemons: Cgroup,
    /// The test's own sockets and commands, which must keep working to observe that.
    visitors: Cgroup,
    sockets: SocketFactory,
}

impl Machine {
    pub(crate) fn new(cgroup: &Cgroup) -> Arc<Self> {
        let visitors = cgroup.child("visitors");
        let sockets = SocketFactory::start(&visitors);
        Arc::new(Self {
            daemons: cgroup.child("daemons"),
            visitors,
            sockets,
        })
    }
}

impl Host {
    pub(crate) fn create(name: &str, addresses: Addresses, machine: &Arc<Machine>) -> Self {
        Self(Arc::new(Inner {
            name: name.to_owned(),
            addresses,
            netns: Netns::create(name),
            machine: Arc::clone(machine),
            servers: Mutex::default(),
            daemons: Mutex::default(),
            udp_ports: RecentPorts::default(),
        }))
    }

    /// Its name, which is also that of its network namespace.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its primary addresses.
    pub fn addresses(&self) -> Addresses {
        self.0.addresses
    }

    /// Its primary address in one family.
    pub fn address(&self, family: Family) -> IpAddr {
        self.0.addresses.of(family)
    }

    /// A port on its primary address.
    pub fn port(&self, family: Family, port: u16) -> SocketAddr {
        (self.address(family), port).into()
    }

    /// The cgroup that its sockets and commands belong to.
    pub fn cgroup(&self) -> &Path {
        self.0.machine.visitors.path()
    }

    /// A new socket, as a process on this host would get it.
    pub fn socket(
        &self,
        domain: Domain,
        kind: Type,
        protocol: Option<socket2::Protocol>,
    ) -> io::Result<Socket> {
        self.0
            .machine
            .sockets
            .socket(&self.0.netns, domain, kind, protocol)
    }

    /// Runs `work` on a thread in its network namespace, but outside its cgroup.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.0.netns.enter(work)
    }

    /// A command that runs on this host.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.0.netns.command(program);
        self.0.machine.visitors.adopt(&mut command);
        command
    }

    /// Runs a shell command line, which must succeed, and returns its output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        match output_of(self.command("sh").args(["-c", line]), "") {
            Ok(output) => output,
            Err(error) => panic!("on {}: {error}", self.name()),
        }
    }

    /// Runs `ip` commands, one a line, and waits until the host's addresses are usable.
    pub fn ip(&self, script: &str) {
        self.0.netns.batch("ip", script);
        self.wait_for_addresses();
    }

    /// Gives `eth0` another address, which the host uses only when told to.
    pub fn add_alias(&self, alias: IpNet) {
        self.ip(&format!("address add {alias} dev eth0 preferred_lft 0"));
    }

    /// Loads nftables rules.
    pub fn nft(&self, script: &str) {
        self.0.netns.nft(script);
    }

    /// Sets a value under `/proc/sys/net`, such as `ipv4/ip_local_port_range`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.0.netns.sysctls(&[(name, value)]);
    }

    /// Starts a long-running program.
    pub fn spawn(&self, program: &Path, args: Vec<String>) -> Arc<Daemon> {
        self.spawn_in(self.0.machine.daemons.clone(), program, args)
    }

    pub(crate) fn spawn_in(
        &self,
        cgroup: Cgroup,
        program: &Path,
        args: Vec<String>,
    ) -> Arc<Daemon> {
        let file_name = program.file_name().expect("a program has a name");
        let name = format!("{}/{}", self.name(), file_name.display());
        let (netns, program) = (self.0.netns.clone(), program.to_owned());
        let daemon = Arc::new(Daemon::spawn(name, move || {
            let mut command = netns.command(&program);
            cgroup.adopt(command.args(&args));
            command
        }));
        self.0
            .daemons
            .lock()
            .expect("not poisoned")
            .push(Arc::clone(&daemon));
        daemon
    }

    pub(crate) fn keep(&self, server: Server) {
        self.0.servers.lock().expect("not poisoned").push(server);
    }

    /// Ends its servers and daemons.
    pub(crate) fn halt(&self) {
        self.0.halt();
    }

    pub(crate) fn netns(&self) -> &Netns {
        &self.0.netns
    }

    pub(crate) fn udp_ports(&self) -> &RecentPorts {
        &self.0.udp_ports
    }

    pub(crate) fn machine(&self) -> &Arc<Machine> {
        &self.0.machine
    }
}

impl Inner {
    fn halt(&self) {
        self.servers
            .lock()
            .expect("not poisoned")
            .drain(..)
            .for_each(|server| server.stop());
        self.daemons
            .lock()
            .expect("not poisoned")
            .drain(..)
            .for_each(|daemon| daemon.kill());
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.halt();
    }
}
