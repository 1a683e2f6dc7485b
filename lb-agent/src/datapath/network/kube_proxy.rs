//! Whether kube-proxy's rules are on the node. They would translate the node's own packets before
//! those reach the host link, and may be stale.

use std::fs;

use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use crate::netlink;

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
        CHAINS.into_iter().any(|(table, chain)| {
            let names = [(CHAIN_TABLE, table), (CHAIN_NAME, chain)];
            let (kind, body) = netlink::nftables(libc::NFT_MSG_GETCHAIN, family as u8, &names);
            netlink::get(NETLINK_NETFILTER, kind, &body).is_ok()
        })
    };
    LEGACY_TABLE_LISTS.into_iter().any(has_legacy_nat)
        || in_family(libc::NFPROTO_IPV4)
        || in_family(libc::NFPROTO_IPV6)
}
