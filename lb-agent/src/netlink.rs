//! Netlink requests in the families for which `rtnetlink` has no messages: nftables, conntrack and XFRM.

use std::io;

use rtnetlink::{
    packet_core::{
        DefaultNla, Emitable, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkHeader,
        NlasIterator,
    },
    sys::Socket,
};

const HEADER: usize = size_of::<libc::nlmsghdr>();

/// Calls `visit` with the body of each message of the answer.
pub fn dump(protocol: isize, kind: u16, body: &[u8], visit: impl FnMut(&[u8])) -> io::Result<()> {
    exchange(protocol, kind, NLM_F_DUMP, body, visit)
}

/// Asks for one object, and returns the body of the answer.
pub fn get(protocol: isize, kind: u16, body: &[u8]) -> io::Result<Vec<u8>> {
    let mut answer = Vec::new();
    exchange(protocol, kind, 0, body, |body| answer = body.into())?;
    Ok(answer)
}

fn exchange(
    protocol: isize,
    kind: u16,
    flags: u16,
    body: &[u8],
    mut visit: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut header = NetlinkHeader::default();
    header.length = (HEADER + body.len()) as u32;
    (header.message_type, header.flags) = (kind, NLM_F_REQUEST | flags);
    let socket = Socket::new(protocol)?;
    socket.send(&[&emit(&header), body].concat(), 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Some(length) = bytes_at(rest, 0).map(u32::from_ne_bytes) {
            let body = rest.get(HEADER..length as usize);
            let body = body.ok_or(io::ErrorKind::InvalidData)?;
            match bytes_at(rest, 4).map(u16::from_ne_bytes) {
                Some(NLMSG_DONE) => return Ok(()),
                Some(NLMSG_ERROR) => {
                    let code = bytes_at(body, 0).map_or(0, i32::from_ne_bytes);
                    return Err(io::Error::from_raw_os_error(-code));
                }
                _ => visit(body),
            }
            rest = (rest.get(length.next_multiple_of(4) as usize..)).unwrap_or_default();
        }
        if flags & NLM_F_DUMP == 0 {
            return Ok(());
        }
    }
}

/// The type and the body of a request to nftables, whose attributes are these names.
pub fn nftables(message: i32, family: u8, names: &[(u16, &str)]) -> (u16, Vec<u8>) {
    let name =
        |&(kind, name): &(u16, &str)| DefaultNla::new(kind, [name.as_bytes(), &[0]].concat());
    let names: Vec<_> = names.iter().map(name).collect();
    // `struct nfgenmsg` comes first.
    let body = [vec![family, 0, 0, 0], emit(&names.as_slice())].concat();
    ((libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16, body)
}

/// Attributes one after the other, by their types and values.
pub fn nest<const N: usize>(attributes: [(u16, Vec<u8>); N]) -> Vec<u8> {
    let attributes = attributes.map(|(kind, value)| DefaultNla::new(kind, value));
    emit(&attributes.as_slice())
}

fn emit(part: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; part.buffer_len()];
    part.emit(&mut bytes);
    bytes
}

pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    let attributes = NlasIterator::new(bytes).map_while(Result::ok);
    attributes.map(|attribute| {
        let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
        (
            kind,
            &attribute.into_inner()[size_of::<libc::nlattr>()..length],
        )
    })
}

/// The value at the end of a path through nested attributes. Empty if it is absent.
pub fn find<'a>(bytes: &'a [u8], path: &[u16]) -> &'a [u8] {
    path.iter().fold(bytes, |bytes, wanted| {
        let found = attributes(bytes).find(|(kind, _)| kind == wanted);
        found.map_or(&[], |(_, value)| value)
    })
}

pub fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
