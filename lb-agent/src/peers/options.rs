//! The flags of direct return and of announcement.

use std::path::PathBuf;

use clap::Args;

use crate::{datapath::cidr, model::AddressRange, routing::DirectReturn};

#[derive(Clone, Debug, Args)]
#[group(skip)]
pub struct Options {
    /// Use direct return for every load-balancer and external IP whose Service does not say "off"
    #[arg(long, env = "HOLDFAST_DIRECT_RETURN")]
    pub direct_return: bool,

    /// Answer ARP and NDP for the load-balancer and external IPs in these CIDRs or FIRST-LAST ranges, each from one node
    #[arg(long, env = "HOLDFAST_ANNOUNCE", value_name = "CIDR", value_delimiter = ',', num_args = 1.., value_parser = range)]
    pub announce: Vec<AddressRange>,

    /// Announce the load-balancer IPs of this class [default: those of Services without a class]
    #[arg(long, env = "HOLDFAST_LOAD_BALANCER_CLASS", value_name = "CLASS")]
    pub load_balancer_class: Option<String>,

    /// The key that all nodes sign their messages with [default: trust the Nodes' own addresses]
    #[arg(long, env = "HOLDFAST_PEER_KEY_FILE", value_name = "FILE")]
    pub peer_key_file: Option<PathBuf>,

    /// The UDP port of the messages between nodes
    #[arg(long, env = "HOLDFAST_PEER_PORT", value_name = "PORT", default_value_t = 10_256, value_parser = clap::value_parser!(u16).range(1..))]
    pub peer_port: u16,

    /// The device on the segment that the nodes share [default: the uplink with the Node's address]
    #[arg(long, env = "HOLDFAST_SEGMENT_INTERFACE", value_name = "IF")]
    pub segment_interface: Option<String>,
}

impl Options {
    pub fn policy(&self) -> DirectReturn {
        DirectReturn {
            is_default: self.direct_return,
            announced: self.announce.clone(),
        }
    }
}

/// It takes whatever `allocate --pool` does, so that a pool can be announced as it was written.
fn range(text: &str) -> Result<AddressRange, String> {
    cidr(text).map(AddressRange::from).or_else(|_| text.parse())
}
