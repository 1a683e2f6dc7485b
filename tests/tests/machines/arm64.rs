//! The story of the dead master, at the pace of emulation and with the objects in files.

use lb_tests::Protocol::Tcp;
use lb_tests::{Family, Lab, Protocol, Proxy, SETTLE, Source, eventually};

lb_tests::tests![the_master_loses_power];

fn the_master_loses_power() {
    let lab = Lab::builder()
        .nodes(3)
        .source(Source::Files)
        .proxy(Proxy::None)
        .start();
    let node = lab.node(2);
    let client = node.pod("client");
    let backends = [(0, "doomed"), (1, "survivor")].map(|(node, name)| lab.node(node).pod(name));
    backends.iter().for_each(|backend| _ = backend.serve(8080));
    let web = lab.service("web").tcp_and_udp(80, 8080).with_node_ports();
    lab.apply(&web);
    lab.apply(&web.slices(&backends));
    node.start_proxy(Proxy::holdfast_with(&[
        "--probe-timeout=1s",
        "--xdp=generic",
    ]));
    node.wait_for_proxy();

    let calls = Vec::from_iter(Family::BOTH.into_iter().flat_map(|family| {
        [
            (&*client, web.cluster_ip(family, 80)),
            (&**node, web.cluster_ip(family, 80)),
            (lab.outside(), node.port(family, web.node_port(80))),
        ]
    }));
    let everyone_reaches = |server: &str| {
        for (host, to) in &calls {
            eventually(&format!("{} reaches {server}", host.name()), SETTLE, || {
                host.ask(Tcp, *to)
                    .is_ok_and(|answer| answer.server == server)
            });
        }
    };
    everyone_reaches("doomed");
    let stuck = eventually("a connection is to the master", SETTLE, || {
        let connection = client
            .dial(Tcp, calls[0].1)
            .timeout(SETTLE)
            .connect()
            .unwrap();
        (connection.ask().unwrap().server == "doomed").then_some(connection)
    });

    node.agent().wait_for_nodes(2);
    lab.node(0).cut();
    for family in Family::BOTH {
        eventually("the master's backend is evicted", SETTLE, || {
            let programmed = node.agent().programmed_backends(web.cluster_ip(family, 80));
            programmed == [backends[1].port(family, 8080)].into()
        });
    }
    for (host, to) in &calls {
        for protocol in Protocol::BOTH {
            assert_eq!(host.ask(protocol, *to).unwrap().server, "survivor");
        }
    }
    let failure = stuck.ask().unwrap_err();
    assert!(format!("{failure:?}").contains("reset"), "{failure:?}");

    lab.node(0).restore();
    everyone_reaches("doomed");
}
