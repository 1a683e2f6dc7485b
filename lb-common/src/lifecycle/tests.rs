//! Seeded conversations over a network that loses, repeats and reorders segments.

use fastrand::Rng;

use super::*;
use crate::{Flow, Ipv4, protocol};

const SEEDS: u64 = 2000;

struct Tracker {
    state: FlowState,
    millis: u64,
}

impl Tracker {
    fn open(is_tcp: bool, isn: u32) -> Self {
        Self {
            state: FlowState::open(is_tcp, isn, Ticks::from_nanos(0)),
            millis: 0,
        }
    }

    fn now(&self) -> Ticks {
        Ticks::from_nanos(self.millis * 1_000_000)
    }

    fn see(&mut self, event: &Event) -> Action {
        let action;
        (self.state, action) = step(self.state, event, self.now());
        action
    }
}

/// The two ends of a connection, client first. Each has received all that the other has sent.
struct Ends {
    isn: [u32; 2],
    next: [u32; 2],
}

impl Ends {
    /// Some numbers are about to wrap.
    fn new(rng: &mut Rng) -> Self {
        let isn = [(); 2].map(|()| {
            if rng.bool() {
                rng.u32(..)
            } else {
                !rng.u32(..5000)
            }
        });
        Self { isn, next: isn }
    }

    fn send(&mut self, is_reply: bool, flags: u8, length: u32) -> Event {
        let (own, other) = (usize::from(is_reply), usize::from(!is_reply));
        let event = Event {
            is_reply,
            flags,
            has_payload: length > 0,
            sequence: self.next[own],
            acknowledgement: if flags & ACK == 0 {
                0
            } else {
                self.next[other]
            },
        };
        let length = length + u32::from(flags & (SYN | FIN) != 0);
        self.next[own] = self.next[own].wrapping_add(length);
        event
    }

    fn handshake(&mut self) -> Vec<Event> {
        let segments = [(false, SYN), (true, SYN | ACK), (false, ACK)];
        segments
            .map(|(is_reply, flags)| self.send(is_reply, flags, 0))
            .into()
    }

    /// Data in both directions, each segment with its acknowledgement.
    fn talk(&mut self, rng: &mut Rng) -> Vec<Event> {
        let exchange = |_| {
            let (is_reply, length) = (rng.bool(), rng.u32(1..1500));
            [
                self.send(is_reply, ACK, length),
                self.send(!is_reply, ACK, 0),
            ]
        };
        (0..10).flat_map(exchange).collect()
    }

    /// A segment from someone who knows the addresses and ports, but whose numbers are far off.
    fn forge(&self, rng: &mut Rng) -> Event {
        let is_reply = rng.bool();
        let mut far = |number: u32| number.wrapping_add(rng.u32(1 << 27..u32::MAX - (1 << 27)));
        let sequence = far(self.next[usize::from(is_reply)]);
        // Whoever forges the client's segments cannot forge the server's numbers as well.
        let acknowledgement = self.next[usize::from(!is_reply)];
        Event {
            is_reply,
            flags: rng
                .choice([RST, RST | ACK, SYN, SYN | ACK, FIN, FIN | ACK, 0])
                .unwrap(),
            has_payload: rng.bool(),
            sequence,
            acknowledgement,
        }
    }
}

/// Each segment arrives never, once or twice, and up to a few places late.
fn disturb(rng: &mut Rng, segments: &[Event]) -> Vec<Event> {
    let mut arrivals = Vec::new();
    for (place, segment) in segments.iter().enumerate() {
        for _ in 0..rng.usize(..=2) {
            arrivals.push((place + rng.usize(..6), *segment));
        }
    }
    arrivals.sort_by_key(|(place, _)| *place);
    arrivals.into_iter().map(|(_, segment)| segment).collect()
}

fn for_each_seed(check: impl Fn(&mut Rng, Ends)) {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let ends = Ends::new(rng);
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(rng, ends)));
        assert!(result.is_ok(), "with seed {seed}");
    }
}

/// Returns the flow and the segments that it has seen.
fn establish(rng: &mut Rng, ends: &mut Ends) -> (Tracker, Vec<Event>) {
    let mut flow = Tracker::open(true, ends.isn[0]);
    let segments = [ends.handshake(), ends.talk(rng)].concat();
    segments.iter().for_each(|segment| _ = flow.see(segment));
    assert!(flow.state.status.is_established());
    (flow, segments)
}

#[test]
fn no_order_loss_or_repeat_of_segments_ends_a_connection_that_is_open() {
    for_each_seed(|rng, mut ends| {
        let (mut flow, mut segments) = establish(rng, &mut ends);
        // One end may have finished sending.
        let is_reply = rng.bool();
        segments.extend(rng.bool().then(|| ends.send(is_reply, FIN | ACK, 0)));
        segments.push(ends.send(!is_reply, ACK, 100));
        for segment in disturb(rng, &segments) {
            flow.millis += rng.u64(..5000);
            assert_eq!(flow.see(&segment), Action::Translate);
            assert!(flow.state.status.is_established());
        }
    });
}

#[test]
fn a_handshake_that_is_disturbed_completes_once_its_segments_get_through() {
    for_each_seed(|rng, mut ends| {
        let mut flow = Tracker::open(true, ends.isn[0]);
        let handshake = ends.handshake();
        for segment in disturb(rng, &handshake).iter().chain(&handshake) {
            let action = flow.see(segment);
            assert!(!matches!(
                action,
                Action::Drop | Action::Reopen | Action::Contest
            ));
        }
        assert!(flow.state.status.is_established());
    });
}

#[test]
fn a_segment_that_the_ends_would_ignore_neither_closes_nor_replaces_a_flow() {
    for_each_seed(|rng, mut ends| {
        let (mut flow, _) = establish(rng, &mut ends);
        // A flow takes an acknowledgement of zero for none, and then doubts no number.
        while ends.next.contains(&0) {
            ends.talk(rng)
                .iter()
                .for_each(|segment| _ = flow.see(segment));
        }
        let timeout = flow.state.status.timeout_millis();
        for _ in 0..30 {
            assert_ne!(flow.see(&ends.forge(rng)), Action::Reopen);
            assert!(flow.state.status.is_established());
            assert_eq!(flow.state.status.timeout_millis(), timeout);
        }
    });
}

#[test]
fn a_client_that_cannot_see_the_answers_establishes_nothing() {
    for_each_seed(|rng, mut ends| {
        let mut flow = Tracker::open(true, ends.isn[0]);
        let [_, answer, ack] = ends.handshake()[..] else {
            unreachable!()
        };
        assert_eq!(flow.see(&answer), Action::Answered);
        for _ in 0..30 {
            flow.see(&Event {
                flags: rng.u8(..),
                acknowledgement: ack.acknowledgement.wrapping_add(rng.u32(1 << 16..)),
                ..ack
            });
            assert!(!flow.state.status.has(Status::ESTABLISHED));
        }
    });
}

#[test]
fn both_fins_close_a_flow_in_any_order_and_late_segments_do_not_reopen_it() {
    for_each_seed(|rng, mut ends| {
        let (mut flow, earlier) = establish(rng, &mut ends);
        let first = rng.bool();
        let mut last = ends.talk(rng);
        let fins = [first, !first].map(|is_reply| ends.send(is_reply, FIN | ACK, 0));
        last = disturb(rng, &last);
        for fin in fins {
            last.insert(rng.usize(..=last.len()), fin);
        }
        for segment in last.iter().chain(&disturb(rng, &earlier[1..])) {
            assert_eq!(flow.see(segment), Action::Translate);
        }
        assert!(flow.state.status.is_finished());
        assert_eq!(flow.see(&Ends::new(rng).handshake()[0]), Action::Reopen);
    });
}

#[test]
fn an_exact_reset_closes_for_good_and_a_near_one_only_until_traffic_goes_on() {
    for_each_seed(|rng, mut ends| {
        let (mut flow, _) = establish(rng, &mut ends);
        let exact = ends.send(rng.bool(), RST, 0);
        flow.see(&Event {
            sequence: exact.sequence.wrapping_add(rng.u32(1..60_000)),
            ..exact
        });
        assert!(flow.state.status.is_closed() && !flow.state.status.is_finished());
        let challenge = ends.send(!exact.is_reply, ACK, 0);
        flow.see(&challenge);
        assert!(flow.state.status.is_established());
        flow.see(&exact);
        flow.see(&challenge);
        assert!(flow.state.status.is_finished());
    });
}

#[test]
fn a_challenge_ack_reaches_the_client_whose_reset_then_spares_the_other_connection() {
    let mut flow = Tracker::open(true, 1000);
    let segment = |is_reply, flags, sequence, acknowledgement| Event {
        is_reply,
        flags,
        has_payload: false,
        sequence,
        acknowledgement,
    };
    assert_eq!(
        flow.see(&segment(true, ACK, 5, 7_000_000)),
        Action::Translate
    );
    assert_eq!(flow.see(&segment(true, ACK, 5, 7_000_000)), Action::Pass);
    assert_eq!(flow.see(&segment(false, RST, 7_000_000, 0)), Action::Drop);
    assert_eq!(
        flow.see(&segment(false, SYN, 1000, 0)),
        Action::Retransmitted
    );
}

fn datagram(is_reply: bool) -> Event {
    Event {
        is_reply,
        ..Event::default()
    }
}

#[test]
fn a_udp_flow_is_finished_when_its_questions_are_answered_however_late() {
    for questions in 1..=2 {
        let mut flow = Tracker::open(false, 0);
        (1..questions).for_each(|_| _ = flow.see(&datagram(false)));
        for _ in 0..questions {
            assert!(!flow.state.status.is_finished());
            flow.millis += 5000;
            flow.see(&datagram(true));
        }
        assert!(flow.state.status.is_finished());
    }
}

#[test]
fn an_answered_udp_flow_that_goes_on_is_established_whichever_end_sends() {
    for_each_seed(|rng, _| {
        let mut flow = Tracker::open(false, 0);
        flow.see(&datagram(true));
        flow.millis += rng.u64(2100..29_000);
        assert_eq!(flow.see(&datagram(rng.bool())), Action::Translate);
        assert!(flow.state.has_lasted(flow.now()));
    });
}

#[test]
fn a_udp_flow_that_is_never_answered_is_never_established() {
    let mut flow = Tracker::open(false, 0);
    for _ in 0..100 {
        flow.millis += 1000;
        assert_eq!(flow.see(&datagram(false)), Action::AskedAgain);
        assert!(!flow.state.status.is_established());
    }
    flow.millis += 31_000;
    assert_eq!(flow.see(&datagram(false)), Action::Reopen);
}

#[test]
fn the_entries_of_a_hash_map_keep_the_status_of_an_established_connection() {
    for_each_seed(|rng, mut ends| {
        let (mut flow, _) = establish(rng, &mut ends);
        for _ in 0..4 {
            let mut segment = ends.send(rng.bool(), rng.choice([FIN | ACK, RST, ACK]).unwrap(), 0);
            segment.sequence = segment.sequence.wrapping_add(rng.u32(..2));
            flow.see(&segment);
            let status = flow.state.status;
            let [request, reply] = [false, true].map(|is_reply| Flow::<Ipv4> {
                flags: status.entry_flags(is_reply),
                phase: status.phase(),
                ..Zeroable::zeroed()
            });
            assert_eq!(Status::of_entries(protocol::TCP, &request, &reply), status);
        }
    });
}
