//! The fields of Services and Nodes that allocation reads. The apiserver has checked their types.

use std::net::IpAddr;

use serde::Deserialize;

use super::objects::{self, Family};
use crate::{model::Name, source::lenient_ip};

/// Declares structs in which every field may be missing.
macro_rules! optional {
    ($(struct $name:ident { $($(#[$meta:meta])* $field:ident: $kind:ty,)+ })+) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            $($(#[$meta])* $field: $kind,)+
        }
    )+};
}

optional! {
    struct Metadata {
        name: String,
        namespace: String,
        uid: String,
        resource_version: String,
        creation_timestamp: Option<String>,
        deletion_timestamp: Option<String>,
        annotations: Annotations,
    }

    struct Annotations {
        #[serde(rename = "holdfast.lb/addresses")]
        addresses: String,
    }

    struct Service {
        metadata: Metadata,
        spec: ServiceSpec,
        status: ServiceStatus,
    }

    struct ServiceSpec {
        r#type: String,
        load_balancer_class: Option<String>,
        ip_families: Vec<String>,
        #[serde(rename = "loadBalancerIP")]
        load_balancer_ip: String,
        #[serde(rename = "clusterIPs")]
        cluster_ips: Vec<String>,
        #[serde(rename = "externalIPs")]
        external_ips: Vec<String>,
    }

    struct ServiceStatus {
        load_balancer: LoadBalancer,
    }

    struct LoadBalancer {
        ingress: Vec<Ingress>,
    }

    struct Ingress {
        ip: String,
        ip_mode: String,
        hostname: String,
    }

    struct Node {
        metadata: Metadata,
        status: NodeStatus,
    }

    struct NodeStatus {
        addresses: Vec<NodeAddress>,
    }

    struct NodeAddress {
        address: String,
    }
}

/// Skips what is no address, such as a Node's host name or the ClusterIP `None`.
fn addresses<'a>(texts: impl IntoIterator<Item = &'a String>) -> Vec<IpAddr> {
    let addresses = texts.into_iter().filter_map(|text| lenient_ip(text));
    addresses.collect()
}

impl Service {
    pub fn convert(self) -> (Name, objects::Service) {
        let (metadata, spec, ingress) =
            (self.metadata, self.spec, self.status.load_balancer.ingress);
        let family = |name: &String| match name.as_str() {
            "IPv4" => Some(Family::V4),
            "IPv6" => Some(Family::V6),
            _ => None,
        };
        let service = objects::Service {
            uid: metadata.uid,
            version: metadata.resource_version,
            created: metadata.creation_timestamp.unwrap_or_default(),
            is_load_balancer: spec.r#type == "LoadBalancer",
            is_terminating: metadata.deletion_timestamp.is_some(),
            class: spec.load_balancer_class,
            families: spec.ip_families.iter().filter_map(family).collect(),
            requested_in_spec: spec.load_balancer_ip,
            requested_in_annotation: metadata.annotations.addresses,
            cluster_ips: addresses(&spec.cluster_ips),
            external_ips: addresses(&spec.external_ips),
            ingress: addresses(ingress.iter().map(|entry| &entry.ip)),
            has_foreign_ingress: (ingress.iter())
                .any(|entry| !entry.hostname.is_empty() || entry.ip_mode == "Proxy"),
        };
        (Name::new(&metadata.namespace, &metadata.name), service)
    }
}

impl Node {
    pub fn convert(self) -> (String, Vec<IpAddr>) {
        let texts = self.status.addresses.iter().map(|entry| &entry.address);
        (self.metadata.name, addresses(texts))
    }
}
