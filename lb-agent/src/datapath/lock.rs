//! One agent to a node, whatever its flags.
//!
//! The lock is the name of an abstract Unix socket. That belongs to the network namespace, which is
//! what two agents would fight over, and it goes with the process that holds it.

use std::{
    io::{self, Read, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::geteuid,
};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{problem::Problem, source::printable};

const NAME: &str = "holdfast-agent";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// Holds the lock for as long as this process lives, unless another agent has it.
pub fn take(bpffs: &Path) -> Result<Result<(), Problem>> {
    let listener = match UnixListener::bind_addr(&SocketAddr::from_abstract_name(NAME)?) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            let Some(holder) = holder() else {
                tracing::warn!(
                    "something that is no agent holds the socket @{NAME}, so a second agent would go unnoticed"
                );
                return Ok(Ok(()));
            };
            return Ok(Err(Problem::new(
                format!("an agent is running on this node already: {holder}"),
                "stop it first",
            )));
        }
        listener => listener.with_context(|| format!("cannot bind the socket @{NAME}"))?,
    };
    let introduction = format!(
        "version {}, with its pins in {}",
        env!("CARGO_PKG_VERSION"),
        bpffs.display()
    );
    std::thread::Builder::new()
        .name("lock".into())
        .spawn(move || {
            loop {
                match listener.accept() {
                    Ok((mut caller, _)) => _ = caller.write_all(introduction.as_bytes()),
                    Err(_) => std::thread::sleep(ANSWER_TIMEOUT),
                }
            }
        })?;
    Ok(Ok(()))
}

/// Anyone on the node's network can bind the name, so only root and our own user are believed.
fn holder() -> Option<String> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None).ok()?;
    socket.set_write_timeout(Some(ANSWER_TIMEOUT)).ok()?;
    socket.set_read_timeout(Some(ANSWER_TIMEOUT)).ok()?;
    socket
        .connect(&SockAddr::unix(format!("\0{NAME}")).ok()?)
        .ok()?;
    let peer = getsockopt(&socket, PeerCredentials).ok()?;
    if peer.uid() != 0 && peer.uid() != geteuid().as_raw() {
        return None;
    }
    let mut introduction = String::new();
    if UnixStream::from(socket)
        .take(1024)
        .read_to_string(&mut introduction)
        .is_err()
    {
        introduction = "which does not answer".to_owned();
    }
    Some(match peer.pid() {
        0 => format!(
            "a process in another container, {}",
            printable(&introduction)
        ),
        pid => format!("process {pid}, {}", printable(&introduction)),
    })
}
