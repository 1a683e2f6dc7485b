//! The follower against scripted apiservers. The simulation takes it through random histories.

use std::collections::BTreeMap;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Answers at once, or with `None` never.
type Script<'a> = &'a dyn Fn(&Server, &Request) -> Option<Reply>;

struct Rig {
    follower: Follower,
    now: Moment,
    running: BTreeMap<Ticket, (Request, Moment)>,
    /// Every request but heartbeats.
    log: Vec<Request>,
    listings: usize,
    /// Whether the watches of slices end when their time is up.
    ends_slice_watches: bool,
}

fn url(host: &str) -> Uri {
    format!("https://{host}").parse().unwrap()
}

fn healthy(_: &Server, request: &Request) -> Option<Reply> {
    Some(match request {
        Request::List(_) => Reply::Listed {
            version: "100".to_owned(),
            objects: Vec::new(),
        },
        Request::Watch { .. } => Reply::Opened,
        Request::Revision(_) => Reply::Revision(100),
        Request::CountNodes => Reply::NodeCount(3),
        _ => Reply::Done,
    })
}

fn refusal(code: u16) -> Option<Reply> {
    Some(Reply::Failed(Failure::Refused {
        code,
        message: String::new(),
        retry_after: Duration::ZERO,
    }))
}

fn without_given(server: &Server, request: &Request) -> Option<Reply> {
    match request {
        Request::Connect(_) => Some(Reply::Done),
        _ if server.is_learned && !matches!(request, Request::Try(_)) => healthy(server, request),
        _ => Some(Reply::Failed(Failure::Unreachable("down".to_owned()))),
    }
}

fn is_of_slices(request: &Request) -> bool {
    matches!(
        request,
        Request::List(Topic::Slices)
            | Request::Watch {
                topic: Topic::Slices,
                ..
            }
    )
}

impl Rig {
    /// It has listed, is watching, and knows three more servers.
    fn watching(seed: u64) -> Self {
        let mut rig = Self {
            follower: Follower::new(vec![url("given")], seed, Moment::START),
            now: Moment::START,
            running: BTreeMap::new(),
            log: Vec::new(),
            listings: 0,
            ends_slice_watches: true,
        };
        rig.follower.learn(["a", "b", "c"].map(url).into());
        rig.run(1, &healthy);
        assert_eq!(rig.listings, 1);
        rig.log.clear();
        rig
    }

    fn run(&mut self, seconds: u32, script: Script) {
        for _ in 0..10 * seconds {
            self.now = self.now + SECOND / 10;
            let now = self.now;
            for (ticket, (request, since)) in self.running.clone() {
                if matches!(request, Request::Watch { timeout, .. } if now >= since + timeout)
                    && (self.ends_slice_watches || !is_of_slices(&request))
                {
                    self.follower.on_reply(ticket, Reply::Done, now);
                }
            }
            while let Some(output) = self.follower.poll(now) {
                self.carry_out(output, script);
            }
        }
    }

    fn carry_out(&mut self, output: Output, script: Script) {
        match output {
            Output::Start(ticket, request) => {
                self.log
                    .extend(Some(request.clone()).filter(|request| *request != Request::Heartbeat));
                if let Some(reply) = script(self.follower.server(), &request) {
                    self.follower.on_reply(ticket, reply, self.now);
                }
                self.running.insert(ticket, (request, self.now));
            }
            Output::Cancel(ticket) => _ = self.running.remove(&ticket),
            Output::Change(change) => {
                self.listings += usize::from(matches!(change, Change::Listed(_)))
            }
        }
    }

    fn break_watch_of_slices(&mut self) {
        let (ticket, _) = self
            .running
            .iter()
            .find(|(_, (request, _))| is_of_slices(request))
            .unwrap();
        let broken = Reply::Failed(Failure::Unreachable("reset".to_owned()));
        self.follower.on_reply(*ticket, broken, self.now);
    }

    fn has_disturbed_only_slices(&self) -> bool {
        (self.log.iter())
            .all(|request| is_of_slices(request) || matches!(request, Request::Revision(_)))
    }

    fn staleness(&self) -> u64 {
        self.now
            .since(self.follower.current_at().unwrap())
            .as_secs()
    }
}

#[test]
fn a_quiet_cluster_costs_no_request_until_the_watches_time_out_and_is_never_stale() {
    let mut rig = Rig::watching(1);
    for _ in 0..230 {
        rig.run(1, &healthy);
        assert!(rig.staleness() <= 4);
    }
    assert_eq!(rig.log, []);
    rig.run(100, &healthy);
    assert!(
        rig.log.len() == 3
            && rig
                .log
                .iter()
                .all(|request| matches!(request, Request::Watch { .. }))
    );
    assert_eq!(rig.follower.errors(), 0);
}

#[test]
fn a_refused_node_is_asked_for_again_and_holds_up_nothing_else() {
    for code in [403, 429, 500] {
        let mut rig = Rig::watching(1);
        let [refused, other] = ["a", "b"].map(|name| {
            rig.follower.want_node(name.into(), rig.now);
            Request::GetNode(name.into())
        });
        rig.run(60, &|server, request| {
            if *request == refused {
                refusal(code)
            } else {
                healthy(server, request)
            }
        });
        let count = |request| rig.log.iter().filter(|logged| *logged == request).count();
        assert!(
            (5..20).contains(&count(&refused)) && count(&other) == 1,
            "{:?}",
            rig.log
        );
        assert_eq!(rig.log.len(), count(&refused) + 1);
    }
}

#[test]
fn a_forbidden_watch_makes_the_source_stale_while_the_others_stay_open() {
    let mut rig = Rig::watching(1);
    rig.break_watch_of_slices();
    rig.run(100, &|server, request| {
        if is_of_slices(request) {
            refusal(403)
        } else {
            healthy(server, request)
        }
    });
    assert!(rig.staleness() >= 100 && rig.follower.is_connected());
    assert!(rig.has_disturbed_only_slices(), "{:?}", rig.log);
    rig.run(15, &healthy);
    assert!(rig.staleness() <= 4 && rig.follower.error().is_none());
}

#[test]
fn a_frozen_watch_makes_the_source_stale_until_one_proves_to_work() {
    let mut rig = Rig::watching(1);
    rig.ends_slice_watches = false;
    rig.run(400, &healthy);
    assert!(rig.staleness() >= 400 && rig.follower.is_connected());
    rig.ends_slice_watches = true;
    rig.run(300, &healthy);
    assert!(rig.staleness() <= 4);
}

#[test]
fn an_overloaded_server_is_not_left() {
    let mut rig = Rig::watching(1);
    rig.break_watch_of_slices();
    rig.run(200, &|_, _| refusal(429));
    assert!(
        rig.log.len() < 90 && rig.has_disturbed_only_slices(),
        "{:?}",
        rig.log
    );
}

#[test]
fn agents_spread_over_the_other_servers_without_listing_and_come_back_one_by_one() {
    let (mut chosen, mut returns) = (BTreeMap::new(), BTreeSet::new());
    for seed in 0..90 {
        let mut rig = Rig::watching(seed);
        rig.run(10, &without_given);
        *chosen
            .entry(rig.follower.server().url.to_string())
            .or_insert(0) += 1;
        let is_back = |_: &u32| {
            rig.run(1, &healthy);
            !rig.follower.server().is_learned
        };
        returns.insert((0..60).find(is_back).unwrap());
        assert_eq!(rig.listings, 1);
    }
    assert!(
        chosen.len() == 3 && chosen.values().all(|agents| *agents > 15),
        "{chosen:?}"
    );
    assert!(returns.len() > 15, "{returns:?}");
}

#[test]
fn a_server_that_has_lost_etcd_is_left_and_proves_nothing_meanwhile() {
    let mut rig = Rig::watching(1);
    let script = |server: &Server, request: &Request| match request {
        Request::Heartbeat if !server.is_learned => refusal(500),
        _ => healthy(server, request),
    };
    rig.run(10, &script);
    assert!(rig.staleness() >= 10);
    rig.run(10, &script);
    assert!(rig.follower.server().is_learned && rig.staleness() <= 4);
}

#[test]
fn a_revision_that_has_gone_back_leads_to_a_new_list() {
    let mut rig = Rig::watching(1);
    rig.run(5, &|_, _| refusal(500));
    rig.run(5, &|server, request| match request {
        Request::Revision(_) => Some(Reply::Revision(99)),
        _ => healthy(server, request),
    });
    assert_eq!(rig.listings, 2);
}

#[test]
fn while_every_server_lacks_etcd_the_watches_stay() {
    let mut rig = Rig::watching(1);
    rig.run(100, &|_, _| refusal(500));
    assert!(
        !rig.log.is_empty()
            && rig
                .log
                .iter()
                .all(|request| matches!(request, Request::Try(_))),
        "{:?}",
        rig.log
    );
}

#[test]
fn a_watch_that_breaks_leads_to_a_look_at_the_revision() {
    let mut rig = Rig::watching(1);
    rig.break_watch_of_slices();
    rig.run(5, &|server, request| match request {
        Request::Revision(_) => Some(Reply::Revision(99)),
        _ => healthy(server, request),
    });
    assert_eq!(rig.listings, 2);
    assert_eq!(rig.follower.error().unwrap().1, &Failure::CacheAhead);
}

#[test]
fn a_server_that_admits_no_watch_is_left_and_one_that_breaks_each_is_asked_ever_less_often() {
    let broken = || Some(Reply::Failed(Failure::Unreachable("reset".to_owned())));
    for answer in [
        &(|| refusal(403)) as &dyn Fn() -> _,
        &|| refusal(429),
        &broken,
    ] {
        let mut rig = Rig::watching(1);
        rig.follower.reconnect(rig.now, rig.now);
        rig.run(100, &|server, request| match request {
            Request::Watch { .. } => answer(),
            _ => healthy(server, request),
        });
        let connects = rig
            .log
            .iter()
            .filter(|request| matches!(request, Request::Connect(_)));
        assert!((4..70).contains(&connects.count()), "{:?}", rig.log);
    }
}
