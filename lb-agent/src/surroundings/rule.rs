//! What one nftables rule matches and does, as far as it bears on Services. A rule of iptables-nft
//! keeps some of that in the structures of xtables.

use std::{net::IpAddr, ops::RangeInclusive};

use crate::{
    netlink::{attributes, bytes_at, find},
    source::printable,
};

// Attribute numbers, from linux/netfilter/nf_tables.h.
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
/// Of `ct` and `meta`.
const KEY: u16 = 2;
/// `NFT_CT_DST`, `NFT_CT_DST_IP` and `NFT_CT_DST_IP6`.
const CT_DESTINATION: [i32; 3] = [9, 20, 22];
const CT_DIRECTION: u16 = 3;
const CT_ORIGINAL: u8 = 0;
const BITWISE_MASK: [u16; 2] = [4, 1];
const PAYLOAD_BASE: u16 = 2;
const PAYLOAD_OFFSET: u16 = 3;
/// These two are of `cmp` and `range`.
const OPERATOR: u16 = 2;
const OPERAND: [u16; 2] = [3, 1];
const RANGE_END: [u16; 2] = [4, 1];
const LOOKUP_SET: u16 = 1;
const VERDICT_CODE: [u16; 3] = [2, 2, 1];
const VERDICT_CHAIN: [u16; 3] = [2, 2, 2];
const OBJECT_TYPE: u16 = 1;
const OBJECT_HELPER: i32 = 3;
const XT_NAME: u16 = 1;
const XT_INFO: u16 = 3;

const DESTINATION_PORT_OFFSET: i32 = 2;
const IPS_DST_NAT: u32 = 1 << 5;
// Offsets in `struct xt_conntrack_mtinfo3`, `xt_tcp`, `xt_multiport_v1` and `xt_ct_target_info`.
const XT_MATCH_FLAGS: usize = 146;
const XT_ORIGINAL_DESTINATION: u16 = 1 << 3;
const XT_STATE_MASK: usize = 150;
const XT_STATE_DNAT: u16 = 1 << 7;
const XT_DESTINATION_PORTS: usize = 4;
const XT_MULTIPORT_PORTS: usize = 2;
const XT_MULTIPORT_FLAGS: usize = 32;
const XT_HELPER: usize = 12;

#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub ports: Vec<RangeInclusive<u16>>,
    /// The name of a set that holds further destination ports.
    pub port_set: Option<String>,
    /// A single address.
    pub destination: Option<IpAddr>,
    pub matches_destination: bool,
    pub matches_source: bool,
    pub matches_device: bool,
    /// It matches what comes in by any device but one.
    pub excludes_device: bool,
    pub matches_dnat: bool,
    /// It asks conntrack for the address that the client dialled.
    pub matches_original_destination: bool,
    pub has_condition: bool,
    pub sets_helper: bool,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Verdict {
    #[default]
    None,
    Accept,
    Drop,
    Jump(String),
}

/// What an expression has loaded, and the next one tests.
#[derive(Clone, Copy)]
enum Loaded {
    ConntrackStatus,
    DestinationPort,
    Destination,
    InputDevice,
    Other,
}

impl Rule {
    pub fn decode(expressions: &[u8]) -> Self {
        let (mut rule, mut loaded) = (Self::default(), Loaded::Other);
        for (_, expression) in attributes(expressions) {
            let name = text(find(expression, &[EXPRESSION_NAME]));
            loaded = rule.take(&name, find(expression, &[EXPRESSION_DATA]), loaded);
        }
        rule
    }

    fn take(&mut self, name: &str, data: &[u8], loaded: Loaded) -> Loaded {
        let number = |path: &[u16]| bytes_at(find(data, path), 0).map(i32::from_be_bytes);
        let port = |path: &[u16]| bytes_at(find(data, path), 0).map_or(0, u16::from_be_bytes);
        let operator = number(&[OPERATOR]).unwrap_or_default();
        self.has_condition |= matches!(name, "cmp" | "range" | "lookup");
        match (name, loaded) {
            ("ct", _) if number(&[KEY]).is_some_and(|key| CT_DESTINATION.contains(&key)) => {
                self.matches_original_destination |= find(data, &[CT_DIRECTION]) == [CT_ORIGINAL];
            }
            ("ct", _) if number(&[KEY]) == Some(libc::NFT_CT_STATUS) => {
                return Loaded::ConntrackStatus;
            }
            ("meta", _)
                if matches!(
                    number(&[KEY]),
                    Some(libc::NFT_META_IIF | libc::NFT_META_IIFNAME)
                ) =>
            {
                return Loaded::InputDevice;
            }
            ("payload", _) => {
                return self.take_payload(number(&[PAYLOAD_BASE]), number(&[PAYLOAD_OFFSET]));
            }
            ("bitwise", Loaded::ConntrackStatus) => {
                let mask = bytes_at(find(data, &BITWISE_MASK), 0).map_or(0, u32::from_ne_bytes);
                self.matches_dnat |= mask & IPS_DST_NAT != 0;
            }
            ("cmp", Loaded::DestinationPort) => {
                self.compare_port(operator, port(&OPERAND));
                return loaded;
            }
            ("range", Loaded::DestinationPort) => {
                self.ports.push(port(&OPERAND)..=port(&RANGE_END))
            }
            ("lookup", Loaded::DestinationPort) => {
                self.port_set = Some(text(find(data, &[LOOKUP_SET])))
            }
            ("cmp", Loaded::Destination) if operator == libc::NFT_CMP_EQ => {
                let address = find(data, &OPERAND);
                let v4 = || <[u8; 4]>::try_from(address).ok().map(IpAddr::from);
                self.destination = bytes_at::<16>(address, 0).map(IpAddr::from).or_else(v4);
            }
            ("cmp", Loaded::InputDevice) => {
                self.matches_device |= operator == libc::NFT_CMP_EQ;
                self.excludes_device |= operator == libc::NFT_CMP_NEQ;
            }
            ("reject", _) => self.verdict = Verdict::Drop,
            ("objref", _) => self.sets_helper |= number(&[OBJECT_TYPE]) == Some(OBJECT_HELPER),
            ("immediate", _) => {
                self.verdict = match number(&VERDICT_CODE) {
                    Some(libc::NF_ACCEPT) => Verdict::Accept,
                    Some(libc::NF_DROP) => Verdict::Drop,
                    Some(libc::NFT_JUMP | libc::NFT_GOTO) => {
                        Verdict::Jump(text(find(data, &VERDICT_CHAIN)))
                    }
                    _ => Verdict::None,
                };
            }
            ("match" | "target", _) => {
                let extension = text(find(data, &[XT_NAME]));
                self.has_condition |= name == "match" && extension != "comment";
                self.take_xtables(&extension, find(data, &[XT_INFO]));
            }
            _ => {}
        }
        Loaded::Other
    }

    /// The offsets of addresses are those of IPv4 and of IPv6.
    fn take_payload(&mut self, base: Option<i32>, offset: Option<i32>) -> Loaded {
        match base.zip(offset) {
            Some((libc::NFT_PAYLOAD_TRANSPORT_HEADER, DESTINATION_PORT_OFFSET)) => {
                return Loaded::DestinationPort;
            }
            Some((libc::NFT_PAYLOAD_NETWORK_HEADER, 16 | 24)) => {
                self.matches_destination = true;
                return Loaded::Destination;
            }
            Some((libc::NFT_PAYLOAD_NETWORK_HEADER, 12 | 8)) => self.matches_source = true,
            _ => {}
        }
        Loaded::Other
    }

    /// A range may come as two comparisons, the lower bound first.
    fn compare_port(&mut self, operator: i32, port: u16) {
        match operator {
            libc::NFT_CMP_EQ => self.ports.push(port..=port),
            libc::NFT_CMP_GT | libc::NFT_CMP_GTE => self.ports.push(port..=u16::MAX),
            libc::NFT_CMP_LT | libc::NFT_CMP_LTE => {
                let start = self.ports.pop().map_or(0, |range| *range.start());
                self.ports.push(start..=port);
            }
            _ => {}
        }
    }

    fn take_xtables(&mut self, name: &str, info: &[u8]) {
        let field = |offset| bytes_at(info, offset).map_or(0, u16::from_ne_bytes);
        match (name, info) {
            ("conntrack", _) => {
                self.matches_dnat |= field(XT_STATE_MASK) & XT_STATE_DNAT != 0;
                self.matches_original_destination |=
                    field(XT_MATCH_FLAGS) & XT_ORIGINAL_DESTINATION != 0;
            }
            ("REJECT", _) => self.verdict = Verdict::Drop,
            ("tcp" | "udp" | "sctp", _) => {
                let ports = field(XT_DESTINATION_PORTS)..=field(XT_DESTINATION_PORTS + 2);
                self.ports
                    .extend(Some(ports).filter(|ports| *ports != (0..=u16::MAX)));
            }
            // Its first byte is 0 for source ports. A flag makes a port the start of a range.
            ("multiport", &[1..=u8::MAX, count, ..]) => {
                let port = |place: usize| field(XT_MULTIPORT_PORTS + 2 * place);
                let mut place = 0;
                while place < count.into() {
                    let end = place + usize::from(info.get(XT_MULTIPORT_FLAGS + place) == Some(&1));
                    self.ports.push(port(place)..=port(end));
                    place = end + 1;
                }
            }
            ("CT", _) => self.sets_helper |= field(XT_HELPER) != 0,
            _ => {}
        }
    }
}

pub fn text(bytes: &[u8]) -> String {
    printable(String::from_utf8_lossy(bytes).trim_end_matches('\0'))
}
