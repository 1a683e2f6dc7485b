//! Routing only the slices that were edited. A rolling update edits every slice of a Service, and
//! would otherwise cost the square of its size.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::candidates;
use crate::model::{Name, Service, Slice};

/// The slices of one Service that were edited since it was last routed, as they were then.
#[derive(Debug, Default)]
pub struct Edits(BTreeMap<Name, Slice>);

impl Edits {
    pub fn note(&mut self, former: Slice) {
        self.0.entry(former.name.clone()).or_insert(former);
    }

    /// The edited slices as they were and as they are now. It is `None` unless, health aside,
    /// routing them alone gives just their share of what routing all `slices` gives.
    pub fn separate(self, service: &Service, slices: &[Slice]) -> Option<[Vec<Slice>; 2]> {
        let (edited, others): (Vec<_>, Vec<_>) =
            (slices.iter()).partition(|slice| self.0.contains_key(&slice.name));
        let parts = [
            self.0.into_values().collect(),
            edited.into_iter().cloned().collect(),
        ];
        let is_separable = !others.is_empty()
            && !needs_all_endpoints(service)
            && keeps_ready_endpoints(service, &parts)
            && stand_apart(&parts, &others);
        is_separable.then_some(parts)
    }
}

fn needs_all_endpoints(service: &Service) -> bool {
    service.internal_local
        || service.external_local
        || service.health_check_node_port.is_some()
        || service.check.is_some()
}

/// Terminating endpoints serve only while the whole Service has no ready one.
fn keeps_ready_endpoints(service: &Service, parts: &[Vec<Slice>; 2]) -> bool {
    service.ports.iter().all(|port| {
        service.cluster_ips.iter().all(|&cluster_ip| {
            let members =
                (parts.each_ref()).map(|part| candidates::members(part, port, cluster_ip));
            members.iter().all(Vec::is_empty)
                || (members.iter()).all(|part| part.iter().any(|(_, endpoint)| endpoint.ready))
        })
    })
}

/// An address that is listed twice has one entry that counts, and hints count only if all have one.
fn stand_apart(parts: &[Vec<Slice>; 2], others: &[&Slice]) -> bool {
    let edited = || parts.iter().flatten().flat_map(|slice| &*slice.endpoints);
    let addresses: HashSet<_> = edited().map(|endpoint| endpoint.address).collect();
    edited().all(|endpoint| endpoint.hints.is_none())
        && (others.iter().flat_map(|slice| &*slice.endpoints))
            .all(|endpoint| endpoint.hints.is_none() && !addresses.contains(&endpoint.address))
}
