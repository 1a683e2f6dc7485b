//! A builder for Services.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::{Endpoint, Object, Slices};
use crate::network::SERVICES;
use crate::{Addresses, Family, Protocol};

/// The lowest ClusterIP given out, counted from the start of the range.
const FIRST_CLUSTER_IP: u16 = 10;
const FIRST_NODE_PORT: u16 = 30_000;
/// Each Service owns this many node ports. The first is its health-check port.
const NODE_PORTS_EACH: u16 = 4;

/// A dual-stack Service. Its ClusterIPs and node ports are known before it is applied.
#[derive(Clone, Debug)]
pub struct Service {
    pub(super) name: String,
    pub(super) ports: Vec<Port>,
    number: u16,
    /// Merged over the generated manifest, in order.
    patches: Vec<Value>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Port {
    pub(super) protocol: Protocol,
    pub(super) target: u16,
    port: u16,
    /// Counted from the Service's first node port.
    node_port: u16,
}

impl Port {
    pub(super) fn name(self) -> String {
        format!("{}-{}", self.protocol.name().to_lowercase(), self.port)
    }
}

impl Service {
    pub(crate) fn new(name: &str, number: u16) -> Self {
        Self {
            name: name.to_owned(),
            ports: Vec::new(),
            number,
            patches: Vec::new(),
        }
    }

    /// Adds a port, named as in `tcp-80`.
    pub fn port(mut self, protocol: Protocol, port: u16, target: u16) -> Self {
        let twin = self.ports.iter().find(|other| other.port == port);
        let last = self
            .ports
            .iter()
            .map(|other| other.node_port)
            .max()
            .unwrap_or(0);
        let node_port = twin.map_or(last + 1, |twin| twin.node_port);
        self.ports.push(Port {
            protocol,
            target,
            port,
            node_port,
        });
        self
    }

    /// Adds a port for both TCP and UDP.
    pub fn tcp_and_udp(self, port: u16, target: u16) -> Self {
        self.port(Protocol::Tcp, port, target)
            .port(Protocol::Udp, port, target)
    }

    pub fn without_port(mut self, protocol: Protocol, port: u16) -> Self {
        self.ports
            .retain(|other| (other.protocol, other.port) != (protocol, port));
        self
    }

    /// Makes it a NodePort Service.
    pub fn with_node_ports(self) -> Self {
        self.spec(json!({ "type": "NodePort" }))
    }

    /// Makes it a LoadBalancer Service with these ingress addresses.
    pub fn load_balancer(self, addresses: Addresses) -> Self {
        let ingress = addresses
            .both()
            .map(|ip| json!({ "ip": ip, "ipMode": "VIP" }));
        self.patch(json!({
            "spec": { "type": "LoadBalancer" },
            "status": { "loadBalancer": { "ingress": ingress } },
        }))
    }

    pub fn external_ips(self, addresses: Addresses) -> Self {
        self.spec(json!({ "externalIPs": addresses.both() }))
    }

    /// Sets fields of the spec.
    pub fn spec(self, fields: Value) -> Self {
        self.patch(json!({ "spec": fields }))
    }

    /// Changes the manifest by a JSON merge patch, in which `null` removes a field.
    pub fn patch(mut self, patch: Value) -> Self {
        self.patches.push(patch);
        self
    }

    /// Slices that give the Service these endpoints, on its target ports.
    pub fn slices(&self, endpoints: impl IntoIterator<Item = impl Into<Endpoint>>) -> Slices {
        Slices::new(self, endpoints.into_iter().map(Into::into).collect())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn cluster_ips(&self) -> Addresses {
        SERVICES.host(FIRST_CLUSTER_IP + self.number)
    }

    /// A port on one of its ClusterIPs.
    pub fn cluster_ip(&self, family: Family, port: u16) -> SocketAddr {
        (self.cluster_ips().of(family), port).into()
    }

    /// The node port that stands for one of its ports.
    pub fn node_port(&self, port: u16) -> u16 {
        let found = self
            .ports
            .iter()
            .find(|other| other.port == port)
            .expect("a declared port");
        assert!(
            found.node_port < NODE_PORTS_EACH,
            "{} has too many node ports",
            self.name
        );
        self.health_check_port() + found.node_port
    }

    /// Served for a LoadBalancer whose external traffic policy is `Local`.
    pub fn health_check_port(&self) -> u16 {
        FIRST_NODE_PORT + self.number * NODE_PORTS_EACH
    }
}

impl Object for Service {
    fn manifests(&self) -> Vec<Value> {
        let mut manifest = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": self.name, "namespace": "default" },
            "spec": {
                "type": "ClusterIP",
                "ipFamilyPolicy": "RequireDualStack",
                "ipFamilies": Family::BOTH.map(Family::name),
                "clusterIP": self.cluster_ips().v4,
                "clusterIPs": self.cluster_ips().both(),
            },
        });
        self.patches
            .iter()
            .for_each(|patch| json_patch::merge(&mut manifest, patch));

        let spec = &mut manifest["spec"];
        let balanced = spec["type"] == "LoadBalancer";
        let node_ports = spec["type"] == "NodePort"
            || balanced && spec["allocateLoadBalancerNodePorts"] != false;
        if balanced && spec["externalTrafficPolicy"] == "Local" {
            spec["healthCheckNodePort"] = self.health_check_port().into();
        }
        let ports = self.ports.iter().map(|port| {
            let mut entry = json!({
                "name": port.name(),
                "protocol": port.protocol.name(),
                "port": port.port,
                "targetPort": port.target,
            });
            if node_ports {
                entry["nodePort"] = self.node_port(port.port).into();
            }
            entry
        });
        if spec.get("ports").is_none() {
            spec["ports"] = ports.collect();
        }
        vec![manifest]
    }
}
