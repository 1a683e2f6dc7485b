//! The netfilter rules of a node, apart from any proxy's.

use super::{PODS, pod_subnet};
use crate::{Family, Shape};

/// A strict host firewall, and the CNI's masquerade rules.
///
/// The firewall drops whatever a proxy shows to netfilter in one direction only, or brings in by
/// a device that its source is not routed to. IPv6 has no `rp_filter` setting, hence the rule.
pub(super) fn rules(shape: Shape, node: u8) -> String {
    let masquerade = Family::BOTH
        .map(|family| masquerade(shape, node, family))
        .join("\n");
    format!(
        "table inet node {{
            chain reverse_path {{
                type filter hook prerouting priority raw
                icmpv6 type {{ nd-neighbor-solicit, nd-router-solicit, mld2-listener-report }} accept
                meta nfproto ipv6 fib saddr . iif oif missing counter drop
            }}
            chain input {{
                type filter hook input priority filter
                ct state invalid counter drop
            }}
            chain forward {{
                type filter hook forward priority filter
                ct state invalid counter drop
            }}
            chain cni {{
                type nat hook postrouting priority srcnat + 10
                {masquerade}
            }}
        }}"
    )
}

fn masquerade(shape: Shape, node: u8, family: Family) -> String {
    let (ip, multicast) = match family {
        Family::V4 => ("ip", "224.0.0.0/4"),
        Family::V6 => ("ip6", "ff00::/8"),
    };
    let (cluster, local) = (PODS.of(family), pod_subnet(node).of(family));
    let leaving = format!(
        "{ip} saddr {cluster} {ip} daddr != {{ {cluster}, {multicast} }} masquerade fully-random"
    );
    if shape != Shape::Vxlan {
        return leaving;
    }
    // flannel also masquerades what enters the overlay from outside the cluster CIDR.
    format!(
        "{leaving}
         {ip} saddr != {cluster} {ip} daddr {local} return
         {ip} saddr != {cluster} {ip} daddr {cluster} masquerade fully-random"
    )
}
