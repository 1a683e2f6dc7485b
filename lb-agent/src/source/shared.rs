//! One allocation for each node's name, however many endpoints are on that node.

use std::{cell::RefCell, sync::Arc};

use foldhash::HashSet;

use crate::model::NodeName;

thread_local! {
    static NAMES: RefCell<HashSet<NodeName>> = RefCell::default();
}

pub fn shared(name: &str) -> NodeName {
    NAMES.with_borrow_mut(|names| {
        if let Some(known) = names.get(name) {
            return known.clone();
        }
        // The set grows only once it has dropped the names that nothing else holds.
        if names.len() == names.capacity() {
            names.retain(|name| Arc::strong_count(name) > 1);
        }
        let new = NodeName::from(name);
        names.insert(new.clone());
        new
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_shared_while_it_is_used_and_then_dropped() {
        let (kept, gone) = (shared("kept"), Arc::downgrade(&shared("gone")));
        (0..100).for_each(|n| drop(shared(&format!("node-{n}"))));
        assert!(Arc::ptr_eq(&kept, &shared("kept")));
        assert!(gone.upgrade().is_none());
    }
}
