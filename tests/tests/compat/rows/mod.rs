//! The table. Each module begins with its rows.

mod affinity;
mod endpoints;
mod flows;
mod health_ports;
mod load_balancers;
mod network_policy;
mod node_changes;
mod node_sockets;
mod objects;
mod packets;
mod paths;
mod traffic_policies;
mod untidy_nodes;

use crate::table::Row;

pub const ALL: &[&[Row]] = &[
    objects::ROWS,
    endpoints::ROWS,
    paths::ROWS,
    traffic_policies::ROWS,
    load_balancers::ROWS,
    affinity::ROWS,
    packets::ROWS,
    flows::ROWS,
    node_sockets::ROWS,
    network_policy::ROWS,
    node_changes::ROWS,
    // Last, because its last row deletes a Node.
    health_ports::ROWS,
];

/// These need the shape `Routed`.
pub const UNTIDY: &[&[Row]] = &[untidy_nodes::ROWS];

const DENIED: &str = "where kube-proxy drops a connection of the node itself, connect says EPERM";

/// For a Service that has no endpoints.
const NOBODY: [lb_tests::Endpoint; 0] = [];
