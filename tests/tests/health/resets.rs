//! Connections that are stuck on a dead backend are reset, and no others.

use std::io::{ErrorKind, Read};
use std::thread;
use std::time::Duration;

use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Connection, Family, Lab, SETTLE, Source, Xdp, eventually};
use serde_json::{Value, json};

use self::Path::{Direct, InXdp, Masqueraded};
use crate::world::{
    App, Backend, DEATHS, HASTY, Kind, RESETS, World, assert_served_by, assert_unbroken,
    bar_connections, filter, finish, reach,
};

crate::tests![
    a_blip_or_congestion_moves_no_session,
    writers_and_waiters_are_reset_when_a_node_dies(Direct),
    writers_and_waiters_are_reset_when_a_node_dies(InXdp),
    writers_and_waiters_are_reset_when_a_node_dies(Masqueraded),
    a_removed_backend_is_watched_while_it_has_connections,
    nothing_is_reset_where_that_is_off_or_cannot_help,
    observing_only_reports_resets,
    a_backend_that_drops_only_handshakes_keeps_its_idle_connections,
    sessions_move_for_good_once_a_backend_is_dead,
];

/// How traffic from outside reaches the backend.
#[derive(PartialEq)]
enum Path {
    Direct,
    InXdp,
    Masqueraded,
}

/// Waits as a client does for an answer.
#[track_caller]
fn assert_reset(connection: &Connection) {
    let mut socket = connection.socket();
    socket.set_read_timeout(Some(SETTLE)).unwrap();
    let result = socket.read(&mut [0; 64]).map_err(|error| error.kind());
    assert_eq!(
        result,
        Err(ErrorKind::ConnectionReset),
        "from {}",
        connection.local_address()
    );
}

/// The first lab has a real apiserver, which dies first.
fn writers_and_waiters_are_reset_when_a_node_dies(path: Path) {
    let builder = Lab::builder().source(Source::Files).offload(false);
    let w = match path {
        Direct => World::start(Lab::builder(), &[]),
        InXdp => World::start(builder.xdp(Xdp::Native), &[]),
        Masqueraded => World::start(builder, &["--direct-forwarding=off"]),
    };
    let web = w.expose(Kind::Web);
    let [writers, waiters, bystanders] =
        ["victim", "victim", "survivor"].map(|server| w.connections(&web, server));
    if path == Direct {
        w.lab.apiserver(0).kill();
    }
    assert_eq!(
        w.here().metric(r#"holdfast_packets_total{path="xdp"}"#) > 0.0,
        path == InXdp
    );

    w.there().cut();
    writers
        .iter()
        .for_each(|writer| writer.send(b"select 1").unwrap());
    writers.iter().chain(&waiters).for_each(assert_reset);
    assert_unbroken(&bystanders);
    assert_eq!(
        w.here().metric(RESETS),
        (writers.len() + waiters.len()) as f64
    );
    assert_eq!(w.here().metric("holdfast_dead_backends"), 2.0);
    let explanation = w
        .here()
        .agent()
        .try_run(&["explain", "default/web"])
        .unwrap();
    assert!(
        explanation.contains("dead (node_silent)")
            && explanation.contains("nothing has come from it"),
        "{explanation}"
    );
    let backends: Vec<Value> = w.here().agent().json("backends");
    assert!(
        backends
            .iter()
            .any(|backend| backend["dead"] == true && backend["state"] == "evicted")
    );

    w.there().restore();
    w.await_programmed(&web, &w.both());
    assert_unbroken(&w.connections(&web, "victim"));
    assert_eq!(w.here().metric("holdfast_dead_backends"), 0.0);
}

fn a_removed_backend_is_watched_while_it_has_connections() {
    let w = World::new();
    let web = w.expose(Kind::Web);
    let idle = Backend::new(w.there(), "idle");
    w.publish(&web, &[&w.survivor.pod, &w.victim.pod, &idle.pod]);
    let connections = w.connections(&web, "victim");
    w.publish(&web, &[&w.survivor.pod]);
    let unlisted = || {
        Vec::from_iter(
            w.here()
                .agent()
                .backends()
                .into_iter()
                .filter(|backend| backend.services.is_empty()),
        )
    };
    eventually("it is watched", SETTLE, || unlisted().len() == 2);
    assert!(
        unlisted()
            .iter()
            .all(|backend| w.victim.pod.addresses().both().contains(&backend.address))
    );
    assert_unbroken(&connections);

    let mut trace = w.here().command("timeout");
    trace
        .arg("12")
        .arg(lb_tests::agent_binary())
        .arg("trace")
        .arg("--state-dir")
        .arg(w.here().agent().state_dir());
    let trace = trace.stdout(std::process::Stdio::piped()).spawn().unwrap();
    w.there().cut();
    connections.iter().for_each(assert_reset);
    eventually("it is forgotten", SETTLE, || unlisted().is_empty());
    let trace = String::from_utf8(trace.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(trace.matches("reset").count(), connections.len(), "{trace}");
}

/// Cuts the victim's node until it has been dead for a while, and finds the connections unbroken.
fn outlast_a_death(w: &World, connections: &[Connection]) {
    w.there().cut();
    w.await_metric(DEATHS, 2.0);
    connections
        .iter()
        .for_each(|connection| connection.send(b"echo").unwrap());
    thread::sleep(Duration::from_secs(2));
    w.there().restore();
    for connection in connections {
        connection.socket().set_read_timeout(Some(SETTLE)).unwrap();
        assert_eq!(connection.receive().unwrap(), b"echo");
    }
    assert_eq!(w.here().metric(RESETS), 0.0);
}

fn nothing_is_reset_where_that_is_off_or_cannot_help() {
    let w = World::with_flags(&["--dead-after=2s"]);
    let annotations = json!({ "metadata": { "annotations": { "holdfast.lb/resets": "off" } } });
    let exempt = w
        .draft("exempt", Kind::Web)
        .map(|service| service.patch(annotations));
    let lone = w.draft("lone", Kind::Web);
    w.publish(&exempt, &w.both());
    w.publish(&lone, &[&w.victim.pod]);
    w.await_state(&w.victim.pod, Kind::Web, "healthy");
    let connections = Vec::from_iter(
        [exempt, lone]
            .iter()
            .flat_map(|app| w.connections(app, "victim")),
    );
    outlast_a_death(&w, &connections);

    w.here().proxy().stop();
    w.here()
        .proxy()
        .start_with(|command| _ = command.arg("--resets=off"));
    w.here().wait_for_proxy();
    outlast_a_death(&w, &w.connections(&w.expose(Kind::Web), "victim"));
}

fn observing_only_reports_resets() {
    let w = World::with_flags(&["--health=observe"]);
    outlast_a_death(&w, &w.connections(&w.expose(Kind::Web), "victim"));
    assert!(
        w.here()
            .proxy()
            .log()
            .contains("would reset the connections to")
    );
}

/// As under a new NetworkPolicy, or with a full accept queue. Only keep-alives show that it lives.
fn a_backend_that_drops_only_handshakes_keeps_its_idle_connections() {
    let w = World::with_flags(&["--direct-forwarding=off"]);
    let local = Backend::new(w.here(), "local");
    let more = ["third", "fourth"].map(|name| Backend::new(w.lab.node(0), name));
    let web = w.draft("web", Kind::Web);
    w.publish(
        &web,
        &[
            &w.survivor.pod,
            &w.victim.pod,
            &local.pod,
            &more[0].pod,
            &more[1].pod,
        ],
    );
    for pod in [&w.victim.pod, &local.pod] {
        w.await_state(pod, Kind::Web, "healthy");
    }
    let [v4, v6] = Family::BOTH;
    // Any one answer would do, so each kind of client has a backend to itself.
    let kept = [
        reach(&w.client, Tcp, web.cluster_ip(v4), "victim"),
        reach(w.lab.outside(), Tcp, web.node_port(w.here(), v6), "victim"),
        reach(w.here(), Tcp, web.cluster_ip(v4), "local"),
        reach(&w.client, Tcp, web.cluster_ip(v6), "local"),
    ];
    for pod in [&w.victim.pod, &local.pod] {
        bar_connections(pod, "drop");
        w.await_state(pod, Kind::Web, "evicted");
    }
    thread::sleep(Duration::from_secs(9));
    assert_eq!(w.here().metric(DEATHS), 0.0);
    assert_unbroken(&kept);

    // Once it drops everything, it is dead although its node answers.
    filter(&local.pod, "input", "meta l4proto tcp drop");
    kept[2..].iter().for_each(assert_reset);
}

/// A TCP connection, a UDP session and an affinity for each family, all on the victim.
struct Sessions {
    open: Vec<Connection>,
    sticky: App,
}

impl Sessions {
    fn open(w: &World) -> Self {
        let sticky = w.draft("sticky", Kind::Web);
        let sticky = sticky.map(|service| service.spec(json!({ "sessionAffinity": "ClientIP" })));
        w.publish(&sticky, &[&w.victim.pod]);
        let udp = w.expose(Kind::PlainUdp);
        let open = Family::BOTH.map(|family| {
            [(Udp, &udp), (Tcp, &sticky)]
                .map(|(protocol, app)| reach(&w.client, protocol, app.cluster_ip(family), "victim"))
        });
        w.publish(&sticky, &w.both());
        w.await_state(&w.survivor.pod, Kind::Web, "healthy");
        w.await_state(&w.victim.pod, Kind::Web, "healthy");
        Self {
            open: open.into_iter().flatten().collect(),
            sticky,
        }
    }

    /// Keeps the clients calling while `fault` lasts, and then finds all of them with the victim.
    fn outlast(&self, w: &World, fault: impl FnOnce()) {
        let load = self.sticky.load(&w.client, HASTY);
        let streams = self
            .open
            .iter()
            .step_by(2)
            .map(|udp| udp.socket().try_clone().unwrap());
        let streams: Vec<_> = streams.collect();
        let stream = lb_tests::Load::start(Duration::from_millis(50), move |n| {
            Ok(streams[n % 2].send(b"\n")?.to_string())
        });
        fault();
        w.await_programmed(&self.sticky, &w.both());
        w.await_state(&w.victim.pod, Kind::PlainUdp, "unprobeable");
        drop(stream);
        assert_served_by(&finish(load), &["victim"]);
        self.open.iter().step_by(2).for_each(skip_echoes);
        for session in &self.open {
            assert_eq!(session.ask().unwrap().server, "victim");
        }
    }
}

/// Reads all that has come back, so that the next answer is a new one.
fn skip_echoes(udp: &Connection) {
    const LAST: &[u8] = b"last";
    udp.send(LAST).unwrap();
    while udp.receive().unwrap() != LAST {}
}

fn a_blip_or_congestion_moves_no_session() {
    let w = World::new();
    let sessions = Sessions::open(&w);
    for millis in [500, 1000, 2000] {
        sessions.outlast(&w, || {
            w.there().cut();
            thread::sleep(Duration::from_millis(millis));
            w.there().restore();
        });
    }
    assert!(w.here().metric(r#"holdfast_flows_total{decision="lent"}"#) > 0.0);

    sessions.outlast(&w, || {
        w.there()
            .run("tc qdisc add dev eth0 root tbf rate 20mbit burst 32kb latency 300ms");
        let to = w.victim.pod.port(Family::V4, Kind::Web as u16);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    w.client
                        .dial(Tcp, to)
                        .timeout(SETTLE)
                        .connect()
                        .unwrap()
                        .echo(2 << 20)
                        .unwrap()
                });
            }
        });
        w.there().run("tc qdisc delete dev eth0 root");
    });
    assert_eq!(w.here().metric(DEATHS), 0.0);
}

fn sessions_move_for_good_once_a_backend_is_dead() {
    let w = World::new();
    let Sessions { open, sticky } = Sessions::open(&w);
    w.there().cut();
    w.await_metric(DEATHS, 4.0);
    assert_served_by(&finish(sticky.load(&w.client, HASTY)), &["survivor"]);
    let streams = || {
        open.iter()
            .step_by(2)
            .for_each(|udp| assert_eq!(udp.ask().unwrap().server, "survivor"))
    };
    streams();

    w.there().restore();
    w.await_programmed(&sticky, &w.both());
    assert_served_by(&finish(sticky.load(&w.client, HASTY)), &["survivor"]);
    streams();
}
