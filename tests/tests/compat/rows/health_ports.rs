//! What load balancers and monitors read: health-check node ports and the proxy's own ports.

use lb_tests::{Addresses, Family, Response, SETTLE, Service, eventually};
use serde_json::{Value, json};

use crate::call::{Target, virtual_ip};
use crate::table::{Row, row};
use crate::world::World;

pub const ROWS: &[Row] = &[
    row!(a_health_check_port_counts_distinct_ready_local_addresses),
    row!(a_health_check_port_fails_with_no_local_endpoint_and_closes_with_its_service),
    row!(a_draining_endpoint_serves_while_its_health_check_port_fails),
    row!(healthz_and_livez_have_kube_proxys_bodies),
    row!(the_metrics_port_names_the_proxy_mode),
    row!(healthz_fails_while_the_autoscaler_means_to_delete_the_node).alone(),
    row!(healthz_fails_once_the_node_is_being_deleted).alone(),
];

const HEALTH_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;

fn checked(w: &World) -> (Service, Addresses) {
    let (service, balanced) = w.load_balancer("checked");
    (
        service.spec(json!({ "externalTrafficPolicy": "Local" })),
        balanced,
    )
}

#[track_caller]
fn expect_check(w: &World, service: &Service, status: u16, local_endpoints: usize) {
    for family in Family::BOTH {
        let address = w.here().port(family, service.health_check_port());
        let response = w.outside().get(address, "/healthz").unwrap();
        let body = json!({
            "service": { "namespace": "default", "name": service.name() },
            "localEndpoints": local_endpoints,
            "serviceProxyHealthy": true,
        });
        assert_eq!((response.status, json_of(&response)), (status, body));
        let weight = response.header("X-Load-Balancing-Endpoint-Weight");
        assert_eq!(weight, Some(local_endpoints.to_string().as_str()));
    }
}

fn json_of(response: &Response) -> Value {
    assert_eq!(response.header("Content-Type"), Some("application/json"));
    serde_json::from_str(&response.body).unwrap()
}

fn own_health(w: &World, path: &str) -> Response {
    w.outside()
        .get(w.here().port(Family::V4, HEALTH_PORT), path)
        .unwrap()
}

fn a_health_check_port_counts_distinct_ready_local_addresses(w: &World) {
    let (service, _) = checked(w);
    w.lab.apply(&service.slices([&w.local]).suffix("again"));
    w.publish(
        &service,
        [
            w.local.endpoint(),
            w.local2.endpoint(),
            w.client.endpoint().not_ready(),
            w.remote.endpoint(),
        ],
    );
    expect_check(w, &service, 200, 2);
}

fn a_health_check_port_fails_with_no_local_endpoint_and_closes_with_its_service(w: &World) {
    let (service, _) = checked(w);
    w.publish(&service, [&w.remote]);
    expect_check(w, &service, 503, 0);

    w.lab.delete(&service);
    w.settle();
    let port = Target(w.here().addresses(), service.health_check_port());
    w.call(w.outside(), port).is_refused();
}

fn a_draining_endpoint_serves_while_its_health_check_port_fails(w: &World) {
    let (service, balanced) = checked(w);
    w.publish(
        &service,
        [w.local.endpoint().draining(), w.remote.endpoint()],
    );
    expect_check(w, &service, 503, 0);
    w.call(w.outside(), virtual_ip(balanced))
        .reaches(&[&w.local]);
}

fn healthz_and_livez_have_kube_proxys_bodies(w: &World) {
    for (path, eligible) in [("/healthz", json!(true)), ("/livez", Value::Null)] {
        let response = own_health(w, path);
        let body = json_of(&response);
        assert_eq!(response.status, 200);
        assert!(
            body["lastUpdated"].is_string() && body["currentTime"].is_string(),
            "{body}"
        );
        assert_eq!(
            (&body["healthy"], &body["nodeEligible"]),
            (&json!(true), &eligible),
            "{body}"
        );
    }
}

fn the_metrics_port_names_the_proxy_mode(w: &World) {
    let response = w
        .here()
        .get((Addresses::LOOPBACK.v4, METRICS_PORT).into(), "/proxyMode")
        .unwrap();
    assert_eq!(response.status, 200);
    assert!(!response.body.is_empty());
    assert_eq!(
        response.body == "nftables",
        !w.is_holdfast(),
        "{response:?}"
    );
}

fn healthz_fails_while_the_autoscaler_means_to_delete_the_node(w: &World) {
    let mut tainted = w.here().manifest();
    tainted["spec"]["taints"] =
        json!([{ "key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule" }]);
    w.lab.apply(&tainted);
    expect_ineligible(w);

    w.lab.apply(&w.here().manifest());
    eventually("/healthz passes again", SETTLE, || {
        own_health(w, "/healthz").status == 200
    });
}

fn healthz_fails_once_the_node_is_being_deleted(w: &World) {
    let mut held = w.here().manifest();
    held["metadata"]["finalizers"] = json!(["example.com/hold"]);
    w.lab.apply(&held);
    w.lab.delete(&held);
    expect_ineligible(w);
}

fn expect_ineligible(w: &World) {
    eventually("/healthz fails", SETTLE, || {
        own_health(w, "/healthz").status == 503
    });
    assert_eq!(json_of(&own_health(w, "/healthz"))["nodeEligible"], false);
    assert_eq!(own_health(w, "/livez").status, 200);
}
