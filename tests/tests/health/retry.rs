//! A connection to a dead backend is late rather than lost, with or without the agent.

use std::thread;

use lb_tests::Protocol::Tcp;
use lb_tests::{Failure, Family, Host, SETTLE, eventually};

use self::Agent::{Killed, Running};
use crate::world::Death::{self, Node, Process};
use crate::world::{Kind, PATIENT, RETRIES, World, assert_served_by, filter, finish, next, seen};

crate::tests![
    no_connection_fails(Node, Running),
    no_connection_fails(Node, Killed),
    no_connection_fails(Process, Running),
    no_connection_fails(Process, Killed),
    the_client_is_refused_when_every_backend_refuses(Running),
    the_client_is_refused_when_every_backend_refuses(Killed),
    a_late_syn_ack_hangs_nothing,
];

#[derive(PartialEq)]
enum Agent {
    Running,
    Killed,
}

fn no_connection_fails(death: Death, agent: Agent) {
    let w = World::new();
    let web = w.expose(Kind::Web);
    w.here().agent().wait_for_routes(web.service.cluster_ips());
    if agent == Killed {
        w.here().proxy().kill();
    }
    w.kill_victim(death);

    let node_ports = Family::BOTH.map(|family| web.node_port(w.here(), family));
    let loads = [
        web.load(&w.client, PATIENT),
        web.load(w.here(), PATIENT),
        web.load_at(w.lab.outside(), node_ports, PATIENT),
    ];
    next(&loads[0], 40);
    for load in loads {
        assert_served_by(&load.stop(), &["survivor"]);
    }
    if agent == Killed {
        assert_eq!(
            w.programmed(&web, &w.both()),
            Ok(()),
            "only retry can have helped"
        );
    }
}

fn the_client_is_refused_when_every_backend_refuses(agent: Agent) {
    let w = World::new();
    let web = w.expose(Kind::Web);
    w.here().agent().wait_for_routes(web.service.cluster_ips());
    if agent == Killed {
        w.here().proxy().kill();
    }
    w.survivor.kill();
    w.victim.kill();

    let node_ports = Family::BOTH.map(|family| web.node_port(w.here(), family));
    let loads = [
        web.load(&w.client, PATIENT),
        web.load(w.here(), PATIENT),
        web.load_at(w.lab.outside(), node_ports, PATIENT),
    ];
    next(&loads[0], 20);
    for load in loads {
        for attempt in load.stop().attempts() {
            assert_eq!(attempt.outcome, Err(Failure::Refused));
        }
    }
}

/// Both backends' answers are held back until every connection has moved on from its first choice.
/// Then the victim's arrive, also for connections that are now waiting for the survivor.
fn a_late_syn_ack_hangs_nothing() {
    const CONNECTIONS: usize = 40;
    const SYN_ACK: &str = "tcp flags & (syn | ack) == syn | ack";
    // No verdict may take a backend away.
    let w = World::with_flags(&["--probe-fall=100", "--probe-timeout=10s"]);
    let web = w.expose(Kind::Web);
    let client = w.client.addresses();
    let answers = [
        ("ip", client.of(Family::V4)),
        ("ip6", client.of(Family::V6)),
    ]
    .map(|(ip, address)| format!("{ip} daddr {address} {SYN_ACK}"));
    for pod in w.both() {
        answers
            .iter()
            .for_each(|answer| filter(pod, "output", &format!("{answer} drop")));
    }
    let release = |backend: &Host| {
        for answer in &answers {
            backend.nft(&format!(
                "insert rule inet test rules {answer} counter name seen accept"
            ));
        }
    };

    let connections = thread::scope(|scope| {
        let dial = |n: usize| {
            w.client
                .dial(Tcp, web.cluster_ip(Family::BOTH[n % 2]))
                .timeout(SETTLE)
        };
        let dialling: Vec<_> = (0..CONNECTIONS)
            .map(|n| scope.spawn(move || dial(n).connect()))
            .collect();
        w.await_metric(RETRIES, CONNECTIONS as f64);
        release(&w.victim.pod);
        eventually("the victim answers late", SETTLE, || {
            seen(&w.victim.pod) >= CONNECTIONS as u64 / 2
        });
        release(&w.survivor.pod);
        let connections = dialling.into_iter().map(|thread| thread.join().unwrap());
        connections
            .collect::<Result<Vec<_>, _>>()
            .expect("every handshake completes")
    });

    for connection in &connections {
        let first = connection.ask().expect("an answer");
        // A retry must not take the port of another connection's abandoned attempt.
        let (own, seen) = (connection.local_address().port(), first.peer.port());
        assert!(seen == own || seen < 32_768, "{own} became {seen}");
        assert_eq!(connection.ask(), Ok(first));
    }
    assert_served_by(
        &finish(web.load(&w.client, PATIENT)),
        &["survivor", "victim"],
    );
}
