use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use clap::Args;
use hyper::Uri;

use super::{NodeName, StateDir, logging::Logging};
use crate::{
    agent::{self, Config, Source},
    datapath::{self, Switch},
    health::{self, Mode},
    peers,
    source::{apiserver::Credentials, files::Manifests},
};

const HEALTHZ_PORT: u16 = 10_256;
const METRICS_PORT: u16 = 10_249;

/// Serve the cluster's Services on this node
///
/// Exiting detaches nothing: the kernel forwards on until `lb-agent cleanup`.
#[derive(Args)]
#[command(after_help = "Examples:
  lb-agent run --kubeconfig /etc/holdfast/kubeconfig --cluster-cidr 10.244.0.0/16
  lb-agent run --api-server https://192.0.2.1:6443 --xdp native      (in a pod)
  lb-agent run --from-file manifests/                                (no cluster)")]
pub struct Run {
    /// Credentials and the apiserver's address [default: the pod's service account]
    #[arg(long, env = "HOLDFAST_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// An apiserver's own address, never a ClusterIP; further ones are learned from the cluster
    #[arg(long, env = "HOLDFAST_API_SERVER", value_name = "URL", value_delimiter = ',', num_args = 1.., value_parser = server_url)]
    api_server: Vec<Uri>,

    /// Take Services, EndpointSlices and Nodes from these files or folders, and watch them
    #[arg(long, env = "HOLDFAST_FROM_FILE", value_name = "PATH", num_args = 1.., conflicts_with_all = ["kubeconfig", "api_server"])]
    from_file: Vec<PathBuf>,

    #[command(flatten)]
    node: NodeName,

    #[command(flatten)]
    state: StateDir,

    /// Where to serve /healthz and /livez
    #[arg(long, env = "HOLDFAST_HEALTHZ_BIND_ADDRESS", value_name = "IP[:PORT]", default_value = "0.0.0.0:10256", value_parser = bind_address::<HEALTHZ_PORT>)]
    healthz_bind_address: SocketAddr,

    /// Where to serve /metrics
    #[arg(long, env = "HOLDFAST_METRICS_BIND_ADDRESS", value_name = "IP[:PORT]", default_value = "127.0.0.1:10249", value_parser = bind_address::<METRICS_PORT>)]
    metrics_bind_address: SocketAddr,

    /// Tell of evictions, returns, resets and unserved frontends in Events on the Service; needs the right to write Events
    #[arg(
        long,
        env = "HOLDFAST_EVENTS",
        value_name = "SWITCH",
        default_value = "off"
    )]
    events: Switch,

    #[command(flatten)]
    logging: Logging,

    #[command(flatten, next_help_heading = "Datapath")]
    datapath: datapath::Options,

    /// What to do about backends that fail
    #[arg(
        long,
        env = "HOLDFAST_HEALTH",
        value_name = "MODE",
        default_value = "enforce",
        help_heading = "Health"
    )]
    health: Mode,

    #[command(flatten, next_help_heading = "Health")]
    probes: health::Settings,

    #[command(flatten, next_help_heading = "Load balancers")]
    peers: peers::Options,
}

impl Run {
    pub async fn execute(self) -> Result<()> {
        self.datapath.validate()?;
        let writes_events = self.events == Switch::On;
        ensure!(
            self.from_file.is_empty() || !writes_events,
            "--events=on needs an apiserver, and --from-file uses none"
        );
        self.logging.start();

        let source = if self.from_file.is_empty() {
            Source::Apiserver(Credentials::new(self.kubeconfig, self.api_server).await?)
        } else {
            Source::Files(Manifests::open(&self.from_file, &mut |warning| {
                tracing::warn!("{warning}")
            })?)
        };
        agent::run(Config {
            source,
            writes_events,
            node_name: self.node.get()?,
            state_dir: self.state.state_dir,
            datapath: self.datapath,
            health_mode: self.health,
            health: self.probes,
            peers: self.peers,
            healthz_address: self.healthz_bind_address,
            metrics_address: self.metrics_bind_address,
        })
        .await
    }
}

/// Without a scheme it is HTTPS.
pub(super) fn server_url(text: &str) -> Result<Uri, String> {
    let text = text.trim();
    let url = if text.contains("://") {
        text.parse::<Uri>()
    } else {
        format!("https://{text}").parse()
    };
    let is_valid = |url: &Uri| {
        matches!(url.scheme_str(), Some("https" | "http"))
            && url.host().is_some_and(|host| !host.is_empty())
    };
    url.ok()
        .filter(is_valid)
        .ok_or_else(|| "expected a URL such as https://192.0.2.1:6443".to_owned())
}

fn bind_address<const DEFAULT_PORT: u16>(text: &str) -> Result<SocketAddr, String> {
    let full = if text.starts_with(':') && !text.starts_with("::") {
        format!("0.0.0.0{text}")
    } else {
        text.to_owned()
    };
    let without_port = || {
        text.parse()
            .map(|address: IpAddr| SocketAddr::new(address, DEFAULT_PORT))
    };
    full.parse()
        .or_else(|_| without_port())
        .map_err(|_| format!("expected an address such as 127.0.0.1:{DEFAULT_PORT}"))
}
