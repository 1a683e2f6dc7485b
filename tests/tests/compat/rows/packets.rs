//! Fragments, ICMP errors, and packets that are not a Service's.

use std::time::Duration;

use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{Addresses, Family, Host, Pod, SETTLE, Shape, eventually};
use serde_json::json;

use crate::call::{Call, Target, cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::{PORT, TARGET_PORT, World};

pub const ROWS: &[Row] = &[
    row!(fragmented_datagrams_of_pods_and_the_node_arrive_intact),
    row!(fragmented_datagrams_from_outside_arrive_intact),
    row!(a_closed_port_of_the_backend_refuses_the_client),
    row!(a_backend_learns_of_a_narrow_hop_toward_the_client).alone(),
    row!(a_client_learns_of_a_narrow_hop_toward_the_backend).alone(),
    row!(other_ports_and_protocols_of_a_captured_address_are_untouched),
    row!(another_tc_program_on_a_pods_device_still_runs),
];

/// One byte more than fits an Ethernet frame over IPv4, and enough for a middle fragment.
const LARGE_DATAGRAMS: [usize; 2] = [1473, 4000];
const BULK: usize = 10_000_000;
const NARROW_MTU: u16 = 1280;

fn fragmented_datagrams_of_pods_and_the_node_arrive_intact(w: &World) {
    for backend in [&w.local, &w.remote, &w.client] {
        let (service, _) = w.load_balancer("fragments");
        w.publish(&service, [backend]);
        for client in [&*w.client, w.here()] {
            echoes_large_datagrams(w, w.call(client, cluster_ip(&service)));
        }
    }
}

fn fragmented_datagrams_from_outside_arrive_intact(w: &World) {
    for (backend, policy) in [
        (&w.local, "Local"),
        (&w.local, "Cluster"),
        (&w.remote, "Cluster"),
    ] {
        let (service, balanced) = w.load_balancer("outside-fragments");
        w.publish(
            &service.spec(json!({ "externalTrafficPolicy": policy })),
            [backend],
        );
        echoes_large_datagrams(w, w.call(w.outside(), virtual_ip(balanced)));
    }
}

fn echoes_large_datagrams(w: &World, call: Call) {
    for path in call.over(Udp).paths() {
        if w.lab.shape().mtu() < 1500 && path.family == Family::V6 {
            // IPv6 routers do not fragment: a sender learns of an overlay by losing a datagram.
            let dial = || path.dial().timeout(Duration::from_millis(200));
            eventually(&format!("{path} has found its MTU"), SETTLE, || {
                dial().connect()?.echo(4000)
            });
        }
        let open = path.open(path.dial());
        for length in LARGE_DATAGRAMS {
            path.must(open.connection.echo(length));
            // The first datagram of a flow may be fragmented too.
            path.must(path.dial().connect().and_then(|fresh| fresh.echo(length)));
        }
    }
}

fn a_closed_port_of_the_backend_refuses_the_client(w: &World) {
    for backend in [&w.local, &w.remote] {
        let service = w
            .portless_service("closed")
            .tcp_and_udp(PORT, w.fresh_port())
            .with_node_ports();
        w.publish(&service, [backend]);
        for client in w.clients() {
            w.call(client, cluster_ip(&service)).is_refused();
            w.call(client, node_port(w.here(), &service)).is_refused();
        }
    }
}

/// Makes `router` a narrow hop toward a host. The hosts at either end still have their full MTU,
/// so only ICMP can tell them.
fn narrow(router: &Host, toward: Addresses, device: &str) {
    for address in toward.both() {
        router.ip(&format!(
            "route replace {address} dev {device} mtu lock {NARROW_MTU}"
        ));
    }
}

fn carries_bulk(call: Call) {
    for path in call.over(Tcp).paths() {
        path.must(
            path.dial()
                .timeout(SETTLE)
                .connect()
                .and_then(|stream| stream.echo(BULK)),
        );
    }
}

fn a_backend_learns_of_a_narrow_hop_toward_the_client(w: &World) {
    let cases = [
        (w.here(), "Local"),
        (w.here(), "Cluster"),
        (w.there(), "Cluster"),
    ]
    .map(|(node, policy)| {
        // Hosts remember a path's MTU, so each case has its own at both ends.
        let (backend, client) = (w.pod(node, "sender"), w.outside_alias());
        let (service, balanced) = w.load_balancer("narrow-back");
        narrow(w.lab.router(), client, "outside");
        w.apply(
            &service.spec(json!({ "externalTrafficPolicy": policy })),
            [&backend],
        );
        w.call(w.outside(), virtual_ip(balanced)).from(client)
    });
    w.settle();
    cases.into_iter().for_each(carries_bulk);
}

fn a_client_learns_of_a_narrow_hop_toward_the_backend(w: &World) {
    let device = |pod: &Pod| match w.lab.shape() {
        Shape::Bridge | Shape::Vxlan => "cni0".to_owned(),
        Shape::Routed | Shape::Tunnel => pod.device(),
    };
    let (near, far) = (w.pod(w.here(), "narrow"), w.pod(w.there(), "narrow"));
    narrow(w.here(), near.addresses(), &device(&near));
    narrow(w.there(), far.addresses(), &device(&far));
    let [(to_near, near_ip), (to_far, far_ip)] =
        ["narrow-near", "narrow-far"].map(|name| w.load_balancer(name));
    w.apply(&to_near, [&near]);
    w.publish(&to_far, [&far]);

    carries_bulk(w.call(&w.client, cluster_ip(&to_far)));
    carries_bulk(w.call(w.outside(), virtual_ip(near_ip)));
    carries_bulk(w.call(w.outside(), virtual_ip(far_ip)));
}

fn other_ports_and_protocols_of_a_captured_address_are_untouched(w: &World) {
    let (here, port) = (w.here(), w.fresh_port());
    let service = w
        .portless_service("shared-address")
        .port(Tcp, port, TARGET_PORT)
        .external_ips(here.addresses());
    here.serve(port);
    w.publish(&service, [&w.remote]);
    for client in w.clients() {
        let call = w.call(client, Target(here.addresses(), port));
        call.clone().over(Tcp).reaches(&[&w.remote]);
        call.over(Udp).reaches(&[here]).keeping_its_address();
        w.call(client, Target(here.addresses(), TARGET_PORT))
            .reaches(&[here])
            .keeping_its_address();
    }
}

fn another_tc_program_on_a_pods_device_still_runs(w: &World) {
    // Classic BPF for "return TC_ACT_SHOT".
    const DROP_EVERYTHING: &str = "bpf direct-action bytecode '1,6 0 0 2'";

    let service = w.service("filtered");
    w.publish(&service, [&w.remote]);
    for direction in ["ingress", "egress"] {
        let pod = w.pod(w.here(), "filtered");
        let targets = [
            cluster_ip(&service),
            Target(w.remote.addresses(), TARGET_PORT),
        ];
        let calls = targets.map(|target| w.call(&pod, target).over(Tcp));
        for call in &calls {
            call.reaches(&[&w.remote]);
        }

        let device = pod.device();
        w.here().run(&format!(
            "tc qdisc replace dev {device} clsact && tc filter add dev {device} {direction} {DROP_EVERYTHING}"
        ));
        calls.iter().for_each(Call::is_dropped);
    }
}
