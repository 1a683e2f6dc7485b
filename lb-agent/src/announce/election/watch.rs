//! Watching one holder's datapath, at a cost that does not depend on how many addresses it holds.

use std::{net::IpAddr, time::Duration};

use crate::health::Moment;

const INTERVAL: Duration = Duration::from_millis(50);
/// An unanswered probe is repeated this soon.
const RETRY: Duration = Duration::from_millis(15);
/// At 2% loss in each direction, this many fail in a row once in some 200 years of watching.
const PROBES_UNTIL_SILENT: u8 = 8;

#[derive(Default)]
pub struct Watch {
    /// The holder's addresses that this node stands by for. They are probed in turn.
    addresses: Vec<IpAddr>,
    turn: usize,
    /// Probes are counted rather than time, so that a stalled watcher blames nobody.
    unanswered: u8,
    due: Moment,
}

pub enum Step {
    Probe(IpAddr),
    Silent,
}

impl Watch {
    /// `addresses` is sorted and not empty.
    pub fn set_addresses(&mut self, addresses: Vec<IpAddr>) {
        self.turn = (self.addresses.get(self.turn))
            .and_then(|current| addresses.binary_search(current).ok())
            .unwrap_or(0);
        self.addresses = addresses;
    }

    pub fn due(&self) -> Moment {
        self.due
    }

    pub fn poll(&mut self, now: Moment) -> Option<Step> {
        if now < self.due {
            return None;
        }
        if self.unanswered == PROBES_UNTIL_SILENT {
            return Some(Step::Silent);
        }
        (self.unanswered, self.due) = (self.unanswered + 1, now + RETRY);
        self.addresses.get(self.turn).copied().map(Step::Probe)
    }

    pub fn on_answer(&mut self, address: IpAddr, now: Moment) {
        if self.unanswered == 0 || self.addresses.get(self.turn) != Some(&address) {
            return;
        }
        self.unanswered = 0;
        self.turn = (self.turn + 1) % self.addresses.len();
        // All of a node's watches fall due together, so that it wakes once for them.
        let late = now.since(Moment::START).as_micros() % INTERVAL.as_micros();
        self.due = now + INTERVAL - Duration::from_micros(late as u64);
    }
}
