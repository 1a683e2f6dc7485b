//! A builder for EndpointSlices. The lab has no controller to write them.

use serde_json::{Value, json};

use super::{Object, Service};
use crate::{Addresses, Family, Node, Pod};

/// A dual-stack endpoint. It is ready unless told otherwise.
#[derive(Clone, Debug)]
pub struct Endpoint {
    addresses: Addresses,
    fields: Value,
}

impl Endpoint {
    /// An endpoint on no node, as in a hand-written slice.
    pub fn at(addresses: Addresses) -> Self {
        let conditions = json!({ "ready": true, "serving": true, "terminating": false });
        Self {
            addresses,
            fields: json!({ "conditions": conditions }),
        }
    }

    pub fn not_ready(self) -> Self {
        self.patch(json!({ "conditions": { "ready": false, "serving": false } }))
    }

    /// Terminating, but still serving.
    pub fn draining(self) -> Self {
        self.patch(json!({ "conditions": { "ready": false, "terminating": true } }))
    }

    /// Hints that it is meant for a node's zone.
    pub fn for_zone_of(self, node: &Node) -> Self {
        self.patch(json!({ "hints": { "forZones": [{ "name": node.zone() }] } }))
    }

    /// Hints that it is meant for a node.
    pub fn for_node(self, node: &Node) -> Self {
        self.patch(json!({ "hints": { "forNodes": [{ "name": node.name() }] } }))
    }

    /// Changes the entry by a JSON merge patch.
    pub fn patch(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.fields, &patch);
        self
    }
}

impl Pod {
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::at(self.addresses()).patch(json!({
            "nodeName": self.node_name(),
            "targetRef": { "kind": "Pod", "namespace": "default", "name": self.name() },
        }))
    }
}

impl Node {
    /// A host-network endpoint.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::at(self.addresses()).patch(json!({ "nodeName": self.name() }))
    }
}

impl From<&Pod> for Endpoint {
    fn from(pod: &Pod) -> Self {
        pod.endpoint()
    }
}

impl From<&Node> for Endpoint {
    fn from(node: &Node) -> Self {
        node.endpoint()
    }
}

/// Two EndpointSlices, one for each family.
#[derive(Clone, Debug)]
pub struct Slices {
    name: String,
    endpoints: Vec<Endpoint>,
    shared: Value,
}

impl Slices {
    pub(super) fn new(service: &Service, endpoints: Vec<Endpoint>) -> Self {
        let ports = service.ports.iter().map(|port| {
            json!({ "name": port.name(), "protocol": port.protocol.name(), "port": port.target })
        });
        let shared = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": "default",
                "labels": { "kubernetes.io/service-name": service.name },
            },
            "ports": ports.collect::<Value>(),
        });
        Self {
            name: service.name.clone(),
            endpoints,
            shared,
        }
    }

    /// Makes these a further pair, which does not replace the Service's first.
    pub fn suffix(mut self, suffix: &str) -> Self {
        self.name = format!("{}-{suffix}", self.name);
        self
    }

    /// Gives every port another number.
    pub fn target_port(mut self, target: u16) -> Self {
        for port in self.shared["ports"].as_array_mut().into_iter().flatten() {
            port["port"] = target.into();
        }
        self
    }

    /// Changes both manifests by a JSON merge patch.
    pub fn patch(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.shared, &patch);
        self
    }
}

impl Object for Slices {
    fn manifests(&self) -> Vec<Value> {
        let slice = |family: Family| {
            let endpoints = self.endpoints.iter().map(|endpoint| {
                let mut entry = endpoint.fields.clone();
                entry["addresses"] = json!([endpoint.addresses.of(family)]);
                entry
            });
            let mut slice = self.shared.clone();
            slice["metadata"]["name"] =
                format!("{}-{}", self.name, family.name().to_lowercase()).into();
            slice["addressType"] = family.name().into();
            slice["endpoints"] = endpoints.collect();
            slice
        };
        Family::BOTH.map(slice).into()
    }
}
