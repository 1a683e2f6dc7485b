//! The first data of a TCP connection in each direction, which shows whether a backend serves.
//!
//! The sequence numbers tell which segment that is, so it takes no state of its own.

use super::{Event, FlowState, Status};
use crate::tcp::{ACK, RST};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    None,
    /// The client's first data, unless the backend spoke first; or a reset before it took any.
    Asked,
    /// The backend's first data.
    Served,
}

impl FlowState {
    /// Whether it is an open connection whose client has acknowledged no data.
    #[inline(always)]
    pub fn awaits_first_data(&self) -> bool {
        self.status.has(Status::ANSWERED)
            && !self.status.has_any(Status::DATAGRAMS | Status::CLOSED)
            && self.client.acknowledged == self.server.isn.wrapping_add(1)
    }

    /// What a segment means to a connection that awaits its first data.
    #[inline(always)]
    pub fn exchange(&self, event: &Event) -> Exchange {
        let has_taken_none = self.server.acknowledged == self.client.isn.wrapping_add(1);
        let has_data = event.has_payload && !event.has(RST);
        let is_first = event.sequence == self.server.acknowledged
            && event.acknowledgement == self.client.acknowledged;
        match event.is_reply {
            true if has_data && event.sequence == self.client.acknowledged => Exchange::Served,
            true if has_taken_none && event.has(RST) => Exchange::Asked,
            false if has_taken_none && has_data && is_first => Exchange::Asked,
            _ => Exchange::None,
        }
    }

    /// The same for a node that sees no replies. It learns of the backend's data when the client
    /// acknowledges that. A FIN looks like one byte, and is taken for one unless the client has closed.
    #[inline(always)]
    pub fn exchange_without_replies(&self, event: &Event) -> Exchange {
        let received = event.acknowledgement.wrapping_sub(self.client.acknowledged);
        let fin = i32::from(self.status.has(Status::CLIENT_FIN));
        if !event.is_reply && event.has(ACK) && received.cast_signed() > fin {
            Exchange::Served
        } else {
            self.exchange(event)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Exchange::*, *};
    use crate::{
        Ticks,
        lifecycle::step,
        tcp::{FIN, SYN},
    };

    /// Segments as (is a reply, flags, bytes), after a handshake.
    fn exchanges(segments: &[(bool, u8, u32)]) -> Vec<Exchange> {
        let now = Ticks::from_nanos(1 << 30);
        let (mut state, mut next, mut found) =
            (FlowState::open(true, 100, now), [101, 900], Vec::new());
        for &(is_reply, flags, bytes) in [(true, SYN | ACK, 0), (false, ACK, 0)]
            .iter()
            .chain(segments)
        {
            let own = usize::from(is_reply);
            let event = Event {
                is_reply,
                flags,
                has_payload: bytes > 0,
                sequence: next[own],
                acknowledgement: next[1 - own],
            };
            next[own] += bytes + u32::from(event.has(SYN | FIN));
            found.extend(state.awaits_first_data().then(|| state.exchange(&event)));
            (state, _) = step(state, &event, now);
        }
        found.retain(|exchange| *exchange != None);
        found
    }

    #[test]
    fn each_connection_counts_once_whatever_follows() {
        let (request, reply, ack) = ((false, ACK, 10), (true, ACK, 10), (true, ACK, 0));
        assert_eq!(
            exchanges(&[request, request, reply, reply, request, reply]),
            [Asked, Served]
        );
        assert_eq!(
            exchanges(&[request, ack, request, ack, (true, RST, 0)]),
            [Asked]
        );
        assert_eq!(exchanges(&[(true, RST, 0), request]), [Asked]);
        assert_eq!(exchanges(&[reply, request, reply]), [Served]);
        assert_eq!(
            exchanges(&[(false, FIN | ACK, 0), (true, FIN | ACK, 0)]),
            []
        );
    }
}
