//! Removing from the hash maps the flows that have timed out. The programs expire the young ones.

use std::{collections::BTreeSet, io, net::IpAddr};

use lb_common::{Family, Flow, FlowFlags, Ticks, lifecycle::Status};

use super::Tables;
use crate::datapath::{encode, maps::table::Map};

/// The status of the flow that has these two entries, in either order, and its idle milliseconds.
pub fn status_and_idle_time<A>(
    protocol: u8,
    a: &Flow<A>,
    b: &Flow<A>,
    now: Ticks,
) -> (Status, u64) {
    let (request, reply) = if a.is(FlowFlags::REPLY) {
        (b, a)
    } else {
        (a, b)
    };
    (
        Status::of_entries(protocol, request, reply),
        now.millis_since(Ticks::later(a.seen_at, b.seen_at)),
    )
}

fn has_idled<A>(protocol: u8, a: &Flow<A>, b: &Flow<A>, now: Ticks) -> bool {
    let (status, idle_millis) = status_and_idle_time(protocol, a, b, now);
    idle_millis > status.timeout_millis()
}

impl<A: Family> Tables<A> {
    /// Returns how many entries are left. Adds to `host_destinations` the addresses to which the
    /// node's own sockets have flows.
    pub(super) fn remove_idle(
        &self,
        host_destinations: &mut BTreeSet<IpAddr>,
    ) -> io::Result<usize> {
        let (mut entries, mut suspects) = (0usize, Vec::new());
        let now = encode::now();
        self.established.scan(&mut |key, entry| {
            entries += 1;
            if entry.is(FlowFlags::HOST) && !entry.is(FlowFlags::REPLY) {
                host_destinations.insert(key.tuple.destination.widen().into());
            }
            if has_idled(key.protocol, &entry, &entry, now) {
                suspects.push(key);
            }
        })?;
        for key in suspects {
            // Read again, since a packet may have come meanwhile.
            let Some(entry) = self.established.get(&key) else {
                continue;
            };
            let reverse_key = key.reverse_key(&entry);
            let reverse = self.established.get(&reverse_key);
            let reverse = reverse.filter(|reverse| reverse.to.is_reverse_of(&key.tuple));
            if has_idled(
                key.protocol,
                &entry,
                &reverse.unwrap_or(entry),
                encode::now(),
            ) {
                for key in reverse.map(|_| reverse_key).into_iter().chain([key]) {
                    self.established.delete(&key)?;
                    entries = entries.saturating_sub(1);
                }
            }
        }
        Ok(entries)
    }
}
