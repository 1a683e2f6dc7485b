//! Each kind of client, frontend and backend, and the address that the backend sees.

use std::net::{SocketAddr, TcpListener};

use lb_tests::Protocol::Tcp;
use lb_tests::network::{NODES, SERVICES};
use lb_tests::{Addresses, Endpoint, Family, Host, Protocol, SETTLE, eventually};
use socket2::{Domain, SockRef, Type};

use crate::call::{Target, cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::{PORT, World};

pub const ROWS: &[Row] = &[
    row!(a_cluster_ip_keeps_a_pods_address),
    row!(a_cluster_ip_masquerades_the_node_and_the_outside),
    row!(external_frontends_masquerade_the_outside),
    row!(external_frontends_masquerade_a_pod),
    row!(external_frontends_serve_the_node),
    row!(external_frontends_masquerade_a_neighbour_of_the_node),
    row!(another_nodes_node_port_serves_pods_and_nodes).alone(),
    row!(a_backend_on_this_nodes_own_network_serves_everyone),
    row!(a_backend_on_another_nodes_own_network_serves_everyone),
    row!(a_backend_outside_the_cluster_serves_everyone),
    row!(the_apiserver_is_reached_by_its_cluster_ip),
    row!(a_pod_reaches_itself_through_its_service),
    row!(a_pod_reaches_itself_through_another_nodes_node_port).alone(),
    row!(a_socket_names_the_service_as_its_peer),
    row!(an_unconnected_udp_socket_is_answered_from_the_service),
    row!(an_ipv6_socket_calls_an_ipv4_cluster_ip),
    row!(a_sidecar_sees_the_cluster_ip_as_the_original_destination),
    row!(a_node_port_on_loopback)
        .differs("the node reaches NodePorts on 127.0.0.1, as in kube-proxy's iptables mode"),
    row!(node_ports_are_on_the_primary_addresses_only),
];

fn a_cluster_ip_keeps_a_pods_address(w: &World) {
    let service = w.service("from-pod");
    w.publish(&service, [&w.local, &w.remote]);
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.local, &w.remote])
        .keeping_its_address();
}

fn a_cluster_ip_masquerades_the_node_and_the_outside(w: &World) {
    let service = w.service("from-elsewhere");
    w.publish(&service, [&w.local, &w.remote]);
    for client in [w.here(), w.outside()] {
        w.call(client, cluster_ip(&service))
            .reaches(&[&w.local, &w.remote])
            .masqueraded_by(w.here());
    }
}

fn external_frontends_masquerade_the_outside(w: &World) {
    external_frontends_masquerade(w, w.outside());
}

fn external_frontends_masquerade_a_pod(w: &World) {
    external_frontends_masquerade(w, &w.client);
}

fn external_frontends_serve_the_node(w: &World) {
    external_frontends_masquerade(w, w.here());
}

/// The node sends such a client's packets back out of the link that they came in by.
fn external_frontends_masquerade_a_neighbour_of_the_node(w: &World) {
    external_frontends_masquerade(w, w.lab.router());
}

fn external_frontends_masquerade(w: &World, client: &Host) {
    let (service, balanced) = w.load_balancer("external");
    let external = w.here().virtual_ips();
    let service = service.external_ips(external);
    w.publish(&service, [&w.local, &w.remote]);
    for target in [
        node_port(w.here(), &service),
        virtual_ip(balanced),
        virtual_ip(external),
    ] {
        w.call(client, target)
            .reaches(&[&w.local, &w.remote])
            .masqueraded_by(w.here());
    }
}

fn another_nodes_node_port_serves_pods_and_nodes(w: &World) {
    let service = w.service("other-node").with_node_ports();
    w.publish(&service, [&w.local, &w.remote, &w.far]);
    for client in [&*w.client, w.here()] {
        let call = w.call(client, node_port(w.there(), &service));
        call.reaches(&[&w.local, &w.remote, &w.far])
            .masqueraded_by(w.there());
    }
}

fn a_backend_on_this_nodes_own_network_serves_everyone(w: &World) {
    serves_everyone(w, w.here().endpoint(), w.here());
}

fn a_backend_on_another_nodes_own_network_serves_everyone(w: &World) {
    serves_everyone(w, w.there().endpoint(), w.there());
}

fn a_backend_outside_the_cluster_serves_everyone(w: &World) {
    serves_everyone(w, Endpoint::at(w.outside().addresses()), w.outside());
}

fn serves_everyone(w: &World, endpoint: Endpoint, backend: &Host) {
    let (service, balanced) = w.load_balancer("not-a-pod");
    w.publish(&service, [endpoint]);
    for client in w.clients() {
        for target in [
            cluster_ip(&service),
            node_port(w.here(), &service),
            virtual_ip(balanced),
        ] {
            w.call(client, target).reaches(&[backend]);
        }
    }
}

fn the_apiserver_is_reached_by_its_cluster_ip(w: &World) {
    for client in [&*w.client, w.here(), w.lab.node(0)] {
        let response = client.get((SERVICES.host(1).v4, 443).into(), "/").unwrap();
        assert!(response.body.contains("HTTPS server"), "{response:?}");
    }
}

fn a_pod_reaches_itself_through_its_service(w: &World) {
    let (service, balanced) = w.load_balancer("hairpin");
    w.publish(&service, [&w.local]);
    for target in [
        cluster_ip(&service),
        node_port(w.here(), &service),
        virtual_ip(balanced),
    ] {
        w.call(&w.local, target).reaches(&[&w.local]);
    }
}

fn a_pod_reaches_itself_through_another_nodes_node_port(w: &World) {
    let service = w.service("long-hairpin").with_node_ports();
    w.publish(&service, [&w.local]);
    w.call(&w.local, node_port(w.there(), &service))
        .reaches(&[&w.local])
        .masqueraded_by(w.there());
}

fn a_socket_names_the_service_as_its_peer(w: &World) {
    let service = w.service("peer-name");
    w.publish(&service, [&w.remote]);
    for client in [&*w.client, w.here()] {
        for open in w.call(client, cluster_ip(&service)).open() {
            assert_eq!(
                open.connection.peer_address(),
                open.path.to,
                "{}",
                open.path
            );
        }
    }
}

/// Resolvers discard a reply from any other address.
fn an_unconnected_udp_socket_is_answered_from_the_service(w: &World) {
    let service = w.service("unconnected");
    w.publish(&service, [&w.remote]);
    let v4 = service.cluster_ip(Family::V4, PORT);
    for client in [&*w.client, w.here()] {
        for to in [v4, mapped(v4), service.cluster_ip(Family::V6, PORT)] {
            let socket = client
                .socket(Domain::for_address(to), Type::DGRAM, None)
                .unwrap();
            let socket = std::net::UdpSocket::from(socket);
            socket.set_read_timeout(Some(SETTLE)).unwrap();
            socket.send_to(b"ping", to).unwrap();
            assert_eq!(
                socket.recv_from(&mut [0; 16]).unwrap(),
                (4, to),
                "from {}",
                client.name()
            );
        }
    }
}

/// As Java and .NET do.
fn an_ipv6_socket_calls_an_ipv4_cluster_ip(w: &World) {
    let service = w.service("mapped");
    w.publish(&service, [&w.local]);
    let to = mapped(service.cluster_ip(Family::V4, PORT));
    for client in [&*w.client, &w.local, w.here()] {
        for protocol in Protocol::BOTH {
            let connection = client.dial(protocol, to).connect().unwrap();
            assert_eq!(connection.ask().unwrap().server, "local");
            assert_eq!(
                connection.peer_address(),
                to,
                "{protocol:?} from {}",
                client.name()
            );
        }
    }
}

fn mapped(address: SocketAddr) -> SocketAddr {
    let SocketAddr::V4(address) = address else {
        panic!("{address} is not IPv4")
    };
    (address.ip().to_ipv6_mapped(), address.port()).into()
}

fn a_sidecar_sees_the_cluster_ip_as_the_original_destination(w: &World) {
    let (service, pod) = (w.service("meshed"), w.pod(w.here(), "meshed"));
    pod.nft(&format!(
        "table inet mesh {{
            chain output {{
                type nat hook output priority -100
                tcp dport {PORT} redirect to :15001
            }}
        }}"
    ));
    w.publish(&service, [&w.remote]);

    for family in Family::BOTH {
        let (to, own) = (
            service.cluster_ip(family, PORT),
            Target(Addresses::LOOPBACK, 15001),
        );
        let sidecar = pod
            .socket(Domain::for_address(to), Type::STREAM.nonblocking(), None)
            .unwrap();
        sidecar.bind(&own.of(family).into()).unwrap();
        sidecar.listen(1).unwrap();
        let sidecar = TcpListener::from(sidecar);

        let _application = pod.dial(Tcp, to).connect().unwrap();
        let (captured, _) = eventually("the sidecar has the connection", SETTLE, || {
            sidecar.accept()
        });
        let original = match family {
            Family::V4 => SockRef::from(&captured).original_dst_v4(),
            Family::V6 => SockRef::from(&captured).original_dst_v6(),
        };
        assert_eq!(original.unwrap().as_socket(), Some(to));
    }
}

fn a_node_port_on_loopback(w: &World) {
    let service = w.service("loopback").with_node_ports();
    w.publish(&service, [&w.remote]);
    let loopback = Target(Addresses::LOOPBACK, service.node_port(PORT));
    w.call(&w.client, loopback).is_refused();

    let call = w.call(w.here(), loopback).only(Family::V4);
    if w.is_holdfast() {
        call.reaches(&[&w.remote]);
    } else {
        call.is_refused();
    }
}

fn node_ports_are_on_the_primary_addresses_only(w: &World) {
    let (service, secondary) = (w.service("secondary").with_node_ports(), NODES.host(100));
    for address in secondary.both() {
        w.here().add_alias(address.into());
    }
    w.publish(&service, [&w.remote]);
    w.call(w.outside(), Target(secondary, service.node_port(PORT)))
        .is_refused();
}
