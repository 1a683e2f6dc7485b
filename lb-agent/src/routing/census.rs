//! What an edited slice must know of its Service's other slices, without a pass over them.

use std::{collections::hash_map::Entry, net::IpAddr};

use foldhash::HashMap;

use crate::model::{Endpoint, Slice};

/// Fewer addresses than this are counted afresh for each edit, which saves the memory.
const WORTH_KEEPING: usize = 100;

/// Counts the endpoints of some slices.
#[derive(Debug, Default)]
pub struct Census {
    addresses: HashMap<IpAddr, u32>,
}

impl Census {
    pub fn of<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> Self {
        let mut census = Self::default();
        census.add(slices);
        census
    }

    pub fn add<'a>(&mut self, slices: impl IntoIterator<Item = &'a Slice>) {
        for endpoint in endpoints(slices) {
            *self.addresses.entry(endpoint.address).or_default() += 1;
        }
    }

    /// Takes out the addresses of slices that were added.
    pub fn without(mut self, slices: &[Slice]) -> Self {
        for endpoint in endpoints(slices) {
            match self.addresses.entry(endpoint.address) {
                Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
                Entry::Occupied(count) => _ = count.remove(),
                Entry::Vacant(_) => {}
            }
        }
        self
    }

    /// Whether `slices` share no address with the counted ones. An address that is listed twice has
    /// one entry that counts.
    pub fn stands_apart_from(&self, slices: &[Slice]) -> bool {
        endpoints(slices).all(|it| !self.addresses.contains_key(&it.address))
    }

    pub fn is_worth_keeping(&self) -> bool {
        self.addresses.len() >= WORTH_KEEPING
    }
}

fn endpoints<'a>(
    slices: impl IntoIterator<Item = &'a Slice>,
) -> impl Iterator<Item = &'a Endpoint> {
    slices.into_iter().flat_map(|slice| &*slice.endpoints)
}
