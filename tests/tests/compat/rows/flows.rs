//! Flows never cross, TCP stays where it is, and UDP follows its backends.

use std::collections::BTreeSet;
use std::io;

use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Failure, Family, SETTLE, Service, eventually};

use super::NOBODY;
use crate::call::{Call, Open, Target, cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::{PORT, TARGET_PORT, World};

pub const ROWS: &[Row] = &[
    row!(one_client_port_reaches_one_backend_through_two_services),
    row!(one_client_port_reaches_a_backend_through_a_service_and_then_directly),
    row!(one_client_port_reaches_a_backend_directly_and_then_through_a_service),
    row!(the_node_may_bind_the_very_port_that_a_masqueraded_flow_has),
    row!(node_sockets_cni_masquerade_and_node_ports_share_one_backend).alone(),
    row!(the_node_is_answered_when_it_sends_from_a_udp_node_port),
    row!(a_connection_older_than_the_service_is_not_captured),
    row!(established_tcp_outlives_its_endpoint_and_its_service),
    row!(a_client_that_reconnects_from_the_same_port_reaches_the_new_backend),
    // A flow that has had one answer would make way for the other rows' thousands of new ones.
    row!(a_udp_flow_stays_while_its_backend_serves).alone(),
    row!(a_udp_flow_moves_when_its_backend_goes),
    row!(a_udp_flow_that_was_refused_is_served_once_there_is_a_backend),
    row!(a_connection_whose_load_balancer_ip_moves_to_another_node_is_reset),
];

/// Opens one flow for each call, in order, all from the same source port.
#[track_caller]
pub fn flows_share_a_port(w: &World, calls: [Call; 2]) {
    for (first, second) in calls[0].paths().into_iter().zip(calls[1].paths()) {
        let port = w.fresh_port();
        let flows = [first, second].map(|path| path.open(path.dial().source_port(port)));
        are_distinct_and_intact(&flows);
    }
}

/// For flows to one backend.
#[track_caller]
fn are_distinct_and_intact(flows: &[Open]) {
    let mut seen = BTreeSet::new();
    for flow in flows {
        let unique = seen.insert((flow.path.protocol, flow.seen_as));
        assert!(
            unique,
            "{} shares {} with another flow",
            flow.path, flow.seen_as
        );
        flow.is_unchanged();
    }
}

/// A pod's and the outside's flows to a Service. The node's own are a separate matter.
fn forwarded_flows<'a>(w: &'a World, service: &Service) -> [Call<'a>; 2] {
    [
        w.call(&w.client, cluster_ip(service)),
        w.call(w.outside(), node_port(w.here(), service)),
    ]
}

fn one_client_port_reaches_one_backend_through_two_services(w: &World) {
    for backend in [&w.local, &w.remote] {
        let services = ["twin-a", "twin-b"].map(|name| w.service(name).with_node_ports());
        w.apply(&services[0], [backend]);
        w.publish(&services[1], [backend]);
        flows_share_a_port(
            w,
            services
                .each_ref()
                .map(|service| w.call(&w.client, cluster_ip(service))),
        );
        flows_share_a_port(
            w,
            services
                .each_ref()
                .map(|service| w.call(w.outside(), node_port(w.here(), service))),
        );
    }
}

fn one_client_port_reaches_a_backend_through_a_service_and_then_directly(w: &World) {
    for backend in [&w.local, &w.remote] {
        let service = w.service("then-direct");
        w.publish(&service, [backend]);
        let targets = [
            cluster_ip(&service),
            Target(backend.addresses(), TARGET_PORT),
        ];
        flows_share_a_port(w, targets.map(|target| w.call(&w.client, target)));
    }
}

fn one_client_port_reaches_a_backend_directly_and_then_through_a_service(w: &World) {
    for backend in [&w.local, &w.remote] {
        let service = w.service("first-direct");
        w.publish(&service, [backend]);
        let targets = [
            Target(backend.addresses(), TARGET_PORT),
            cluster_ip(&service),
        ];
        flows_share_a_port(w, targets.map(|target| w.call(&w.client, target)));
    }
}

fn the_node_may_bind_the_very_port_that_a_masqueraded_flow_has(w: &World) {
    let service = w.service("taken-port").with_node_ports();
    w.publish(&service, [&w.remote]);
    let direct = w
        .call(w.here(), Target(w.remote.addresses(), TARGET_PORT))
        .paths();
    let from_outside = w.call(w.outside(), node_port(w.here(), &service)).paths();
    for (entry, path) in from_outside.into_iter().zip(direct) {
        // Masquerade draws its ports at random, and takes no notice of the node's sockets.
        let (forwarded, dial) = eventually("the node could bind the port", SETTLE, || {
            let forwarded = entry.open(entry.dial());
            let taken = forwarded.seen_as;
            let dial = path.dial().source_address(taken.ip());
            let dial = dial.source_port(taken.port());
            dial.has_free_source().then_some((forwarded, dial))
        });
        are_distinct_and_intact(&[forwarded, path.open(dial)]);
    }
}

fn node_sockets_cni_masquerade_and_node_ports_share_one_backend(w: &World) {
    /// Enough for several clashes among 64,000 ports, if nothing prevented them.
    const FLOWS_OF_EACH: usize = 200;

    let service = w.service("crowded").with_node_ports();
    w.publish(&service, [w.there()]);
    let usual_range = w.here().run("cat /proc/sys/net/ipv4/ip_local_port_range");
    w.here().sysctl("ipv4/ip_local_port_range", "1024 65535");

    let backend = Target(w.there().addresses(), TARGET_PORT);
    let calls = [
        w.call(w.here(), backend),
        w.call(&w.client, backend),
        w.call(w.outside(), node_port(w.here(), &service)),
    ];
    let flows: Vec<_> = (0..FLOWS_OF_EACH)
        .flat_map(|_| calls.iter().flat_map(Call::open))
        .collect();
    w.here().sysctl("ipv4/ip_local_port_range", &usual_range);
    are_distinct_and_intact(&flows);
}

fn the_node_is_answered_when_it_sends_from_a_udp_node_port(w: &World) {
    let service = w.service("borrowed-port").with_node_ports();
    w.publish(&service, [&w.remote]);
    for path in w
        .call(w.here(), Target(w.outside().addresses(), TARGET_PORT))
        .over(Udp)
        .paths()
    {
        path.open(path.dial().source_port(service.node_port(PORT)))
            .leads_to(w.outside());
    }
}

fn a_connection_older_than_the_service_is_not_captured(w: &World) {
    let (here, port) = (w.here(), w.fresh_port());
    here.serve(port);
    let calls = w
        .clients()
        .map(|client| w.call(client, Target(here.addresses(), port)).over(Tcp));
    let older: Vec<_> = calls.iter().flat_map(Call::open).collect();

    let service = w.portless_service("latecomer").port(Tcp, port, TARGET_PORT);
    w.publish(&service.external_ips(here.addresses()), [&w.remote]);
    for call in calls {
        call.reaches(&[&w.remote]);
    }
    older.iter().for_each(Open::is_unchanged);
}

fn established_tcp_outlives_its_endpoint_and_its_service(w: &World) {
    let service = w.service("established").with_node_ports();
    w.publish(&service, [&w.remote]);
    let calls = forwarded_flows(w, &service)
        .into_iter()
        .chain([w.call(w.here(), cluster_ip(&service))]);
    let connections: Vec<_> = calls.flat_map(|call| call.over(Tcp).open()).collect();

    w.publish(&service, [&w.local]);
    connections.iter().for_each(Open::is_unchanged);
    w.publish(&service, NOBODY);
    connections.iter().for_each(Open::is_unchanged);
    w.lab.delete(&service);
    w.settle();
    connections.iter().for_each(Open::is_unchanged);
}

/// As NFS clients do.
fn a_client_that_reconnects_from_the_same_port_reaches_the_new_backend(w: &World) {
    let (service, old) = (
        w.service("moved").with_node_ports(),
        w.pod(w.there(), "old"),
    );
    w.publish(&service, [&old]);
    let paths = forwarded_flows(w, &service)
        .into_iter()
        .flat_map(|call| call.over(Tcp).paths());
    let before: Vec<_> = paths
        .map(|path| path.open(path.dial().source_port(w.fresh_port())))
        .collect();

    w.there().delete_pod(&old);
    w.publish(&service, [&w.far]);
    for Open {
        path, connection, ..
    } in before
    {
        let port = connection.local_address().port();
        connection.reset();
        path.open(path.dial().source_port(port)).leads_to(&w.far);
    }
}

fn a_udp_flow_stays_while_its_backend_serves(w: &World) {
    let service = w.service("steady").with_node_ports();
    w.publish(&service, [&w.remote]);
    let calls = forwarded_flows(w, &service)
        .into_iter()
        .chain([w.call(w.here(), cluster_ip(&service))]);
    let flows: Vec<_> = calls.flat_map(|call| call.over(Udp).open()).collect();

    w.publish(&service, [&w.local, &w.remote, &w.far]);
    flows.iter().for_each(Open::is_unchanged);
    w.publish(
        &service,
        [w.local.endpoint(), w.remote.endpoint().draining()],
    );
    flows.iter().for_each(Open::is_unchanged);
}

fn a_udp_flow_moves_when_its_backend_goes(w: &World) {
    let service = w.service("resolver").with_node_ports();
    w.publish(&service, [&w.remote]);
    let flows: Vec<_> = forwarded_flows(w, &service)
        .into_iter()
        .flat_map(|call| call.over(Udp).open())
        .collect();
    for next in [&w.local, &w.far] {
        w.publish(&service, [next]);
        flows.iter().for_each(|flow| flow.leads_to(next));
    }
}

fn a_udp_flow_that_was_refused_is_served_once_there_is_a_backend(w: &World) {
    let service = w.service("early").with_node_ports();
    w.publish(&service, NOBODY);
    let paths = forwarded_flows(w, &service)
        .into_iter()
        .flat_map(|call| call.over(Udp).paths());
    let sockets: Vec<_> = paths
        .map(|path| (path, path.must(path.dial().connect())))
        .collect();
    for (path, socket) in &sockets {
        assert_eq!(socket.ask(), Err(Failure::Refused), "{path}");
    }

    w.publish(&service, [&w.remote]);
    for (path, socket) in &sockets {
        assert_eq!(path.must(socket.ask()).server, "remote");
    }
}

fn a_connection_whose_load_balancer_ip_moves_to_another_node_is_reset(w: &World) {
    let (service, addresses) = w.load_balancer("moving");
    w.publish(&service, [&w.far]);
    let connections = w.call(w.outside(), virtual_ip(addresses)).over(Tcp).open();
    for family in Family::BOTH {
        let (address, node) = (addresses.of(family), w.there().address(family));
        w.lab
            .router()
            .ip(&format!("route add {address} via {node}"));
    }
    let reset = Failure::from(io::Error::from_raw_os_error(libc::ECONNRESET));
    for open in connections {
        assert_eq!(open.connection.ask(), Err(reset.clone()), "{}", open.path);
    }
}
