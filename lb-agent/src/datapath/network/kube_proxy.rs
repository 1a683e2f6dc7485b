//! Whether kube-proxy's rules are on the node. They would translate the node's own packets before
//! those reach the host link, and may be stale.

use std::{fs, io};

use rtnetlink::{
    packet_core::{DefaultNla, Emitable, NLM_F_REQUEST, NLMSG_ERROR, NetlinkHeader},
    sys::{Socket, protocols::NETLINK_NETFILTER},
};

const GET_CHAIN: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETCHAIN) as u16;
// Attribute numbers, from linux/netfilter/nf_tables.h.
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
/// The table and the chain in nftables mode, and in iptables mode over nftables.
const CHAINS: [(&str, &str); 2] = [("kube-proxy", "services"), ("nat", "KUBE-SERVICES")];
const LEGACY_TABLE_LISTS: [&str; 2] = ["/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"];

/// We do not read the rules of legacy iptables, so any NAT table there counts.
pub fn may_have_rules() -> bool {
    let has_legacy_nat = |list| {
        fs::read_to_string(list).is_ok_and(|tables| tables.lines().any(|name| name == "nat"))
    };
    let in_family = |family: i32| {
        let mut chains = CHAINS.into_iter();
        chains.any(|(table, chain)| has_chain(family as u8, table, chain).unwrap_or(false))
    };
    LEGACY_TABLE_LISTS.into_iter().any(has_legacy_nat)
        || in_family(libc::NFPROTO_IPV4)
        || in_family(libc::NFPROTO_IPV6)
}

fn has_chain(family: u8, table: &str, chain: &str) -> io::Result<bool> {
    let name = |kind, name: &str| DefaultNla::new(kind, [name.as_bytes(), &[0]].concat());
    let names = [name(CHAIN_TABLE, table), name(CHAIN_NAME, chain)];
    // `struct nfgenmsg`, then the attributes.
    let body = [vec![family, 0, 0, 0], emit(&names.as_slice())].concat();
    let mut header = NetlinkHeader::default();
    header.length = (header.buffer_len() + body.len()) as u32;
    (header.message_type, header.flags) = (GET_CHAIN, NLM_F_REQUEST);

    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(&[emit(&header), body].concat(), 0)?;
    let (reply, _) = socket.recv_from_full()?;
    Ok(reply.get(4..6) != Some(&NLMSG_ERROR.to_ne_bytes()))
}

fn emit(part: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; part.buffer_len()];
    part.emit(&mut bytes);
    bytes
}
