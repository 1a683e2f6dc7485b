//! Which objects count, and how slices join Services.

use lb_tests::Family;
use lb_tests::Protocol::{Tcp, Udp};
use serde_json::json;

use crate::call::{Target, cluster_ip, node_port, virtual_ip};
use crate::table::{Row, row};
use crate::world::{PORT, TARGET_PORT, World};

pub const ROWS: &[Row] = &[
    row!(a_service_labelled_for_another_proxy_is_left_alone),
    row!(a_service_labelled_headless_is_left_alone),
    row!(slices_with_those_labels_are_ignored),
    row!(a_headless_service_has_no_frontends),
    row!(the_type_of_a_live_service_can_change),
    row!(a_service_comes_and_goes_while_its_slices_stay),
    row!(slices_join_by_namespace_label_port_name_and_protocol),
    row!(an_endpoint_in_two_slices_stays_until_it_has_left_both),
    row!(a_named_port_has_its_own_number_in_each_slice),
    row!(tcp_and_udp_on_one_port_are_independent),
    row!(a_single_stack_service_has_node_ports_in_its_family_only),
    row!(an_undeclared_port_of_a_cluster_ip_is_refused),
    row!(an_sctp_port_does_not_disturb_the_others),
];

fn a_service_labelled_for_another_proxy_is_left_alone(w: &World) {
    label_hides_service(w, "service.kubernetes.io/service-proxy-name");
}

fn a_service_labelled_headless_is_left_alone(w: &World) {
    label_hides_service(w, "service.kubernetes.io/headless");
}

fn label_hides_service(w: &World, label: &str) {
    let service = w.service("labelled");
    let call = w.call(&w.client, cluster_ip(&service));
    w.publish(&service, [&w.remote]);
    call.reaches(&[&w.remote]);

    w.publish(
        &service
            .clone()
            .patch(json!({ "metadata": { "labels": { label: "x" } } })),
        [&w.remote],
    );
    call.is_dropped();

    w.publish(&service, [&w.remote]);
    call.reaches(&[&w.remote]);
}

fn slices_with_those_labels_are_ignored(w: &World) {
    let service = w.service("labelled-slices");
    for (label, pod) in [("headless", &w.local), ("service-proxy-name", &w.far)] {
        let labels = json!({ format!("service.kubernetes.io/{label}"): "x" });
        w.lab.apply(
            &service
                .slices([pod])
                .suffix(label)
                .patch(json!({ "metadata": { "labels": labels } })),
        );
    }
    w.publish(&service, [&w.remote]);
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.remote]);
}

fn a_headless_service_has_no_frontends(w: &World) {
    let external = w.here().virtual_ips();
    let headless = json!({ "clusterIP": "None", "clusterIPs": ["None"] });
    w.publish(
        &w.service("headless").external_ips(external).spec(headless),
        [&w.remote],
    );
    w.call(&w.client, virtual_ip(external)).is_dropped();
}

fn the_type_of_a_live_service_can_change(w: &World) {
    let plain = w.service("retyped");
    let inside = w.call(&w.client, cluster_ip(&plain));
    let outside = w.call(w.outside(), node_port(w.here(), &plain));
    w.publish(&plain.clone().with_node_ports(), [&w.remote]);
    outside.reaches(&[&w.remote]);

    w.publish(&plain, [&w.remote]);
    inside.reaches(&[&w.remote]);
    outside.is_refused();

    let alias = plain.spec(json!({
        "type": "ExternalName",
        "externalName": "example.com",
        "clusterIP": null,
        "clusterIPs": null,
        "ipFamilies": null,
        "ipFamilyPolicy": null,
    }));
    w.publish(&alias, [&w.remote]);
    inside.is_dropped();
}

fn a_service_comes_and_goes_while_its_slices_stay(w: &World) {
    let service = w.service("fleeting").with_node_ports();
    w.lab.apply(&service.slices([&w.remote]));
    w.settle();
    w.lab.apply(&service);
    w.settle();
    w.call(&w.client, cluster_ip(&service))
        .reaches(&[&w.remote]);

    w.lab.delete(&service);
    w.settle();
    w.call(&w.client, cluster_ip(&service)).is_dropped();
    w.call(w.outside(), node_port(w.here(), &service))
        .is_refused();
}

fn slices_join_by_namespace_label_port_name_and_protocol(w: &World) {
    let service = w.portless_service("joined").port(Tcp, PORT, TARGET_PORT);
    let port = |name, protocol| json!({ "ports": [{ "name": name, "protocol": protocol, "port": TARGET_PORT }] });
    let strangers = [
        (
            &w.local,
            json!({ "metadata": { "namespace": "kube-system" } }),
        ),
        (
            &w.local2,
            json!({ "metadata": { "labels": { "kubernetes.io/service-name": "another" } } }),
        ),
        (&w.remote2, port("another", "TCP")),
        (&w.far, port("tcp-80", "UDP")),
    ];
    for (pod, patch) in strangers {
        w.lab
            .apply(&service.slices([pod]).suffix(pod.name()).patch(patch));
    }
    w.publish(&service, [&w.remote]);
    w.call(&w.client, cluster_ip(&service))
        .over(Tcp)
        .reaches(&[&w.remote]);
}

fn an_endpoint_in_two_slices_stays_until_it_has_left_both(w: &World) {
    let service = w.service("overlap");
    let second = service.slices([&w.remote, &w.far]).suffix("second");
    let call = w.call(&w.client, cluster_ip(&service));
    w.lab.apply(&second);
    w.publish(&service, [&w.local, &w.remote]);
    call.reaches(&[&w.local, &w.remote, &w.far]);

    w.lab.delete(&second);
    w.settle();
    call.reaches(&[&w.local, &w.remote]);
}

fn a_named_port_has_its_own_number_in_each_slice(w: &World) {
    let (service, port) = (w.service("named-port"), w.fresh_port());
    w.far.serve_as("far-on-its-own-port", &[Tcp, Udp], port);
    w.lab
        .apply(&service.slices([&w.far]).suffix("newer").target_port(port));
    w.publish(&service, [&w.remote]);
    w.call(&w.client, cluster_ip(&service))
        .reaches_named(&["remote", "far-on-its-own-port"]);
}

fn tcp_and_udp_on_one_port_are_independent(w: &World) {
    let udp_target = w.fresh_port();
    w.remote.serve_as("udp-target", &[Udp], udp_target);
    let both = w
        .portless_service("dns")
        .port(Tcp, 53, TARGET_PORT)
        .port(Udp, 53, udp_target)
        .with_node_ports();
    let inside = w.call(&w.client, Target(both.cluster_ips(), 53));
    let outside = w.call(
        w.outside(),
        Target(w.here().addresses(), both.node_port(53)),
    );
    w.publish(&both, [&w.remote]);
    for call in [&inside, &outside] {
        call.clone().over(Tcp).reaches(&[&w.remote]);
        call.clone().over(Udp).reaches_named(&["udp-target"]);
    }

    w.publish(&both.without_port(Tcp, 53), [&w.remote]);
    outside.clone().over(Tcp).is_refused();
    for call in [inside, outside] {
        call.over(Udp).reaches_named(&["udp-target"]);
    }
}

fn a_single_stack_service_has_node_ports_in_its_family_only(w: &World) {
    for (family, other) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        let service = w.service("single-stack").with_node_ports();
        let address = service.cluster_ips().of(family);
        let service = service.spec(json!({
            "ipFamilyPolicy": "SingleStack",
            "ipFamilies": [family.name()],
            "clusterIP": address,
            "clusterIPs": [address],
        }));
        w.publish(&service, [&w.remote]);
        let call = w.call(w.outside(), node_port(w.here(), &service));
        call.clone().only(family).reaches(&[&w.remote]);
        call.only(other).is_refused();
    }
}

fn an_undeclared_port_of_a_cluster_ip_is_refused(w: &World) {
    let service = w.service("one-port");
    w.publish_for_node(&service, [&w.remote]);
    for client in w.clients() {
        w.call(client, Target(service.cluster_ips(), TARGET_PORT))
            .is_refused();
    }
}

fn an_sctp_port_does_not_disturb_the_others(w: &World) {
    let ports = |port| {
        json!([
            { "name": "tcp", "protocol": "TCP", "port": port },
            { "name": "sctp", "protocol": "SCTP", "port": port },
        ])
    };
    let service = w
        .portless_service("sctp")
        .spec(json!({ "ports": ports(PORT) }));
    w.lab.apply(&service);
    w.lab.apply(
        &service
            .slices([&w.remote])
            .patch(json!({ "ports": ports(TARGET_PORT) })),
    );
    w.settle();
    w.call(&w.client, cluster_ip(&service))
        .over(Tcp)
        .reaches(&[&w.remote]);
}
