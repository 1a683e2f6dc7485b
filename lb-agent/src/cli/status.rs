use anyhow::{Result, ensure};
use clap::Args;

use super::{
    announced,
    client::Node,
    output::{Output, Table, age, list},
};
use crate::view;

/// Show whether the agent is ready, where it is attached and what is wrong
#[derive(Args)]
#[command(after_help = "Examples:\n  lb-agent status\n  lb-agent status -o json | jq .problems")]
pub struct Status {
    /// Exit with status 1 unless the agent is ready
    #[arg(long, env = "HOLDFAST_CHECK")]
    check: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    node: Node,
}

impl Status {
    pub fn execute(self) -> Result<()> {
        let status = self.node.status()?;
        self.output.print(&status, fill)?;
        ensure!(
            status.ready || !self.check,
            "the agent is not ready: {}",
            status.problems.first().map_or("", String::as_str)
        );
        Ok(())
    }
}

fn fill(status: &view::Status, table: &mut Table) {
    let source = &status.source;
    let contact = source
        .seconds_since_contact
        .map_or("no contact yet".to_owned(), |seconds| {
            format!("last contact {} ago", age(seconds))
        });
    let saved = if status.ready && !source.listed {
        ", serving from saved state"
    } else {
        ""
    };
    let states: Vec<_> = status
        .backends
        .iter()
        .filter(|(_, count)| **count > 0)
        .map(|(state, count)| format!("{count} {state}"))
        .collect();
    table.row(&[&"Node:", &status.node]);
    table.row(&[&"Version:", &status.version]);
    table.row(&[&"Ready:", &if status.ready { "yes" } else { "no" }]);
    let state = if status.agent_stopped {
        "the agent is not running".to_owned()
    } else {
        contact + saved
    };
    table.row(&[&"Source:", &format!("{} ({state})", source.location)]);
    table.row(&[&"Services:", &status.services]);
    table.row(&[
        &"Backends:",
        &if states.is_empty() {
            "none judged".to_owned()
        } else {
            states.join(", ")
        },
    ]);
    table.row(&[&"Health:", &status.health_mode.name()]);
    table.row(&[&"NodePorts on:", &list(&status.node_port_addresses)]);
    if !status.agent_stopped {
        let sockets = &status.node_sockets;
        let reason = sockets.reason.as_ref().map(|reason| format!(" ({reason})"));
        table.row(&[
            &"Node's sockets:",
            &format!(
                "{} ClusterIPs per packet, {} by socket hooks{}",
                sockets.per_packet,
                sockets.by_hooks,
                reason.unwrap_or_default()
            ),
        ]);
    }
    if let Some(segment) = &status.segment {
        fill_segment(segment, table);
    }

    if let Some(announcement) = &status.announcement {
        announced::fill(&announcement.addresses, table);
        announced::fill_takeovers(&announcement.recent_takeovers, table);
    }
    table.heading(&["INTERFACE", "ROLE", "TC", "XDP"]);
    for interface in &status.interfaces {
        table.row(&[
            &interface.name,
            &interface.role,
            &interface.tc,
            &interface.xdp,
        ]);
    }
    table.heading(&["MAP", "ENTRIES", "CAPACITY"]);
    for map in &status.maps {
        table.row(&[&map.name, &map.entries, &map.capacity]);
    }
    table.notes("problem", status.problems.iter().chain(&source.error));
    let unprobeable = status.unprobeable_nodes.iter();
    table.notes("note", unprobeable.map(|node| format!("the node {node} cannot be probed; admit SYNs to its kubelet's port, or its death is found late")));
    table.notes("conflict", &status.conflicts);
}

fn fill_segment(segment: &view::Segment, table: &mut Table) {
    let trust = if segment.has_key {
        "messages are signed"
    } else {
        "no key, so messages are accepted only from a Node's own address"
    };
    let place = format!("{} on {} ({trust})", segment.address, segment.interface);
    table.row(&[&"Segment:", &place]);
    table.heading(&["PEER", "ADDRESS", "MAC", "PRESENCE", "TAKES FLOWS"]);
    for peer in &segment.peers {
        let presence: &str = peer.presence.into();
        let takes_flows = if peer.takes_flows { "yes" } else { "no" };
        table.row(&[
            &peer.node,
            &peer.address,
            &peer.mac,
            &presence,
            &takes_flows,
        ]);
    }
}
