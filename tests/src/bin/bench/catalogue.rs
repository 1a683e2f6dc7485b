//! Services by the thousand, each with two endpoints on a farm, as a cluster's controllers leave
//! them: with defaults, managed fields and pod references, which a proxy has to read past.

use std::net::{Ipv4Addr, SocketAddr};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lb_tests::Host;

use crate::farm::{self, Farm};
use crate::packet::TARGET_PORT;

/// Above the ClusterIPs that the lab gives out.
const FIRST_CLUSTER_IP: Ipv4Addr = Ipv4Addr::new(10, 96, 16, 0);
/// etcd's limit for one transaction.
const WRITES_AT_ONCE: usize = 128;

pub fn cluster_ip(number: usize) -> SocketAddr {
    let address = Ipv4Addr::from_bits(FIRST_CLUSTER_IP.to_bits() + number as u32);
    (address, 80).into()
}

/// Once the farm's addresses are used up, they are used again with the next port.
pub fn target_port(number: usize) -> u16 {
    TARGET_PORT + (2 * number / farm::SIZE) as u16
}

pub fn service(number: usize) -> String {
    let (address, target) = (cluster_ip(number).ip(), target_port(number));
    let fields = r#"{"f:spec":{"f:internalTrafficPolicy":{},"f:ports":{".":{},"k:{\"port\":80,\"protocol\":\"TCP\"}":{".":{},"f:name":{},"f:port":{},"f:protocol":{},"f:targetPort":{}}},"f:selector":{},"f:sessionAffinity":{},"f:type":{}}}"#;
    let metadata = metadata(number, 1, "v1", fields);
    format!(
        r#"{{"apiVersion":"v1","kind":"Service","metadata":{{{metadata}}},
        "spec":{{"type":"ClusterIP","clusterIP":"{address}","clusterIPs":["{address}"],
        "ipFamilies":["IPv4"],"ipFamilyPolicy":"SingleStack","internalTrafficPolicy":"Cluster",
        "sessionAffinity":"None","selector":{{"app":"app-{number}"}},
        "ports":[{{"name":"http","protocol":"TCP","port":80,"targetPort":{target}}}]}}}}"#
    )
}

pub fn slice(number: usize, node: &str) -> String {
    let endpoints = [2 * number, 2 * number + 1].map(|pod| {
        let (address, uid) = (Farm::addresses(pod % farm::SIZE).v4, uid(pod, 0));
        format!(
            r#"{{"addresses":["{address}"],"nodeName":"{node}",
            "conditions":{{"ready":true,"serving":true,"terminating":false}},
            "targetRef":{{"kind":"Pod","namespace":"default","name":"pod-{pod}","uid":"{uid}"}}}}"#
        )
    });
    let fields = r#"{"f:addressType":{},"f:endpoints":{},"f:metadata":{"f:labels":{".":{},"f:kubernetes.io/service-name":{}}},"f:ports":{}}"#;
    let metadata = metadata(number, 2, "discovery.k8s.io/v1", fields);
    let (endpoints, target) = (endpoints.join(","), target_port(number));
    format!(
        r#"{{"apiVersion":"discovery.k8s.io/v1","kind":"EndpointSlice","addressType":"IPv4",
        "metadata":{{{metadata},"labels":{{"kubernetes.io/service-name":"app-{number}"}}}},
        "ports":[{{"name":"http","protocol":"TCP","port":{target}}}],"endpoints":[{endpoints}]}}"#
    )
}

/// The allocator's record of a ClusterIP. Without it the apiserver would set about a repair.
fn ip_address(number: usize) -> String {
    let (address, uid) = (cluster_ip(number).ip(), uid(number, 3));
    format!(
        r#"{{"apiVersion":"networking.k8s.io/v1","kind":"IPAddress",
        "metadata":{{"name":"{address}","uid":"{uid}","labels":{{
        "ipaddress.kubernetes.io/ip-family":"IPv4",
        "ipaddress.kubernetes.io/managed-by":"ipallocator.k8s.io"}}}},
        "spec":{{"parentRef":{{"resource":"services","namespace":"default","name":"app-{number}"}}}}}}"#
    )
}

fn metadata(number: usize, kind: u8, api_version: &str, fields: &str) -> String {
    let (uid, time) = (uid(number, kind), "2026-01-01T00:00:00Z");
    format!(
        r#""name":"app-{number}","namespace":"default","uid":"{uid}","creationTimestamp":"{time}",
        "managedFields":[{{"manager":"bench","operation":"Update","apiVersion":"{api_version}",
        "time":"{time}","fieldsType":"FieldsV1","fieldsV1":{fields}}}]"#
    )
}

fn uid(number: usize, kind: u8) -> String {
    format!("{kind:08x}-0000-4000-8000-{number:012x}")
}

/// Writes the first `count` Services and their slices straight into etcd, as a restore from a
/// backup would. The apiserver serves them like any others, but takes minutes to create as many.
pub fn store(etcd: &Host, count: usize, node: &str) {
    let put = |key: String, value: String| {
        let [key, value] =
            [format!("/registry/{key}"), value].map(|text| BASE64_STANDARD.encode(text));
        format!(r#"{{"requestPut":{{"key":"{key}","value":"{value}"}}}}"#)
    };
    let addresses =
        (0..count).map(|n| put(format!("ipaddresses/{}", cluster_ip(n).ip()), ip_address(n)));
    let objects = (0..count).flat_map(|n| {
        [
            put(format!("endpointslices/default/app-{n}"), slice(n, node)),
            put(format!("services/specs/default/app-{n}"), service(n)),
        ]
    });
    let writes: Vec<_> = addresses.chain(objects).collect();

    let url = format!("http://{}:2379/v3/kv/txn", etcd.addresses().v4);
    let client = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
    etcd.enter(|| {
        for writes in writes.chunks(WRITES_AT_ONCE) {
            let body = format!(r#"{{"success":[{}]}}"#, writes.join(","));
            let response = client.post(&url).send(body);
            let read = response.and_then(|mut response| response.body_mut().read_to_vec());
            read.expect("write to etcd");
        }
    });
}
