//! The fields of Kubernetes objects that a proxy reads, as JSON and YAML spell them.
//!
//! Deserializing into these skips the rest, `managedFields` above all, without building it. Values
//! are checked in `convert`.

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, Unexpected, Visitor},
};

use super::annotations::{Annotations, PREFIX};

/// A field that may be missing or `null`.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

/// A key whose presence matters and whose value does not.
fn present<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(input).map(|_| true)
}

/// Declares structs in which every field may be missing or `null`.
macro_rules! lenient {
    ($(struct $name:ident { $($(#[$meta:meta])* $field:ident: $kind:ty,)+ })+) => {$(
        #[derive(Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase", expecting = "a mapping")]
        pub struct $name {
            $($(#[$meta])* #[serde(deserialize_with = "or_default")] pub $field: $kind,)+
        }
    )+};
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "a mapping")]
pub struct Labels {
    #[serde(
        rename = "service.kubernetes.io/service-proxy-name",
        deserialize_with = "present"
    )]
    pub other_proxy: bool,
    #[serde(
        rename = "service.kubernetes.io/headless",
        deserialize_with = "present"
    )]
    pub headless: bool,
    #[serde(
        rename = "node.kubernetes.io/exclude-from-external-load-balancers",
        deserialize_with = "present"
    )]
    pub excluded: bool,
    #[serde(rename = "kubernetes.io/service-name")]
    pub service_name: Option<String>,
    #[serde(rename = "topology.kubernetes.io/zone")]
    pub zone: Option<String>,
}

/// Zero if it is not set.
#[derive(Clone, Copy, Debug, Default)]
pub struct PortNumber(pub u16);

impl<'de> Deserialize<'de> for PortNumber {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_u16(Self::default())
    }
}

impl Visitor<'_> for PortNumber {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a port number from 1 to 65535, without quotes")
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self, E> {
        let too_large = |_| E::invalid_value(Unexpected::Unsigned(number), &self);
        number.try_into().map(Self).map_err(too_large)
    }
}

/// Other annotations can be as large as the object, and are skipped.
#[derive(Debug, Default)]
pub struct OurAnnotations(pub Annotations);

impl<'de> Deserialize<'de> for OurAnnotations {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for OurAnnotations {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match key.strip_prefix(PREFIX) {
                Some(name) => _ = self.0.insert(name.to_owned(), map.next_value()?),
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}

lenient! {
    struct Metadata {
        name: String,
        namespace: String,
        creation_timestamp: Option<String>,
        deletion_timestamp: Option<String>,
        labels: Labels,
        annotations: OurAnnotations,
    }

    // Enough of any object to name it and to resume a watch after it.
    struct Identified {
        metadata: Identity,
    }

    struct Identity {
        name: String,
        namespace: String,
        resource_version: String,
    }

    struct Service {
        metadata: Metadata,
        spec: ServiceSpec,
        status: ServiceStatus,
    }

    struct ServiceSpec {
        r#type: String,
        #[serde(rename = "clusterIP")]
        cluster_ip: String,
        #[serde(rename = "clusterIPs")]
        cluster_ips: Vec<String>,
        ports: Vec<Port>,
        #[serde(rename = "externalIPs")]
        external_ips: Vec<String>,
        load_balancer_class: Option<String>,
        load_balancer_source_ranges: Vec<String>,
        internal_traffic_policy: String,
        external_traffic_policy: String,
        session_affinity: String,
        session_affinity_config: AffinityConfig,
        health_check_node_port: PortNumber,
    }

    struct Port {
        name: String,
        protocol: String,
        port: PortNumber,
        node_port: PortNumber,
    }

    struct AffinityConfig {
        #[serde(rename = "clientIP")]
        client_ip: ClientIpConfig,
    }

    struct ClientIpConfig {
        timeout_seconds: Option<u32>,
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
    }

    struct Slice {
        metadata: Metadata,
        address_type: String,
        ports: Vec<Port>,
        endpoints: Vec<Endpoint>,
    }

    struct Endpoint {
        addresses: Vec<String>,
        conditions: Conditions,
        node_name: String,
        target_ref: Reference,
        hints: Hints,
    }

    struct Conditions {
        ready: Option<bool>,
        serving: Option<bool>,
        terminating: Option<bool>,
    }

    struct Reference {
        kind: String,
    }

    struct Hints {
        for_nodes: Vec<Named>,
        for_zones: Vec<Named>,
    }

    struct Named {
        name: String,
    }

    struct Node {
        metadata: Metadata,
        spec: NodeSpec,
        status: NodeStatus,
    }

    struct NodeSpec {
        taints: Vec<Taint>,
    }

    struct Taint {
        key: String,
    }

    struct NodeStatus {
        addresses: Vec<NodeAddress>,
        daemon_endpoints: DaemonEndpoints,
    }

    struct NodeAddress {
        r#type: String,
        address: String,
    }

    struct DaemonEndpoints {
        kubelet_endpoint: DaemonEndpoint,
    }

    struct DaemonEndpoint {
        #[serde(rename = "Port")]
        port: PortNumber,
    }
}
