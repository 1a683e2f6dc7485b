//! What is needed to undo the routing of a Service.

use crate::model::{Backend, Placement, SocketAddress};

#[derive(Debug, Default)]
pub struct Routed {
    /// Sorted, as are the backends.
    pub frontends: Box<[SocketAddress]>,
    pub backends: Box<[(Backend, Placement)]>,
    pub judged: bool,
    pub has_evictions: bool,
    pub has_health_check: bool,
    pub has_check: bool,
    pub has_placements: bool,
}

impl Routed {
    /// Each backend with its placement, and that which it has in `other`, in one pass over both.
    pub fn beside<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (&'a Backend, &'a Placement, Option<&'a Placement>)> {
        let mut others = other.backends.iter().peekable();
        self.backends.iter().map(move |(backend, placement)| {
            while others.next_if(|(other, _)| other < backend).is_some() {}
            let same = others.next_if(|(other, _)| other == backend);
            (backend, placement, same.map(|(_, placement)| placement))
        })
    }

    pub fn placement(&self, backend: &Backend) -> Option<&Placement> {
        let index = self
            .backends
            .binary_search_by_key(backend, |(backend, _)| *backend)
            .ok()?;
        Some(&self.backends[index].1)
    }

    /// Puts the backends of `new` in place of those of `old`, which are some of its own.
    pub fn replace(&mut self, old: &Self, new: Self) {
        let mut backends = std::mem::take(&mut self.backends).into_vec();
        let mut leaving = old.backends.iter().map(|(backend, _)| backend).peekable();
        backends.retain(|(backend, _)| leaving.next_if_eq(&backend).is_none());

        // This merges from the end and in place, since a sort would map memory for each edit.
        let mut unmoved = backends.len();
        backends.reserve_exact(new.backends.len());
        backends.extend_from_slice(&new.backends);
        for (earlier, newcomer) in new.backends.into_iter().enumerate().rev() {
            let place = backends[..unmoved].partition_point(|(other, _)| *other < newcomer.0);
            for index in (place..unmoved).rev() {
                backends.swap(index, index + earlier + 1);
            }
            backends[place + earlier] = newcomer;
            unmoved = place;
        }
        self.backends = backends.into();
    }
}
