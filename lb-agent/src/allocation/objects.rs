//! What allocation knows of the cluster.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use crate::model::Name;

/// It holds the addresses that a Service asks for, separated by commas.
pub const ADDRESSES_ANNOTATION: &str = "holdfast.lb/addresses";

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub services: BTreeMap<Name, Service>,
    /// The addresses of each Node, by its name.
    pub nodes: BTreeMap<String, Vec<IpAddr>>,
}

#[derive(Clone, Debug, Default)]
pub struct Service {
    pub uid: String,
    /// Its `resourceVersion`.
    pub version: String,
    /// RFC 3339 in UTC, which sorts as the times do.
    pub created: String,
    pub is_load_balancer: bool,
    /// It has been deleted, and waits for a finalizer.
    pub is_terminating: bool,
    pub class: Option<String>,
    /// The primary family comes first.
    pub families: Vec<Family>,
    /// `spec.loadBalancerIP`, which the apiserver does not check. It is empty if there is none.
    pub requested_in_spec: String,
    pub requested_in_annotation: String,
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    /// The addresses in its status.
    pub ingress: Vec<IpAddr>,
    /// Its status has a host name or a proxy's address, which only another controller writes.
    pub has_foreign_ingress: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv6() {
            Self::V6
        } else {
            Self::V4
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}

/// A status that may be on its way to the apiserver. The Lease stores it as JSON.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reservation {
    /// The write succeeds only while the Service has this `resourceVersion`.
    pub version: String,
    pub addresses: Vec<IpAddr>,
}

/// By the name of the Service.
pub type Reservations = BTreeMap<Name, Reservation>;

/// Why a Service lacks an address that it should have. Its owner reads this in an Event, so it
/// names no other Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    NoPool(Family),
    Exhausted(Family),
    InvalidRequest(String),
    OutsidePool(IpAddr),
    InUse(IpAddr),
    /// The apiserver refuses the status, with these words.
    Refused(String),
}

impl Obstacle {
    /// The Event's `reason`.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NoPool(_) => "NoPoolForFamily",
            Self::Exhausted(_) => "PoolExhausted",
            Self::InvalidRequest(_) => "InvalidAddressRequest",
            Self::OutsidePool(_) => "AddressOutsidePool",
            Self::InUse(_) => "AddressInUse",
            Self::Refused(_) => "StatusRefused",
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoPool(family) => write!(f, "the pool has no {family} range"),
            Self::Exhausted(family) => write!(
                f,
                "every {family} address of the pool is in use; the Service gets one as soon as one is free"
            ),
            Self::InvalidRequest(cause) => write!(f, "{cause}"),
            Self::OutsidePool(address) => {
                write!(f, "the requested address {address} is not in the pool")
            }
            Self::InUse(address) => write!(
                f,
                "the requested address {address} is in use by another Service or a Node; the Service gets it as soon as it is free"
            ),
            Self::Refused(cause) => {
                write!(f, "the apiserver refuses the Service's status: {cause}")
            }
        }
    }
}
