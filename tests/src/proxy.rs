//! The Service proxies that a node can run.

use std::path::PathBuf;

use crate::network::PODS;
use crate::system::{agent_binary, tool};
use crate::{Agent, Node};

/// A Service proxy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Proxy {
    /// `lb-agent run`, with further arguments.
    Holdfast(Vec<String>),
    /// The same, of the last release.
    Released(Vec<String>),
    /// The real kube-proxy in nftables mode.
    Nftables,
    /// The real kube-proxy in iptables mode.
    Iptables,
    /// The real kube-proxy in any mode, with further arguments.
    KubeProxy(&'static str, &'static [&'static str]),
    None,
}

/// Whether and how Holdfast attaches XDP to the uplink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Xdp {
    Off,
    Native,
    Generic,
}

impl Proxy {
    /// Holdfast with its default settings.
    pub const fn holdfast() -> Self {
        Self::Holdfast(Vec::new())
    }

    /// Holdfast with further arguments.
    pub fn holdfast_with(args: &[&str]) -> Self {
        Self::Holdfast(args.iter().map(ToString::to_string).collect())
    }

    /// The last release of Holdfast, with further arguments.
    pub fn released_with(args: &[&str]) -> Self {
        Self::Released(args.iter().map(ToString::to_string).collect())
    }

    pub fn is_holdfast(&self) -> bool {
        matches!(self, Self::Holdfast(_) | Self::Released(_))
    }

    /// The `lb-agent` whose commands go with this proxy.
    pub fn agent_binary(&self) -> PathBuf {
        match self {
            Self::Released(_) => tool("lb-agent-released"),
            _ => agent_binary(),
        }
    }

    /// The program and its arguments, given the flag that names the source of objects.
    pub(crate) fn command_line(
        &self,
        node: &Node,
        source: String,
        xdp: Xdp,
    ) -> Option<(PathBuf, Vec<String>)> {
        let (program, mut args) = match self {
            Self::Holdfast(extra) | Self::Released(extra) => {
                (self.agent_binary(), holdfast_args(node, xdp, extra))
            }
            Self::Nftables => (tool("kube-proxy"), kube_proxy_args(node, "nftables")),
            Self::Iptables => (tool("kube-proxy"), kube_proxy_args(node, "iptables")),
            Self::KubeProxy(mode, extra) => {
                let extra = extra.iter().map(ToString::to_string).collect();
                (
                    tool("kube-proxy"),
                    [kube_proxy_args(node, mode), extra].concat(),
                )
            }
            Self::None => return None,
        };
        // The size of conntrack's table is a setting of the whole machine.
        if matches!(self, Self::Holdfast(_)) {
            args.push("--conntrack-max-per-core=0".to_owned());
        }
        args.push(source);
        if !args.iter().any(|arg| arg.starts_with("--cluster-cidr")) {
            args.push(format!("--cluster-cidr={}", PODS.flag()));
        }
        Some((program, args))
    }
}

fn holdfast_args(node: &Node, xdp: Xdp, extra: &[String]) -> Vec<String> {
    let agent = Agent::of(node);
    let mut args = vec![
        "run".to_owned(),
        format!("--node-name={}", node.name()),
        format!("--state-dir={}", agent.state_dir().display()),
        format!("--bpffs={}", agent.bpffs().display()),
        format!("--cgroup-root={}", node.cgroup_root().display()),
    ];
    match xdp {
        Xdp::Off => {}
        Xdp::Native => args.push("--xdp=native".to_owned()),
        Xdp::Generic => args.push("--xdp=generic".to_owned()),
    }
    args.extend_from_slice(extra);
    args
}

fn kube_proxy_args(node: &Node, mode: &str) -> Vec<String> {
    vec![
        format!("--hostname-override={}", node.name()),
        format!("--proxy-mode={mode}"),
        // Without these it would change settings of the whole machine.
        "--conntrack-max-per-core=0".to_owned(),
        "--conntrack-tcp-timeout-established=0".to_owned(),
        "--conntrack-tcp-timeout-close-wait=0".to_owned(),
        "--oom-score-adj=0".to_owned(),
    ]
}
