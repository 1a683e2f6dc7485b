//! The rows of the behaviour table for SCTP.

use lb_tests::Protocol::Sctp;
use lb_tests::{Addresses, Endpoint, Host, Service};
use serde_json::json;

use crate::call::{Call, Open, Target, cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::{PORT, World};

pub const ROWS: &[Row] = &[
    row!(sctp_reaches_every_kind_of_frontend),
    row!(sctp_keeps_the_clients_address_under_a_local_policy),
    row!(an_association_outlives_its_endpoint_and_a_new_one_is_refused)
        .differs("under kube-proxy the new one times out"),
    row!(the_nodes_own_sctp_to_a_node_port)
        .differs("only ClusterIPs serve the node's own SCTP sockets"),
    row!(sctp_checksums_are_right_without_offload).alone(),
];

/// A LoadBalancer Service, and a port on which it has these backends. Each row takes another port.
fn serve(w: &World, backends: &[&Host]) -> (Service, Addresses) {
    let (port, balanced) = (w.fresh_port(), w.here().virtual_ips());
    for backend in backends {
        backend.serve_as(backend.name(), &[Sctp], port);
    }
    (
        w.portless_service("sctp")
            .port(Sctp, PORT, port)
            .load_balancer(balanced),
        balanced,
    )
}

fn call<'a>(w: &'a World, client: &'a Host, target: Target) -> Call<'a> {
    w.call(client, target).over(Sctp)
}

fn sctp_reaches_every_kind_of_frontend(w: &World) {
    let backends: [&Host; 2] = [&w.local, &w.remote];
    let (service, balanced) = serve(w, &backends);
    w.publish_for_node(&service, [&w.local, &w.remote]);
    call(w, &w.client, cluster_ip(&service))
        .reaches(&backends)
        .keeping_its_address();
    call(w, &w.local, cluster_ip(&service)).reaches(&backends);
    call(w, w.here(), cluster_ip(&service)).reaches(&backends);
    for target in [node_port(w.here(), &service), virtual_ip(balanced)] {
        for client in [&*w.client, w.outside()] {
            call(w, client, target)
                .reaches(&backends)
                .masqueraded_by(w.here());
        }
    }
}

fn sctp_keeps_the_clients_address_under_a_local_policy(w: &World) {
    let (service, balanced) = serve(w, &[&w.local, &w.remote]);
    let service = service.spec(json!({ "externalTrafficPolicy": "Local" }));
    w.publish(&service, [&w.local, &w.remote]);
    call(w, w.outside(), virtual_ip(balanced))
        .reaches(&[&w.local])
        .keeping_its_address();
}

fn an_association_outlives_its_endpoint_and_a_new_one_is_refused(w: &World) {
    let (service, _) = serve(w, &[&w.remote]);
    w.publish(&service, [&w.remote]);
    let calls = [
        call(w, &w.client, cluster_ip(&service)),
        call(w, w.outside(), node_port(w.here(), &service)),
    ];
    let open = Vec::from_iter(calls.iter().flat_map(Call::open));
    w.publish(&service, Vec::<Endpoint>::new());
    open.iter().for_each(Open::is_unchanged);
    // netfilter refuses with an ICMP error, which SCTP ignores.
    for call in calls {
        if w.is_holdfast() {
            call.is_refused()
        } else {
            call.is_dropped()
        }
    }
}

fn the_nodes_own_sctp_to_a_node_port(w: &World) {
    let (service, _) = serve(w, &[&w.remote]);
    w.publish(&service, [&w.remote]);
    let call = call(w, w.here(), node_port(w.here(), &service));
    if w.is_holdfast() {
        call.is_refused();
        let explanation = w
            .here()
            .agent()
            .try_run(&["explain", service.name()])
            .unwrap();
        assert!(explanation.contains("own SCTP sockets"), "{explanation}");
    } else {
        call.reaches(&[&w.remote]);
    }
}

/// A veth otherwise neither computes nor verifies them.
fn sctp_checksums_are_right_without_offload(w: &World) {
    let (service, _) = serve(w, &[&w.remote]);
    w.publish(&service, [&w.remote]);
    let transfer = || {
        for (client, target) in [
            (&*w.client, cluster_ip(&service)),
            (w.outside(), node_port(w.here(), &service)),
        ] {
            for open in call(w, client, target).open() {
                open.path.must(open.connection.echo(50_000));
            }
        }
    };
    transfer();
    for host in [&*w.client, &w.remote, w.outside()] {
        host.run("ethtool -K eth0 tx off rx off");
    }
    transfer();
    for host in [&*w.client, &w.remote, w.outside()] {
        let counters = host.run("cat /proc/net/sctp/snmp");
        let errors = counters
            .lines()
            .find(|line| line.starts_with("SctpChecksumErrors"));
        assert!(errors.unwrap().ends_with("\t0"), "{counters}");
    }
}
