//! What `plan` does for manifests that no apiserver has seen: it stands in for the addresses that
//! one would allocate, and points out what one would refuse or leave unused.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use lb_common::NodeId;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    model::{Cluster, Name, Slice},
    source::convert::Kind,
};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// A Service's stand-ins for its ClusterIP and its load-balancer IP. They are in reserved ranges,
/// and differ between Services so that no two claim one frontend.
fn placeholders(service: &Name, is_v6: bool) -> [IpAddr; 2] {
    [0, 1].map(|role| {
        let number = NodeId::of(service.as_str()).id & !1 | role;
        if is_v6 {
            Ipv6Addr::from_bits(0x100 << 112 | u128::from(number)).into()
        } else {
            Ipv4Addr::from_bits(0xf000_0000 | number as u32 & 0x07ff_ffff).into()
        }
    })
}

pub fn is_placeholder(service: &Name, address: IpAddr) -> bool {
    placeholders(service, address.is_ipv6()).contains(&address)
}

/// Completes the object, and returns what is doubtful in it.
pub(super) fn review(kind: Kind, object: &mut Value) -> Vec<String> {
    let mut notes = match kind {
        Kind::Service => unknown_fields::<core::Service>(object),
        Kind::EndpointSlice => unknown_fields::<EndpointSlice>(object),
        Kind::Node => Vec::new(),
    };
    for field in ["namespace", "name"] {
        let name = object["metadata"][field].as_str().unwrap_or_default();
        if name.contains(|letter: char| letter.is_ascii_uppercase()) {
            notes.push(format!(
                "metadata.{field}: {name:?} has capitals, which Kubernetes does not allow"
            ));
        }
    }
    match kind {
        Kind::Service => allocate(object),
        Kind::EndpointSlice if object["metadata"]["labels"][SERVICE_LABEL].is_null() => {
            notes.push(format!(
                "it has no label {SERVICE_LABEL}, so no Service uses it"
            ));
        }
        _ => {}
    }
    notes
}

/// The fields that do not survive a passage through the API's own type.
fn unknown_fields<T: DeserializeOwned + Serialize>(object: &Value) -> Vec<String> {
    fn compare(written: &Value, known: &Value, path: &str, notes: &mut Vec<String>) {
        for (index, item) in written.as_array().into_iter().flatten().enumerate() {
            compare(item, &known[index], &format!("{path}[{index}]"), notes);
        }
        for (key, value) in written.as_object().into_iter().flatten() {
            let path = format!("{path}.{key}");
            match known.get(key) {
                Some(known) => compare(value, known, &path, notes),
                None if value.is_null() => {}
                None => notes.push(format!("ignoring the unknown field {}", &path[1..])),
            }
        }
    }
    let mut notes = Vec::new();
    // What does not fit the type at all is named when the object is converted.
    if let Ok(known) = T::deserialize(object).and_then(serde_json::to_value) {
        compare(object, &known, "", &mut notes);
    }
    notes
}

fn allocate(service: &mut Value) {
    let (spec, metadata) = (&service["spec"], &service["metadata"]);
    let is_unset = |value: &Value| value.is_null() || *value == "" || *value == json!([]);
    if !(spec.is_object() && is_unset(&spec["clusterIP"]) && is_unset(&spec["clusterIPs"])) {
        return;
    }
    let namespace = metadata["namespace"]
        .as_str()
        .filter(|name| !name.is_empty());
    let name = metadata["name"].as_str().unwrap_or_default();
    let name = Name::new(namespace.unwrap_or("default"), name);
    let is_v6_first = spec["ipFamilies"][0] == "IPv6";
    let is_dual = spec["ipFamilyPolicy"] == "RequireDualStack" || spec["ipFamilies"][1].is_string();
    let families = [is_v6_first, !is_v6_first]
        .into_iter()
        .take(1 + usize::from(is_dual));
    let (cluster_ips, ingress): (Vec<_>, Vec<_>) = families
        .map(|is_v6| placeholders(&name, is_v6))
        .map(|[cluster_ip, balanced]| (cluster_ip, json!({ "ip": balanced })))
        .unzip();
    service["spec"]["clusterIPs"] = json!(cluster_ips);
    if is_unset(&service["status"]["loadBalancer"]["ingress"]) {
        service["status"] = json!({ "loadBalancer": { "ingress": ingress } });
    }
}

/// What keeps a slice's endpoints from a port of its Service.
pub(super) fn unmatched_ports(slice: &Slice, cluster: &Cluster) -> Vec<String> {
    let Some(service) = cluster.service(&slice.service) else {
        return Vec::new();
    };
    let wanted = Vec::from_iter(service.ports.iter().map(|it| (&it.name, it.protocol)));
    let show = |(name, protocol): &(_, _)| format!("{name:?} ({protocol})");
    let offered = slice.ports.iter().map(|port| (&port.name, port.protocol));
    let unmatched = offered.filter(|port| !wanted.contains(port));
    let names = Vec::from_iter(wanted.iter().map(show)).join(", ");
    unmatched
        .map(|port| {
            format!(
                "its port {} matches no port of Service {}, which has {names}",
                show(&port),
                service.name
            )
        })
        .collect()
}
