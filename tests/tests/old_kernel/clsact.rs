//! Real traffic on a kernel without TCX.

use std::collections::BTreeSet;
use std::fs;

use aya::programs::loaded_programs;
use lb_tests::{Family, Lab, Protocol, Proxy, Shape, Source};

lb_tests::tests![connections_outlive_the_agent];

const PROGRAMS: [&str; 17] = [
    "lb_ingress",
    "lb_egress",
    "lb_ingress_l3",
    "lb_egress_l3",
    "lb_xdp",
    "lb_connect4",
    "lb_connect6",
    "lb_sendmsg4",
    "lb_sendmsg6",
    "lb_recvmsg4",
    "lb_recvmsg6",
    "lb_peername4",
    "lb_peername6",
    "lb_release",
    "lb_sweep",
    "lb_nudge",
    "lb_announce",
];

fn connections_outlive_the_agent() {
    // The tunnel has no Ethernet header, which takes programs of its own.
    let lab = Lab::builder()
        .nodes(2)
        .shape(Shape::Tunnel)
        .source(Source::Files)
        .proxy(Proxy::None)
        .start();
    let node = lab.node(0);
    let (client, backend) = (node.pod("client"), lab.node(1).pod("backend"));
    backend.serve(8080);
    let web = lab.service("web").tcp_and_udp(80, 8080).with_node_ports();
    lab.apply(&web);
    lab.apply(&web.slices([&backend]));

    // Emulation is too slow for the probes' time-outs.
    node.start_proxy(Proxy::holdfast_with(&["--health=off", "--xdp=generic"]));
    node.wait_for_proxy();
    node.agent().wait_for_routes(web.cluster_ips());
    let loaded = loaded_programs()
        .flatten()
        .filter_map(|program| Some(program.name_as_str()?.to_owned()));
    assert_eq!(
        loaded.collect::<BTreeSet<_>>(),
        PROGRAMS.map(String::from).into()
    );
    let qdiscs = || node.run("tc qdisc show").matches("qdisc clsact").count();
    assert_eq!(
        qdiscs(),
        ["eth0", "tun0", "holdfast1", &client.device()].len()
    );

    let connect = || {
        let calls = Family::BOTH.into_iter().flat_map(|family| {
            [
                (&*client, web.cluster_ip(family, 80)),
                (&**node, web.cluster_ip(family, 80)),
                (lab.outside(), node.port(family, web.node_port(80))),
            ]
        });
        let dials =
            calls.flat_map(|(host, to)| Protocol::BOTH.map(|protocol| host.dial(protocol, to)));
        dials
            .map(|dial| dial.connect().unwrap())
            .collect::<Vec<_>>()
    };
    let lasting = connect();
    let expect_service = |when| {
        for connection in lasting.iter().chain(&connect()) {
            let server = connection.ask().map(|answer| answer.server);
            assert_eq!(server.as_deref(), Ok("backend"), "{when}: {connection:?}");
        }
    };
    expect_service("at first");
    node.proxy().kill();
    expect_service("with the agent dead");
    node.start_proxy(Proxy::holdfast_with(&["--health=off"]));
    node.wait_for_proxy();
    expect_service("after its restart");
    let filters = node.run("tc filter show dev eth0 ingress");
    assert_eq!(filters.matches("handle").count(), 1, "{filters}");

    node.proxy().stop();
    node.agent().cleanup();
    assert_eq!(qdiscs(), 0);
    assert!(!fs::exists(node.agent().bpffs()).unwrap());
}
