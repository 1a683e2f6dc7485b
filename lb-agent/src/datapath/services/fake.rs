//! The Service maps in memory, where a test can look or crash between any two writes.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
};

use bytemuck::Pod;

use super::*;

#[derive(Default)]
struct Writes {
    /// Runs after every write, as a packet might.
    watcher: RefCell<Option<Box<dyn Fn()>>>,
    /// How many more take effect before the writer crashes.
    left: Cell<Option<u32>>,
}

impl Writes {
    fn make(&self, write: impl FnOnce()) {
        if self.left.get() != Some(0) {
            self.left.set(self.left.get().map(|left| left - 1));
            write();
            self.watcher.borrow().iter().for_each(|watch| watch());
        }
    }
}

#[derive(Clone)]
pub(super) struct Fake<K, V> {
    entries: Rc<RefCell<BTreeMap<K, V>>>,
    capacity: usize,
    writes: Rc<Writes>,
}

impl<K, V> Fake<K, V> {
    fn new(capacity: usize, writes: &Rc<Writes>) -> Self {
        Self {
            entries: Rc::default(),
            capacity,
            writes: writes.clone(),
        }
    }
}

impl<K: Pod + Ord, V: Pod> Map<K, V> for Fake<K, V> {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn get(&self, key: &K) -> Option<V> {
        self.entries.borrow().get(key).copied()
    }

    fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.writes
            .make(|| _ = self.entries.borrow_mut().insert(*key, *value));
        assert!(
            self.entries.borrow().len() <= self.capacity,
            "a write went past the map's capacity"
        );
        Ok(())
    }

    fn delete(&self, key: &K) -> io::Result<()> {
        self.writes
            .make(|| _ = self.entries.borrow_mut().remove(key));
        Ok(())
    }

    fn scan(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()> {
        self.entries
            .borrow()
            .clone()
            .into_iter()
            .for_each(|(key, value)| visit(key, value));
        Ok(())
    }
}

#[derive(Clone)]
pub struct Kernel {
    pub(super) frontends: Fake<FrontendKey, Value>,
    pub(super) backends: Fake<SlotKey, Backend>,
    members: Fake<MemberKey, u32>,
    sources: Fake<RangeKey, u32>,
}

/// The maps' contents, less the order of the slots.
pub type Contents = (
    BTreeMap<FrontendKey, Value>,
    Vec<(FrontendKey, Backend)>,
    Vec<MemberKey>,
    Vec<RangeKey>,
);

impl Kernel {
    pub fn new(capacity: usize) -> Self {
        let writes = Rc::default();
        Self {
            frontends: Fake::new(capacity, &writes),
            backends: Fake::new(capacity, &writes),
            members: Fake::new(capacity, &writes),
            sources: Fake::new(capacity, &writes),
        }
    }

    pub fn adopt(&self) -> ServiceMaps {
        let Self {
            frontends,
            backends,
            members,
            sources,
        } = self.clone();
        let mut maps = ServiceMaps {
            frontends: Box::new(frontends),
            backends: Box::new(backends),
            members: Box::new(members),
            sources: Box::new(sources),
            wanted: BTreeMap::new(),
            used: Usage::default(),
        };
        maps.read_back().unwrap();
        maps
    }

    pub fn contents(&self) -> Contents {
        let mut slots: Vec<_> = self
            .backends
            .entries
            .borrow()
            .iter()
            .map(|(key, backend)| (key.frontend, *backend))
            .collect();
        slots.sort();
        (
            self.frontends.entries.borrow().clone(),
            slots,
            self.members.entries.borrow().keys().copied().collect(),
            self.sources.entries.borrow().keys().copied().collect(),
        )
    }

    /// Every backend that a packet could be sent to. Panics if one could find a slot empty.
    pub fn reachable(&self) -> BTreeSet<(FrontendKey, Backend)> {
        let mut reachable = BTreeSet::new();
        for (&frontend, value) in self.frontends.entries.borrow().iter() {
            let entry_for = |audience| {
                self.frontends.get(&FrontendKey {
                    audience,
                    ..frontend
                })
            };
            let has_inside = entry_for(Audience::ANYONE).is_some_and(|main| main.has_inside != 0);
            assert!(!has_inside || entry_for(Audience::INSIDE).is_some());
            if frontend.audience == Audience::INSIDE && !has_inside {
                continue;
            }
            reachable.extend((0..value.backends).map(|slot| {
                (
                    frontend,
                    self.backends
                        .get(&SlotKey { frontend, slot })
                        .expect("a slot is empty"),
                )
            }));
        }
        reachable
    }

    /// The number of backends that packets to a frontend are spread over.
    pub fn backend_count(&self, address: &SocketAddress) -> u32 {
        let [key, ..] = encode::frontend_keys(address);
        self.frontends.get(&key).map_or(0, |value| value.backends)
    }

    /// With `None`, every write takes effect again.
    pub fn crash_after(&self, writes: Option<u32>) {
        self.frontends.writes.left.set(writes);
    }

    pub fn has_crashed(&self) -> bool {
        self.frontends.writes.left.get() == Some(0)
    }

    /// A write to some other map.
    pub fn write(&self, write: impl FnOnce()) {
        self.frontends.writes.make(write);
    }

    pub fn watch(&self, watcher: Option<Box<dyn Fn()>>) {
        *self.frontends.writes.watcher.borrow_mut() = watcher;
    }
}
