//! What the interface task has found and done.

use std::{collections::BTreeSet, net::IpAddr};

use lb_common::Role;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::NodeSockets;
use crate::{datapath::Repairs, peers, problem::Problem};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub interfaces: Vec<InterfaceStatus>,
    /// The global addresses of all devices.
    pub addresses: BTreeSet<IpAddr>,
    /// The routers of the default routes, each with the index of its device.
    pub gateways: BTreeSet<(u32, IpAddr)>,
    pub node_port_addresses: Vec<IpAddr>,
    /// Those, or the unspecified address of a family in which NodePorts are on every address.
    pub health_check_addresses: Vec<IpAddr>,
    /// In IPv4 and in IPv6: the node has uplinks, and forwards from none.
    pub lacks_forwarding: [bool; 2],
    pub node_sockets: NodeSockets,
    /// The uplinks that could lead to other nodes' MAC addresses, that with the Node's address first.
    pub segment_links: Vec<peers::Link>,
    pub problems: Vec<Problem>,
    /// How often an uplink has come back up.
    pub uplinks_restored: u64,
    /// Since the agent started.
    pub repairs: Repairs,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InterfaceStatus {
    pub name: String,
    pub index: u32,
    pub role: InterfaceRole,
    pub tc: TcStatus,
    pub xdp: XdpStatus,
    pub problem: Option<String>,
}

impl Network {
    /// A device whose egress program can send segments for the agent. Ours is always up.
    pub fn relay(&self) -> Option<u32> {
        let hooked = self
            .interfaces
            .iter()
            .filter(|interface| interface.tc != TcStatus::Failed);
        let rank = |role| {
            [InterfaceRole::Uplink, InterfaceRole::Host]
                .iter()
                .position(|good| *good == role)
        };
        hooked
            .max_by_key(|interface| rank(interface.role))
            .map(|interface| interface.index)
    }
}

impl InterfaceRole {
    /// From a [`Role`].
    pub fn of(role: u8) -> Self {
        match role {
            Role::POD => Self::Pod,
            Role::UPLINK => Self::Uplink,
            Role::TUNNEL => Self::Tunnel,
            Role::HOST => Self::Host,
            _ => Self::Other,
        }
    }
}

impl InterfaceStatus {
    pub fn is_failed_uplink(&self) -> bool {
        self.role == InterfaceRole::Uplink && self.tc == TcStatus::Failed
    }
}

/// Declares enums whose variants are shown in lower case, in JSON, tables and metrics alike.
macro_rules! words {
    ($($item:item)+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Display, IntoStaticStr)]
        #[serde(rename_all = "lowercase")]
        #[strum(serialize_all = "lowercase")]
        $item
    )+};
}

words! {
    pub enum InterfaceRole {
        Pod,
        Uplink,
        Tunnel,
        Host,
        Other,
    }

    pub enum TcStatus {
        Tcx,
        Clsact,
        Failed,
    }

    pub enum XdpStatus {
        Off,
        Native,
        Generic,
        Failed,
    }
}
