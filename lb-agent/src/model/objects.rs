//! The parts of Services, EndpointSlices and Nodes that matter to a proxy.

use std::{fmt, net::IpAddr, sync::Arc};

use arcstr::ArcStr;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Protocol, is_default};

/// `namespace/name`. Sources admit only the characters of DNS names, so it is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name(ArcStr);

pub type NodeName = ArcStr;

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The namespace and the name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or(("", &self.0))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A Service with at least one cluster IP.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub name: Name,
    /// Seconds since 1970. Of two Services that claim one frontend, the older wins.
    #[serde(default, skip_serializing_if = "is_default")]
    pub created: u64,
    pub cluster_ips: Box<[IpAddr]>,
    pub ports: Arc<[ServicePort]>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_ips: Box<[IpAddr]>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub load_balancer_ips: Box<[IpAddr]>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub load_balancer_class: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_ranges: Box<[IpNet]>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub internal_local: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_local: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub affinity_seconds: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub health_check_node_port: Option<u16>,
    /// The Service has opted out of eviction and retry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub health_off: bool,
    /// It has opted out of having its connections reset.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resets_off: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub check: Option<Arc<Check>>,
    /// What its annotation says. Without one, the flags decide.
    #[serde(default, skip_serializing_if = "is_default")]
    pub direct_return: Option<bool>,
}

/// An application probe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub kind: CheckKind,
    /// `None` for the target of the Service's first TCP port.
    pub port: Option<u16>,
    /// For gRPC, the name of the service to ask about.
    pub path: Box<str>,
    pub host: Option<Box<str>>,
    /// The ranges of HTTP statuses that pass, with both ends.
    pub statuses: Box<[(u16, u16)]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckKind {
    Http,
    Https,
    Grpc,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ServicePort {
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_port: Option<u16>,
}

/// Cheap to clone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub name: Name,
    pub service: Name,
    pub ports: Arc<[SlicePort]>,
    pub endpoints: Arc<[Endpoint]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SlicePort {
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: Option<NodeName>,
    pub ready: bool,
    pub serving: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub terminating: bool,
    /// It refers to a Pod or names a node, so a NetworkPolicy may stand in front of it.
    pub is_pod: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hints: Option<Box<Hints>>,
}

/// Which nodes and zones should prefer an endpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hints {
    pub nodes: Box<[Box<str>]>,
    pub zones: Box<[Box<str>]>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: NodeName,
    pub zone: Option<Box<str>>,
    /// InternalIPs, then ExternalIPs.
    pub addresses: Box<[IpAddr]>,
    pub kubelet_port: u16,
    /// It is being deleted, or the autoscaler is about to delete it.
    pub leaving: bool,
    /// It is labelled to take no traffic from external load balancers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_excluded: bool,
}

impl Node {
    /// A node of which only the name is known.
    pub fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// The first address of each family.
    pub fn primary_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let first = |v6| {
            self.addresses
                .iter()
                .copied()
                .find(move |address| address.is_ipv6() == v6)
        };
        first(false).into_iter().chain(first(true))
    }
}
