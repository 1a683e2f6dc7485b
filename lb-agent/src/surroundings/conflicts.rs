//! From what is on the node to what will not work, with its cure. No I/O.

use std::{cell::LazyCell, net::IpAddr, ops::RangeInclusive};

use super::{
    Surroundings,
    nftables::{Chain, ChainName, Hook},
    rule::{Rule, Verdict},
};
use crate::problem::Problem;

/// Kubernetes' default.
const NODE_PORTS: RangeInclusive<u16> = 30_000..=32_767;
/// A rule for more ports than this is not about NodePorts, though it covers them.
const WIDEST_RANGE: usize = 10_000;

/// Each method names one of the Services in question, if there is any.
pub trait Services {
    fn with_node_port(&self, ports: &RangeInclusive<u16>) -> Option<String>;
    /// On a frontend or a backend.
    fn with_port(&self, ports: &RangeInclusive<u16>) -> Option<String>;
    fn with_frontend(&self, address: IpAddr) -> Option<String>;
    fn with_backend(&self, address: IpAddr) -> Option<String>;
    fn with_ipv6(&self) -> Option<String>;
    fn with_outside_clients(&self) -> Option<String>;
    fn with_health_check(&self, is_closed: &dyn Fn(u16) -> bool) -> Option<String>;
}

/// For those who do not know the Services, and must allow for any.
pub struct AnyServices;

fn any() -> Option<String> {
    Some("any Service".to_owned())
}

impl Services for AnyServices {
    fn with_node_port(&self, ports: &RangeInclusive<u16>) -> Option<String> {
        any().filter(|_| ports.start() <= NODE_PORTS.end() && ports.end() >= NODE_PORTS.start())
    }

    fn with_port(&self, _: &RangeInclusive<u16>) -> Option<String> {
        any()
    }

    /// Otherwise every entry of a block list would be reported.
    fn with_frontend(&self, _: IpAddr) -> Option<String> {
        None
    }

    fn with_backend(&self, _: IpAddr) -> Option<String> {
        any()
    }

    fn with_ipv6(&self) -> Option<String> {
        any()
    }

    fn with_outside_clients(&self) -> Option<String> {
        any()
    }

    fn with_health_check(&self, is_closed: &dyn Fn(u16) -> bool) -> Option<String> {
        any().filter(|_| NODE_PORTS.into_iter().any(is_closed))
    }
}

impl Surroundings {
    /// `served` has the addresses on which a running agent serves NodePorts. It is told only of
    /// NodePort rules that had an effect under kube-proxy. Without it, every such rule is listed.
    pub fn conflicts(&self, services: &dyn Services, served: Option<&[IpAddr]>) -> Vec<Problem> {
        let exposed = LazyCell::new(|| services.with_outside_clients());
        let check = Check {
            surroundings: self,
            services,
            exposed: &|| exposed.clone(),
            is_strict: served.is_none(),
        };
        let mut conflicts = Vec::new();
        let has_ipv6 = LazyCell::new(|| services.with_ipv6().is_some());
        let chains = self.ruleset.chains.iter();
        for (name, chain) in chains.filter(|(name, _)| !name.is_ipv6() || *has_ipv6) {
            let of_rules = (0..chain.rules.len()).flat_map(|place| check.rule(name, chain, place));
            for conflict in of_rules.chain(check.policy(name, chain)) {
                if !conflicts.contains(&conflict) {
                    conflicts.push(conflict);
                }
            }
        }
        conflicts.extend(
            check
                .links(served.unwrap_or_default())
                .into_iter()
                .flatten(),
        );
        conflicts
    }
}

struct Check<'a> {
    surroundings: &'a Surroundings,
    services: &'a dyn Services,
    exposed: &'a dyn Fn() -> Option<String>,
    is_strict: bool,
}

impl Check<'_> {
    fn rule(&self, name: &ChainName, chain: &Chain, place: usize) -> Option<Problem> {
        let (rule, is_early) = (
            &chain.rules[place],
            chain.reached_from.contains(&Hook::Early),
        );
        // Calico has such rules on every node.
        if let Verdict::Jump(to) = &rule.verdict
            && let Some(target) = self.surroundings.ruleset.chains.get(&name.sibling(to))
            && target.rules.is_empty()
        {
            return None;
        }
        if rule.matches_original_destination
            && let Some(service) = (self.exposed)()
        {
            return Some(Problem::new(
                format!(
                    "{name} matches original destinations, and conntrack never learns that of {service}"
                ),
                "match the backends' addresses and ports instead",
            ));
        }
        if rule.matches_dnat
            && let Some(service) = (self.exposed)()
        {
            return Some(Problem::new(
                format!(
                    "{name} matches DNAT connections, and those of {service} are not among them"
                ),
                "match the backends' addresses and ports instead",
            ));
        }
        if rule.sets_helper {
            let service = rule
                .ports
                .iter()
                .find_map(|ports| self.services.with_port(ports))?;
            return Some(Problem::new(
                format!(
                    "{name} sets a conntrack helper, whose further flows are not translated for {service}"
                ),
                "publish a fixed range of data ports in the Service, or run the server on the host's network",
            ));
        }
        if matches!(&rule.verdict, Verdict::Jump(to) if to == "KUBE-MARK-MASQ") {
            return Some(Problem::new(
                format!(
                    "{name} needs kube-proxy's chain KUBE-MARK-MASQ, without which pods with a hostPort do not start"
                ),
                "remove externalSetMarkChain from the CNI's portmap settings",
            ));
        }
        if is_early
            && rule.verdict == Verdict::Drop
            && let Some(address) = rule.destination
            && let Some(problem) = self.early_drop(name, &chain.rules[..place], rule, address)
        {
            return Some(problem);
        }
        // This is how health-check ports are opened.
        if rule.verdict == Verdict::Accept && chain.reached_from.iter().eq([&Hook::Input]) {
            return None;
        }
        let restricts = rule.verdict != Verdict::Accept || rule.matches_source;
        let narrow = rule
            .ports
            .iter()
            .filter(|ports| ports.len() <= WIDEST_RANGE);
        let service = narrow
            .filter(|_| self.is_strict || (is_early && restricts))
            .find_map(|ports| self.services.with_node_port(ports))?;
        Some(Problem::new(
            format!("{name} matches a NodePort, which netfilter no longer sees for {service}"),
            "match the backends' addresses and ports instead, with --direct-forwarding off",
        ))
    }

    /// A rule that drops what is sent to one address, at a place where that is now the backend's.
    fn early_drop(
        &self,
        name: &ChainName,
        earlier: &[Rule],
        rule: &Rule,
        address: IpAddr,
    ) -> Option<Problem> {
        if let Some(service) = self.services.with_frontend(address) {
            return Some(Problem::new(
                format!("{name} guards {address}, which netfilter no longer sees for {service}"),
                "use loadBalancerSourceRanges or a NetworkPolicy instead",
            ));
        }
        let makes_exception = |other: &Rule| {
            other.verdict == Verdict::Accept
                && other.matches_device
                && other.destination.is_none_or(|other| other == address)
        };
        let service = (self.services.with_backend(address))
            .filter(|_| rule.excludes_device && !earlier.iter().any(makes_exception))?;
        Some(Problem::new(
            format!(
                "{name} drops what is sent to {address}, and so the traffic of {service} with that endpoint"
            ),
            "accept the pods' links ahead of that rule; for Docker, set its network's trusted_host_interfaces",
        ))
    }

    /// In iptables mode, kube-proxy's own rules accept what these policies drop.
    fn policy(&self, name: &ChainName, chain: &Chain) -> Option<Problem> {
        let hook = chain.drops_at(name)?;
        let accepting: Vec<_> = (self.surroundings.ruleset.chains.iter())
            .filter(|(other, _)| (&other.table, other.family) == (&name.table, name.family))
            .filter(|(_, chain)| chain.reached_from.contains(&hook))
            .flat_map(|(_, chain)| &chain.rules)
            .filter(|rule| rule.verdict == Verdict::Accept)
            .collect();
        if hook == Hook::Input {
            let open = accepting.iter().flat_map(|rule| &rule.ports);
            let is_closed = |port| !open.clone().any(|ports| ports.contains(&port));
            let service = self.services.with_health_check(&is_closed)?;
            return Some(Problem::new(
                format!(
                    "{name} drops by default, and no rule accepts the health-check port of {service}"
                ),
                "accept the range of NodePorts there",
            ));
        }
        let accepts_network =
            (accepting.iter()).any(|rule| rule.matches_destination && rule.destination.is_none());
        if hook != Hook::Forward || accepts_network || !self.surroundings.links.has_tunnel {
            return None;
        }
        let service = (self.exposed)()?;
        Some(Problem::new(
            format!(
                "{name} drops by default, which may keep clients outside from the pods of {service} on other nodes"
            ),
            "accept traffic to and from the pods' network there",
        ))
    }

    fn links(&self, served: &[IpAddr]) -> [Option<Problem>; 3] {
        let Surroundings { ruleset, links } = self.surroundings;
        let filter = links.filtered_pod_link.as_ref().map(|link| {
            Problem::new(
                format!("another BPF program is on the pod link {link}, and if it tracks connections it drops the replies of every Service"),
                "enforce NetworkPolicy in netfilter instead, or keep kube-proxy on this node",
            )
        });
        let ipsec = links.has_ipsec.then(self.exposed).flatten().map(|service| {
            Problem::new(
                format!("the node has IPsec policies, which traffic from outside to the pods of {service} on other nodes bypasses"),
                "give such Services externalTrafficPolicy: Local, or encrypt in a tunnel device",
            )
        });
        let unserved = (links.further_addresses.iter())
            .find(|address| ruleset.has_wildcard_node_ports && !served.contains(address));
        let floating = unserved.and_then(|address| {
            let service = self.services.with_node_port(&(1..=u16::MAX))?;
            Some(Problem::new(
                format!("only kube-proxy's rules serve the NodePort of {service} on {address}"),
                "add that address to --nodeport-addresses before `kube-proxy --cleanup`",
            ))
        });
        [filter, ipsec, floating]
    }
}
