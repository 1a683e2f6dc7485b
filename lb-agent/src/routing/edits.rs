//! Routing only the slices that were edited. A rolling update edits every slice of a Service, and
//! would otherwise cost the square of its size.

use std::collections::BTreeMap;

use super::{candidates, census::Census};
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
    ///
    /// It takes the census from before the edits, if one was kept, and returns that of `slices`.
    pub fn separate(
        self,
        service: &Service,
        slices: &[Slice],
        kept: Option<Census>,
    ) -> Option<([Vec<Slice>; 2], Census)> {
        let (edited, others): (Vec<_>, Vec<_>) =
            (slices.iter()).partition(|slice| self.0.contains_key(&slice.name));
        let parts: [Vec<_>; 2] = [
            self.0.into_values().collect(),
            edited.into_iter().cloned().collect(),
        ];
        if others.is_empty()
            || needs_all_endpoints(service)
            || parts.iter().flatten().any(has_hints)
            || !keeps_ready_endpoints(service, &parts)
        {
            return None;
        }
        let [before, after] = &parts;
        let mut census = kept.map_or_else(|| Census::of(others), |kept| kept.without(before));
        let is_separable = census.stands_apart_from(before) && census.stands_apart_from(after);
        census.add(after);
        is_separable.then_some((parts, census))
    }
}

fn needs_all_endpoints(service: &Service) -> bool {
    service.internal_local
        || service.external_local
        || service.health_check_node_port.is_some()
        || service.check.is_some()
}

/// One ready endpoint without hints voids those of all slices, so only the edited ones matter.
fn has_hints(slice: &Slice) -> bool {
    slice.endpoints.iter().any(|it| it.hints.is_some())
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
