//! Finding and destroying sockets through `sock_diag`.

use anyhow::Result;
use netlink_packet_sock_diag::{
    SOCK_DESTROY, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, SocketId, StateFlags},
};
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    sys::{Socket, protocols::NETLINK_SOCK_DIAG},
};

/// Destroys the connected UDP sockets whose cookie `is_doomed`, and returns how many.
pub fn destroy_connected_udp(is_doomed: impl Fn(u64) -> bool) -> Result<usize> {
    let socket = Socket::new(NETLINK_SOCK_DIAG)?;
    let mut destroyed = 0;
    for (family, any) in [
        (libc::AF_INET as u8, SocketId::new_v4()),
        (libc::AF_INET6 as u8, SocketId::new_v6()),
    ] {
        let mut doomed = Vec::new();
        exchange(&socket, request(family, any), None, |id| {
            if is_doomed(u64::from_ne_bytes(id.cookie)) {
                doomed.push(id);
            }
        })?;
        for id in doomed {
            exchange(&socket, request(family, id), Some(SOCK_DESTROY), drop)?;
            destroyed += 1;
        }
    }
    Ok(destroyed)
}

fn request(family: u8, socket_id: SocketId) -> InetRequest {
    InetRequest {
        family,
        protocol: libc::IPPROTO_UDP as u8,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::ESTABLISHED,
        socket_id,
    }
}

/// Sends `command`, or without one asks for a dump, and reads to the end of the answer.
fn exchange(
    socket: &Socket,
    request: InetRequest,
    command: Option<u16>,
    mut found: impl FnMut(SocketId),
) -> Result<()> {
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    message.finalize();
    message.header.message_type = command.unwrap_or(message.header.message_type);
    message.header.flags = NLM_F_REQUEST
        | if command.is_some() {
            NLM_F_ACK
        } else {
            NLM_F_DUMP
        };
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let reply = NetlinkMessage::<SockDiagMessage>::deserialize(rest)?;
            rest = rest
                .get(reply.header.length.next_multiple_of(4) as usize..)
                .unwrap_or_default();
            match reply.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => {
                    found(response.header.socket_id)
                }
                // A socket that closed in the meantime is as good as destroyed.
                NetlinkPayload::Error(error)
                    if ![0, libc::ENOENT, libc::ESTALE].contains(&-error.raw_code()) =>
                {
                    return Err(error.to_io().into());
                }
                _ => return Ok(()),
            }
        }
    }
}
