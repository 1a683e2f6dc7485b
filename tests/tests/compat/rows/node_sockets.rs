//! The node's own sockets, and the node's own firewall.

use std::io::{IoSlice, Read};
use std::os::fd::AsRawFd;

use lb_tests::Protocol::Udp;
use lb_tests::{Failure, Family};
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use socket2::{Domain, Type};

use super::NOBODY;
use super::flows::flows_share_a_port;
use crate::call::{cluster_ip, node_port};
use crate::table::{Row, row};
use crate::world::{PORT, World};

pub const ROWS: &[Row] = &[
    row!(one_port_of_the_node_reaches_one_backend_through_two_cluster_ips),
    row!(a_socket_bound_to_the_nodes_address_is_answered),
    row!(a_socket_bound_to_the_uplink_is_answered),
    row!(a_datagram_that_names_the_uplink_is_answered),
    row!(a_connected_udp_socket_of_the_node_moves_with_its_cluster_ips_backend),
    row!(a_connected_udp_socket_of_the_node_leaves_a_node_ports_backend_that_goes)
        .differs("the socket is destroyed: it reports ECONNABORTED once and must connect again"),
    row!(the_node_sends_and_receives_more_than_fits_a_packet),
    row!(a_service_without_endpoints_is_refused_though_the_node_drops_all_input).alone(),
];

fn one_port_of_the_node_reaches_one_backend_through_two_cluster_ips(w: &World) {
    let services = ["node-twin-a", "node-twin-b"].map(|name| w.service(name));
    for service in &services {
        w.publish_for_node(service, [&w.remote]);
    }
    let calls = services
        .each_ref()
        .map(|service| w.call(w.here(), cluster_ip(service)));
    flows_share_a_port(w, calls);
}

fn a_socket_bound_to_the_nodes_address_is_answered(w: &World) {
    let service = w.service("bound");
    w.publish_for_node(&service, [&w.local, &w.remote]);
    w.call(w.here(), cluster_ip(&service))
        .from(w.here().addresses())
        .reaches(&[&w.local, &w.remote]);
}

fn a_socket_bound_to_the_uplink_is_answered(w: &World) {
    let service = w.service("on-device");
    w.publish_for_node(&service, [w.there()]);
    for to in Family::BOTH.map(|family| service.cluster_ip(family, PORT)) {
        let socket = w
            .here()
            .socket(Domain::for_address(to), Type::STREAM, None)
            .unwrap();
        socket.bind_device(Some(b"eth0")).unwrap();
        socket
            .connect_timeout(&to.into(), lb_tests::SETTLE)
            .unwrap();
    }
}

/// As systemd-resolved sends them.
fn a_datagram_that_names_the_uplink_is_answered(w: &World) {
    let service = w.service("by-device");
    w.publish_for_node(&service, [w.there()]);
    let socket = w.here().socket(Domain::IPV4, Type::DGRAM, None).unwrap();
    socket.set_read_timeout(Some(lb_tests::SETTLE)).unwrap();
    let device = libc::in_pktinfo {
        ipi_ifindex: w
            .here()
            .enter(|| if_nametoindex("eth0"))
            .unwrap()
            .cast_signed(),
        ipi_spec_dst: libc::in_addr { s_addr: 0 },
        ipi_addr: libc::in_addr { s_addr: 0 },
    };
    let to = SockaddrStorage::from(service.cluster_ip(Family::V4, PORT));
    let (payload, control) = (
        [IoSlice::new(b"ping")],
        [ControlMessage::Ipv4PacketInfo(&device)],
    );
    sendmsg(
        socket.as_raw_fd(),
        &payload,
        &control,
        MsgFlags::empty(),
        Some(&to),
    )
    .unwrap();
    assert_eq!((&socket).read(&mut [0; 16]).unwrap(), 4);
}

fn a_connected_udp_socket_of_the_node_moves_with_its_cluster_ips_backend(w: &World) {
    let service = w.service("node-resolver");
    w.publish_for_node(&service, [&w.remote]);
    let flows = w.call(w.here(), cluster_ip(&service)).over(Udp).open();
    for next in [&w.local, &w.far] {
        w.publish(&service, [next]);
        flows.iter().for_each(|flow| flow.leads_to(next));
    }
}

fn a_connected_udp_socket_of_the_node_leaves_a_node_ports_backend_that_goes(w: &World) {
    let service = w.service("node-port-resolver").with_node_ports();
    w.publish(&service, [&w.remote]);
    let flows = w
        .call(w.here(), node_port(w.here(), &service))
        .over(Udp)
        .open();

    w.publish(&service, [&w.far]);
    for flow in flows {
        if w.is_holdfast() {
            let socket = flow.connection.socket();
            let error = socket.take_error().unwrap().map(Failure::from);
            assert_eq!(error, Some(Failure::Aborted), "{}", flow.path);
            socket.connect(&flow.path.to.into()).unwrap();
        }
        flow.leads_to(&w.far);
    }
}

fn the_node_sends_and_receives_more_than_fits_a_packet(w: &World) {
    for backend in [
        w.local.endpoint(),
        w.remote.endpoint(),
        w.here().endpoint(),
        w.there().endpoint(),
    ] {
        let service = w.service("node-bulk");
        w.publish_for_node(&service, [backend]);
        for open in w.call(w.here(), cluster_ip(&service)).open() {
            let length = if open.path.protocol == Udp {
                8000
            } else {
                1 << 20
            };
            open.path.must(open.connection.echo(length));
        }
    }
}

fn a_service_without_endpoints_is_refused_though_the_node_drops_all_input(w: &World) {
    let service = w.service("firewalled").with_node_ports();
    w.publish(&service, NOBODY);
    w.here().nft(
        "table inet closed {
            chain input {
                type filter hook input priority filter + 5; policy drop
                ct state established,related accept
                icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept
            }
        }",
    );
    let checks = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        w.call(&w.client, cluster_ip(&service)).is_refused();
        w.call(w.outside(), node_port(w.here(), &service))
            .is_refused();
    }));
    w.here().nft("delete table inet closed");
    checks.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}
