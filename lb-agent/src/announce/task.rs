//! The shell around the election. It has a thread of its own, so that a large sync delays no probe.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, sleep_until},
};

use super::{
    Offer, Scope, Wanted,
    election::{Effect, Election, Host},
    frames,
};
use crate::{
    datapath::{AnnouncedAddresses, Groups, Network, Sightings},
    health::{Clock, Moment},
    model::NodeName,
    peers::{Link, Mac, Segment},
    problem::Problem,
    view,
};

/// Well within `Announcer::HEARTBEAT_MILLIS`.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// The maps are audited on every this many heartbeats.
const AUDIT_BEATS: u32 = 4;
/// The longest that a stopping agent waits for other nodes to take its addresses.
const HANDOVER_TIME: Duration = Duration::from_secs(1);

/// After that it stays for this long, so that the new holders can ask it which flows it owns.
const LINGER_TIME: Duration = Duration::from_millis(300);

/// What the task shares with the rest of the agent.
pub struct Channels {
    pub segment: watch::Receiver<Segment>,
    pub network: watch::Receiver<Network>,
    pub offer: watch::Sender<Offer>,
}

/// The agent's handle to the task.
pub struct Announcer {
    shared: Arc<Mutex<Shared>>,
    clock: Clock,
    wanted: watch::Sender<Wanted>,
    /// The task ends by dropping the sender that it is given through this.
    stop: oneshot::Sender<oneshot::Sender<()>>,
    group_problem: watch::Receiver<Option<Problem>>,
}

struct Shared {
    election: Election,
    /// Why the maps could not be written at the last audit.
    problem: Option<Problem>,
}

struct Task {
    shared: Arc<Mutex<Shared>>,
    clock: Clock,
    channels: Channels,
    kernel: AnnouncedAddresses,
    groups: Groups,
    link: Option<Link>,
    routers: Vec<IpAddr>,
    uplinks_restored: u64,
    /// The offer or the multicast groups may have changed.
    has_news: bool,
    next_beat: Instant,
    beats: u32,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Announcer {
    /// With no ranges, it only ends what an earlier agent announced, and returns `None`.
    pub async fn start(
        name: NodeName,
        scope: Scope,
        kernel: AnnouncedAddresses,
        channels: Channels,
    ) -> Result<Option<Self>> {
        if scope.ranges.is_empty() {
            kernel.end().await?;
            return Ok(None);
        }
        let clock = Clock::start();
        let election = Election::new(name, scope, &kernel.held()?, clock.now());
        channels.offer.send_replace(election.offer());
        let shared = Arc::new(Mutex::new(Shared {
            election,
            problem: None,
        }));
        let (wanted, wanted_changes) = watch::channel(Wanted::default());
        let (stop, stopping) = oneshot::channel();
        let (groups, group_problem) = Groups::spawn()?;
        let uplinks_restored = channels.network.borrow().uplinks_restored;
        let task = Task {
            shared: shared.clone(),
            clock,
            channels,
            kernel,
            groups,
            link: None,
            routers: Vec::new(),
            uplinks_restored,
            has_news: true,
            next_beat: Instant::now(),
            beats: 0,
        };
        let (started, has_started) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let run = async move {
            match task.kernel.sightings() {
                Ok(sightings) => {
                    let _ = started.send(Ok(()));
                    task.run(sightings, wanted_changes, stopping).await;
                }
                Err(error) => _ = started.send(Err(error)),
            }
        };
        std::thread::Builder::new()
            .name("announce".into())
            .spawn(move || runtime.block_on(run))?;
        has_started.await??;
        Ok(Some(Self {
            shared,
            clock,
            wanted,
            stop,
            group_problem,
        }))
    }

    pub fn set_wanted(&self, wanted: Wanted) {
        (self.wanted).send_if_modified(|old| std::mem::replace(old, wanted) != *old);
    }

    pub fn report(&self) -> view::Announcement {
        lock(&self.shared).election.report(self.clock.now())
    }

    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::from_iter(lock(&self.shared).problem.clone());
        problems.extend(self.group_problem.borrow().clone());
        let addresses = self.report().addresses;
        problems.extend(addresses.iter().filter_map(view::AnnouncedAddress::problem));
        problems
    }

    /// Returns once other nodes hold this one's addresses. What nobody takes stays with the datapath.
    pub async fn hand_over(self) {
        let has_successors = lock(&self.shared).election.awaits_successors();
        let (done, has_ended) = oneshot::channel();
        if self.stop.send(done).is_ok() {
            let _ = has_ended.await;
        }
        if has_successors {
            sleep(LINGER_TIME).await;
        }
    }
}

impl Task {
    async fn run(
        mut self,
        mut sightings: Sightings,
        mut wanted: watch::Receiver<Wanted>,
        mut stopping: oneshot::Receiver<oneshot::Sender<()>>,
    ) {
        self.on_network();
        self.on_segment();
        let mut stop: Option<(Instant, oneshot::Sender<()>)> = None;
        loop {
            let wake = self.settle(&mut sightings);
            if stop.as_ref().is_some_and(|(deadline, _)| {
                Instant::now() >= *deadline || !lock(&self.shared).election.awaits_successors()
            }) {
                break;
            }
            tokio::select! {
                () = sightings.wait() => continue,
                Ok(()) = wanted.changed() => {
                    let wanted = wanted.borrow_and_update().clone();
                    lock(&self.shared).election.on_wanted(wanted, self.clock.now());
                }
                Ok(()) = self.channels.segment.changed() => self.on_segment(),
                Ok(()) = self.channels.network.changed() => self.on_network(),
                done = &mut stopping, if stop.is_none() => {
                    // Without a request the agent is failing, and leaves all as it is.
                    let Ok(done) = done else { return };
                    stop = Some((Instant::now() + HANDOVER_TIME, done));
                    lock(&self.shared).election.on_stop(self.clock.now());
                }
                () = sleep_until(wake.into()) => continue,
            }
            self.has_news = true;
        }
        self.kernel.stop_heartbeat();
    }

    fn on_segment(&mut self) {
        let Segment { link, members } = self.channels.segment.borrow_and_update().clone();
        let (mut shared, now) = (lock(&self.shared), self.clock.now());
        shared.election.on_members(&members, now);
        let device = link.as_ref().map(|link| (link.ifindex, link.mac.0));
        // Without a link, the programs keep the last one.
        if device.is_some_and(|(ifindex, mac)| self.kernel.set_link(ifindex, mac)) {
            shared.election.on_rejoined(now);
        }
        drop(shared);
        self.link = link;
        self.find_routers();
    }

    fn on_network(&mut self) {
        let network = self.channels.network.borrow_and_update().clone();
        let (mut shared, now) = (lock(&self.shared), self.clock.now());
        let host = Host {
            addresses: network.addresses,
            lacks_forwarding: network.lacks_forwarding,
        };
        shared.election.on_host(host, now);
        if std::mem::replace(&mut self.uplinks_restored, network.uplinks_restored)
            != network.uplinks_restored
        {
            shared.election.on_rejoined(now);
        }
        drop(shared);
        self.find_routers();
    }

    fn find_routers(&mut self) {
        let ifindex = self.link.as_ref().map(|link| link.ifindex);
        let network = self.channels.network.borrow();
        let on_link = (network.gateways.iter()).filter(|(index, _)| Some(*index) == ifindex);
        self.routers = on_link.map(|(_, router)| *router).collect();
    }

    /// Does all that follows from the last input, and returns when to come again.
    fn settle(&mut self, sightings: &mut Sightings) -> Instant {
        let shared = self.shared.clone();
        let Shared { election, problem } = &mut *lock(&shared);
        // The clock is read first, so that no answer which came before `now` is still unread.
        let now = self.clock.now();
        for (address, mac, voice) in sightings.take() {
            election.on_sighting(address, Mac(mac), voice, now);
        }
        // Without a link nothing falls due, since probes that are not sent would count as unanswered.
        let until = self.link.as_ref().map_or(Moment::LONG_AGO, |_| now);
        while let Some(effect) = election.poll(until) {
            self.has_news |= !matches!(effect, Effect::Send(_));
            self.carry_out(effect);
        }
        if Instant::now() >= self.next_beat {
            self.next_beat = Instant::now() + HEARTBEAT_INTERVAL;
            self.kernel.beat();
            if self.beats.is_multiple_of(AUDIT_BEATS) {
                self.audit(election, problem);
            }
            self.beats = self.beats.wrapping_add(1);
        }
        if std::mem::take(&mut self.has_news) {
            self.publish(election);
        }
        let due = (self.link.as_ref()).map(|_| self.clock.instant(election.next_due()));
        due.into_iter().fold(self.next_beat, Instant::min)
    }

    fn publish(&self, election: &Election) {
        let offer = election.offer();
        (self.channels.offer).send_if_modified(|old| std::mem::replace(old, offer) != *old);
        if let Some(link) = &self.link {
            let groups = election.stances().filter_map(|stance| match stance {
                (IpAddr::V6(address), true) => Some(frames::solicited_node_group(address)),
                _ => None,
            });
            self.groups.set(link.ifindex, groups.collect());
        }
    }

    /// If a write fails, the audit tries again and reports it. A frame that fails counts as lost.
    fn carry_out(&self, effect: Effect) {
        match effect {
            Effect::Hold(address) => _ = self.kernel.set(address, true),
            Effect::Listen(address) => _ = self.kernel.set(address, false),
            Effect::Forget(address) => _ = self.kernel.remove(address),
            Effect::Send(frame) => {
                let encode = |link: &Link| frames::encode(frame, link.mac, &self.routers);
                for bytes in self.link.iter().flat_map(encode) {
                    self.kernel.send(&bytes);
                }
            }
        }
    }

    fn audit(&self, election: &Election, problem: &mut Option<Problem>) {
        let found = self.kernel.audit(|| election.stances()).err().map(|error| {
            Problem::new(
                format!("cannot write lb_announced: {error}"),
                "if it is full, raise --max-frontends",
            )
        });
        if let Some(new) = found.as_ref().filter(|_| found != *problem) {
            tracing::error!("{new}");
        }
        *problem = found;
    }
}
