//! The older kind `Endpoints`, as the slices that Kubernetes would mirror from it.

use k8s_openapi::api::core::v1::{EndpointAddress, Endpoints};
use serde_json::{Value, json};

/// One for each family of each subset.
pub fn slices(endpoints: Endpoints) -> Vec<Value> {
    let Endpoints { metadata, subsets } = endpoints;
    let service = metadata.name.unwrap_or_default();
    let mut labels = metadata.labels.unwrap_or_default();
    labels.insert("kubernetes.io/service-name".to_owned(), service.clone());
    let mut slices = Vec::new();
    for (index, subset) in subsets.into_iter().flatten().enumerate() {
        for (family, is_v6) in [("IPv4", false), ("IPv6", true)] {
            let listed = |addresses: &Option<Vec<EndpointAddress>>, is_ready: bool| {
                let addresses = addresses.iter().flatten();
                let endpoint = |address: &EndpointAddress| {
                    json!({
                        "addresses": [address.ip],
                        "conditions": { "ready": is_ready, "serving": is_ready },
                        "nodeName": address.node_name,
                        "targetRef": address.target_ref,
                    })
                };
                Vec::from_iter(
                    addresses
                        .filter(|it| it.ip.contains(':') == is_v6)
                        .map(endpoint),
                )
            };
            let all = [
                listed(&subset.addresses, true),
                listed(&subset.not_ready_addresses, false),
            ]
            .concat();
            if !all.is_empty() {
                slices.push(json!({
                    // No real slice has a name with capitals.
                    "metadata": { "name": format!("{service}.{family}.{index}"), "namespace": metadata.namespace, "labels": labels },
                    "addressType": family,
                    "ports": subset.ports,
                    "endpoints": all,
                }));
            }
        }
    }
    slices
}
