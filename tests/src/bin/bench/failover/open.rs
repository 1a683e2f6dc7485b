//! What becomes of connections that are open, and of backends that are up but broken. Each kind of
//! fault has a lab of its own, in which a pod of Holdfast's node and one of kube-proxy's call alike.
//!
//! - *Error within*: from a node's death until a client that has just written, or one that only
//!   waits, gets an error on its connection. It is watched for 20 s, or until Holdfast's have theirs.
//! - *Broken*: of five connections to a living backend, those that fail after that.
//! - *Lost*: of a TCP connection, a UDP session and an affinity, those that are no longer with their
//!   backend after cuts of 0.5, 1 and 2 s and after 6 s of a full 300 ms queue.
//! - *Failures*: the share of 50 requests a second that fail, from 5 s to 20 s after one of three
//!   backends has broken. They time out after 1 s.
//! - *Starved*: from a node's death to its eviction, by an agent that runs for 5 ms in every 400.

use std::io::Read;
use std::thread;
use std::time::{Duration, Instant};

use lb_tests::Family::V4;
use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{
    Connection, Habit, Lab, Load, Object, Pod, Protocol, Proxy, SETTLE, Service, eventually,
};
use serde_json::json;

use crate::Options;
use crate::figure::Bound::AtMost;
use crate::figure::{Figure, NEVER};
use crate::measure::on_own_thread;

const PORT: u16 = 8080;
const SECOND: Duration = Duration::from_secs(1);
const WATCH: Duration = Duration::from_secs(20);

struct Stage {
    /// Holdfast's, and kube-proxy's.
    clients: [Pod; 2],
    survivor: Pod,
    victim: Pod,
    lab: Lab,
}

/// A figure's name, unit, must and aim, and each run's values for Holdfast and kube-proxy.
type Row = (String, &'static str, f64, Option<f64>, Vec<[f64; 2]>);

pub fn run(options: &Options) -> Vec<Figure> {
    let runs = options.runs();
    let lanes: [fn(&Stage, usize) -> Vec<Row>; 4] = [deaths, blips, breakages, starvation];
    let rows = thread::scope(|scope| {
        let lanes =
            lanes.map(|lane| scope.spawn(move || on_own_thread(|| lane(&Stage::new(), runs))));
        lanes.map(|lane| lane.join().expect("a lane finishes"))
    });
    let figures = rows
        .into_iter()
        .flatten()
        .flat_map(|(name, unit, must, aim, runs)| {
            let [ours, theirs] =
                [0, 1].map(|n| Vec::from_iter(runs.iter().map(|values| values[n])));
            Figure::of_runs(&name, unit, &ours, &theirs).map(|figure| Figure {
                aim: aim.map(AtMost),
                ..figure.must(AtMost(must))
            })
        });
    figures.collect()
}

fn deaths(stage: &Stage, runs: usize) -> Vec<Row> {
    let web = stage.expose("web", PORT, json!({}), &[&stage.survivor, &stage.victim]);
    let samples = Vec::from_iter((0..runs).map(|_| {
        let open = |server| {
            stage
                .clients
                .each_ref()
                .map(|client| reach(client, Tcp, &web, server))
        };
        let (stuck, bystanders) = (
            [open("victim"), open("victim")],
            [(); 5].map(|()| open("survivor")),
        );
        thread::sleep(Duration::from_millis(fastrand::u64(2000..3000)));
        let died = Instant::now();
        stage.lab.node(1).cut();
        stuck[0]
            .iter()
            .for_each(|writer| writer.send(b"select 1").expect("write"));
        let mut times = [[NEVER; 2]; 2];
        while died.elapsed() < WATCH && times.iter().any(|times| times[0] == NEVER) {
            thread::sleep(Duration::from_millis(20));
            for (connection, time) in stuck.as_flattened().iter().zip(times.as_flattened_mut()) {
                if connection
                    .socket()
                    .take_error()
                    .expect("read a socket's error")
                    .is_some()
                {
                    *time = died.elapsed().as_secs_f64();
                }
            }
        }
        let broken = [0, 1].map(|n| {
            bystanders
                .iter()
                .filter(|pair| pair[n].ask().is_err())
                .count() as f64
        });
        stage.lab.node(1).restore();
        stage.await_backends(&web, PORT, 2);
        [times[0], times[1], broken]
    }));
    let rows = [
        ("error on a connection that writes", "s", 8.0, Some(6.0)),
        ("error on a connection that waits", "s", 15.0, Some(7.0)),
        ("connections to living backends", "broken", 0.0, None),
    ];
    let row = |(n, (name, unit, must, aim))| {
        (
            format!("Node dies: {name}"),
            unit,
            must,
            aim,
            samples.iter().map(|sample: &[_; 3]| sample[n]).collect(),
        )
    };
    rows.into_iter().enumerate().map(row).collect()
}

fn blips(stage: &Stage, runs: usize) -> Vec<Row> {
    let (pods, node) = ([&stage.survivor, &stage.victim], stage.lab.node(1));
    let sticky = stage.expose(
        "sticky",
        PORT,
        json!({ "sessionAffinity": "ClientIP" }),
        &pods[1..],
    );
    let open = stage
        .clients
        .each_ref()
        .map(|client| [Tcp, Udp].map(|protocol| reach(client, protocol, &sticky, "victim")));
    stage.lab.apply(&sticky.slices(pods).manifests()[0]);
    let cut = |millis| {
        node.cut();
        thread::sleep(Duration::from_millis(millis));
        node.restore();
    };
    let congest = || {
        node.run("tc qdisc add dev eth0 root tbf rate 20mbit burst 32kb latency 300ms");
        let download = || {
            stage
                .survivor
                .dial(Tcp, stage.victim.port(V4, PORT))
                .timeout(SETTLE)
                .connect()?
                .echo(2 << 20)
        };
        thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(download)));
        node.run("tc qdisc delete dev eth0 root");
    };
    let faults: [&dyn Fn(); 4] = [&|| cut(500), &|| cut(1000), &|| cut(2000), &congest];
    let lost = (0..runs).map(|_| {
        let mut lost = [0.0; 2];
        // A new agent holds no flapping against the backend.
        stage.lab.node(2).proxy().stop();
        stage.lab.node(2).proxy().start();
        stage.lab.node(2).wait_for_proxy();
        for fault in faults {
            let loads = [0, 1].map(|n| {
                let (client, to, stream) = (
                    stage.clients[n].clone(),
                    sticky.cluster_ip(V4, PORT),
                    open[n][1].socket().try_clone().expect("clone a socket"),
                );
                Load::start(SECOND / 20, move |_| {
                    stream.send(b"\n")?;
                    Ok(client.dial(Tcp, to).timeout(SECOND / 2).ask()?.server)
                })
            });
            fault();
            stage.await_backends(&sticky, PORT, 2);
            drop(loads);
            for (n, [tcp, udp]) in open.iter().enumerate() {
                udp.socket().set_nonblocking(true).expect("set a flag");
                while udp.socket().read(&mut [0; 8]).is_ok() {}
                udp.socket().set_nonblocking(false).expect("set a flag");
                let answers = [
                    tcp.ask(),
                    udp.ask(),
                    stage.clients[n].ask(Tcp, sticky.cluster_ip(V4, PORT)),
                ];
                lost[n] += answers
                    .into_iter()
                    .filter(|answer| {
                        !answer
                            .as_ref()
                            .is_ok_and(|answer| answer.server == "victim")
                    })
                    .count() as f64;
            }
        }
        lost
    });
    vec![(
        "Cuts and congestion: sessions".to_owned(),
        "lost",
        0.0,
        None,
        lost.collect(),
    )]
}

fn breakages(stage: &Stage, runs: usize) -> Vec<Row> {
    let habits = [
        ("is stopped", Habit::Stopped),
        ("hangs", Habit::Mute),
        ("resets", Habit::Resets),
    ];
    let third = stage.lab.node(0).pod("third");
    let pods = [&stage.survivor, &third, &stage.victim];
    let samples = Vec::from_iter((0..runs as u16).map(|run| {
        let cases = [0, 1, 2].map(|n| {
            let port = 7000 + 3 * run + n;
            let servers = pods.map(|pod| pod.serve_with(port, Habit::Answers(0, 0)));
            let service = stage.expose(&format!("port-{port}"), port, json!({}), &pods);
            let to = service.cluster_ip(V4, port);
            let loads = stage.clients.clone().map(|client| {
                Load::start(SECOND / 50, move |_| {
                    Ok(client.dial(Tcp, to).timeout(SECOND).ask()?.server)
                })
            });
            (loads, servers, service)
        });
        let broke = Instant::now();
        cases
            .iter()
            .zip(habits)
            .for_each(|((_, servers, _), (_, habit))| servers[2].set(habit));
        thread::sleep(WATCH);
        cases.map(|(loads, _servers, service)| {
            let timelines = loads.map(|load| load.stop().during(broke + 5 * SECOND..broke + WATCH));
            stage.lab.delete(&service);
            timelines.map(|timeline| {
                100.0 * timeline.failures().len() as f64 / timeline.attempts().len() as f64
            })
        })
    }));
    let row = |(n, (name, _))| {
        (
            format!("One of three backends {name}: failures"),
            "%",
            5.0,
            Some(1.0),
            samples.iter().map(|sample: &[_; 3]| sample[n]).collect(),
        )
    };
    habits.into_iter().enumerate().map(row).collect()
}

fn starvation(stage: &Stage, runs: usize) -> Vec<Row> {
    let web = stage.expose("web", PORT, json!({}), &[&stage.survivor, &stage.victim]);
    let times = (0..runs).map(|_| {
        let agent = stage.lab.node(2).proxy();
        agent.stop();
        agent.start();
        stage.await_backends(&web, PORT, 2);
        thread::sleep(2 * SECOND);
        let starving = stage.lab.node(2).starve_proxy();
        thread::sleep(Duration::from_millis(fastrand::u64(1000..2000)));
        let died = Instant::now();
        stage.lab.node(1).cut();
        stage.await_backends(&web, PORT, 1);
        let time = died.elapsed().as_secs_f64();
        drop(starving);
        stage.lab.node(1).restore();
        [time, NEVER]
    });
    vec![(
        "Node dies, agent starved: evicted".to_owned(),
        "s",
        5.0,
        None,
        times.collect(),
    )]
}

fn reach(client: &Pod, protocol: Protocol, service: &Service, server: &str) -> Connection {
    eventually("a connection reaches the backend", SETTLE, || {
        let connection = client
            .dial(protocol, service.cluster_ip(V4, PORT))
            .connect()
            .ok()?;
        (connection.ask().ok()?.server == server).then_some(connection)
    })
}

impl Stage {
    fn new() -> Self {
        let builder = Lab::builder().nodes(4).proxy(Proxy::None);
        let lab = builder
            .proxy_on(2, Proxy::holdfast())
            .proxy_on(3, Proxy::Nftables)
            .start();
        let [survivor, victim] =
            [(0, "survivor"), (1, "victim")].map(|(node, name)| lab.node(node).pod(name));
        survivor.serve(PORT);
        victim.serve(PORT);
        Self {
            clients: [2, 3].map(|node| lab.node(node).pod(&format!("client-{node}"))),
            survivor,
            victim,
            lab,
        }
    }

    fn expose(&self, name: &str, port: u16, spec: serde_json::Value, pods: &[&Pod]) -> Service {
        let service = self.lab.service(name).tcp_and_udp(port, port).spec(spec);
        self.lab
            .apply(&service.slices(pods.iter().copied()).manifests()[0]);
        self.lab.apply(&service);
        for client in &self.clients {
            eventually("the Service answers", SETTLE, || {
                client
                    .dial(Tcp, service.cluster_ip(V4, port))
                    .timeout(SECOND / 5)
                    .ask()
            });
        }
        service
    }

    fn await_backends(&self, service: &Service, port: u16, count: usize) {
        let agent = self.lab.node(2).agent();
        eventually("Holdfast has the backends", 2 * SETTLE, || {
            let entries = agent.dump("lb_frontends");
            let is_ours = |entry: &&serde_json::Value| {
                entry["key"]["port"] == port
                    && entry["key"]["address"]["octets"]
                        .as_array()
                        .is_some_and(|octets| octets[12..] == service.cluster_ips().v4.octets())
            };
            entries
                .iter()
                .filter(is_ours)
                .all(|entry| entry["value"]["backends"] == count)
        });
    }
}
