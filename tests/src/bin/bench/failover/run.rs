//! One run: fresh backends, the faults, and the return.

use std::net::IpAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use lb_tests::Family::V4;
use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Daemon, Endpoint, Host, Load, Object, Pod, SETTLE, Service, eventually};
use serde_json::Value;

use super::caller::{Caller, INTERVAL};
use super::stage::{FARM_PORTS, Role, Stage, WEB_PORT};
use super::{Fault, Measure, Sample};
use crate::farm::{Farm, Greeter};
use crate::figure::NEVER;
use crate::maps::Slots;

const HASTY: Duration = Duration::from_millis(200);
const PATIENT: Duration = Duration::from_secs(3);
const OUTAGE: Duration = Duration::from_secs(4);
const LAST_STRETCH: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// With four ports each, they make 100 backends.
const CROWD: usize = 25;
const CLOSED_PORT: u16 = 9;

/// A pod that is to die, with a web and a DNS Service that it shares with the survivor.
struct Victim {
    fault: Fault,
    pod: Pod,
    server: Greeter,
    coredns: Arc<Daemon>,
    web: Service,
    dns: Service,
}

pub fn play(stage: &Stage, run: usize, is_apiserver_up: bool) -> Vec<Sample> {
    let victims = [(Fault::Node, Role::Dying), (Fault::Process, Role::Living)]
        .map(|(fault, role)| Victim::new(stage, fault, role, run));
    let crowd = run * CROWD..(run + 1) * CROWD;
    let crowd_ips: Vec<IpAddr> = crowd.clone().map(|n| Farm::addresses(n).of(V4)).collect();
    let mut objects = crowd_objects(stage, crowd.map(|n| stage.farm.endpoint(n)), run);
    objects.extend(victims.iter().flat_map(|victim| victim.objects(stage)));
    objects.iter().for_each(|object| stage.lab.apply(object));
    await_calm(stage, &victims, &crowd_ips);

    stage.node(Role::Killed).proxy().kill();
    if !is_apiserver_up {
        stage.lab.node(0).cut();
    }
    let mut samples = outage(stage, &victims, &crowd_ips);
    samples.extend(revive(stage, &victims));

    stage.lab.node(0).restore();
    stage.node(Role::Crowded).restore();
    objects.iter().for_each(|object| stage.lab.delete(object));
    stage.node(Role::Dying).delete_pod(&victims[0].pod);
    stage.node(Role::Living).delete_pod(&victims[1].pod);
    stage.node(Role::Killed).proxy().start();
    stage.node(Role::Killed).wait_for_proxy();
    samples
}

fn outage(stage: &Stage, victims: &[Victim; 2], crowd: &[IpAddr]) -> Vec<Sample> {
    let [mut dying, mut crowded] = [Role::Dying, Role::Crowded].map(|role| stage.plug(role));
    // A random share of the probe interval keeps the faults from falling in step with the probes.
    let calm = Duration::from_millis(fastrand::u64(500..1500));
    let end = Instant::now() + calm + OUTAGE;
    let _own_sockets = victims
        .each_ref()
        .map(|victim| load(stage.node(Role::OwnSockets), victim));
    thread::scope(|scope| {
        let callers = victims.each_ref().map(|victim| {
            victim
                .callers(stage)
                .map(|caller| scope.spawn(move || caller.failures(end)))
        });
        thread::sleep(calm);
        let died = [dying.pull(), victims[1].kill()];
        let crowd_died = crowded.pull();

        let [on_node, in_process] = victims.each_ref().map(|victim| [victim.pod.address(V4)]);
        let mut samples = watch_evictions(
            stage,
            &[
                (Fault::CrowdedNode, Role::Idle, crowd, crowd_died),
                (Fault::Node, Role::Idle, &on_node, died[0]),
                (Fault::Node, Role::OwnSockets, &on_node, died[0]),
                (Fault::Process, Role::Idle, &in_process, died[1]),
                (Fault::Process, Role::OwnSockets, &in_process, died[1]),
            ],
        );
        for (n, callers) in callers.into_iter().enumerate() {
            let failures = callers.map(|caller| caller.join().expect("a caller finishes"));
            samples.extend(tally(victims[n].fault, &failures, died[n], end));
        }
        samples
    })
}

/// `failures` are those of [`Victim::callers`].
fn tally(fault: Fault, failures: &[Vec<Instant>; 10], died: Instant, end: Instant) -> [Sample; 4] {
    let last = |caller: usize| match failures[caller].iter().max() {
        Some(&started) if started + LAST_STRETCH > end => NEVER,
        Some(started) => started.duration_since(died).as_secs_f64(),
        None => 0.0,
    };
    let count = |pod: usize| (failures[pod].len() + failures[pod + 1].len()) as f64;
    let rows = [
        (Measure::LastTcpFailure, last(0), last(1)),
        (Measure::LastDnsFailure, last(2), last(3)),
        (Measure::FailedConnections, count(4), count(8)),
        (Measure::FailedWithoutAgent, count(6), count(8)),
    ];
    rows.map(|(measure, holdfast, theirs)| Sample {
        fault,
        measure,
        holdfast,
        kube_proxy: Some(theirs),
    })
}

fn crowd_objects(stage: &Stage, crowd: impl Iterator<Item = Endpoint>, run: usize) -> Vec<Value> {
    let [first, second] = FARM_PORTS;
    let service = stage.lab.service(&format!("crowd-{run}"));
    let service = service
        .tcp_and_udp(80, first)
        .port(Tcp, 81, second)
        .port(Tcp, 82, CLOSED_PORT);
    ipv4_objects(&service, crowd.chain([stage.survivor.endpoint()]))
}

fn ipv4_objects(service: &Service, endpoints: impl IntoIterator<Item = Endpoint>) -> Vec<Value> {
    let slice = service.slices(endpoints).manifests().swap_remove(0);
    [slice].into_iter().chain(service.manifests()).collect()
}

/// Waits until every proxy has the run's backends, and every agent has probed them.
fn await_calm(stage: &Stage, victims: &[Victim; 2], crowd: &[IpAddr]) {
    for node in stage.agents() {
        eventually("all backends have been probed", 3 * SETTLE, || {
            let backends = node.agent().backends();
            let healthy = backends.iter().filter(|backend| backend.state == "healthy");
            let count = |ip| {
                healthy
                    .clone()
                    .filter(|backend| backend.address == ip)
                    .count()
            };
            let victims = victims.iter().map(|victim| victim.pod.address(V4));
            // Each has two ports that can be probed.
            victims
                .chain(crowd.iter().copied())
                .all(|ip| count(ip) == 2)
        });
    }
    for victim in victims {
        let dial = |protocol, to| {
            stage
                .client(Role::KubeProxy)
                .dial(protocol, to)
                .timeout(HASTY)
        };
        eventually("kube-proxy reaches the victim", SETTLE, || {
            let name = dial(Udp, victim.dns.cluster_ip(V4, 53)).resolve();
            name.as_deref() == Ok(victim.pod.name())
                && dial(Tcp, victim.web.cluster_ip(V4, 80)).ask().is_ok()
        });
    }
}

/// Spends the outage looking at when the backends at some addresses leave a node's map.
fn watch_evictions(stage: &Stage, watches: &[(Fault, Role, &[IpAddr], Instant)]) -> Vec<Sample> {
    let watch = |&(fault, role, dead, died): &(Fault, Role, &[IpAddr], Instant)| {
        let slots = Slots::of(stage.node(role));
        let mut holdfast = NEVER;
        while holdfast == NEVER && died.elapsed() < OUTAGE {
            if slots
                .backends()
                .all(|backend| !dead.contains(&backend.ip()))
            {
                holdfast = died.elapsed().as_secs_f64();
            }
            thread::sleep(LOOK_EVERY);
        }
        thread::sleep(OUTAGE.saturating_sub(died.elapsed()));
        let rules = stage
            .node(Role::KubeProxy)
            .run("nft list table ip kube-proxy");
        let is_kept = dead.iter().all(|ip| rules.contains(&format!("{ip}:")));
        let measure = match role {
            Role::Idle => Measure::EvictedIdle,
            _ => Measure::EvictedByOwnSockets,
        };
        let kube_proxy = Some(if is_kept { NEVER } else { OUTAGE.as_secs_f64() });
        Sample {
            fault,
            measure,
            holdfast,
            kube_proxy,
        }
    };
    thread::scope(|scope| {
        let watchers: Vec<_> = watches
            .iter()
            .map(|each| scope.spawn(|| watch(each)))
            .collect();
        let samples = watchers.into_iter().map(|watcher| watcher.join());
        samples
            .map(|sample| sample.expect("a watch ends"))
            .collect()
    })
}

fn revive(stage: &Stage, victims: &[Victim; 2]) -> [Sample; 2] {
    let loads = victims
        .each_ref()
        .map(|victim| [Role::Tcp, Role::KubeProxy].map(|role| load(stage.client(role), victim)));
    let back = Instant::now();
    let _server = Greeter::start(&victims[1].pod, WEB_PORT);
    stage.node(Role::Dying).restore();
    [0, 1].map(|n| {
        let name = Ok(victims[n].pod.address(V4).to_string());
        let [holdfast, kube_proxy] = loads[n].each_ref().map(|load| {
            eventually("the victim serves again", 3 * SETTLE, || {
                let timeline = load.timeline();
                let mut attempts = timeline.attempts().iter();
                let first = attempts.find(|attempt| attempt.outcome == name);
                first.map(|attempt| attempt.started.duration_since(back).as_secs_f64())
            })
        });
        let (fault, measure) = (victims[n].fault, Measure::ServingAgain);
        Sample {
            fault,
            measure,
            holdfast,
            kube_proxy: Some(kube_proxy),
        }
    })
}

impl Victim {
    fn new(stage: &Stage, fault: Fault, role: Role, run: usize) -> Self {
        let name = format!("victim-{}-{run}", role as usize);
        let pod = stage.node(role).pod(&name);
        let service = |kind| stage.lab.service(&format!("{name}-{kind}"));
        Self {
            fault,
            server: Greeter::start(&pod, WEB_PORT),
            coredns: pod.serve_dns(),
            pod,
            web: service("web").port(Tcp, 80, WEB_PORT).with_node_ports(),
            dns: service("dns").port(Udp, 53, 53),
        }
    }

    fn objects(&self, stage: &Stage) -> Vec<Value> {
        let endpoints = || [self.pod.endpoint(), stage.survivor.endpoint()];
        [&self.web, &self.dns]
            .map(|service| ipv4_objects(service, endpoints()))
            .concat()
    }

    fn callers<'a>(&self, stage: &'a Stage) -> [Caller<'a>; 10] {
        let caller = |host, protocol, to, timeout| Caller {
            host,
            protocol,
            to,
            timeout,
        };
        let (web, dns) = (self.web.cluster_ip(V4, 80), self.dns.cluster_ip(V4, 53));
        let pod = |role, protocol, to, timeout| caller(stage.client(role), protocol, to, timeout);
        let outsider = |role| {
            let node_port = stage.node(role).port(V4, self.web.node_port(80));
            caller(stage.lab.outside(), Tcp, node_port, PATIENT)
        };
        [
            pod(Role::Tcp, Tcp, web, HASTY),
            pod(Role::KubeProxy, Tcp, web, HASTY),
            pod(Role::Dns, Udp, dns, HASTY),
            pod(Role::KubeProxy, Udp, dns, HASTY),
            pod(Role::Patient, Tcp, web, PATIENT),
            outsider(Role::Patient),
            pod(Role::Killed, Tcp, web, PATIENT),
            outsider(Role::Killed),
            pod(Role::KubeProxy, Tcp, web, PATIENT),
            outsider(Role::KubeProxy),
        ]
    }

    fn kill(&self) -> Instant {
        let moment = Instant::now();
        self.server.stop();
        self.coredns.kill();
        moment
    }
}

/// Requests that tell who answered, from sockets that belong to the client's node.
fn load(client: &Host, victim: &Victim) -> Load {
    let (client, to) = (client.clone(), victim.web.cluster_ip(V4, 80));
    Load::start(INTERVAL, move |_| {
        Ok(client.dial(Tcp, to).timeout(HASTY).ask()?.server)
    })
}
