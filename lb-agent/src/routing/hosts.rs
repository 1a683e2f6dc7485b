//! Which nodes can serve a Service's outside traffic under a `Local` policy.

use std::{collections::BTreeSet, net::IpAddr};

use super::{
    candidates,
    eviction::{self, Evictions, OfService},
    service::endpoints_of,
};
use crate::model::{Node, NodeName, Service, Slice};

pub struct Hosts {
    /// Those with a ready endpoint or, if none has one, with one that serves while it terminates.
    pub nodes: BTreeSet<NodeName>,
    /// This node is among them, but health has evicted all that it has.
    pub is_evicted: bool,
}

/// In the family of `address`.
pub fn hosts(
    service: &Service,
    slices: &[Slice],
    address: IpAddr,
    node: &Node,
    health: &dyn Evictions,
) -> Hosts {
    let mut members = endpoints_of(service, slices);
    members.retain(|(backend, _)| backend.address.is_ipv6() == address.is_ipv6());
    let usable = candidates::usable(members.iter());
    let health = OfService(Some(service), health);
    let mut own = (usable.iter())
        .filter(|(_, endpoint)| candidates::is_on(endpoint, node))
        .peekable();
    Hosts {
        is_evicted: own.peek().is_some()
            && !own.any(|(backend, _)| eviction::may_serve(health.eviction(backend))),
        nodes: (usable.iter())
            .filter_map(|(_, endpoint)| endpoint.node.clone())
            .collect(),
    }
}
