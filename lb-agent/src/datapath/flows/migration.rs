//! Moving flows out of a table of young flows that is going away.
//!
//! Programs with different young tables can be attached side by side only if neither needs its
//! table. `Settings::opens_in_hash` sees to that for new flows, and this module for the rest.

use std::{os::fd::OwnedFd, thread, time::Duration};

use anyhow::Result;
use bytemuck::{bytes_of, bytes_of_mut, pod_read_unaligned};
use lb_common::{Family, Flow, FlowKey};

use super::{Tables, idle::status_and_idle_time, young::Sweeper};
use crate::datapath::encode;

/// Far longer than a program takes over one packet.
const PACKET_TIME: Duration = Duration::from_millis(20);
/// A flow stays behind if one of its packets changes it while it is being moved.
const ROUNDS: usize = 3;
/// A closed flow is worth keeping only while its last segments may be on their way.
const CLOSING_MILLIS: u64 = 5000;

/// `sweep` has been loaded over the table, which has `buckets`.
pub fn empty_young_table(sweep: OwnedFd, buckets: u32) -> Result<()> {
    let sweeper = Sweeper {
        program: sweep,
        buckets,
    };
    let mut left = 0;
    for _ in 0..ROUNDS {
        thread::sleep(PACKET_TIME);
        left = sweeper.run(true)?.iter().sum();
        if left == 0 {
            return Ok(());
        }
    }
    tracing::warn!(
        flows = left,
        "lost young flows to the change of --max-recent-flows, since the table of established flows is full"
    );
    Ok(())
}

impl<A: Family> Tables<A> {
    /// Copies the live flows of layout 1's LRU map, in which half a flow may have been evicted.
    pub(super) fn drain_recent(&self) -> Result<()> {
        let Some(recent) = self.recent.managed().previous() else {
            return Ok(());
        };
        let now = encode::now();
        let is_live = |key: &[u8], value: &[u8]| {
            let key: FlowKey<A> = pod_read_unaligned(key);
            let entry: Flow<A> = pod_read_unaligned(value);
            let (reverse_key, mut reverse) = (key.reverse_key(&entry), entry);
            let found = recent.get(bytes_of(&reverse_key), bytes_of_mut(&mut reverse));
            let (status, idle_millis) = status_and_idle_time(key.protocol, &entry, &reverse, now);
            let limit = if status.is_closed() {
                CLOSING_MILLIS
            } else {
                status.timeout_millis()
            };
            found.is_ok() && reverse.to.is_reverse_of(&key.tuple) && idle_millis <= limit
        };
        (self.recent.managed()).drain_into(self.established.managed(), is_live)
    }
}
