//! The socket hooks, which serve the node's own processes.

mod diag;

use std::os::{
    fd::{AsFd, AsRawFd, OwnedFd},
    unix::fs::MetadataExt,
};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya_obj::generated::bpf_attach_type::{self, *};
use lb_common::{Backend, Connection, FrontendKey, maps};

use super::{
    Repairs,
    link::{self, Hook, Link},
    load::program_fd,
    maps::{
        Maps,
        table::{Map, Table},
    },
    pins::Pins,
    preflight::Cgroup,
};
use crate::problem::Problem;

/// Those that undo a rewrite come before those that make one.
const HOOKS: [(&str, bpf_attach_type); 9] = [
    ("release", BPF_CGROUP_INET_SOCK_RELEASE),
    ("peername4", BPF_CGROUP_INET4_GETPEERNAME),
    ("peername6", BPF_CGROUP_INET6_GETPEERNAME),
    ("recvmsg4", BPF_CGROUP_UDP4_RECVMSG),
    ("recvmsg6", BPF_CGROUP_UDP6_RECVMSG),
    ("sendmsg4", BPF_CGROUP_UDP4_SENDMSG),
    ("sendmsg6", BPF_CGROUP_UDP6_SENDMSG),
    ("connect4", BPF_CGROUP_INET4_CONNECT),
    ("connect6", BPF_CGROUP_INET6_CONNECT),
];

pub struct SocketHooks {
    /// Each with its program.
    links: Vec<(Link, OwnedFd)>,
    connected: Table<u64, Connection>,
    problem: Option<Problem>,
    /// The links are made again through its descriptor.
    _cgroup: Cgroup,
}

impl SocketHooks {
    /// Attaches all the hooks, or none that was not there before.
    pub fn attach(ebpf: &Ebpf, cgroup: Cgroup, maps: &Maps, pins: &Pins) -> Result<Self> {
        let pinned_before = pins.names()?;
        // A cgroup's id is the number of its folder's inode.
        let (target, target_id) = (
            cgroup.folder.as_raw_fd() as u32,
            cgroup.folder.metadata()?.ino() as u32,
        );
        let mut links: Vec<(Link, OwnedFd)> = Vec::new();
        for (name, kind) in HOOKS {
            let program = program_fd(ebpf, &format!("lb_{name}"))?;
            match Link::establish(
                Hook {
                    name: name.to_owned(),
                    kind,
                    target,
                    target_id,
                    flags: 0,
                },
                program,
                pins,
            ) {
                Ok(link) => links.push((link, program.try_clone_to_owned()?)),
                Err(error) => {
                    let mut new = links
                        .iter()
                        .map(|(link, _)| link.pin())
                        .filter(|pin| !pinned_before.iter().any(|old| old == pin));
                    new.try_for_each(|pin| link::remove(pin, pins))?;
                    return Err(error).with_context(|| {
                        format!(
                            "cannot attach {name} to the cgroup {}; check --cgroup-root",
                            cgroup.path.display()
                        )
                    });
                }
            }
        }
        Ok(Self {
            links,
            connected: maps.table(maps::CONNECTED),
            problem: cgroup.problem(),
            _cgroup: cgroup,
        })
    }

    pub fn problem(&self) -> Option<&Problem> {
        self.problem.as_ref()
    }

    pub fn audit(&mut self, pins: &Pins) -> Result<Repairs> {
        self.links
            .iter_mut()
            .try_fold(Repairs::default(), |sum, (link, program)| {
                Ok(sum + link.audit(program.as_fd(), pins)?)
            })
    }

    /// A connected UDP socket has its backend's address built in. Destroying it fails its next call
    /// once, upon which applications connect again.
    pub fn disconnect_stale(&self, is_stale: impl Fn(&FrontendKey, &Backend) -> bool) {
        let is_stale = |cookie| {
            self.connected
                .get(&cookie)
                .is_some_and(|connection| is_stale(&connection.frontend, &connection.backend))
        };
        match diag::destroy_connected_udp(is_stale) {
            Ok(0) => {}
            Ok(sockets) => tracing::info!(
                sockets,
                "disconnected UDP sockets of the node whose backend has gone"
            ),
            Err(error) => tracing::warn!(
                "cannot disconnect the node's UDP sockets from backends that have gone: {error:#}; the kernel needs CONFIG_INET_DIAG_DESTROY"
            ),
        }
    }
}
