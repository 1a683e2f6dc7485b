//! From objects as they are written to the model: fills in defaults and checks every value.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserializer, de::DeserializeOwned};

use super::{annotations, printable, shared, wire};
use crate::model::{
    Change, Endpoint, Hints, Name, Node, Protocol, Service, ServicePort, Slice, SlicePort,
};

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;
const DEFAULT_KUBELET_PORT: u16 = 10_250;
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
/// The longest name that Kubernetes allows.
const MAX_NAME: usize = 253;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Service,
    EndpointSlice,
    Node,
}

/// What one object comes to.
pub struct Converted {
    /// `None` if the object is malformed.
    pub change: Option<Change>,
    pub warnings: Vec<String>,
}

impl Kind {
    /// The change that deleting the object makes.
    pub fn deletion(self, identity: &wire::Identity) -> Change {
        let name = Name::new(namespace(&identity.namespace), &identity.name);
        match self {
            Self::Service => Change::Service(name, None),
            Self::EndpointSlice => Change::Slice(name, None),
            Self::Node => Change::Node(identity.name.as_str().into(), None),
        }
    }

    pub fn describe(self, identity: &wire::Identity) -> String {
        match self {
            _ if identity.name.is_empty() => format!("{self:?} without a name"),
            Self::Node => format!("Node {}", printable(&identity.name)),
            _ => format!(
                "{self:?} {}/{}",
                printable(namespace(&identity.namespace)),
                printable(&identity.name)
            ),
        }
    }

    /// `identify` is called only to name the object in a warning.
    pub fn convert<'de>(
        self,
        object: impl Deserializer<'de>,
        identify: impl FnOnce() -> wire::Identity,
    ) -> Converted {
        let mut notes = Vec::new();
        let result = match self {
            Self::Service => read(object).and_then(|object| service(object, &mut notes)),
            Self::EndpointSlice => read(object).and_then(|object| slice(object, &mut notes)),
            Self::Node => read(object).and_then(|object| node(object, &mut notes)),
        };
        if result.is_ok() && notes.is_empty() {
            return Converted {
                change: result.ok(),
                warnings: notes,
            };
        }
        let object = self.describe(&identify());
        let warnings = match &result {
            Ok(_) => notes
                .iter()
                .map(|note| format!("{object}: {}", printable(note)))
                .collect(),
            Err(error) => vec![format!(
                "skipping {object}: {}",
                printable(&format!("{error:#}"))
            )],
        };
        Converted {
            change: result.ok(),
            warnings,
        }
    }
}

fn read<'de, T: DeserializeOwned>(object: impl Deserializer<'de>) -> Result<T> {
    serde_path_to_error::deserialize(object)
        .map_err(|error| anyhow!("{}: {}", error.path(), error.inner()))
}

fn service(object: wire::Service, notes: &mut Vec<String>) -> Result<Change> {
    let wire::Service {
        metadata,
        spec,
        status,
    } = object;
    let name = object_name(&metadata)?;
    let kind = one_of(
        "spec.type",
        &spec.r#type,
        &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"],
    )?;
    let first_ip = spec.cluster_ips.first().unwrap_or(&spec.cluster_ip);
    if metadata.labels.other_proxy
        || metadata.labels.headless
        || kind == "ExternalName"
        || first_ip == "None"
    {
        return Ok(Change::Service(name, None));
    }
    ensure!(
        !first_ip.is_empty(),
        "spec.clusterIP is not set, and only an apiserver can allocate one"
    );
    ensure!(
        spec.cluster_ip.is_empty() || spec.cluster_ip == *first_ip,
        "spec.clusterIP {:?} is not the first of spec.clusterIPs",
        spec.cluster_ip
    );
    let cluster_ips = [first_ip]
        .into_iter()
        .chain(spec.cluster_ips.iter().skip(1));

    let is_load_balancer = kind == "LoadBalancer";
    let ingress =
        status.load_balancer.ingress.iter().filter(|ingress| {
            is_load_balancer && !ingress.ip.is_empty() && ingress.ip_mode != "Proxy"
        });
    let is_local = |field, policy| {
        one_of(field, policy, &["Cluster", "Local"]).map(|policy| policy == "Local")
    };
    let external_local = is_local("spec.externalTrafficPolicy", &spec.external_traffic_policy)?;
    let has_affinity = one_of(
        "spec.sessionAffinity",
        &spec.session_affinity,
        &["None", "ClientIP"],
    )? == "ClientIP";
    let affinity_seconds = spec
        .session_affinity_config
        .client_ip
        .timeout_seconds
        .unwrap_or(DEFAULT_AFFINITY_SECONDS);
    ensure!(
        !has_affinity || affinity_seconds > 0,
        "the session affinity's timeoutSeconds must be above 0"
    );

    let ports = spec
        .ports
        .iter()
        .map(|port| service_port(port, kind != "ClusterIP", notes));
    let ports = shared::SERVICE_PORTS.get(&*ports.collect::<Result<Vec<_>>>()?);
    let service = Service {
        name: name.clone(),
        created: metadata
            .creation_timestamp
            .as_deref()
            .map_or(Ok(0), timestamp)?,
        cluster_ips: frontend_addresses("spec.clusterIPs", cluster_ips, notes)?,
        check: annotations::check(&name, &ports, &metadata.annotations.0, notes),
        ports,
        external_ips: frontend_addresses("spec.externalIPs", &spec.external_ips, notes)?,
        load_balancer_ips: frontend_addresses(
            "status.loadBalancer.ingress",
            ingress.map(|ingress| &ingress.ip),
            notes,
        )?,
        load_balancer_class: spec.load_balancer_class.as_deref().map(Into::into),
        source_ranges: spec
            .load_balancer_source_ranges
            .iter()
            .map(|range| source_range(range))
            .collect::<Result<_>>()?,
        internal_local: is_local("spec.internalTrafficPolicy", &spec.internal_traffic_policy)?,
        external_local,
        affinity_seconds: has_affinity.then_some(affinity_seconds),
        health_check_node_port: Some(spec.health_check_node_port.0)
            .filter(|&port| port != 0 && is_load_balancer && external_local),
        health_off: annotations::is_off(&metadata.annotations.0, "health", notes),
        resets_off: annotations::is_off(&metadata.annotations.0, "resets", notes),
        direct_return: annotations::switch(&metadata.annotations.0, "direct-return", notes),
    };
    Ok(Change::Service(name, Some(service)))
}

fn service_port(
    port: &wire::Port,
    has_node_ports: bool,
    notes: &mut Vec<String>,
) -> Result<ServicePort> {
    ensure!(
        port.port.0 != 0,
        "spec.ports: each needs a port from 1 to 65535"
    );
    if port.node_port.0 != 0 && !has_node_ports {
        notes.push(format!(
            "ignoring nodePort {}, since spec.type is ClusterIP",
            port.node_port.0
        ));
    }
    Ok(ServicePort {
        name: text("spec.ports.name", &port.name)?.into(),
        protocol: protocol(&port.protocol)?,
        port: port.port.0,
        node_port: Some(port.node_port.0).filter(|&port| port != 0 && has_node_ports),
    })
}

fn slice(object: wire::Slice, notes: &mut Vec<String>) -> Result<Change> {
    let wire::Slice {
        metadata,
        address_type,
        ports,
        endpoints,
    } = object;
    let name = object_name(&metadata)?;
    let labels = &metadata.labels;
    one_of("addressType", &address_type, &["IPv4", "IPv6", "FQDN"])?;
    let service = labels.service_name.as_deref().unwrap_or_default();
    if labels.other_proxy || labels.headless || address_type == "FQDN" || service.is_empty() {
        return Ok(Change::Slice(name, None));
    }
    let service = Name::new(
        namespace(&metadata.namespace),
        text("the service-name label", service)?,
    );

    let mut usable = Vec::with_capacity(endpoints.len());
    for endpoint in endpoints {
        // Kubernetes defines no meaning for further addresses.
        let address = ip(
            "endpoints.addresses",
            endpoint
                .addresses
                .first()
                .context("an endpoint has no addresses")?,
        )?;
        let family = if address.is_ipv6() { "IPv6" } else { "IPv4" };
        ensure!(
            address_type.is_empty() || address_type == family,
            "addressType is {address_type}, but {address} is not"
        );
        if is_special(address) || is_link_local(address) {
            notes.push(format!(
                "ignoring the endpoint {address}, which is no address of a pod or a host"
            ));
        } else {
            usable.push(self::endpoint(address, endpoint)?);
        }
    }
    let ports = ports.iter().filter(|port| port.port.0 != 0).map(|port| {
        Ok(SlicePort {
            name: text("ports.name", &port.name)?.into(),
            protocol: protocol(&port.protocol)?,
            port: port.port.0,
        })
    });
    let slice = Slice {
        name: name.clone(),
        service,
        ports: shared::SLICE_PORTS.get(&*ports.collect::<Result<Vec<_>>>()?),
        endpoints: usable.into(),
    };
    Ok(Change::Slice(name, Some(slice)))
}

fn endpoint(address: IpAddr, endpoint: wire::Endpoint) -> Result<Endpoint> {
    let names = |hints: Vec<wire::Named>| hints.into_iter().map(|hint| hint.name.into()).collect();
    let hints = Hints {
        nodes: names(endpoint.hints.for_nodes),
        zones: names(endpoint.hints.for_zones),
    };
    let node =
        Some(text("endpoints.nodeName", &endpoint.node_name)?).filter(|name| !name.is_empty());
    Ok(Endpoint {
        address,
        node: node.map(|name| shared::NODE_NAMES.get(name)),
        ready: endpoint.conditions.ready.unwrap_or(true),
        serving: endpoint.conditions.serving.unwrap_or(true),
        terminating: endpoint.conditions.terminating.unwrap_or(false),
        is_pod: node.is_some() || endpoint.target_ref.kind == "Pod",
        hints: (hints != Hints::default()).then(|| Box::new(hints)),
    })
}

fn node(object: wire::Node, notes: &mut Vec<String>) -> Result<Change> {
    let wire::Node {
        metadata,
        spec,
        status,
    } = object;
    object_name(&metadata)?;
    let of_type = |kind: &'static str| {
        status
            .addresses
            .iter()
            .filter(move |address| address.r#type == kind)
    };
    let addresses = of_type("InternalIP")
        .chain(of_type("ExternalIP"))
        .map(|address| ip("status.addresses", &address.address));
    let mut skip = |error| notes.push(format!("{error:#}; skipping that address"));
    let mut addresses: Vec<_> = addresses
        .filter_map(|address| address.map_err(&mut skip).ok())
        .collect();
    addresses.retain(|&address| !is_special(address) && !is_link_local(address));
    let node = Node {
        name: metadata.name.into(),
        zone: metadata.labels.zone.map(Into::into),
        addresses: addresses.into(),
        kubelet_port: Some(status.daemon_endpoints.kubelet_endpoint.port.0)
            .filter(|&port| port != 0)
            .unwrap_or(DEFAULT_KUBELET_PORT),
        is_excluded: metadata.labels.excluded,
        leaving: metadata.deletion_timestamp.is_some()
            || spec
                .taints
                .iter()
                .any(|taint| taint.key == AUTOSCALER_TAINT),
    };
    Ok(Change::Node(node.name.clone(), Some(node)))
}

fn namespace(namespace: &str) -> &str {
    if namespace.is_empty() {
        "default"
    } else {
        namespace
    }
}

fn object_name(metadata: &wire::Metadata) -> Result<Name> {
    ensure!(!metadata.name.is_empty(), "metadata.name is not set");
    Ok(Name::new(
        text("metadata.namespace", namespace(&metadata.namespace))?,
        text("metadata.name", &metadata.name)?,
    ))
}

/// Names end up in logs, metrics, terminals and URLs, so they must be what they look like.
fn text<'a>(field: &str, name: &'a str) -> Result<&'a str> {
    let is_fit = |character: char| character.is_ascii_alphanumeric() || "-._".contains(character);
    ensure!(
        name.len() <= MAX_NAME && name.chars().all(is_fit),
        "{field}: {name:?} is not a valid name"
    );
    Ok(name)
}

/// The first of `allowed` is the default.
fn one_of<'a>(field: &str, value: &str, allowed: &[&'a str]) -> Result<&'a str> {
    match allowed
        .iter()
        .find(|allowed| value.is_empty() || **allowed == value)
    {
        Some(allowed) => Ok(allowed),
        None => bail!("{field}: {value:?} is not one of {}", allowed.join(", ")),
    }
}

fn protocol(value: &str) -> Result<Protocol> {
    Ok(match one_of("protocol", value, &["TCP", "UDP", "SCTP"])? {
        "TCP" => Protocol::Tcp,
        "UDP" => Protocol::Udp,
        _ => Protocol::Sctp,
    })
}

fn timestamp(value: &str) -> Result<u64> {
    let time: Timestamp = value.parse().ok().with_context(|| {
        format!("metadata.creationTimestamp: {value:?} is not an RFC 3339 time")
    })?;
    Ok(time.as_second().try_into().unwrap_or(0))
}

/// Kubernetes long admitted IPv4 addresses with leading zeros, and reads them as decimal.
pub fn lenient_ip(value: &str) -> Option<IpAddr> {
    let with_leading_zeros = || {
        let octets = value
            .split('.')
            .map(|octet| octet.parse().ok().filter(|_| !octet.starts_with('+')));
        <[u8; 4]>::try_from(octets.collect::<Option<Vec<_>>>()?)
            .ok()
            .map(IpAddr::from)
    };
    let address = value.parse().ok().or_else(with_leading_zeros);
    address.map(|address| address.to_canonical())
}

fn ip(field: &str, value: &str) -> Result<IpAddr> {
    lenient_ip(value).with_context(|| format!("{field}: {value:?} is not an IP address"))
}

fn source_range(value: &str) -> Result<IpNet> {
    const FIELD: &str = "spec.loadBalancerSourceRanges";
    let range = value.trim().split_once('/').and_then(|(address, length)| {
        IpNet::new(ip(FIELD, address).ok()?, length.parse().ok()?).ok()
    });
    Ok(range
        .with_context(|| format!("{FIELD}: {value:?} is not a CIDR"))?
        .trunc())
}

fn frontend_addresses<'a>(
    field: &str,
    values: impl IntoIterator<Item = &'a String>,
    notes: &mut Vec<String>,
) -> Result<Box<[IpAddr]>> {
    let mut addresses = Vec::new();
    for value in values {
        match ip(field, value)? {
            address if is_special(address) => notes.push(format!(
                "{field}: ignoring {address}, which cannot be a Service's address"
            )),
            address => addresses.push(address),
        }
    }
    Ok(addresses.into())
}

fn is_special(address: IpAddr) -> bool {
    address.is_loopback()
        || address.is_unspecified()
        || address.is_multicast()
        || address == std::net::Ipv4Addr::BROADCAST
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}
