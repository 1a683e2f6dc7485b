//! Backends that pass their probes, and are judged by what they do for real clients.

use std::thread;
use std::time::Duration;

use lb_tests::Family::V4;
use lb_tests::Habit::{self, Answers, Mute, Resets, SpeaksFirst, Stopped};
use lb_tests::Protocol::Tcp;
use lb_tests::{Family, Load, SETTLE, Service, eventually};

use crate::world::{EVICTIONS, HASTY, Kind, RESETS, World, assert_served_by, finish};

crate::tests![
    slow_and_odd_servers_are_left_alone,
    a_broken_backend_gets_only_trials_until_it_is_well(Stopped),
    a_broken_backend_gets_only_trials_until_it_is_well(Mute),
    a_broken_backend_gets_only_trials_until_it_is_well(Resets),
    the_failures_of_several_clients_outweigh_a_probe,
];

const WELL: Habit = Answers(0, 0);

/// A Service of the survivor and the victim on a port of its own.
fn expose(w: &World, port: u16) -> Service {
    let service = w.lab.service(&format!("port-{port}")).port(Tcp, port, port);
    w.lab.apply(&service.slices(w.both()));
    w.lab.apply(&service);
    await_backends(w, &service, port, 2);
    service
}

#[track_caller]
fn await_backends(w: &World, service: &Service, port: u16, count: usize) {
    eventually(&format!("it has {count} backends"), 2 * SETTLE, || {
        w.here()
            .agent()
            .programmed_backends(service.cluster_ip(V4, port))
            .len()
            == count
    });
}

fn a_broken_backend_gets_only_trials_until_it_is_well(habit: Habit) {
    const PORT: u16 = 7000;
    let w = World::with_flags(&["--readmit-after=2s"]);
    let [_survivor, victim] = w.both().map(|pod| pod.serve_with(PORT, WELL));
    let service = expose(&w, PORT);
    let (client, to) = (w.client.clone(), service.cluster_ip(V4, PORT));
    let load = Load::start(Duration::from_millis(40), move |_| {
        Ok(client.dial(Tcp, to).timeout(HASTY).ask()?.server)
    });

    victim.set(habit);
    let sick = format!(r#"{EVICTIONS}{{reason="sick"}}"#);
    w.await_metric(&sick, 1.0);
    let evicted_at = std::time::Instant::now();
    let explanation = w
        .here()
        .agent()
        .try_run(&["explain", "default/port-7000"])
        .unwrap();
    assert!(
        explanation.contains("evicted (sick)") && explanation.contains("it answered 0 of"),
        "{explanation}"
    );
    // Two trials, after 2 s and 4 s more.
    w.await_metric(&sick, 3.0);
    thread::sleep(HASTY);
    let since = load.timeline().during(evicted_at..);
    assert!(
        (1..=6).contains(&since.failures().len()),
        "{:?}",
        since.failures()
    );

    victim.set(WELL);
    eventually("it is healthy", 2 * SETTLE, || {
        w.here()
            .agent()
            .backends()
            .iter()
            .all(|backend| backend.state == "healthy")
    });
    assert_served_by(&finish(load), &["survivor", "victim"]);
    assert_eq!(w.here().metric(RESETS), 0.0);
}

fn slow_and_odd_servers_are_left_alone() {
    let w = World::new();
    let cases = [
        ("all answer after 2 s", [Answers(2000, 2000); 2], true),
        (
            "one is twenty times slower",
            [Answers(100, 100), Answers(2000, 2000)],
            true,
        ),
        ("long polls", [Answers(0, 8000); 2], true),
        ("the server never speaks", [Mute; 2], true),
        ("the server speaks first", [SpeaksFirst; 2], true),
        ("clients connect and close", [WELL, Mute], false),
        ("all fail alike", [Resets; 2], true),
    ];
    let running = Vec::from_iter((7000..).zip(cases).map(|(port, (_, habits, asks))| {
        let servers = [0, 1].map(|n| w.both()[n].serve_with(port, habits[n]));
        let (client, to) = (w.client.clone(), expose(&w, port).cluster_ip(V4, port));
        let timeout = Duration::from_secs(if habits[0] == Mute { 1 } else { 10 });
        let load = Load::start(Duration::from_millis(70), move |_| {
            let connection = client.dial(Tcp, to).timeout(timeout).connect()?;
            Ok(if asks {
                connection.ask()?.server
            } else {
                String::new()
            })
        });
        (load, servers)
    }));
    thread::sleep(Duration::from_secs(15));
    assert_eq!(
        (w.here().metric(EVICTIONS), w.here().metric(RESETS)),
        (0.0, 0.0)
    );
    for ((load, _), (name, habits, _)) in running.iter().zip(cases) {
        let timeline = load.timeline();
        assert!(timeline.attempts().len() > 50, "{name}");
        assert!(
            matches!(habits[0], Mute | Resets) || timeline.failures().is_empty(),
            "{name}: {:?}",
            timeline.failures()
        );
    }
}

/// The victim's node has lost its route to this node's pods, and still has one to this node.
fn the_failures_of_several_clients_outweigh_a_probe() {
    let w = World::with_dns();
    let dns = w.expose(Kind::Dns);
    let clients = [w.client.clone(), w.here().pod("second-client")];
    for address in clients.iter().flat_map(|client| client.addresses().both()) {
        w.there().ip(&format!("route add blackhole {address}"));
    }
    let loads = clients.each_ref().map(|client| dns.load(client, HASTY));
    w.await_programmed(&dns, &[&w.survivor.pod]);
    for load in loads {
        assert_served_by(&finish(load), &["survivor"]);
    }
    let backends = w.here().agent().backends();
    let victim = backends
        .iter()
        .find(|backend| backend.address == w.victim.pod.address(Family::V4));
    assert_eq!(victim.unwrap().reason.as_deref(), Some("clients_fail"));
}
