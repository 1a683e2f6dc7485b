//! Asking the members who owns the flows that this node meets in mid-life. No I/O and no clock.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
    time::Duration,
};

use lb_common::{
    Address, Inquiry, L4Address, protocol,
    tcp::{ACK, RST},
};

use super::{
    Mac,
    message::{Body, MAX_QUESTIONS},
    peer::Peer,
    roster::Roster,
};
use crate::{health::Moment, model::NodeName};

/// Flows that are asked about in a second. A UDP flow is served meanwhile, and a connection is not.
const CONNECTIONS_A_SECOND: u32 = 10_000;
const UDP_FLOWS_A_SECOND: u32 = 1000;
/// A member that does not answer keeps batches open. Beyond this many, the oldest is given up.
const MAX_BATCHES: usize = 1024;
const FIRST_GAP: Duration = Duration::from_millis(50);
const LONGEST_GAP: Duration = Duration::from_millis(500);
/// It ends before the flow that the datagram has opened meanwhile is established, and so has an owner.
const UDP_PATIENCE: Duration = Duration::from_millis(1500);
const PATIENCE: Duration = Duration::from_secs(15);
/// A member that is taken for dead still gets this long, as this node may just have been cut off.
const GRACE: Duration = Duration::from_secs(1);
/// Until then, an agent that has just started may not have met every member.
const SETTLING_TIME: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum Action {
    Send(IpAddr, Body),
    Found(Inquiry, Mac, L4Address),
    /// Every member has said no, apart from those that are dead.
    Reset {
        inquiry: Inquiry,
        may_have_died: bool,
    },
    /// Some member has not answered.
    GaveUp,
}

type FlowId = (Address, Address, u16, u16, u8);

pub struct Search {
    started_at: Moment,
    batches: BTreeMap<u64, Batch>,
    next_batch: u64,
    pending: BTreeSet<FlowId>,
    /// The second that is being counted, and the connections and UDP flows admitted in it.
    window: (Moment, [u32; 2]),
    actions: VecDeque<Action>,
}

/// Flows of one protocol that are asked about together.
struct Batch {
    /// Each with whether its owner is still unknown.
    inquiries: Vec<(Inquiry, bool)>,
    is_udp: bool,
    answered: BTreeSet<NodeName>,
    has_new_answer: bool,
    started_at: Moment,
    next_ask: Moment,
}

fn id(inquiry: &Inquiry) -> FlowId {
    let (tuple, ports) = (&inquiry.tuple, inquiry.tuple.ports);
    let (source, destination) = (tuple.source, tuple.destination);
    (
        source,
        destination,
        ports.source,
        ports.destination,
        inquiry.protocol,
    )
}

impl Search {
    pub fn new(now: Moment) -> Self {
        Self {
            started_at: now,
            batches: BTreeMap::new(),
            next_batch: 0,
            pending: BTreeSet::new(),
            window: (now, [0; 2]),
            actions: VecDeque::new(),
        }
    }

    /// Starts asking about those that are new, within the limits, and not `is_settled` on this node.
    pub fn start(
        &mut self,
        inquiries: &[Inquiry],
        mut is_settled: impl FnMut(&Inquiry) -> bool,
        now: Moment,
    ) {
        if now.since(self.window.0) >= Duration::from_secs(1) {
            self.window = (now, [0; 2]);
        }
        for (is_udp, limit) in [(false, CONNECTIONS_A_SECOND), (true, UDP_FLOWS_A_SECOND)] {
            let (mut admitted, used) = (Vec::new(), &mut self.window.1[usize::from(is_udp)]);
            for inquiry in inquiries
                .iter()
                .filter(|it| (it.protocol == protocol::UDP) == is_udp)
            {
                if *used < limit && !self.pending.contains(&id(inquiry)) {
                    *used += 1;
                    if !is_settled(inquiry) {
                        self.pending.insert(id(inquiry));
                        admitted.push((*inquiry, true));
                    }
                }
            }
            for inquiries in admitted.chunks(MAX_QUESTIONS) {
                let batch = Batch {
                    inquiries: inquiries.into(),
                    is_udp,
                    answered: BTreeSet::new(),
                    has_new_answer: false,
                    started_at: now,
                    next_ask: now,
                };
                self.batches.insert(self.next_batch, batch);
                self.next_batch += 1;
            }
        }
        while self.batches.len() > MAX_BATCHES
            && let Some((_, oldest)) = self.batches.pop_first()
        {
            self.finish(&oldest, None);
        }
    }

    pub fn on_answer(&mut self, from: &Peer, batch: u64, backends: &[Option<([u8; 16], u16)>]) {
        let Some(batch) = self.batches.get_mut(&batch) else {
            return;
        };
        batch.answered.insert(from.member.name.clone());
        batch.has_new_answer = true;
        for ((inquiry, is_open), backend) in batch.inquiries.iter_mut().zip(backends) {
            if let Some((octets, port)) = backend.filter(|_| *is_open) {
                *is_open = false;
                self.pending.remove(&id(inquiry));
                let backend = L4Address::new(Address { octets }, port, inquiry.protocol);
                (self.actions).push_back(Action::Found(*inquiry, from.member.mac, backend));
            }
        }
    }

    /// Call it after each of the above, and at [`Self::next_due`].
    pub fn on_time(&mut self, roster: &Roster, now: Moment) {
        // This runs for every message, and hundreds of batches may be waiting for one member.
        let is_due = |_: &u64, batch: &mut Batch| {
            std::mem::take(&mut batch.has_new_answer) || now >= batch.next_ask
        };
        let due = Vec::from_iter(self.batches.extract_if(.., is_due));
        let knows_all = !due.is_empty()
            && now.since(self.started_at) >= SETTLING_TIME
            && !roster.has_strangers();
        for (number, mut batch) in due {
            let age = now.since(batch.started_at);
            let awaited = (roster.peers()).filter(|it| !batch.answered.contains(&it.member.name));
            let may_have_died = awaited.clone().next().is_some();
            let is_denied = knows_all && awaited.clone().all(|peer| peer.is_dead && age >= GRACE);
            let is_open = batch.inquiries.iter().any(|(_, is_open)| *is_open);
            let patience = if batch.is_udp { UDP_PATIENCE } else { PATIENCE };
            if is_denied || !is_open || age >= patience {
                self.finish(&batch, is_denied.then_some(may_have_died));
                continue;
            }
            if now >= batch.next_ask {
                batch.next_ask = now + age.clamp(FIRST_GAP, LONGEST_GAP);
                let questions = batch.inquiries.iter().map(|(inquiry, _)| inquiry.into());
                let ask = Body::Ask {
                    batch: number,
                    questions: questions.collect(),
                };
                let asks = awaited.map(|peer| Action::Send(peer.member.address, ask.clone()));
                self.actions.extend(asks);
            }
            self.batches.insert(number, batch);
        }
    }

    /// `denial` is `Some` if nobody owns the rest, with whether their owner may have died.
    fn finish(&mut self, batch: &Batch, denial: Option<bool>) {
        for (inquiry, _) in batch.inquiries.iter().filter(|(_, is_open)| *is_open) {
            self.pending.remove(&id(inquiry));
            // Only an acknowledgement tells which reset the client would accept.
            if inquiry.tcp_flags & (ACK | RST) == ACK {
                let reset = |may_have_died| Action::Reset {
                    inquiry: *inquiry,
                    may_have_died,
                };
                self.actions.push_back(denial.map_or(Action::GaveUp, reset));
            }
        }
    }

    pub fn next_due(&self) -> Option<Moment> {
        self.batches.values().map(|batch| batch.next_ask).min()
    }

    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }
}
