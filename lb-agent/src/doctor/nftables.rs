//! Reading the host's firewall through netlink, since the image has no `nft`. This covers
//! iptables-nft too. Ports inside named or anonymous sets are not looked at.

use std::{collections::BTreeSet, io, ops::RangeInclusive};

use rtnetlink::{
    packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR},
    sys::{Socket, protocols::NETLINK_NETFILTER},
};

use crate::source::printable;

/// Kubernetes' default.
const NODE_PORTS: RangeInclusive<u16> = 30_000..=32_767;

const GET_RULES: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETRULE) as u16;
/// `struct nlmsghdr`, then `struct nfgenmsg`.
const HEADERS: usize = 20;

// Attribute numbers, from linux/netfilter/nf_tables.h.
const RULE_TABLE: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const DATA_VALUE: u16 = 1;
const CT_KEY: u16 = 2;
const BITWISE_MASK: u16 = 4;
const PAYLOAD_BASE: u16 = 2;
const PAYLOAD_OFFSET: u16 = 3;
const CMP_DATA: u16 = 3;
const RANGE_FROM: u16 = 3;
const MATCH_NAME: u16 = 1;
const MATCH_INFO: u16 = 3;

const DESTINATION_PORT_OFFSET: u32 = 2;
const IPS_DST_NAT: u32 = 1 << 5;
// In `struct xt_conntrack_mtinfo3` and `struct xt_tcp`.
const XT_STATE_MASK_OFFSET: usize = 150;
const XT_STATE_DNAT: u16 = 1 << 7;
const XT_DESTINATION_PORT_OFFSET: usize = 4;

/// Chains are named with their table. kube-proxy's own are left out.
#[derive(Debug, Default)]
pub struct Ruleset {
    pub has_kube_proxy: bool,
    pub matching_dnat: BTreeSet<String>,
    pub matching_node_ports: BTreeSet<String>,
}

/// What a rule has loaded, and the next expression tests.
#[derive(Clone, Copy)]
enum Loaded {
    ConntrackStatus,
    DestinationPort,
    Other,
}

impl Ruleset {
    pub fn read() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_NETFILTER)?;
        let mut request = [0; HEADERS];
        request[..4].copy_from_slice(&(HEADERS as u32).to_ne_bytes());
        request[4..6].copy_from_slice(&GET_RULES.to_ne_bytes());
        request[6..8].copy_from_slice(&(NLM_F_REQUEST | NLM_F_DUMP).to_ne_bytes());
        socket.send(&request, 0)?;

        let mut ruleset = Self::default();
        loop {
            let (datagram, _) = socket.recv_from_full()?;
            let mut rest = &datagram[..];
            while let (Some(length), Some(kind)) = (
                bytes_at(rest, 0).map(u32::from_ne_bytes),
                bytes_at(rest, 4).map(u16::from_ne_bytes),
            ) {
                match kind {
                    NLMSG_DONE => return Ok(ruleset),
                    NLMSG_ERROR => {
                        return Err(io::Error::from_raw_os_error(
                            bytes_at(rest, 16).map_or(0, |code| -i32::from_ne_bytes(code)),
                        ));
                    }
                    _ => ruleset.examine(
                        rest.get(HEADERS..length as usize)
                            .ok_or(io::ErrorKind::InvalidData)?,
                    ),
                }
                rest = rest
                    .get(length.next_multiple_of(4) as usize..)
                    .unwrap_or_default();
            }
        }
    }

    fn examine(&mut self, rule: &[u8]) {
        let (table, chain) = (text(find(rule, RULE_TABLE)), text(find(rule, RULE_CHAIN)));
        self.has_kube_proxy |= table == "kube-proxy" || chain == "KUBE-SERVICES";
        if table == "kube-proxy" || chain.starts_with("KUBE-") {
            return;
        }
        let name = || format!("the chain {chain} of table {table}");
        let mut loaded = Loaded::Other;
        for (_, expression) in attributes(find(rule, RULE_EXPRESSIONS)) {
            let data = find(expression, EXPRESSION_DATA);
            let number = |attribute| bytes_at(find(data, attribute), 0).map(u32::from_be_bytes);
            let value = |attribute| find(find(data, attribute), DATA_VALUE);
            let (mut is_dnat, mut port) = (false, None);
            match (text(find(expression, EXPRESSION_NAME)).as_str(), loaded) {
                ("ct", _) if number(CT_KEY) == Some(libc::NFT_CT_STATUS as u32) => {
                    loaded = Loaded::ConntrackStatus
                }
                ("payload", _)
                    if (number(PAYLOAD_BASE), number(PAYLOAD_OFFSET))
                        == (
                            Some(libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32),
                            Some(DESTINATION_PORT_OFFSET),
                        ) =>
                {
                    loaded = Loaded::DestinationPort;
                }
                ("bitwise", Loaded::ConntrackStatus) => {
                    is_dnat = bytes_at(value(BITWISE_MASK), 0)
                        .is_some_and(|mask| u32::from_ne_bytes(mask) & IPS_DST_NAT != 0)
                }
                ("cmp", Loaded::DestinationPort) => {
                    port = bytes_at(value(CMP_DATA), 0).map(u16::from_be_bytes)
                }
                ("range", Loaded::DestinationPort) => {
                    port = bytes_at(value(RANGE_FROM), 0).map(u16::from_be_bytes)
                }
                ("match", _) => {
                    let field =
                        |offset| bytes_at(find(data, MATCH_INFO), offset).map(u16::from_ne_bytes);
                    match text(find(data, MATCH_NAME)).as_str() {
                        "conntrack" => {
                            is_dnat = field(XT_STATE_MASK_OFFSET)
                                .is_some_and(|states| states & XT_STATE_DNAT != 0)
                        }
                        "tcp" | "udp" => port = field(XT_DESTINATION_PORT_OFFSET),
                        _ => {}
                    }
                }
                _ => loaded = Loaded::Other,
            }
            self.matching_dnat.extend(is_dnat.then(name));
            self.matching_node_ports.extend(
                port.filter(|port| NODE_PORTS.contains(port))
                    .map(|_| name()),
            );
        }
    }
}

fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    const HEADER: usize = 4;
    let mut rest = bytes;
    std::iter::from_fn(move || {
        let length = usize::from(u16::from_ne_bytes(bytes_at(rest, 0)?));
        let attribute = (
            u16::from_ne_bytes(bytes_at(rest, 2)?) & libc::NLA_TYPE_MASK as u16,
            rest.get(HEADER..length)?,
        );
        rest = rest
            .get(length.next_multiple_of(HEADER)..)
            .unwrap_or_default();
        Some(attribute)
    })
}

/// Empty if the attribute is absent.
fn find(bytes: &[u8], wanted: u16) -> &[u8] {
    attributes(bytes)
        .find(|(kind, _)| *kind == wanted)
        .map_or(&[], |(_, value)| value)
}

fn text(bytes: &[u8]) -> String {
    printable(String::from_utf8_lossy(bytes).trim_end_matches('\0'))
}

fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
