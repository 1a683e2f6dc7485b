//! Sockets that belong to a node.
//!
//! A socket's cgroup is that of the process that made it, for good. Each node therefore has a small
//! process in its cgroup that makes sockets and hands them over. Socket hooks see them as they
//! would on a real node, pods' sockets included, while clients and servers stay in the test.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use socket2::{Domain, Protocol, Socket, Type};

use super::daemon::spawn_supervised;
use super::programs::own_binary;
use super::{Cgroup, Netns};

/// A request is domain, type and protocol, with a namespace. A reply is an errno, or a socket.
type Message = [i32; 3];

pub(crate) struct SocketFactory {
    channel: Mutex<Socket>,
    process: Child,
}

impl SocketFactory {
    pub(crate) fn start(cgroup: &Cgroup) -> Self {
        let (ours, theirs) =
            Socket::pair(Domain::UNIX, Type::SEQPACKET, None).expect("make a socket pair");
        let mut command = Command::new(own_binary("lab-sockets"));
        // It must not keep the pipe of whoever reads the lab's output open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        cgroup.adopt(command.stdin(OwnedFd::from(theirs)));
        Self {
            channel: Mutex::new(ours),
            process: spawn_supervised(command),
        }
    }

    pub(crate) fn socket(
        &self,
        netns: &Netns,
        domain: Domain,
        kind: Type,
        protocol: Option<Protocol>,
    ) -> io::Result<Socket> {
        let request = [domain.into(), kind.into(), protocol.map_or(0, i32::from)];
        let channel = self.channel.lock().expect("nothing panics under this lock");
        send(channel.as_fd(), request, Some(netns.as_fd()))?;
        match receive(channel.as_fd())? {
            Some((_, Some(socket))) => Ok(socket.into()),
            Some(([errno, ..], None)) => Err(io::Error::from_raw_os_error(errno)),
            None => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl Drop for SocketFactory {
    fn drop(&mut self) {
        // Either fails only if the process is gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The factory's side: answers requests on standard input until the lab closes it.
pub fn serve_sockets() -> io::Result<()> {
    let channel = io::stdin();
    while let Some(([domain, kind, protocol], Some(netns))) = receive(channel.as_fd())? {
        setns(netns, CloneFlags::CLONE_NEWNET)?;
        match Socket::new(domain.into(), kind.into(), Some(protocol.into())) {
            Ok(socket) => send(channel.as_fd(), [0; 3], Some(socket.as_fd()))?,
            Err(error) => send(
                channel.as_fd(),
                [error.raw_os_error().unwrap_or(0), 0, 0],
                None,
            )?,
        }
    }
    Ok(())
}

fn send(channel: BorrowedFd, message: Message, file: Option<BorrowedFd>) -> io::Result<()> {
    let files = file.map(|file| [file.as_raw_fd()]);
    let rights = files.as_ref().map(|files| ControlMessage::ScmRights(files));
    let bytes = [IoSlice::new(bytemuck::bytes_of(&message))];
    sendmsg::<()>(
        channel.as_raw_fd(),
        &bytes,
        rights.as_slice(),
        MsgFlags::empty(),
        None,
    )?;
    Ok(())
}

fn receive(channel: BorrowedFd) -> io::Result<Option<(Message, Option<OwnedFd>)>> {
    let mut message = Message::default();
    let mut bytes = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut message))];
    let mut control = nix::cmsg_space!(RawFd);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let received = recvmsg::<()>(channel.as_raw_fd(), &mut bytes, Some(&mut control), flags)?;
    if received.bytes == 0 {
        return Ok(None);
    }
    let file = received.cmsgs()?.find_map(|control| match control {
        // SAFETY: the kernel has just installed this descriptor, and nothing else knows of it.
        ControlMessageOwned::ScmRights(files) => Some(unsafe { OwnedFd::from_raw_fd(files[0]) }),
        _ => None,
    });
    Ok(Some((message, file)))
}
