//! The datapath's flags.

use std::path::PathBuf;

use clap::{Args, ValueEnum, builder::RangedU64ValueParser};
use ipnet::IpNet;

use super::network::Conntrack;

#[derive(Clone, Debug, Args)]
pub struct PinOptions {
    /// Folder on a BPF file system that holds the pinned maps and links
    #[arg(
        long,
        env = "HOLDFAST_BPFFS",
        value_name = "DIR",
        default_value = "/sys/fs/bpf/holdfast"
    )]
    pub bpffs: PathBuf,
}

#[derive(Clone, Debug, Args)]
#[group(skip)]
pub struct Options {
    /// The pods' networks, at most one of each family [default: tell pods by their interface]
    #[arg(long, env = "HOLDFAST_CLUSTER_CIDR", value_name = "V4[,V6]", value_delimiter = ',', value_parser = cidr)]
    pub cluster_cidr: Vec<IpNet>,

    /// Which of the node's addresses serve NodePorts: those in these CIDRs, or the Node's primary ones
    #[arg(long, env = "HOLDFAST_NODEPORT_ADDRESSES", value_name = "CIDR|primary", value_delimiter = ',', num_args = 1.., default_value = "primary", value_parser = node_port_addresses)]
    pub nodeport_addresses: Vec<NodePortAddresses>,

    /// Masquerade pods' traffic to ClusterIPs too
    #[arg(long, env = "HOLDFAST_MASQUERADE_ALL")]
    pub masquerade_all: bool,

    #[command(flatten)]
    pub conntrack: Conntrack,

    #[command(flatten)]
    pub pins: PinOptions,

    /// The cgroup v2 folder that holds all the node's processes [default: where cgroup2 is mounted]
    #[arg(long, env = "HOLDFAST_CGROUP_ROOT", value_name = "DIR")]
    pub cgroup_root: Option<PathBuf>,

    /// Forward in XDP where possible; attaching resets some network cards
    #[arg(long, env = "HOLDFAST_XDP", value_name = "MODE", default_value = "off", num_args = 0..=1, default_missing_value = "native")]
    pub xdp: XdpMode,

    /// Where to attach XDP [default: every uplink]
    #[arg(long, env = "HOLDFAST_XDP_INTERFACE", value_name = "IF", value_delimiter = ',', num_args = 1..)]
    pub xdp_interface: Vec<String>,

    /// The devices that face outside [default: those with a default route or an address of the Node]
    #[arg(long, env = "HOLDFAST_UPLINK", value_name = "IF", value_delimiter = ',', num_args = 1..)]
    pub uplink: Vec<String>,

    /// Whether traffic from outside to another node's backends may bypass this node's stack and firewall
    #[arg(
        long,
        env = "HOLDFAST_DIRECT_FORWARDING",
        value_name = "SWITCH",
        default_value = "on"
    )]
    pub direct_forwarding: Switch,

    /// Whether the node's own sockets reach ClusterIPs through a link of the agent's, so that they get retries
    #[arg(
        long,
        env = "HOLDFAST_NODE_PACKET_NAT",
        value_name = "SWITCH",
        default_value = "on"
    )]
    pub node_packet_nat: Switch,

    /// Count packets and bytes for each Service, at the cost of a look-up for each packet and of series for each Service
    #[arg(long, env = "HOLDFAST_SERVICE_METRICS")]
    pub service_metrics: bool,

    /// How to attach to TC. A device that is attached already stays as it is
    #[arg(
        long,
        env = "HOLDFAST_TC_ATTACH",
        value_name = "HOW",
        default_value = "auto"
    )]
    pub tc_attach: TcAttach,

    /// Room for frontends; an external Local policy takes two
    #[arg(long, env = "HOLDFAST_MAX_FRONTENDS", value_name = "N", default_value_t = 65_536, value_parser = size())]
    pub max_frontends: u32,

    /// Room for backends, counted once for each frontend that uses them
    #[arg(long, env = "HOLDFAST_MAX_BACKENDS", value_name = "N", default_value_t = 262_144, value_parser = size())]
    pub max_backends: u32,

    /// Room for load-balancer source ranges
    #[arg(long, env = "HOLDFAST_MAX_SOURCE_RANGES", value_name = "N", default_value_t = 65_536, value_parser = size())]
    pub max_source_ranges: u32,

    /// Room for established flows, in each family
    #[arg(long, env = "HOLDFAST_MAX_FLOWS", value_name = "N", default_value_t = 262_144, value_parser = size())]
    pub max_flows: u32,

    /// Room for opening, closing and short flows, in each family; finished ones make way first
    #[arg(long, env = "HOLDFAST_MAX_RECENT_FLOWS", value_name = "N", default_value_t = 32_768, value_parser = size())]
    pub max_recent_flows: u32,

    /// Room for clients with session affinity; the oldest make way
    #[arg(long, env = "HOLDFAST_MAX_AFFINITIES", value_name = "N", default_value_t = 16_384, value_parser = size())]
    pub max_affinities: u32,

    /// Room for the flows that this node hands to others under direct return, in each family; the oldest make way
    #[arg(long, env = "HOLDFAST_MAX_HANDOFFS", value_name = "N", default_value_t = 65_536, value_parser = size())]
    pub max_handoffs: u32,

    /// Room for the node's own sockets that use a Service; the oldest make way
    #[arg(long, env = "HOLDFAST_MAX_SOCKETS", value_name = "N", default_value_t = 16_384, value_parser = size())]
    pub max_sockets: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodePortAddresses {
    Primary,
    Within(IpNet),
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum XdpMode {
    Off,
    /// In the driver
    Native,
    /// In the stack, for drivers without XDP
    Generic,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum TcAttach {
    /// TCX links where the kernel has them, else clsact
    Auto,
    Clsact,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Switch {
    On,
    Off,
}

impl Options {
    /// What the flags' own parsers cannot see.
    pub fn validate(&self) -> anyhow::Result<()> {
        let v6 = self
            .cluster_cidr
            .iter()
            .filter(|cidr| cidr.addr().is_ipv6())
            .count();
        anyhow::ensure!(
            v6 <= 1 && self.cluster_cidr.len() - v6 <= 1,
            "--cluster-cidr takes at most one CIDR of each family"
        );
        anyhow::ensure!(
            self.cluster_cidr.iter().all(|cidr| cidr.prefix_len() > 0),
            "--cluster-cidr cannot be the whole address space; name the pods' network"
        );
        anyhow::ensure!(
            self.xdp != XdpMode::Off || self.xdp_interface.is_empty(),
            "--xdp-interface does nothing while XDP is off; add --xdp native"
        );
        Ok(())
    }
}

#[cfg(test)]
impl Options {
    pub fn from_flags(flags: &[&str]) -> Self {
        #[derive(clap::Parser)]
        struct Flags {
            #[command(flatten)]
            options: Options,
        }
        <Flags as clap::Parser>::parse_from(["test"].iter().chain(flags)).options
    }
}

fn size() -> RangedU64ValueParser<u32> {
    RangedU64ValueParser::new().range(16..=1 << 26)
}

pub fn cidr(text: &str) -> Result<IpNet, String> {
    text.trim()
        .parse()
        .map(|cidr: IpNet| cidr.trunc())
        .map_err(|_| "expected a CIDR such as 10.244.0.0/16".to_owned())
}

fn node_port_addresses(text: &str) -> Result<NodePortAddresses, String> {
    match text {
        "primary" => Ok(NodePortAddresses::Primary),
        _ => cidr(text)
            .map(NodePortAddresses::Within)
            .map_err(|error| error + ", or primary"),
    }
}
