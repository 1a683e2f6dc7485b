//! Rosters and searches on a segment of virtual time.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use bytemuck::Zeroable;
use lb_common::{Inquiry, NodeId, protocol, tcp::ACK};

use super::{
    Census, Mac, Presence, Rejection,
    message::{Body, Message},
    peer::{Obstacle, Session},
    roster::{Action, Roster, Settings},
    search::{self, Search},
};
use crate::health::Moment;

const STEP: Duration = Duration::from_millis(50);

struct Segment {
    now: Moment,
    rosters: Vec<Roster>,
    sequence: u64,
    sessions: Vec<u64>,
    /// Nodes whose agents do not run, and those that nothing reaches.
    stopped: BTreeSet<usize>,
    cut: BTreeSet<usize>,
    /// All that was sent to node 0 or to everybody, with its sender.
    recording: Vec<(usize, Message)>,
    mourned: BTreeSet<(usize, Mac)>,
}

fn address(node: usize) -> IpAddr {
    [192, 0, 2, node as u8].into()
}

fn mac(node: usize) -> Mac {
    Mac([2, 0, 0, 0, 0, node as u8])
}

fn roster(node: usize, session: u64, has_secret_key: bool, now: Moment) -> Roster {
    let settings = Settings {
        name: format!("n{node}").into(),
        session,
        mac: mac(node),
        has_secret_key,
        dead_after: Duration::from_secs(5),
    };
    Roster::new(settings, Vec::new(), now)
}

impl Segment {
    fn new(nodes: usize) -> Self {
        let now = Moment::START;
        let mut segment = Self {
            now,
            rosters: Vec::from_iter((0..nodes).map(|node| roster(node, node as u64, true, now))),
            sequence: 0,
            sessions: (0..nodes as u64).collect(),
            stopped: BTreeSet::new(),
            cut: BTreeSet::new(),
            recording: Vec::new(),
            mourned: BTreeSet::new(),
        };
        segment.run(STEP);
        segment
    }

    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            let running =
                Vec::from_iter((0..self.rosters.len()).filter(|it| !self.stopped.contains(it)));
            running
                .iter()
                .for_each(|&node| self.rosters[node].on_time(self.now));
            while let Some((node, action)) =
                (running.iter()).find_map(|&node| Some((node, self.rosters[node].poll()?)))
            {
                self.carry_out(node, action);
            }
            self.now = self.now + STEP;
        }
    }

    fn carry_out(&mut self, node: usize, action: Action) {
        let cut = self.cut.clone();
        let reaches = |other: usize| !cut.contains(&node) && !cut.contains(&other);
        let (to, body) = match action {
            Action::Broadcast(body) => (None, body),
            Action::Send(to, body) => (Some(to), body),
            Action::Probe(to) => {
                let has_passed = (0..self.rosters.len()).any(|it| address(it) == to && reaches(it));
                return self.rosters[node].on_probe(to, has_passed, self.now);
            }
            Action::Mourn(mac) => return self.mourned.extend([(node, mac)]),
            Action::FetchNode(_) => return,
        };
        self.sequence += 1;
        let message = Message {
            sender: format!("n{node}").into(),
            session: self.sessions[node],
            sequence: self.sequence,
            body,
        };
        for (other, roster) in self.rosters.iter_mut().enumerate() {
            if to.is_none_or(|to| to == address(other))
                && reaches(other)
                && !self.stopped.contains(&other)
            {
                roster
                    .on_message(message.clone(), address(node), self.now)
                    .unwrap();
            }
        }
        if to.is_none_or(|to| to == address(0)) {
            self.recording.push((node, message));
        }
    }

    /// What node 0 makes of the others.
    fn presences(&self) -> Vec<Presence> {
        Vec::from_iter(self.rosters[0].peers().map(|peer| peer.member.presence))
    }

    fn lose_power(&mut self, node: usize) {
        self.stopped.insert(node);
        self.cut.insert(node);
    }
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[test]
fn nodes_that_start_know_each_other_at_once() {
    for roster in Segment::new(4).rosters {
        assert_eq!(
            roster
                .peers()
                .filter(|peer| peer.obstacle.is_none())
                .count(),
            3
        );
    }
}

#[test]
fn a_node_is_dead_only_if_its_kernel_is_silent_too_and_others_are_heard() {
    let mut segment = Segment::new(4);
    segment.stopped.insert(1);
    segment.lose_power(2);
    segment.run(seconds(4));
    assert!(segment.mourned.is_empty());
    segment.run(seconds(2));
    let expected = [Presence::AgentDown, Presence::Silent, Presence::Running];
    assert_eq!(segment.presences(), expected);
    assert_eq!(segment.mourned, [(0, mac(2)), (3, mac(2))].into());

    let mut segment = Segment::new(3);
    segment.cut.insert(0);
    segment.run(seconds(30));
    segment.cut.clear();
    segment.run(seconds(2));
    assert_eq!(segment.mourned, [(1, mac(0)), (2, mac(0))].into());
}

#[test]
fn an_agent_is_not_blamed_while_health_cannot_reach_its_node_either() {
    let obstacles =
        |segment: &Segment| Vec::from_iter(segment.rosters[0].peers().map(|peer| peer.obstacle));
    let mut segment = Segment::new(4);
    // Health still reaches the third, by another network.
    segment.rosters[0].set_census(Census {
        silent: ["n1", "n2"].map(NodeId::of).into(),
        ..Census::default()
    });
    segment.cut.insert(0);
    segment.stopped.insert(2);
    segment.run(seconds(10));
    assert_eq!(obstacles(&segment), [None, None, Some(Obstacle::NoAgent)]);

    segment.cut.clear();
    segment.rosters[0].set_census(Census::default());
    for _ in 0..40 {
        segment.run(STEP);
        assert_eq!(obstacles(&segment)[0], None);
    }
    assert_eq!(obstacles(&segment), [None, Some(Obstacle::NoAgent), None]);
}

#[test]
fn replays_bring_back_neither_a_dead_node_nor_its_earlier_session() {
    let mut segment = Segment::new(3);
    segment.run(seconds(2));
    (segment.rosters[1], segment.sessions[1]) = (roster(1, 77, true, segment.now), 77);
    segment.run(seconds(2));
    segment.lose_power(1);
    segment.run(seconds(6));

    let (now, mut replies) = (segment.now, 0);
    let recorded = segment.recording.iter().filter(|(sender, _)| *sender == 1);
    for (_, message) in recorded.cycle().take(1000) {
        let taken = segment.rosters[0].on_message(message.clone(), address(1), now);
        assert!(matches!(taken, Ok(None) | Err(Rejection::Replayed)));
        replies += std::iter::from_fn(|| segment.rosters[0].poll()).count();
    }
    assert_eq!(segment.presences(), [Presence::Silent, Presence::Running]);
    assert!(segment.rosters[0].peer("n1").unwrap().is_dead);
    assert!(replies <= 3, "{replies}");
}

#[test]
fn without_a_key_only_a_nodes_own_address_is_heard_and_few_names_are_fetched() {
    let now = Moment::START;
    let mut roster = roster(0, 0, false, now);
    roster.set_nodes([("n1".into(), [address(1)].into())].into(), now);
    let hello = |name: String| Message {
        sender: name.into(),
        session: 1,
        sequence: 1,
        body: Body::Hello {
            offer: Default::default(),
            backends: 0,
        },
    };
    for node in 1..2000u32 {
        let from = std::net::Ipv4Addr::from_bits(node).into();
        let taken = roster.on_message(hello(format!("n{node}")), from, now);
        assert_eq!(taken, Err(Rejection::UnknownNode));
    }
    let actions = Vec::from_iter(std::iter::from_fn(|| roster.poll()));
    assert!(actions.len() <= 256 && actions.iter().all(|it| matches!(it, Action::FetchNode(_))));
    assert_eq!(
        roster.on_message(hello("n1".into()), address(1), now),
        Ok(None)
    );
    assert!(matches!(
        roster.poll(),
        Some(Action::Send(_, Body::Challenge { .. }))
    ));
}

#[test]
fn a_challenge_that_would_come_too_soon_is_sent_once_its_gap_has_passed() {
    let mut segment = Segment::new(1);
    segment.run(STEP * 4);
    let (roster, start) = (&mut segment.rosters[0], segment.now);
    let challenges = |roster: &mut Roster| {
        let actions = std::iter::from_fn(|| roster.poll());
        let is_challenge = |it: &Action| matches!(it, Action::Send(_, Body::Challenge { .. }));
        actions.filter(is_challenge).count()
    };
    for sequence in 1..10 {
        let message = Message {
            sender: "n1".into(),
            session: 1,
            sequence,
            body: Body::Challenge { nonce: 7 },
        };
        roster.on_message(message, address(1), start).unwrap();
    }
    assert_eq!(challenges(roster), 1);

    assert_eq!(roster.next_due(start), start + STEP);
    let later = [1, 2].map(|steps| {
        roster.on_time(start + STEP * steps);
        challenges(roster)
    });
    assert_eq!(later, [1, 0]);
}

#[test]
fn a_node_that_may_have_rebooted_gets_no_flows_until_it_knows_this_one() {
    let obstacle_after = |outage| {
        let mut segment = Segment::new(2);
        segment.lose_power(1);
        segment.run(outage);
        let (roster, now) = (&mut segment.rosters[0], segment.now);
        let message = |body| Message {
            sender: "n1".into(),
            session: 99,
            sequence: 1,
            body,
        };
        let challenge = message(Body::Challenge { nonce: 7 });
        roster.on_message(challenge, address(1), now).unwrap();
        let nonce = std::iter::from_fn(|| roster.poll()).find_map(|action| match action {
            Action::Send(_, Body::Challenge { nonce }) => Some(nonce),
            _ => None,
        });
        let introduction = message(Body::Introduction {
            nonce: nonce.unwrap(),
            mac: mac(1),
            offer: Default::default(),
        });
        roster.on_message(introduction, address(1), now).unwrap();
        roster.peer("n1").unwrap().obstacle
    };
    assert_eq!(obstacle_after(seconds(1)), None);
    assert_eq!(obstacle_after(seconds(10)), Some(Obstacle::Unwelcome));
}

fn segment_from(port: u16) -> Inquiry {
    let mut inquiry = Inquiry::zeroed();
    (inquiry.tuple.ports.source, inquiry.protocol) = (port, protocol::TCP);
    inquiry.tcp_flags = ACK;
    inquiry
}

/// Lets time pass, and returns for each reset whether the owner may have died.
fn resets(segment: &mut Segment, search: &mut Search, time: Duration) -> Vec<bool> {
    segment.run(time);
    search.on_time(&segment.rosters[0], segment.now);
    let resets = std::iter::from_fn(|| search.poll()).filter_map(|action| match action {
        search::Action::Reset { may_have_died, .. } => Some(may_have_died),
        _ => None,
    });
    resets.collect()
}

#[test]
fn a_connection_is_reset_only_when_every_node_has_said_no_or_is_dead() {
    let mut segment = Segment::new(3);
    let mut search = Search::new(segment.now);
    let deny = |segment: &Segment, search: &mut Search, batch, node| {
        search.on_answer(segment.rosters[0].peer(node).unwrap(), batch, &[None]);
    };
    search.start(&[segment_from(1)], |_| false, segment.now);
    deny(&segment, &mut search, 0, "n1");
    deny(&segment, &mut search, 0, "n2");
    assert!(resets(&mut segment, &mut search, seconds(1)).is_empty());
    assert_eq!(resets(&mut segment, &mut search, seconds(5)), [false]);

    segment.stopped.insert(2);
    search.start(&[segment_from(2)], |_| false, segment.now);
    deny(&segment, &mut search, 1, "n1");
    assert!(resets(&mut segment, &mut search, seconds(8)).is_empty());
    segment.lose_power(2);
    assert_eq!(resets(&mut segment, &mut search, seconds(6)), [true]);
}

#[test]
fn the_owner_of_a_udp_flow_may_answer_late_but_only_while_a_new_flow_would_be_young() {
    let is_found_after = |delay| {
        let mut segment = Segment::new(2);
        let mut search = Search::new(segment.now);
        let mut inquiry = segment_from(1);
        (inquiry.protocol, inquiry.tcp_flags) = (protocol::UDP, 0);
        search.start(&[inquiry], |_| false, segment.now);
        segment.run(delay);
        search.on_time(&segment.rosters[0], segment.now);
        let owner = segment.rosters[0].peer("n1").unwrap();
        search.on_answer(owner, 0, &[Some(([1; 16], 80))]);
        std::iter::from_fn(|| search.poll()).any(|it| matches!(it, search::Action::Found(..)))
    };
    assert!(is_found_after(seconds(1)));
    assert!(!is_found_after(seconds(2)));
}

#[test]
fn a_flood_of_segments_is_asked_about_at_a_limited_rate() {
    let segment = Segment::new(2);
    let mut search = Search::new(segment.now);
    let flood = Vec::from_iter((0..50_000).flat_map(|port| [segment_from(port); 2]));
    search.start(&flood, |_| false, segment.now);
    search.on_time(&segment.rosters[0], segment.now);
    let asked = std::iter::from_fn(|| search.poll()).map(|action| match action {
        search::Action::Send(_, Body::Ask { questions, .. }) => questions.len(),
        _ => 0,
    });
    assert_eq!(asked.sum::<usize>(), 10_000);
}

#[test]
fn a_message_may_overtake_others_but_counts_only_once() {
    let mut session = Session::new(1, 10);
    let admitted = [9, 10, 13, 11, 11, 13, 100, 12, 40, 40].map(|number| session.admit(number));
    let expected = [0, 0, 1, 1, 0, 0, 1, 0, 1, 0].map(|is_new| is_new == 1);
    assert_eq!(admitted, expected);
}

#[test]
fn a_member_gets_no_flows_while_it_stays_behind_but_does_while_it_keeps_up() {
    let mut segment = Segment::new(2);
    let mut after_a_second = |ours, theirs| {
        for (node, id, digest) in [(0, NodeId::of("n1"), ours), (1, NodeId::THIS_NODE, theirs)] {
            let backends = [(id, digest)].into();
            let silent = BTreeSet::new();
            segment.rosters[node].set_census(Census { backends, silent });
        }
        segment.run(seconds(1));
        segment.rosters[0].peer("n1").unwrap().obstacle
    };
    for change in 1..10 {
        assert_eq!(after_a_second(change + 1, change), None);
    }
    after_a_second(11, 9);
    assert_eq!(after_a_second(12, 9), Some(Obstacle::OtherBackends));
    assert_eq!(after_a_second(12, 12), None);
}
