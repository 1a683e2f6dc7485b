//! What routing decides and the datapath carries out.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Backend, Endpoint, Name, NodeName, Protocol, SocketAddress};
use crate::problem::Problem;

#[derive(Clone, Debug, PartialEq)]
pub struct Frontend {
    pub address: SocketAddress,
    pub kind: FrontendKind,
    pub masquerade: Masquerade,
    pub affinity: Option<Affinity>,
    pub sources: Option<SourceFilter>,
    pub retry: bool,
    pub resets_off: bool,
    pub pool: Pool,
    /// Where this node and its pods go instead, under an external `Local` policy.
    pub inside: Option<Pool>,
    /// With direct return: this node's backends, for the flows that other nodes hand to it.
    pub own: Option<Box<Pool>>,
}

impl Frontend {
    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        [&self.pool]
            .into_iter()
            .chain(&self.inside)
            .chain(self.own.as_deref())
    }

    #[must_use]
    pub fn without_needless_members(mut self) -> Self {
        self.drop_needless_members();
        self
    }

    /// Only UDP flows and affinities remember a backend, so other frontends suspend none.
    pub fn drop_needless_members(&mut self) {
        if self.address.protocol != Protocol::Udp && self.affinity.is_none() {
            for pool in [&mut self.pool]
                .into_iter()
                .chain(&mut self.inside)
                .chain(self.own.as_deref_mut())
            {
                pool.suspended.clear();
            }
        }
    }
}

/// In order of precedence, should two Services claim one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FrontendKind {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    NodePort,
    LoadBalancer,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    /// Found in the pinned maps at start, and not yet confirmed by the source.
    Adopted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Masquerade {
    Never,
    /// Unless the client is a pod.
    OffCluster,
    Always,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affinity {
    /// Equal for the frontends of one Service port.
    pub group: u64,
    pub seconds: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFilter {
    /// Sorted.
    pub ranges: Vec<IpNet>,
    pub admits_node: bool,
}

/// The backends that new flows are spread over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    /// Sorted.
    pub backends: Vec<Backend>,
    /// UDP only: others that still serve, and so keep the flows they have. Sorted.
    pub draining: Vec<Backend>,
    /// Evicted ones that may come back, and so keep their UDP flows and affinities. Sorted.
    pub suspended: Vec<Backend>,
    /// There are endpoints, though none that this pool may use: drop rather than refuse.
    pub drop_when_empty: bool,
    /// Every backend is evicted, so all are used.
    pub fail_open: bool,
}

/// Which of the backends that a frontend has so far give way to those of its new pool.
#[derive(Debug)]
pub enum Replaces {
    All,
    /// Those of some slices, whose addresses no other slice has. The new pool is what these slices
    /// now hold.
    Only(Box<Pool>),
}

/// Where a backend runs, which decides how far its failed probes can be trusted.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Placement {
    pub node: Option<NodeName>,
    pub is_pod: bool,
}

impl Placement {
    pub fn of(endpoint: &Endpoint) -> Self {
        Self {
            node: endpoint.node.clone(),
            is_pod: endpoint.is_pod,
        }
    }
}

/// What of a frontend did not fit the maps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overflow {
    Frontends,
    Backends { served: usize, wanted: usize },
    Draining,
    SourceRanges,
}

impl Overflow {
    pub fn problem(self, service: &Name, frontend: &SocketAddress) -> Problem {
        let (what, flag) = match self {
            Self::Frontends => (
                "is not served, because lb_frontends is full".to_owned(),
                "frontends",
            ),
            Self::Backends { served, wanted } => (
                format!("has only {served} of its {wanted} backends, because lb_backends is full"),
                "backends",
            ),
            Self::Draining => (
                "moves the flows of its draining backends, because lb_members is full".to_owned(),
                "backends",
            ),
            Self::SourceRanges => (
                "admits only some of its source ranges, because lb_sources is full".to_owned(),
                "source-ranges",
            ),
        };
        Problem::new(
            format!("Service {service}: {frontend} {what}"),
            format!("raise --max-{flag}"),
        )
    }
}
