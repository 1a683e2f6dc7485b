//! Dead backends are found, whoever their clients are, and serve again once they are back.

use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Endpoint, Family, SETTLE, eventually};
use serde_json::json;

use crate::world::Death::{self, Node, Process};
use crate::world::{
    App, EVICTIONS, HASTY, Kind, PATIENT, World, assert_served_by, finish, next, reach,
};

crate::tests![
    a_backend_under_traffic_leaves_and_returns(Node),
    a_backend_under_traffic_leaves_and_returns(Process),
    an_idle_backend_leaves_and_returns(Node),
    an_idle_backend_leaves_and_returns(Process),
    a_backend_of_the_nodes_own_sockets_leaves(Node),
    a_backend_of_the_nodes_own_sockets_leaves(Process),
    a_udp_flow_moves_off_an_evicted_backend(Node),
    a_udp_flow_moves_off_an_evicted_backend(Process),
    a_udp_backend_that_never_replies_stays_until_it_dies(Node),
    a_udp_backend_that_never_replies_stays_until_it_dies(Process),
    a_dead_node_takes_all_its_hundred_backends_out,
    a_dead_endpoint_on_no_node_leaves,
    eviction_overrides_affinity,
    eviction_widens_a_topology_preference,
];

fn a_backend_under_traffic_leaves_and_returns(death: Death) {
    let mut w = World::with_dns();
    let apps = [Kind::Web, Kind::Dns].map(|kind| w.expose(kind));
    let loads = apps.each_ref().map(|app| app.load(&w.client, HASTY));
    next(&loads[0], 10);

    w.kill_victim(death);
    for app in &apps {
        w.await_programmed(app, &[&w.survivor.pod]);
    }
    for load in loads {
        assert_served_by(&finish(load), &["survivor"]);
    }

    w.revive_victim(death);
    for app in &apps {
        w.await_programmed(app, &w.both());
        assert_served_by(
            &finish(app.load(&w.client, PATIENT)),
            &["survivor", "victim"],
        );
    }
}

fn an_idle_backend_leaves_and_returns(death: Death) {
    let mut w = World::with_dns();
    let apps = [Kind::Web, Kind::Dns].map(|kind| w.expose(kind));

    w.kill_victim(death);
    for app in &apps {
        w.await_programmed(app, &[&w.survivor.pod]);
    }
    w.revive_victim(death);
    for kind in [Kind::Web, Kind::Dns] {
        w.await_state(&w.victim.pod, kind, "healthy");
    }
    for app in &apps {
        w.await_programmed(app, &w.both());
    }
}

fn a_backend_of_the_nodes_own_sockets_leaves(death: Death) {
    let w = World::new();
    let web = w.expose(Kind::Web);
    let load = web.load(w.here(), HASTY);
    assert_served_by(&next(&load, 30), &["survivor", "victim"]);

    w.kill_victim(death);
    w.await_programmed(&web, &[&w.survivor.pod]);
    assert_served_by(&finish(load), &["survivor"]);
}

fn a_udp_flow_moves_off_an_evicted_backend(death: Death) {
    let w = World::new();
    let udp = w.expose(Kind::PlainUdp);
    let flows = Family::BOTH.map(|family| {
        [
            reach(&w.client, Udp, udp.cluster_ip(family), "victim"),
            reach(
                w.lab.outside(),
                Udp,
                udp.node_port(w.here(), family),
                "victim",
            ),
        ]
    });

    w.kill_victim(death);
    for flow in flows.as_flattened() {
        let answer = eventually("the same socket is answered again", SETTLE, || flow.ask());
        assert_eq!(answer.server, "survivor");
    }
}

fn a_udp_backend_that_never_replies_stays_until_it_dies(death: Death) {
    const PORT: u16 = Kind::PlainUdp as u16;
    let w = World::new();
    let [survivor, victim] = [0, 1].map(|n| w.lab.node(n).pod(&format!("statsd-{n}")));
    let sinks = [&survivor, &victim].map(|pod| pod.serve_silently(PORT));
    let statsd = w.draft("statsd", Kind::PlainUdp);
    w.publish(&statsd, &[&survivor, &victim]);

    let load = statsd.load(&w.client, HASTY);
    next(&load, 80);
    assert!(sinks.iter().all(|sink| sink.datagrams() > 15));
    assert_eq!(w.here().metric(EVICTIONS), 0.0);

    w.here().agent().wait_for_nodes(2);
    match death {
        Node => w.there().cut(),
        Process => sinks[1].stop(),
    }
    w.await_programmed(&statsd, &[&survivor]);
}

/// Ten pods with five ports, in two families: TCP that passes its probes, TCP
/// that never has, and UDP.
fn a_dead_node_takes_all_its_hundred_backends_out() {
    const CLOSED: u16 = 9;
    let w = World::new();
    let pods: Vec<_> = (0..10)
        .map(|n| w.there().pod(&format!("pod-{n}")))
        .collect();
    for pod in &pods {
        pod.serve(8080);
        pod.serve(8081);
    }
    let service = w
        .lab
        .service("many")
        .tcp_and_udp(8080, 8080)
        .tcp_and_udp(8081, 8081);
    let service = service.port(Tcp, CLOSED, CLOSED);
    w.lab
        .apply(&service.slices(pods.iter().chain([&w.survivor.pod])));
    w.lab.apply(&service);
    let count = |state: &str| {
        let backends = w.here().agent().backends().into_iter();
        let there = backends.filter(|backend| backend.node.as_deref() == Some(w.there().name()));
        there.filter(|backend| backend.state == state).count()
    };
    eventually("all are judged", SETTLE, || {
        (count("healthy"), count("unprobeable")) == (40, 60)
    });
    w.here().agent().wait_for_nodes(2);

    w.there().cut();
    eventually("all are evicted", SETTLE, || count("evicted") == 100);
    for (family, port) in Family::BOTH
        .into_iter()
        .flat_map(|family| [8080, 8081, CLOSED].map(|port| (family, port)))
    {
        let kept = w
            .here()
            .agent()
            .programmed_backends(service.cluster_ip(family, port));
        assert_eq!(kept, [w.survivor.pod.port(family, port)].into());
    }

    w.there().restore();
    eventually("all are back", SETTLE, || {
        (count("healthy"), count("unprobeable")) == (40, 60)
    });
}

/// As the apiservers are in `default/kubernetes`.
fn a_dead_endpoint_on_no_node_leaves() {
    let w = World::new();
    let masters = [w.lab.node(0), w.there()];
    let App { service, kind } = &w.draft("kubernetes", Kind::Web);
    for master in masters {
        master.serve(*kind as u16);
    }
    w.lab
        .apply(&service.slices(masters.map(|master| Endpoint::at(master.addresses()))));
    w.lab.apply(service);
    for master in masters {
        w.await_state(master, *kind, "healthy");
    }

    w.there().cut();
    for family in Family::BOTH {
        eventually("only the living master is left", SETTLE, || {
            let kept = w
                .here()
                .agent()
                .programmed_backends(service.cluster_ip(family, *kind as u16));
            kept == [masters[0].port(family, *kind as u16)].into()
        });
    }
}

fn eviction_overrides_affinity() {
    let w = World::new();
    let web = w.draft("web", Kind::Web);
    let web = web.map(|service| service.spec(json!({ "sessionAffinity": "ClientIP" })));
    w.publish(&web, &[&w.victim.pod]);
    let load = web.load(&w.client, PATIENT);
    next(&load, 4);
    w.publish(&web, &w.both());
    w.await_state(&w.victim.pod, Kind::Web, "healthy");
    assert_served_by(&finish(load), &["victim"]);

    w.victim.kill();
    w.await_programmed(&web, &[&w.survivor.pod]);
    assert_served_by(&finish(web.load(&w.client, HASTY)), &["survivor"]);
}

fn eviction_widens_a_topology_preference() {
    let w = World::new();
    let web = w.draft("web", Kind::Web);
    w.lab.apply(&web.service.slices([
        w.victim.pod.endpoint().for_zone_of(w.here()),
        w.survivor.pod.endpoint().for_zone_of(w.lab.node(0)),
    ]));
    w.lab.apply(&web.service);
    w.await_programmed(&web, &[&w.victim.pod]);
    w.await_state(&w.victim.pod, Kind::Web, "healthy");

    w.victim.kill();
    w.await_programmed(&web, &[&w.survivor.pod]);
}
