use anyhow::Result;
use clap::Args;

use super::{
    client::Node,
    output::{Output, Table, list},
};
use crate::{
    model::{FrontendKind, SocketAddress},
    view::{Action, Frontend, Pool},
};

/// Backends named in a row before the rest are only counted.
const SHOWN_BACKENDS: usize = 4;

/// List the frontends that this node serves, with their backends
#[derive(Args)]
#[command(
    after_help = "Examples:\n  lb-agent services\n  lb-agent services -o json | jq '.[] | select(.failOpen)'"
)]
pub struct Services {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    node: Node,
}

impl Services {
    pub fn execute(self) -> Result<()> {
        let frontends = self.node.frontends()?;
        self.output
            .print(&frontends, |frontends, table| fill(frontends, table))
    }
}

pub fn fill(frontends: &[Frontend], table: &mut Table) {
    table.heading(&["SERVICE", "KIND", "FRONTEND", "BACKENDS", "NOTES"]);
    for frontend in frontends {
        let kind = match frontend.kind {
            FrontendKind::ClusterIp => "ClusterIP",
            FrontendKind::NodePort => "NodePort",
            FrontendKind::LoadBalancer => "LoadBalancer",
            FrontendKind::ExternalIp => "ExternalIP",
            FrontendKind::Adopted => "Adopted",
        };
        let notes = [
            frontend
                .affinity_seconds
                .map(|seconds| format!("affinity {seconds}s")),
            frontend
                .source_ranges
                .as_ref()
                .map(|ranges| format!("only from {}", list(ranges))),
            frontend
                .inside
                .as_ref()
                .map(|inside| format!("from this node: {}", backends(inside))),
            frontend.direct_return.then(|| "direct return".to_owned()),
        ];
        let notes = notes.into_iter().flatten().collect::<Vec<_>>().join("; ");
        let SocketAddress { port, protocol, .. } = frontend.address;
        let place = if frontend.pending {
            format!("(pending):{port}/{protocol}")
        } else {
            address(&frontend.address)
        };
        table.row(&[
            &frontend.service,
            &kind,
            &place,
            &backends(&frontend.pool),
            &notes,
        ]);
    }
}

pub fn address(frontend: &SocketAddress) -> String {
    match frontend.address {
        any if any.is_unspecified() => format!(
            "{}:{}/{}",
            if any.is_ipv6() { "[*]" } else { "*" },
            frontend.port,
            frontend.protocol
        ),
        _ => frontend.to_string(),
    }
}

fn backends(pool: &Pool) -> String {
    let mut text = match pool.action {
        Action::Forward => list(pool.backends.iter().take(SHOWN_BACKENDS)),
        Action::Refuse => "(none: refuse)".to_owned(),
        Action::Drop => "(none here: drop)".to_owned(),
    };
    if pool.backends.len() > SHOWN_BACKENDS {
        text += &format!(" +{} more", pool.backends.len() - SHOWN_BACKENDS);
    }
    if pool.fail_open {
        text += " (all evicted)";
    }
    text
}
