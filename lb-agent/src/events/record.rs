//! What an Event says, and how one node's summary changes what others have written.

use std::collections::BTreeSet;

use super::Reason;

const MAX_DETAILS: usize = 5;
/// Things that happen within this many seconds of each other are told as one incident.
const INCIDENT: u64 = 60;
/// Nodes' clocks may differ by this many seconds. A later time is an error, and holds nobody back.
const SKEW: u64 = 5;

/// The backends, frontends or problems that a message names. The lowest are kept, one more than are
/// shown, so that all nodes word it alike.
pub type Details = BTreeSet<String>;

pub fn join(one: &Details, other: &Details) -> Details {
    one.union(other).take(MAX_DETAILS + 1).cloned().collect()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// When the latest of it happened, in seconds since 1970.
    pub last: u64,
    pub details: Details,
}

impl Record {
    pub fn message(&self, reason: Reason) -> String {
        let shown = self.details.iter().take(MAX_DETAILS).map(String::as_str);
        let more = (self.details.len() > MAX_DETAILS).then_some("and more");
        let details = Vec::from_iter(shown.chain(more)).join("; ");
        format!("{}{details}", reason.preamble())
    }

    /// What is to replace `stored`, or `None` if this is no news.
    pub fn after(self, stored: &Self, reason: Reason, now: u64) -> Option<Self> {
        let new = if stored.last > now + SKEW || self.last > stored.last + INCIDENT {
            self
        } else if self.last + INCIDENT < stored.last {
            return None;
        } else {
            Self {
                last: self.last.max(stored.last),
                details: join(&self.details, &stored.details),
            }
        };
        // Every agent finds a standing problem again whenever it lists the Services.
        let has_recurred = new.last != stored.last && !reason.is_standing();
        (has_recurred || new.details != stored.details).then_some(new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::Reason::{BackendEvicted, SettingIgnored};

    fn record(last: u64, details: &str) -> Record {
        let details = details.chars().map(String::from).collect();
        Record { last, details }
    }

    #[test]
    fn one_incident_is_joined_a_later_one_replaces_it_and_the_rest_is_no_news() {
        let stored = record(1000, "b");
        for (new, reason, now, expected) in [
            (record(1000, "b"), BackendEvicted, 2000, None),
            (record(990, "b"), BackendEvicted, 2000, None),
            (record(900, "a"), BackendEvicted, 2000, None),
            (
                record(990, "a"),
                BackendEvicted,
                2000,
                Some(record(1000, "ab")),
            ),
            (
                record(1001, "b"),
                BackendEvicted,
                2000,
                Some(record(1001, "b")),
            ),
            (
                record(1100, "a"),
                BackendEvicted,
                2000,
                Some(record(1100, "a")),
            ),
            (record(1100, "b"), SettingIgnored, 2000, None),
            (
                record(1100, "a"),
                SettingIgnored,
                2000,
                Some(record(1100, "a")),
            ),
            // The stored one is from a node whose clock is fast.
            (
                record(500, "a"),
                BackendEvicted,
                501,
                Some(record(500, "a")),
            ),
        ] {
            assert_eq!(new.clone().after(&stored, reason, now), expected, "{new:?}");
        }
    }

    #[test]
    fn a_message_names_five_and_says_if_there_are_more() {
        let message = |details| record(0, details).message(BackendEvicted);
        assert_eq!(message("edcba"), "Evicted a; b; c; d; e");
        assert_eq!(message("fedcba"), "Evicted a; b; c; d; e; and more");
    }
}
