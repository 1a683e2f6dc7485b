//! Whether a segment belongs to a flow, or to another connection that has had the same tuple.
//!
//! Where a client's packets can enter by several nodes, a node may miss the end of one connection
//! and the start of the next. A segment sent to the wrong backend would be answered with a reset.

use super::{Event, FlowState, Status};
use crate::tcp::{ACK, RST};

/// All that can be in flight.
const FAR: u32 = 1 << 26;
/// Two aggregated packets. Of a connection's two numbers, at least one moves in such steps.
const NEAR: u32 = 1 << 17;

impl FlowState {
    /// Whether the client's segment, which is no SYN, can be of this connection. For one that is
    /// open, this errs toward yes.
    #[inline(always)]
    pub fn may_own(&self, event: &Event) -> bool {
        self.is_within(
            event,
            if self.status.is_established() {
                FAR
            } else {
                NEAR
            },
        )
    }

    /// The same, erring toward no.
    #[inline(always)]
    pub fn is_continued_by(&self, event: &Event) -> bool {
        self.is_within(event, NEAR)
    }

    /// Whether the backend can have sent a segment with this sequence number.
    pub fn may_have_sent(&self, sequence: u32) -> bool {
        self.status.is_established() && distance(sequence, self.client.acknowledged) < FAR
    }

    #[inline(always)]
    fn is_within(&self, event: &Event, nearer_limit: u32) -> bool {
        if !self.status.has(Status::ANSWERED) {
            return event.has(RST) && event.sequence == self.client.isn.wrapping_add(1);
        }
        let sent = distance(event.sequence, self.server.acknowledged);
        if !event.has(ACK) {
            return sent < nearer_limit;
        }
        let received = distance(event.acknowledgement, self.client.acknowledged);
        // Two backends that have answered one SYN differ only in their own numbers.
        let limit = if self.status.has(Status::ESTABLISHED) {
            FAR
        } else {
            NEAR
        };
        sent.max(received) < limit && sent.min(received) < nearer_limit
    }
}

/// A number that is not known, which is zero, is near any.
#[inline(always)]
fn distance(number: u32, known: u32) -> u32 {
    if known == 0 {
        return 0;
    }
    number.wrapping_sub(known).cast_signed().unsigned_abs()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Ticks, lifecycle::step, tcp::SYN};

    const NOW: Ticks = Ticks { ticks: 1 };

    fn segment(is_reply: bool, flags: u8, sequence: u32, acknowledgement: u32) -> Event {
        Event {
            is_reply,
            flags,
            has_payload: false,
            sequence,
            acknowledgement,
        }
    }

    fn answered(client: u32, server: u32) -> FlowState {
        let answer = segment(true, SYN | ACK, server, client.wrapping_add(1));
        step(FlowState::open(true, client, NOW), &answer, NOW).0
    }

    #[test]
    fn a_connection_knows_its_segments_and_not_those_of_the_next_on_its_tuple() {
        let mut rng = fastrand::Rng::with_seed(5961);
        let mut mistaken = 0;
        for _ in 0..10_000 {
            let (client, server) = (rng.u32(..), rng.u32(..));
            let ack = |sent: u32, received: u32| {
                let (sent, received) = (client.wrapping_add(sent), server.wrapping_add(received));
                segment(false, ACK, sent, received)
            };
            let open = step(answered(client, server), &ack(1, 1), NOW).0;
            let in_flight = rng.u32(..FAR);
            assert!(open.is_continued_by(&ack(in_flight, 1)));
            assert!(open.is_continued_by(&ack(1, in_flight)));
            assert!(open.may_own(&ack(in_flight, in_flight)));

            // A client's numbers follow its clock, and another backend's are random.
            let next = ack(rng.u32(NEAR + 1..FAR), rng.u32(..));
            mistaken += u32::from(open.is_continued_by(&next));
            mistaken += u32::from(answered(client, rng.u32(..)).may_own(&ack(1, 1)));
        }
        assert!(mistaken <= 5, "{mistaken}");
    }
}
