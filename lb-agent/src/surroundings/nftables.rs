//! Reading the host's firewall through netlink, since the image has no `nft`. This covers
//! iptables-nft too.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, io,
    ops::RangeInclusive,
};

use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::rule::{Rule, Verdict, text};
use crate::netlink::{self, attributes, bytes_at, find};

// Attribute numbers, from linux/netfilter/nf_tables.h.
const TABLE: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: [u16; 2] = [4, 1];
const CHAIN_PRIORITY: [u16; 2] = [4, 2];
const CHAIN_POLICY: u16 = 5;
const SET_NAME: u16 = 2;
const SET_ELEMENTS: u16 = 3;
const ELEMENT_KEY: [u16; 2] = [1, 1];
const ELEMENT_FLAGS: u16 = 3;

/// kube-proxy's own chains are left out.
#[derive(Debug, Default)]
pub struct Ruleset {
    pub chains: BTreeMap<ChainName, Chain>,
    pub has_kube_proxy: bool,
    /// kube-proxy's iptables rules serve NodePorts on every address of the node.
    pub has_wildcard_node_ports: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChainName {
    pub table: String,
    pub chain: String,
    pub family: u8,
}

#[derive(Debug, Default)]
pub struct Chain {
    pub rules: Vec<Rule>,
    /// Where packets enter it, if it is a base chain.
    hook: Option<Hook>,
    has_drop_policy: bool,
    /// Where the packets that come by have entered, here or in a chain that leads here.
    pub reached_from: BTreeSet<Hook>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    /// Before the place where kube-proxy translates.
    Early,
    Input,
    Forward,
    Other,
}

impl Chain {
    /// The hook, if this is a base chain that drops whatever no rule accepts. A last rule counts only
    /// in the table of iptables, where kube-proxy put its own rules first.
    pub fn drops_at(&self, name: &ChainName) -> Option<Hook> {
        let drops_all = |rule: &Rule| rule.verdict == Verdict::Drop && !rule.has_condition;
        let ends_in_drop = name.table == "filter" && self.rules.last().is_some_and(drops_all);
        self.hook.filter(|_| self.has_drop_policy || ends_in_drop)
    }
}

impl fmt::Display for ChainName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = if self.is_ipv6() { "IPv6 " } else { "" };
        write!(
            f,
            "the {family}chain {} of table {}",
            self.chain, self.table
        )
    }
}

impl ChainName {
    fn of(family: u8, message: &[u8], chain: u16) -> Self {
        Self {
            table: text(find(message, &[TABLE])),
            chain: text(find(message, &[chain])),
            family,
        }
    }

    /// Another chain of the same table.
    pub fn sibling(&self, chain: &str) -> Self {
        Self {
            chain: chain.to_owned(),
            ..self.clone()
        }
    }

    pub fn is_ipv6(&self) -> bool {
        i32::from(self.family) == libc::NFPROTO_IPV6
    }

    fn is_kube_proxys(&self) -> bool {
        self.table == "kube-proxy" || self.chain.starts_with("KUBE-")
    }
}

impl Ruleset {
    /// A kernel without nftables has no rules.
    pub fn read() -> io::Result<Self> {
        let mut ruleset = Self::default();
        let chains = dump(libc::NFT_MSG_GETCHAIN, 0, &[], |family, chain| {
            ruleset.add_chain(ChainName::of(family, chain, CHAIN_NAME), chain);
        });
        match chains.as_ref().map_err(io::Error::raw_os_error) {
            Err(Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => return Ok(ruleset),
            _ => chains?,
        }
        dump(libc::NFT_MSG_GETRULE, 0, &[], |family, rule| {
            ruleset.add_rule(&ChainName::of(family, rule, RULE_CHAIN), rule);
        })?;
        ruleset.follow_jumps();
        Ok(ruleset)
    }

    fn add_chain(&mut self, name: ChainName, message: &[u8]) {
        if name.is_kube_proxys() {
            self.has_kube_proxy |= name.table == "kube-proxy" || name.chain == "KUBE-SERVICES";
            return;
        }
        let number = |path: &[u16]| bytes_at(find(message, path), 0).map(i32::from_be_bytes);
        let is_early = i32::from(name.family) == libc::NFPROTO_NETDEV
            || number(&CHAIN_PRIORITY) < Some(libc::NF_IP_PRI_NAT_DST);
        let is_ip = matches!(
            name.family.into(),
            libc::NFPROTO_INET | libc::NFPROTO_IPV4 | libc::NFPROTO_IPV6
        );
        let hook = number(&CHAIN_HOOK).map(|hook| match hook {
            // The ingress hook of a device has the same number.
            libc::NF_INET_PRE_ROUTING if is_early => Hook::Early,
            libc::NF_INET_LOCAL_IN if is_ip => Hook::Input,
            libc::NF_INET_FORWARD if is_ip => Hook::Forward,
            _ => Hook::Other,
        });
        let chain = Chain {
            hook,
            has_drop_policy: number(&[CHAIN_POLICY]) == Some(libc::NF_DROP),
            ..Chain::default()
        };
        self.chains.insert(name, chain);
    }

    fn add_rule(&mut self, name: &ChainName, message: &[u8]) {
        let decode = || Rule::decode(find(message, &[RULE_EXPRESSIONS]));
        if let Some(chain) = self.chains.get_mut(name) {
            let mut rule = decode();
            if let Some(set) = rule.port_set.take() {
                // It may have been deleted since.
                rule.ports
                    .extend(ports_of_set(name, &set).unwrap_or_default());
            }
            chain.rules.push(rule);
        } else if name.chain == "KUBE-SERVICES" {
            let rule = decode();
            let leads_there =
                matches!(&rule.verdict, Verdict::Jump(to) if to.starts_with("KUBE-NODE"));
            self.has_wildcard_node_ports |= leads_there && rule.destination.is_none();
        }
    }

    fn follow_jumps(&mut self) {
        let bases =
            (self.chains.iter()).filter_map(|(name, chain)| Some((name.clone(), chain.hook?)));
        let mut pending = Vec::from_iter(bases);
        while let Some((name, hook)) = pending.pop() {
            if let Some(chain) = self.chains.get_mut(&name)
                && chain.reached_from.insert(hook)
            {
                pending.extend(chain.rules.iter().filter_map(|rule| match &rule.verdict {
                    Verdict::Jump(to) => Some((name.sibling(to), hook)),
                    _ => None,
                }));
            }
        }
    }
}

/// A range is two elements: its first port, and a marker on the port after its last.
fn ports_of_set(user: &ChainName, set: &str) -> io::Result<Vec<RangeInclusive<u16>>> {
    let (names, mut elements) = ([(TABLE, &*user.table), (SET_NAME, set)], Vec::new());
    dump(
        libc::NFT_MSG_GETSETELEM,
        user.family,
        &names,
        |_, message| {
            for (_, element) in attributes(find(message, &[SET_ELEMENTS])) {
                let flags =
                    bytes_at(find(element, &[ELEMENT_FLAGS]), 0).map_or(0, i32::from_be_bytes);
                let port = bytes_at(find(element, &ELEMENT_KEY), 0).map(u16::from_be_bytes);
                elements
                    .extend(port.map(|port| (port, flags & libc::NFT_SET_ELEM_INTERVAL_END == 0)));
            }
        },
    )?;
    elements.sort_unstable();
    // A range that ends with the last port has no marker.
    let has_ranges = elements.iter().any(|(_, is_start)| !is_start);
    let mut ranges = Vec::<RangeInclusive<u16>>::new();
    for (port, is_start) in elements {
        if is_start {
            ranges.push(port..=if has_ranges { u16::MAX } else { port });
        } else if let Some(last) = ranges.last_mut() {
            *last = *last.start()..=port - 1;
        }
    }
    Ok(ranges)
}

/// `visit` gets each object's family and attributes.
fn dump(
    message: i32,
    family: u8,
    names: &[(u16, &str)],
    mut visit: impl FnMut(u8, &[u8]),
) -> io::Result<()> {
    let (kind, body) = netlink::nftables(message, family, names);
    netlink::dump(NETLINK_NETFILTER, kind, &body, |object| {
        if let [family, _, _, _, attributes @ ..] = object {
            visit(*family, attributes);
        }
    })
}
