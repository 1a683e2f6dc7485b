//! Crashes, upgrades and rollbacks.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fs, thread};

use aya::maps::MapInfo;
use lb_tests::network::{OUTSIDE, PODS};
use lb_tests::{Endpoint, Family, Host, Load, Protocol, SETTLE, Service, eventually};
use serde_json::{Value, json};

use crate::bad_input::{assert_refused, own_agent};
use crate::seeded;
use crate::world::{PORT, TARGET, World, from_files};

#[test]
fn fifty_kills_while_endpoints_change_fail_no_connection_and_leak_nothing() {
    let w = World::without_agent(from_files());
    let started = Instant::now();
    w.start_agent(&[]);
    let mut start_up = started.elapsed();
    let (before, traffic, agent) = (w.inventory(), w.traffic(), w.here().proxy());

    let mut rng = seeded();
    for round in 0..50 {
        agent.kill();
        let started = Instant::now();
        agent.start();
        // A start verifies for a long time and then does much at once, so aim late as often as not.
        let share = match round % 4 {
            0 => rng.f64() * 0.8,
            1 | 2 => 0.8 + rng.f64() * 0.3,
            _ => {
                // Other tests come and go, so the time that a start takes is measured anew.
                w.here().wait_for_proxy();
                start_up = started.elapsed();
                0.0
            }
        };
        thread::sleep(start_up.mul_f64(share));
        let count = rng.usize(1..=w.backends.len());
        w.lab
            .apply(&w.web.slices(rng.choose_multiple(&w.backends, count)));
        thread::sleep(Duration::from_micros(rng.u64(..30_000)));
        assert!(agent.is_running(), "the agent gave up in round {round}");
        if round % 10 == 0 {
            traffic.assert_unbroken();
        }
    }
    agent.kill();
    w.start_agent(&[]);
    w.move_web_to(&w.backends);
    traffic.finish();
    w.wait_for_inventory(&before);
}

#[test]
fn upgrades_and_rollbacks_fail_no_connection_and_leak_nothing() {
    let w = World::start(from_files().offload(false), &[]);
    let (before, traffic) = (w.inventory(), w.traffic());
    let capacity = || {
        w.here()
            .metric(r#"holdfast_map_capacity{map="lb_backends"}"#) as u32
    };
    let default_capacity = capacity();

    // The log level is a constant of the programs, so it makes other ones.
    let builds: [(&[&str], u32); 4] = [
        (
            &[
                "--log-level=debug",
                "--max-backends=500",
                "--max-frontends=99",
                "--max-flows=999",
            ],
            500,
        ),
        (&["--xdp=generic", "--max-backends=400000"], 400_000),
        (&["--xdp=generic", "--max-backends=500"], 500),
        (&[], default_capacity),
    ];
    for (flags, backends) in builds {
        let old = w.programs();
        w.restart_agent(flags);
        eventually("the old programs are gone", SETTLE, || {
            w.programs().keys().all(|id| !old.contains_key(id))
        });
        assert_eq!(capacity(), backends);
        let map = MapInfo::from_pin(w.here().agent().bpffs().join("lb_backends"));
        assert!(map.unwrap().max_entries() <= backends);
        traffic.assert_unbroken();

        // The running programs must be reading the maps that the agent now writes.
        w.move_web_to(&w.backends[2..]);
        for (host, to) in w.paths(&w.web) {
            assert_eq!(
                host.ask(Protocol::Udp, to).unwrap().server,
                "far-2",
                "{flags:?}"
            );
        }
        w.move_web_to(&w.backends);
    }
    traffic.finish();
    w.wait_for_inventory(&before);
}

#[test]
fn a_change_of_tc_attach_waits_for_new_devices_and_breaks_no_connection() {
    let w = World::start(from_files(), &[]);
    w.wait_for_host_link();
    let modes = || -> BTreeMap<String, String> {
        let status: Value = w.here().agent().json("status");
        let interfaces = status["interfaces"].as_array().unwrap().iter();
        interfaces
            .map(|interface| ["name", "tc"].map(|key| interface[key].as_str().unwrap().to_owned()))
            .map(Into::into)
            .collect()
    };
    assert!(modes().values().all(|mode| mode == "tcx"));

    let (mut paths, mut pods) = (w.paths(&w.web), Vec::new());
    for (flag, mode) in [("clsact", "clsact"), ("auto", "tcx")] {
        let (before, old_programs) = (modes(), w.programs());
        let load = overlapping_connections(paths.clone());
        w.restart_agent(&[&format!("--tc-attach={flag}")]);
        let timeline = load.stop();
        assert!(!timeline.attempts().is_empty());
        assert!(timeline.failures().is_empty(), "{:?}", timeline.failures());
        assert_eq!(modes(), before);
        w.wait_for_log(&["WARN", "--tc-attach has changed"]);
        eventually("the old programs are gone", SETTLE, || {
            w.programs().keys().all(|id| !old_programs.contains_key(id))
        });

        let pod = w.here().pod(flag);
        eventually(&format!("a new pod has {mode}"), SETTLE, || {
            modes()
                .get(&pod.device())
                .is_some_and(|found| found == mode)
        });
        paths.push((Host::clone(&pod), w.web.cluster_ip(Family::V4, PORT)));
        pods.push(pod);
    }
}

/// Some open at every moment of an agent's start, and are used again after its next step.
fn overlapping_connections(paths: Vec<(Host, SocketAddr)>) -> Load {
    Load::start(Duration::from_millis(2), move |number| {
        let (host, to) = &paths[number % paths.len()];
        let connection = host.dial(Protocol::Tcp, *to).connect()?;
        connection.ask()?;
        thread::sleep(Duration::from_millis(100));
        Ok(connection.ask()?.server)
    })
}

#[test]
fn pins_of_an_unknown_layout_are_refused_and_go_on_forwarding() {
    let w = World::start(from_files(), &[]);
    let (traffic, bpffs) = (w.traffic(), w.here().agent().bpffs());
    w.here().proxy().stop();
    let assert_untouched_by_a_start = |words: &[&str]| {
        let before = (w.pins(), w.programs(), w.here().agent().dump("lb_layout"));
        assert_refused(&mut own_agent(&w, &[]), words);
        assert_eq!(
            (w.pins(), w.programs(), w.here().agent().dump("lb_layout")),
            before
        );
    };
    let set_layout = |version: u32| {
        let [a, b, c, d] = version.to_ne_bytes();
        w.here().run(&format!(
            "bpftool map update pinned {}/lb_layout key 0 0 0 0 value {a} {b} {c} {d}",
            bpffs.display()
        ));
    };

    set_layout(99);
    assert_untouched_by_a_start(&["layout 99", "lb-agent cleanup"]);
    set_layout(lb_common::LAYOUT_VERSION);

    let (pin, aside) = (bpffs.join("lb_frontends"), bpffs.with_file_name("aside"));
    fs::rename(&pin, &aside).unwrap();
    w.here().run(&format!(
        "bpftool map create {} type hash key 20 value 64 entries 8 name lb_frontends",
        pin.display()
    ));
    assert_untouched_by_a_start(&["lb_frontends", "unknown layout"]);
    fs::rename(&aside, &pin).unwrap();

    w.start_agent(&[]);
    traffic.finish();
}

#[test]
fn incremental_updates_leave_the_same_maps_as_a_fresh_start() {
    let w = World::start(from_files(), &["--health=off"]);
    let (traffic, mut rng) = (w.traffic(), seeded());
    let services: Vec<_> = (0..6)
        .map(|number| {
            (
                w.lab.service(&format!("service-{number}")),
                w.here().virtual_ips(),
            )
        })
        .collect();
    for round in 0..40 {
        for (service, addresses) in rng.choose_multiple(&services, 2) {
            let service = random_ports(&mut rng, service.clone());
            let service = match rng.u8(..4) {
                0 => service,
                1 => service.with_node_ports(),
                // Services that draw this contend for the first one's addresses.
                2 => service.external_ips(services[0].1),
                _ => {
                    let ranges = rng.choose_multiple([OUTSIDE.both(), PODS.both()].concat(), 2);
                    let policy = rng.choice(["Cluster", "Local"]);
                    service.load_balancer(*addresses).spec(json!({ "loadBalancerSourceRanges": ranges, "externalTrafficPolicy": policy }))
                }
            };
            let service =
                service.spec(json!({ "sessionAffinity": rng.choice(["None", "ClientIP"]) }));
            let count = rng.usize(..8);
            let endpoints = rng
                .choose_multiple(1000..1012, count)
                .into_iter()
                .map(|host| {
                    let endpoint = Endpoint::at(PODS.host(host))
                        .patch(json!({ "nodeName": w.lab.node(usize::from(host % 2)).name() }));
                    if rng.u8(..4) == 0 {
                        endpoint.draining()
                    } else {
                        endpoint
                    }
                });
            w.lab.apply(&service.slices(endpoints));
            w.lab.apply(&service);
            if rng.u8(..6) == 0 {
                w.lab.delete(&service);
            }
        }
        // Once this change is in the maps, so are those before it.
        w.move_web_to(&w.backends[round % 2..]);
    }
    traffic.finish();
    assert!(w.here().metric("holdfast_services") > 2.0);
    assert_eq!(
        w.here().metric("holdfast_repairs_total"),
        0.0,
        "an audit has covered for an update"
    );

    let incremental = w.inventory();
    w.here().proxy().stop();
    w.here().agent().cleanup();
    w.start_agent(&["--health=off"]);
    w.wait_for_inventory(&incremental);
}

fn random_ports(rng: &mut fastrand::Rng, service: Service) -> Service {
    let ports = [
        (Protocol::Tcp, PORT),
        (Protocol::Udp, PORT),
        (Protocol::Udp, 53),
    ];
    let count = rng.usize(1..=ports.len());
    let ports = rng.choose_multiple(ports, count).into_iter();
    ports.fold(service, |service, (protocol, port)| {
        service.port(protocol, port, TARGET + rng.u16(..2))
    })
}

#[test]
fn the_programs_log_reaches_the_agents_at_debug_level_only() {
    let w = World::without_agent(from_files());
    let call_from = |port| {
        let dial = w
            .client
            .dial(Protocol::Tcp, w.web.cluster_ip(Family::V4, PORT));
        dial.source_port(port).ask().unwrap();
    };
    w.start_agent(&["--log-level=debug"]);
    call_from(41_001);
    w.wait_for_log(&["DEBUG", "from port 41001"]);
    let node_port = w.here().port(Family::V4, w.web.node_port(PORT));
    w.here().ask(Protocol::Tcp, node_port).unwrap();
    w.wait_for_log(&[
        "DEBUG",
        &format!("socket that calls port {}", node_port.port()),
    ]);

    w.restart_agent(&[]);
    call_from(41_002);
    w.here().proxy().stop();
    assert!(!w.here().proxy().log().contains("port 41002"));
}
