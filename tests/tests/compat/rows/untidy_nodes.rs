//! What else is on real nodes: caches, further links and subnets, and policy routing.

use std::net::IpAddr;

use etherparse::PacketBuilder;
use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::network::{NODES, PODS, SECOND, in_both};
use lb_tests::{Addresses, Endpoint, Family, Host};
use nix::net::if_::if_nametoindex;
use serde_json::json;
use socket2::{Domain, SockAddr, SockAddrStorage, Type};

use crate::call::{Open, cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::{PORT, TARGET_PORT, World};

pub const ROWS: &[Row] = &[
    row!(a_frame_with_a_priority_tag_is_translated),
    row!(a_cache_on_the_node_answers_while_it_holds_the_cluster_ip).alone(),
    row!(a_load_balancer_ip_on_the_uplink_is_still_served).alone(),
    row!(a_health_check_may_be_sent_to_the_load_balancer_ip)
        .alone()
        .differs("kube-proxy needs --nodeport-addresses for it"),
    row!(masquerade_takes_the_address_in_the_endpoints_subnet).alone(),
    row!(a_rule_for_the_nodes_address_does_not_move_a_forwarded_connection).alone(),
    row!(a_throw_route_sends_the_nodes_own_flows_on_to_the_main_table)
        .alone()
        .differs("under kube-proxy they time out in IPv6"),
    row!(a_rule_for_the_pods_address_steers_a_load_balancers_replies).alone(),
    row!(a_pod_on_a_second_cloud_interface_answers_its_node_port).alone(),
    row!(a_macvlan_pod_reaches_services_through_the_nodes_macvlan).alone(),
];

fn set_addresses(host: &Host, verb: &str, addresses: Addresses, device: &str) {
    host.ip(&in_both(|family| {
        format!("address {verb} {} dev {device}", addresses.of(family))
    }));
}

/// As NodeLocal DNSCache does.
fn a_cache_on_the_node_answers_while_it_holds_the_cluster_ip(w: &World) {
    let (service, node) = (w.service("cached"), w.here());
    let Addresses { v4, v6 } = service.cluster_ips();
    w.publish_for_node(&service, [&w.remote]);
    let calls = [&*w.client, node].map(|client| w.call(client, cluster_ip(&service)));
    let expect = |server| {
        for call in &calls {
            call.comes_to_reach(server);
            call.reaches_named(&[server]);
        }
    };
    expect("remote");

    node.ip("link add nodelocaldns up type bridge");
    set_addresses(node, "add", service.cluster_ips(), "nodelocaldns");
    node.nft(&format!(
        "table inet cache {{
            chain untracked {{ ip daddr {v4} notrack; ip saddr {v4} notrack; ip6 daddr {v6} notrack; ip6 saddr {v6} notrack; }}
            chain prerouting {{ type filter hook prerouting priority raw; jump untracked; }}
            chain output {{ type filter hook output priority raw; jump untracked; }}
        }}"
    ));
    let cache = node.serve_at("cache", service.cluster_ips(), PORT);
    expect("cache");

    cache.stop();
    node.ip("link delete nodelocaldns");
    node.nft("delete table inet cache");
    expect("remote");
}

/// As kube-vip and keepalived do.
fn a_load_balancer_ip_on_the_uplink_is_still_served(w: &World) {
    let (service, balanced) = w.load_balancer("announced");
    set_addresses(w.here(), "add", balanced, "eth0");
    w.publish(&service, [&w.local, &w.remote]);
    for client in [&*w.client, w.outside()] {
        let call = w.call(client, virtual_ip(balanced));
        call.reaches(&[&w.local, &w.remote])
            .masqueraded_by(w.here());
    }
    set_addresses(w.here(), "delete", balanced, "eth0");
}

/// As Google Cloud does.
fn a_health_check_may_be_sent_to_the_load_balancer_ip(w: &World) {
    let (service, balanced) = w.load_balancer("checked-by-address");
    let service = service.spec(json!({ "externalTrafficPolicy": "Local" }));
    w.here().ip(&in_both(|family| {
        format!("route add local {} dev eth0", balanced.of(family))
    }));
    w.publish(&service, [&w.local]);
    for address in balanced.both() {
        let response = w
            .outside()
            .get((address, service.health_check_port()).into(), "/healthz");
        let status = response.map(|response| response.status).ok();
        assert_eq!(status, w.is_holdfast().then_some(200), "{address}");
    }
}

fn masquerade_takes_the_address_in_the_endpoints_subnet(w: &World) {
    let (own, floating) = (SECOND.host(2), SECOND.host(9));
    let storage = w.there().unlinked_host("storage", SECOND.host(20));
    w.lab
        .router()
        .ip("link add storage index 601 up master switch type veth peer name eth0 netns storage");
    storage.ip(&format!(
        "link set eth0 up\n{}",
        SECOND.add(storage.addresses(), "eth0")
    ));
    storage.serve(TARGET_PORT);
    w.here().ip(&SECOND.add(own, "eth0"));
    // In IPv6 the kernel may choose the new address toward the pods too.
    let way_back = format!("{} via {}", own.v6, w.here().address(Family::V6));
    w.lab.node(0).ip(&format!("route add {way_back}"));
    for family in Family::BOTH {
        w.here().add_alias(SECOND.on_link(floating, family));
    }
    let service = w.service("second-subnet").with_node_ports();
    w.publish_for_node(&service, [Endpoint::at(storage.addresses())]);

    for client in [&*w.client, w.outside()] {
        let call = w.call(client, node_port(w.here(), &service));
        call.comes_to_reach("storage");
        call.reaches(&[&storage]).seen_as(own);
    }
    w.call(w.here(), cluster_ip(&service))
        .reaches(&[&storage])
        .seen_as(own);
    w.lab.node(0).ip(&format!("route delete {way_back}"));
    for family in Family::BOTH {
        w.here()
            .ip(&format!("address flush dev eth0 to {}", SECOND.of(family)));
    }
}

fn a_rule_for_the_nodes_address_does_not_move_a_forwarded_connection(w: &World) {
    let backend = w.pod(w.there(), "behind-a-rule");
    let unjudged = json!({ "metadata": { "annotations": { "holdfast.lb/health": "off" } } });
    let service = w.service("source-rule").with_node_ports().patch(unjudged);
    w.publish(&service, [&backend]);
    let call = w.call(w.outside(), node_port(w.here(), &service));
    let before = call.open();

    for (family, flag) in Family::BOTH.into_iter().zip(["-4", "-6"]) {
        let [own, pod, nobody] =
            [w.here().addresses(), backend.addresses(), NODES.host(199)].map(|it| it.of(family));
        w.here().run(&format!(
            "ip neighbour add {nobody} lladdr 02:00:00:00:ff:ff dev eth0 &&
             ip route add {pod} via {nobody} table 7 &&
             ip {flag} rule add from {own} lookup 7"
        ));
    }
    let after = call.open();
    // Any change of a route makes Holdfast look next hops up again.
    w.here().ip("route add blackhole 192.0.2.77");
    w.settle();
    before.iter().chain(&after).for_each(Open::is_unchanged);
    w.here()
        .run("ip -4 rule delete lookup 7 && ip -6 rule delete lookup 7");
}

fn a_throw_route_sends_the_nodes_own_flows_on_to_the_main_table(w: &World) {
    let (service, node) = (w.service("thrown"), w.here());
    w.publish_for_node(&service, [&w.remote]);
    let families = Family::BOTH.into_iter().zip(["-4", "-6"]);
    for (family, flag) in families.filter(|&(family, _)| family == Family::V4 || w.is_holdfast()) {
        let (pods, own) = (PODS.of(family), node.addresses().of(family));
        node.run(&format!(
            "ip route add throw {pods} table 8 && ip {flag} rule add from {own} lookup 8"
        ));
        w.settle();
        w.call(node, cluster_ip(&service)).reaches(&[&w.remote]);
        node.run(&format!("ip {flag} rule delete lookup 8"));
    }
}

/// As where MetalLB announces on a second network.
fn a_rule_for_the_pods_address_steers_a_load_balancers_replies(w: &World) {
    let (pod, router) = (w.pod(w.here(), "behind-second-network"), w.lab.router());
    let (service, balanced) = w.load_balancer("second-network");
    let (address, balancer) = (pod.address(Family::V4), balanced.v4);
    w.lab.add_second_uplink(w.here());
    w.here().ip(&format!("rule add from {address} lookup 2"));
    router.ip(&format!("route add {balancer} via {}", SECOND.host(2).v4));
    router.nft(&format!(
        "add table ip symmetry
         add chain ip symmetry check {{ type filter hook prerouting priority raw; }}
         add rule ip symmetry check iifname != second ip saddr {balancer} drop"
    ));
    let unjudged = json!({ "metadata": { "annotations": { "holdfast.lb/health": "off" } } });
    let service = service.spec(json!({ "externalTrafficPolicy": "Local" }));
    w.publish(&service.patch(unjudged), [&pod]);
    (w.call(w.outside(), virtual_ip(balanced)).only(Family::V4)).reaches(&[&pod]);
    (w.here()).ip(&format!("rule delete from {address}\nlink delete eth1"));
}

fn a_pod_on_a_second_cloud_interface_answers_its_node_port(w: &World) {
    let pod = w.pod(w.here(), "on-second-interface");
    w.lab.add_second_uplink(w.here());
    w.lab.route_like_aws(w.here(), &pod);
    for policy in ["Cluster", "Local"] {
        let service = w.service("cloud").with_node_ports();
        let service = service.spec(json!({ "externalTrafficPolicy": policy }));
        w.publish_for_node(&service, [&pod]);
        let call = w
            .call(w.outside(), node_port(w.here(), &service))
            .only(Family::V4);
        call.reaches(&[&pod]);
        for open in call.over(Tcp).open() {
            open.path.must(open.connection.echo(1 << 20));
        }
        w.call(&w.client, cluster_ip(&service)).reaches(&[&pod]);
    }
    let service = w.service("from-cloud");
    w.publish(&service, [&w.local, &w.remote]);
    w.call(&pod, cluster_ip(&service))
        .reaches(&[&w.local, &w.remote]);
}

fn a_macvlan_pod_reaches_services_through_the_nodes_macvlan(w: &World) {
    let pod = w.here().unlinked_host("on-macvlan", NODES.host(150));
    w.here()
        .ip("link add link eth0 name eth0 netns on-macvlan type macvlan mode bridge");
    pod.ip(&format!(
        "link set eth0 up\n{}",
        NODES.add(pod.addresses(), "eth0")
    ));
    w.here().add_sibling_macvlan(NODES.host(151), &pod);
    let service = w.service("for-macvlan").with_node_ports();
    w.publish(&service, [&w.remote]);
    let call = w.call(&pod, cluster_ip(&service));
    call.comes_to_reach("remote");

    w.publish(&service, [&w.local, &w.remote]);
    call.reaches(&[&w.local, &w.remote]);
    w.call(w.outside(), node_port(w.here(), &service))
        .reaches(&[&w.local, &w.remote]);
}

fn a_frame_with_a_priority_tag_is_translated(w: &World) {
    const PRIORITY_5: u16 = 5 << 13;
    let (service, router) = (w.service("tagged").with_node_ports(), w.lab.router());
    w.publish(&service, [&w.local, &w.remote]);
    let (source, destination) = (router.link("switch").mac(), w.here().link("eth0").mac());

    for path in w
        .call(router, node_port(w.here(), &service))
        .over(Udp)
        .paths()
    {
        let connection = path.must(path.dial().connect());
        let (from, to) = (connection.local_address(), path.to);
        let tagged =
            PacketBuilder::ethernet2(source, destination).single_vlan(0.try_into().unwrap());
        let packet = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => tagged.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => tagged.ipv6(from.octets(), to.octets(), 64),
            _ => unreachable!("a socket has one family"),
        };
        let mut frame = Vec::new();
        packet
            .udp(from.port(), to.port())
            .write(&mut frame, b"tagged")
            .unwrap();
        frame[14..16].copy_from_slice(&PRIORITY_5.to_be_bytes());
        send_frame(router, w.here().name(), &frame);
        assert_eq!(path.must(connection.receive()), b"tagged", "{path}");
    }
}

fn send_frame(host: &Host, device: &str, frame: &[u8]) {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage is large enough for any address, and zeroes are valid in this one.
    let link = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    link.sll_family = libc::AF_PACKET as u16;
    link.sll_ifindex = host.enter(|| if_nametoindex(device)).unwrap().cast_signed();
    // SAFETY: the storage holds an address of this length.
    let link = unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32) };
    let socket = host.socket(Domain::PACKET, Type::RAW, None).unwrap();
    socket.send_to(frame, &link).unwrap();
}
