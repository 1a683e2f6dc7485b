//! Two cores at once in the same buckets, or on the same flow.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use lb_common::young::{Name, Tag};
use lb_common::{Address, FlowKey, Hook, Ipv4, Ports, Tuple, hash, protocol};
use lb_tests::{Family, Protocol, SETTLE, Service};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::hook::Verdict;
use super::retry::{send, wait_for_retransmission};
use super::rig::{Hooks, Rig};
use super::wire::{ACK, FIN, Packet};
use super::{Case, cases};

pub const CASES: &[Case] = cases![a_syn_ack_and_a_retry_never_both_go_ahead];
pub const WITH_TWO_BUCKETS: &[Case] = cases![
    no_flow_crosses_and_no_established_one_is_lost,
    one_flow_is_never_opened_twice
];

const MOST_ROUNDS: u16 = 20_000;
const LONGEST_RUN: Duration = Duration::from_secs(4);
/// Each core's connections fill the table, so that some of them move to the hash map and back.
const KEPT_OPEN: usize = 12;

/// Lets two threads go within nanoseconds of each other, which sleeping would not.
#[derive(Default)]
struct StartingGate(AtomicUsize);

impl StartingGate {
    fn wait(&self) {
        let (pair, start) = (self.0.fetch_add(1, SeqCst) / 2, Instant::now());
        while self.0.load(SeqCst) / 2 == pair {
            assert!(start.elapsed() < SETTLE, "the other core has stopped");
            if start.elapsed() > Duration::from_micros(200) {
                thread::yield_now();
            }
        }
    }
}

struct Race<'a> {
    rig: &'a Rig,
    at: &'a Hooks,
    family: Family,
    gate: StartingGate,
    /// The source that each core's latest flow was given.
    sources: Mutex<[Option<SocketAddr>; 2]>,
    rounds: AtomicUsize,
}

/// In each round both cores connect from one client port to one backend, through two Services. So
/// they want the same reply key, and half the time the same bucket.
fn no_flow_crosses_and_no_established_one_is_lost(rig: &Rig, at: &Hooks, family: Family) {
    let race = &Race {
        rig,
        at,
        family,
        gate: StartingGate::default(),
        sources: Mutex::default(),
        rounds: AtomicUsize::new(MOST_ROUNDS.into()),
    };
    thread::scope(|scope| {
        for (core, service) in [&rig.web, &rig.twin].into_iter().enumerate() {
            scope.spawn(move || race.run(core, service));
        }
    });
}

impl Race<'_> {
    fn run(&self, core: usize, service: &Service) {
        pin_to_core(core);
        let Hooks {
            pod_in, pod_out, ..
        } = self.at;
        let first = self.rig.pod_calls(service, Protocol::Tcp, self.family);
        let (mut open, start) = (VecDeque::new(), Instant::now());
        for round in 0..MOST_ROUNDS {
            let syn = first.edit(|packet| packet.from.set_port(12_000 + round));
            let bytes = syn.bytes();
            if start.elapsed() > LONGEST_RUN {
                self.rounds.fetch_min(round.into(), SeqCst);
            }
            self.gate.wait();
            if usize::from(round) >= self.rounds.load(SeqCst) {
                return;
            }
            let left = pod_in.run_bytes(&bytes);
            assert_eq!(left.verdict, Verdict::Pass, "{syn:?}");
            let (source, backend) = left.addresses();
            self.sources.lock().unwrap()[core] = Some(source);
            self.gate.wait();
            let [ours, theirs] = *self.sources.lock().unwrap();
            assert_ne!(ours, theirs);

            let arrived = syn.with_source(source).with_destination(backend);
            pod_out.translates(&arrived.answer(), &syn.answer());
            let acks = [syn, arrived].map(|packet| packet.answer().answer());
            pod_in.translates(&acks[0], &acks[1]);
            open.push_back(acks);
            if open.len() > KEPT_OPEN {
                self.close(open.pop_front().unwrap());
            }
        }
    }

    fn close(&self, acks: [Packet; 2]) {
        let [sent, arrived] = acks.map(|ack| ack.with_flags(FIN | ACK));
        self.at.pod_in.translates(&sent, &arrived);
        let [sent, received] = [arrived, sent].map(|fin| fin.answer().with_flags(FIN | ACK));
        self.at.pod_out.translates(&sent, &received);
    }
}

/// The first backend answers just as the client sends its SYN again. If the client hears that answer,
/// the connection must stay with that backend.
fn a_syn_ack_and_a_retry_never_both_go_ahead(rig: &Rig, at: &Hooks, family: Family) {
    const BATCHES: u16 = 8;
    const BATCH: u16 = 200;
    let (first, gate) = (
        rig.pod_calls(&rig.pair, Protocol::Tcp, family),
        &StartingGate::default(),
    );
    let start = Instant::now();
    for batch in (0..BATCHES).take_while(|_| start.elapsed() < LONGEST_RUN) {
        let attempts = &Vec::from_iter((0..BATCH).map(|number| {
            let syn = first.edit(|packet| packet.from.set_port(2000 + batch * BATCH + number));
            let arrived = send(at, &syn);
            (syn, arrived)
        }));
        wait_for_retransmission();
        let retransmit = || {
            pin_to_core(0);
            for (syn, _) in attempts {
                let bytes = syn.bytes();
                gate.wait();
                at.pod_in.run_bytes(&bytes);
                gate.wait();
            }
        };
        let answer = || {
            pin_to_core(1);
            for (syn, arrived) in attempts {
                let bytes = arrived.answer().bytes();
                gate.wait();
                let left = at.pod_out.run_bytes(&bytes);
                gate.wait();
                if left.verdict == Verdict::Pass && left.addresses() == (syn.to, syn.from) {
                    let [sent, expected] = [syn, arrived].map(|packet| packet.answer().answer());
                    at.pod_in.translates(&sent, &expected);
                }
            }
        };
        thread::scope(|scope| {
            scope.spawn(retransmit);
            scope.spawn(answer);
        });
    }
}

/// Two threads that share a UDP socket send its first datagrams at once. The bucket already has
/// another flow with the same name, which must not hide the twins from each other.
fn one_flow_is_never_opened_twice(rig: &Rig, at: &Hooks, family: Family) {
    const ROUNDS: usize = 3000;
    let pairs = &Vec::from_iter(namesakes(rig, family).take(ROUNDS));
    assert_eq!(pairs.len(), ROUNDS);
    let gate = &StartingGate::default();
    let sources = &Mutex::new([None; 2]);
    let run = |core: usize| {
        pin_to_core(core);
        let mut twins = 0;
        for [first, namesake] in pairs {
            let bytes = first.bytes();
            if core == 0 {
                assert_eq!(at.pod_in.run(namesake).verdict, Verdict::Pass);
            }
            gate.wait();
            let left = at.pod_in.run_bytes(&bytes);
            sources.lock().unwrap()[core] =
                (left.verdict == Verdict::Pass).then(|| left.addresses().0);
            gate.wait();
            // Each source that a datagram left with is answered, and only one flow may take that.
            let [ours, theirs] = *sources.lock().unwrap();
            if let (0, Some(ours), Some(theirs)) = (core, ours, theirs)
                && ours != theirs
            {
                let is_flow = |source| {
                    let reply = first
                        .with_source(source)
                        .with_destination(rig.backend(family))
                        .answer();
                    at.pod_out.run(&reply).addresses().0 == first.to
                };
                twins += usize::from(is_flow(ours) && is_flow(theirs));
            }
        }
        twins
    };
    thread::scope(|scope| {
        scope.spawn(|| run(1));
        assert_eq!(scope.spawn(|| run(0)).join().unwrap(), 0);
    });
}

/// Pairs of new UDP flows, to `web` and to `twin`, that their tags do not tell apart. How many one
/// client has depends on the secret, so they come from one address after another.
fn namesakes(rig: &Rig, family: Family) -> impl Iterator<Item = [Packet; 2]> {
    let secret = &rig.node().agent().dump("lb_settings")[0]["value"]["secret"];
    let secret = secret.as_u64().unwrap();
    let place = match family {
        Family::V4 => place::<Ipv4>,
        Family::V6 => place::<Address>,
    };
    let calls = [&rig.web, &rig.twin].map(|service| rig.pod_calls(service, Protocol::Udp, family));
    let pods = rig.node().pod_subnet();
    (100..200).flat_map(move |host| {
        let client = pods.host(host).of(family);
        let [web, twin] = calls.each_ref().map(|call| {
            let sources = (1024..32_768).map(|port| SocketAddr::new(client, port));
            BTreeMap::from_iter(sources.map(|from| (place(secret, from, call.to), from)))
        });
        let pair = |(place, &from)| {
            let namesake = calls[1].with_source(*twin.get(place)?);
            Some([calls[0].with_source(from), namesake])
        };
        Vec::from_iter(web.iter().filter_map(pair))
    })
}

/// Which of two buckets a UDP flow from a pod gets, and its name as a tag has it.
fn place<A: lb_common::Family>(secret: u64, from: SocketAddr, to: SocketAddr) -> (u32, u64) {
    let key = FlowKey {
        tuple: Tuple {
            source: A::narrow(&from.ip().into()),
            destination: A::narrow(&to.ip().into()),
            ports: Ports {
                source: from.port(),
                destination: to.port(),
            },
        },
        protocol: protocol::UDP,
        hook: Hook::INGRESS,
        spare: 0,
    };
    let (client, hash) = hash::flow_key(secret, &key);
    let tag = Tag::EMPTY.named(Name::new(client, hash));
    (hash::scale(hash as u32, 2), tag.bits)
}

fn pin_to_core(nth: usize) {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).unwrap();
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let mut only = CpuSet::new();
    only.set(cores.nth(nth).expect("this case needs two cores"))
        .unwrap();
    sched_setaffinity(this_thread, &only).unwrap();
}
