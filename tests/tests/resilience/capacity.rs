//! More backends than the maps hold, and many pods.

use std::thread;

use lb_tests::network::PODS;
use lb_tests::{Endpoint, Family, Protocol, SETTLE, Shape, eventually};

use crate::world::{PORT, TARGET, World, from_files};

const OVERFLOWING: &str = "holdfast_overflowing_frontends";

#[test]
fn a_full_map_harms_only_the_service_that_does_not_fit() {
    let w = World::start(from_files(), &["--health=off", "--max-backends=400"]);
    w.move_web_to(&w.backends[..1]);
    let (before, traffic) = (w.inventory(), w.traffic());

    let huge = w.lab.service("huge").port(Protocol::Tcp, PORT, TARGET);
    let slices = huge.slices((1000..1500).map(|host| Endpoint::at(PODS.host(host))));
    w.lab.apply(&slices);
    w.lab.apply(&huge);
    w.wait_for_log(&["default/huge", "raise --max-backends"]);
    assert!(w.here().metric(OVERFLOWING) > 0.0);

    // Others can change, grow and be created.
    w.move_web_to(&w.backends[1..2]);
    w.move_web_to(&w.backends);
    let late = w.lab.service("late").port(Protocol::Tcp, PORT, TARGET);
    w.lab.apply(&late.slices(&w.backends));
    w.lab.apply(&late);
    w.wait_for_backends(&late, &w.backends);

    w.lab.apply(&huge.slices(&w.backends));
    w.wait_for_backends(&huge, &w.backends);
    eventually("everything fits", SETTLE, || {
        w.here().metric(OVERFLOWING) == 0.0
    });

    w.lab.delete(&huge);
    w.lab.delete(&late);
    w.move_web_to(&w.backends[..1]);
    w.wait_for_inventory(&before);
    traffic.finish();
}

#[test]
fn five_hundred_pods_come_and_go_and_each_first_packet_is_served() {
    let w = &World::start(from_files().shape(Shape::Routed), &[]);
    let (before, traffic) = (w.inventory(), w.traffic());
    // Making and deleting a device is mostly waiting for the kernel.
    thread::scope(|scope| {
        for worker in 0..10 {
            scope.spawn(move || {
                for number in 0..50 {
                    let pod = w.here().pod(&format!("pod-{worker}-{number}"));
                    // Nothing retransmits a datagram.
                    let outcome = pod.ask(
                        Protocol::Udp,
                        w.web.cluster_ip(Family::BOTH[number % 2], PORT),
                    );
                    assert!(outcome.is_ok(), "{}: {outcome:?}", pod.name());
                    w.here().delete_pod(&pod);
                }
            });
        }
    });
    traffic.finish();
    w.wait_for_inventory(&before);
}

/// The lab starts every daemon with systemd's limit of 1,024 descriptors, and each link takes two.
#[test]
fn more_links_than_systemd_allows_descriptors_for_are_all_attached() {
    let w = World::start(from_files(), &[]);
    let pairs = (0..260).map(|n| format!("link add a{n} up type veth peer name b{n} netns outside\nlink add c{n} up type veth peer name d{n} netns outside\n"));
    w.here().ip(&pairs.collect::<String>());
    eventually("all are attached", 3 * SETTLE, || {
        assert_eq!(
            w.here().metric(r#"holdfast_tc_interfaces{mode="failed"}"#),
            0.0
        );
        w.here().metric(r#"holdfast_tc_interfaces{mode="tcx"}"#) > 520.0
    });
    w.servers[2].stop();
    eventually("probes still find a death", SETTLE, || {
        w.here().metric("holdfast_evictions_total") > 0.0
    });
}
