//! Trouble that is no death leaves no Service worse off than under kube-proxy, which would keep
//! every backend and so serve whatever can be served.

use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use lb_tests::Protocol::Tcp;
use lb_tests::{Connection, Family, Pod};
use socket2::{Domain, Socket, Type};

use crate::world::{
    Backend, DEATHS, EVICTIONS, HASTY, Kind, PATIENT, World, assert_served_by, assert_unbroken,
    bar_connections, filter, finish, lift, next, seen,
};

crate::tests![
    backends_return_after_twenty_seconds_without_this_nodes_link,
    five_percent_loss_fails_no_connection,
    a_full_accept_queue_fails_no_connection,
    time_outs_evict_at_most_half_of_the_backends,
    an_agent_stopped_for_ten_seconds_blames_nobody,
];

fn five_percent_loss_fails_no_connection() {
    let w = World::new();
    let web = w.expose(Kind::Web);
    let connections = w.connections(&web, "victim");
    let lossy = [w.lab.node(0), w.there()];
    for node in lossy {
        filter(
            node,
            "prerouting",
            "meta l4proto tcp numgen random mod 100 < 5 counter name seen drop",
        );
    }
    let load = web.load(&w.client, PATIENT);
    next(&load, 240);

    assert_served_by(&load.stop(), &["survivor", "victim"]);
    for node in lossy {
        assert!(seen(node) > 0, "nothing was lost");
        lift(node);
    }
    assert_unbroken(&connections);
    w.await_programmed(&web, &w.both());
}

fn a_full_accept_queue_fails_no_connection() {
    let mut w = World::new();
    let web = w.expose(Kind::Web);
    w.victim.kill();
    let queues = Family::BOTH.map(|family| full_queue(&w.victim.pod, family));

    let load = web.load(&w.client, PATIENT);
    next(&load, 60);
    assert_served_by(&load.stop(), &["survivor"]);

    for (listener, _) in queues {
        listener.shutdown(Shutdown::Both).expect("stop listening");
    }
    w.victim.restart();
    w.await_programmed(&web, &w.both());
    assert_served_by(
        &finish(web.load(&w.client, PATIENT)),
        &["survivor", "victim"],
    );
}

/// A listener that never accepts, and the connection that fills its queue.
pub fn full_queue(pod: &Pod, family: Family) -> (Socket, Connection) {
    let address = pod.port(family, Kind::Web as u16);
    let listener = pod
        .socket(Domain::for_address(address), Type::STREAM, None)
        .unwrap();
    listener.set_reuse_address(true).unwrap();
    listener.bind(&address.into()).unwrap();
    listener.listen(0).unwrap();
    (listener, pod.dial(Tcp, address).connect().unwrap())
}

fn time_outs_evict_at_most_half_of_the_backends() {
    let w = World::new();
    let more = ["third", "fourth"].map(|name| Backend::new(w.there(), name));
    let pods = [&w.survivor.pod, &w.victim.pod, &more[0].pod, &more[1].pod];
    let web = w.draft("web", Kind::Web);
    w.publish(&web, &pods);
    for pod in pods {
        w.await_state(pod, Kind::Web, "healthy");
    }

    let overloaded = &pods[1..];
    overloaded
        .iter()
        .for_each(|pod| bar_connections(pod, "drop"));
    for pod in overloaded {
        w.await_state(pod, Kind::Web, "evicted");
    }
    for family in Family::BOTH {
        let kept = w.here().agent().programmed_backends(web.cluster_ip(family));
        assert_eq!(kept.len(), 2, "{kept:?}");
        assert!(kept.contains(&w.survivor.pod.port(family, Kind::Web as u16)));
    }

    overloaded.iter().for_each(|pod| lift(pod));
    w.await_programmed(&web, &pods);
}

fn an_agent_stopped_for_ten_seconds_blames_nobody() {
    let w = World::with_dns();
    let apps = [Kind::Web, Kind::Dns, Kind::PlainUdp].map(|kind| w.expose(kind));
    let loads = apps.each_ref().map(|app| app.load(&w.client, PATIENT));

    let connections = w.connections(&apps[0], "victim");

    w.here().proxy().pause();
    thread::sleep(Duration::from_secs(10));
    w.here().proxy().resume();
    next(&loads[0], 60);

    for load in loads {
        assert_served_by(&load.stop(), &["survivor", "victim"]);
    }
    assert_eq!(w.here().metric(EVICTIONS), 0.0);
    assert_unbroken(&connections);
}

fn backends_return_after_twenty_seconds_without_this_nodes_link() {
    let w = World::new();
    let local = Backend::new(w.here(), "local");
    let remote = [Kind::Web, Kind::PlainUdp].map(|kind| w.expose(kind));
    let (mixed, members) = (w.draft("mixed", Kind::Web), [&local.pod, &w.victim.pod]);
    w.publish(&mixed, &members);
    w.await_state(&local.pod, Kind::Web, "healthy");
    let connections = w.connections(&mixed, "victim");

    w.here().set_carrier(false);
    let in_vain = remote.each_ref().map(|app| app.load(&w.client, HASTY));
    thread::sleep(Duration::from_secs(20));
    assert_served_by(&finish(mixed.load(&w.client, PATIENT)), &["local"]);
    for app in &remote {
        assert_eq!(w.programmed(app, &w.both()), Ok(()), "it must fail open");
    }
    drop(in_vain);

    w.here().set_carrier(true);
    w.await_programmed(&mixed, &members);
    assert_unbroken(&connections);
    assert_eq!(w.here().metric(DEATHS), 0.0);
    for pod in w.both() {
        w.await_state(pod, Kind::Web, "healthy");
        w.await_state(pod, Kind::PlainUdp, "unprobeable");
    }
    for app in &remote {
        assert_served_by(
            &finish(app.load(&w.client, PATIENT)),
            &["survivor", "victim"],
        );
    }
}
