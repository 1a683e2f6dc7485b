//! What the commands print with `-o json`, and what the admin socket carries.
//!
//! Scripts read these, so fields are only ever added.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    announce::Reason,
    datapath::{Fill, FlowInfo, InterfaceStatus, NodeSockets},
    health::Mode,
    model::{self, FrontendKind, Masquerade, Name, NodeName, Protocol, SocketAddress},
    peers::Presence,
    routing::Conflict,
};

/// Declares structs that are written in camel case, like Kubernetes' own.
macro_rules! views {
    ($($item:item)+) => {$(
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase")]
        $item
    )+};
}

views! {
    pub struct Plan {
        pub frontends: Vec<Frontend>,
        pub health_checks: Vec<HealthCheck>,
        /// Every protocol is served, so this is always empty.
        pub unsupported: [(); 0],
        pub conflicts: Vec<Conflict>,
    }

    pub struct Frontend {
        pub service: Name,
        pub kind: FrontendKind,
        #[serde(flatten)]
        pub address: SocketAddress,
        pub masquerade: Masquerade,
        pub affinity_seconds: Option<u32>,
        pub source_ranges: Option<Vec<IpNet>>,
        #[serde(flatten)]
        pub pool: Pool,
        /// For this node and its pods, under an external `Local` policy.
        pub inside: Option<Pool>,
        #[serde(default)]
        pub direct_return: bool,
        /// Only in a plan: its address is still to be allocated, and is given as the unspecified one.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub pending: bool,
    }

    pub struct Pool {
        pub backends: Vec<SocketAddr>,
        pub action: Action,
        pub fail_open: bool,
    }

    pub enum Action {
        Forward,
        Refuse,
        Drop,
    }

    pub struct HealthCheck {
        pub service: Name,
        pub port: u16,
        pub local_endpoints_v4: Option<usize>,
        pub local_endpoints_v6: Option<usize>,
    }

    pub struct Backend {
        #[serde(flatten)]
        pub address: SocketAddress,
        pub node: Option<NodeName>,
        #[serde(flatten)]
        pub health: Health,
        pub services: Vec<Name>,
    }

    pub struct Health {
        pub state: String,
        /// Why it is evicted.
        pub reason: Option<String>,
        /// It is evicted, and has been silent for so long that its sessions have moved.
        #[serde(default)]
        pub dead: bool,
        pub evidence: String,
        pub seconds_in_state: Option<f64>,
    }

    pub struct Explanation {
        pub service: Name,
        pub health_mode: Mode,
        pub frontends: Vec<Frontend>,
        pub backends: Vec<ExplainedBackend>,
        /// Those of its addresses that `--announce` covers.
        #[serde(default)]
        pub announced: Vec<AnnouncedAddress>,
        pub problems: Vec<String>,
    }

    pub struct ExplainedBackend {
        #[serde(flatten)]
        pub address: SocketAddress,
        pub node: Option<NodeName>,
        /// `ready`, `terminating` (and still serving) or `not_ready`.
        pub apiserver: String,
        #[serde(flatten)]
        pub health: Health,
        /// The Service's frontends whose slots hold it, as read from the kernel.
        pub in_maps: Vec<SocketAddress>,
        /// How outside clients reach it, if the Service uses direct return.
        #[serde(default)]
        pub direct_return: Option<String>,
    }

    pub struct Status {
        pub version: String,
        pub node: NodeName,
        pub ready: bool,
        /// No agent runs, and this comes from the pinned maps and the snapshot.
        #[serde(default)]
        pub agent_stopped: bool,
        pub problems: Vec<String>,
        pub health_mode: Mode,
        pub source: Source,
        pub services: usize,
        /// By state.
        pub backends: BTreeMap<String, usize>,
        /// Nodes whose death only their backends can show.
        #[serde(default)]
        pub unprobeable_nodes: Vec<NodeName>,
        pub node_port_addresses: Vec<IpAddr>,
        /// An agent of an older release does not send it.
        #[serde(default)]
        pub node_sockets: NodeSockets,
        /// `None` unless direct return or announcement is in use.
        #[serde(default)]
        pub segment: Option<Segment>,
        /// `None` without `--announce`.
        #[serde(default)]
        pub announcement: Option<Announcement>,
        pub interfaces: Vec<InterfaceStatus>,
        pub maps: Vec<MapFill>,
        /// Every protocol is served, so this is always empty.
        pub unsupported: [(); 0],
        pub conflicts: Vec<Conflict>,
    }

    pub struct Segment {
        pub interface: String,
        pub address: IpAddr,
        /// Without a key, messages are accepted only from a Node's own address.
        pub has_key: bool,
        pub peers: Vec<Peer>,
    }

    pub struct Peer {
        pub node: NodeName,
        pub address: IpAddr,
        pub mac: String,
        pub presence: Presence,
        /// Whether this node hands flows to it.
        pub takes_flows: bool,
        /// Only a peer that has can be found dead.
        pub has_answered_probe: bool,
    }

    #[derive(Default)]
    pub struct Announcement {
        pub addresses: Vec<AnnouncedAddress>,
        /// How many holders this node probes.
        pub watched_nodes: usize,
        /// By reason, since the agent started.
        pub takeovers: BTreeMap<Reason, u64>,
        /// Oldest first.
        pub recent_takeovers: Vec<Takeover>,
        /// How often another host was found to answer for an address that this node held.
        pub duplicates: u64,
    }

    pub struct AnnouncedAddress {
        pub address: IpAddr,
        pub services: Vec<Name>,
        pub state: Holding,
        /// A node's name, or a foreign host's MAC address.
        pub holder: Option<String>,
        pub why: String,
        /// Only if this node holds it.
        pub seconds_held: Option<f64>,
        /// Who answers for it too, while this node holds it.
        pub rival: Option<String>,
    }

    #[derive(Copy, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
    #[strum(serialize_all = "lowercase")]
    pub enum Holding {
        /// By this node.
        Held,
        /// Another node holds it.
        Elsewhere,
        Vacant,
        /// A host that takes no part in announcing answers for it.
        Foreign,
        /// It is a node's own address.
        Refused,
    }

    pub struct Takeover {
        pub address: IpAddr,
        pub reason: Reason,
        pub from: Option<String>,
        pub seconds_ago: f64,
    }

    pub struct Source {
        pub location: String,
        /// False while the agent serves from the snapshot or the pinned maps.
        pub listed: bool,
        pub seconds_since_contact: Option<f64>,
        pub error: Option<String>,
    }

    pub struct MapFill {
        pub name: String,
        pub entries: usize,
        pub capacity: usize,
    }

    pub struct HealthSwitch {
        pub mode: Mode,
        /// What `--health` says, which applies unless the mode was switched.
        pub configured: Mode,
        pub switched: bool,
    }

    pub struct Finding {
        pub check: String,
        pub severity: Severity,
        pub finding: String,
        pub cure: Option<String>,
    }

    #[derive(PartialEq)]
    pub enum Severity {
        Ok,
        Warning,
        Error,
    }

    pub struct Flow {
        pub service: Option<Name>,
        pub protocol: Protocol,
        pub client: SocketAddr,
        pub frontend: SocketAddr,
        pub backend: SocketAddr,
        pub state: String,
        pub path: String,
        pub retries: u8,
        pub idle_seconds: f64,
    }

    pub struct Trace {
        pub time: String,
        pub service: Option<Name>,
        pub protocol: Protocol,
        /// `None` for the node's own sockets.
        pub client: Option<SocketAddr>,
        pub frontend: SocketAddr,
        pub backend: Option<SocketAddr>,
        pub decision: String,
        pub dropped: bool,
    }
}

impl Health {
    /// The state as a table shows it.
    pub fn label(&self) -> &str {
        if self.dead { "dead" } else { &self.state }
    }
}

impl Frontend {
    pub fn new(service: &Name, frontend: model::Frontend) -> Self {
        Self {
            service: service.clone(),
            kind: frontend.kind,
            address: frontend.address,
            masquerade: frontend.masquerade,
            affinity_seconds: frontend.affinity.map(|affinity| affinity.seconds),
            source_ranges: frontend.sources.map(|sources| sources.ranges),
            direct_return: frontend.own.is_some(),
            pending: false,
            pool: frontend.pool.into(),
            inside: frontend.inside.map(Into::into),
        }
    }
}

impl Flow {
    pub fn new(service: Option<&Name>, flow: &FlowInfo) -> Self {
        Self {
            service: service.cloned(),
            protocol: flow.original_destination.protocol,
            client: flow.client,
            frontend: flow.original_destination.socket_addr(),
            backend: flow.backend.socket_addr(),
            state: flow.phase.to_owned(),
            path: flow.path.to_owned(),
            retries: flow.retries,
            idle_seconds: flow.idle.as_secs_f64(),
        }
    }
}

impl From<&Fill> for MapFill {
    fn from(fill: &Fill) -> Self {
        Self {
            name: fill.map.to_owned(),
            entries: fill.entries,
            capacity: fill.capacity,
        }
    }
}

impl From<model::Pool> for Pool {
    fn from(pool: model::Pool) -> Self {
        let action = match (pool.backends.is_empty(), pool.drop_when_empty) {
            (false, _) => Action::Forward,
            (true, false) => Action::Refuse,
            (true, true) => Action::Drop,
        };
        Self {
            backends: pool
                .backends
                .iter()
                .map(SocketAddress::socket_addr)
                .collect(),
            action,
            fail_open: pool.fail_open,
        }
    }
}
