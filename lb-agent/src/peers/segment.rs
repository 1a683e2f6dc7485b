//! What a node knows of the others on its segment.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use crate::{announce::Offer, model::NodeName};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    /// `None` while the node has no device that could be on one.
    pub link: Option<Link>,
    /// The other nodes, sorted by name.
    pub members: Vec<Member>,
}

/// This node's device on the segment: an Ethernet uplink, a bond or a VLAN.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub name: String,
    pub ifindex: u32,
    pub mac: Mac,
    pub address: IpAddr,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: NodeName,
    pub mac: Mac,
    pub address: IpAddr,
    pub presence: Presence,
    pub offer: Offer,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Presence {
    Running,
    /// Its agent is silent, but its kernel still answers, so its datapath works on.
    AgentDown,
    Silent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}
