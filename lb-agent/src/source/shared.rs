//! One allocation for a value that many objects repeat, such as a node's name or a list of ports.

use std::{
    borrow::Borrow,
    hash::Hash,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use foldhash::HashSet;

use crate::model::{Listing, NodeName, ServicePort, SlicePort};

pub static NODE_NAMES: Shared<NodeName> = Shared::new(|it| NodeName::strong_count(it) > Some(1));
pub static SERVICE_PORTS: Shared<Arc<[ServicePort]>> = Shared::new(|it| Arc::strong_count(it) > 1);
pub static SLICE_PORTS: Shared<Arc<[SlicePort]>> = Shared::new(|it| Arc::strong_count(it) > 1);

/// For objects that were read with a copy of their own of each value.
pub fn deduplicate(listing: &mut Listing) {
    for service in &mut listing.services {
        service.ports = SERVICE_PORTS.get(&*service.ports);
    }
    for slice in &mut listing.slices {
        slice.ports = SLICE_PORTS.get(&*slice.ports);
        for endpoint in Arc::make_mut(&mut slice.endpoints) {
            endpoint.node = endpoint.node.as_deref().map(|name| NODE_NAMES.get(name));
        }
    }
}

pub struct Shared<P> {
    pointers: LazyLock<Mutex<HashSet<P>>>,
    is_held_elsewhere: fn(&P) -> bool,
}

impl<P: Clone + Eq + Hash> Shared<P> {
    const fn new(is_held_elsewhere: fn(&P) -> bool) -> Self {
        Self {
            pointers: LazyLock::new(Mutex::default),
            is_held_elsewhere,
        }
    }

    pub fn get<'a, T: ?Sized + Eq + Hash>(&self, value: &'a T) -> P
    where
        P: Borrow<T> + From<&'a T>,
    {
        let mut pointers = self.pointers.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = pointers.get(value) {
            return known.clone();
        }
        // The set grows only once it has dropped the values that nothing else holds.
        if pointers.len() == pointers.capacity() {
            pointers.retain(self.is_held_elsewhere);
        }
        let new = P::from(value);
        pointers.insert(new.clone());
        new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shared_while_it_is_used_and_then_dropped() {
        let names = Shared::<Arc<str>>::new(|it| Arc::strong_count(it) > 1);
        let (kept, gone) = (names.get("kept"), Arc::downgrade(&names.get("gone")));
        (0..100).for_each(|n| drop(names.get(&format!("node-{n}"))));
        assert!(Arc::ptr_eq(&kept, &names.get("kept")));
        assert!(gone.upgrade().is_none());
    }
}
