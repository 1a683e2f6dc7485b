use std::{env, net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use hyper::Uri;

use super::{pause::until_signalled, run::server_url};
use crate::{
    allocation::{self, Policy},
    model::{AddressRange, Name},
    source::apiserver::Credentials,
};

/// Give addresses from a pool to Services of type LoadBalancer
///
/// One is enough for a cluster, and several do no harm. It needs no privileges on its node.
#[derive(Args)]
#[command(after_help = "Examples:
  lb-agent allocate --pool 192.0.2.64/26 2001:db8::100-2001:db8::1ff      (in a pod)
  lb-agent allocate --pool 192.0.2.10-192.0.2.20 --kubeconfig admin.conf")]
pub struct Allocate {
    /// The addresses to give, in order: CIDRs, FIRST-LAST ranges and single addresses
    #[arg(long, env = "HOLDFAST_POOL", value_name = "RANGE", required = true, value_delimiter = ',', num_args = 1..)]
    pool: Vec<AddressRange>,

    /// Serve only Services with this loadBalancerClass [default: those that have none]
    #[arg(long, env = "HOLDFAST_LOAD_BALANCER_CLASS", value_name = "CLASS")]
    load_balancer_class: Option<String>,

    /// Where allocators reserve addresses; all that share any must name the same Lease
    #[arg(long, env = "HOLDFAST_LEASE", value_name = "NAMESPACE/NAME", default_value = "kube-system/holdfast-allocator", value_parser = lease_name)]
    lease: Name,

    /// Credentials and the apiserver's address [default: the pod's service account]
    #[arg(long, env = "HOLDFAST_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The apiservers to try in turn [default: the kubeconfig's, or in a pod the ClusterIP]
    #[arg(long, env = "HOLDFAST_API_SERVER", value_name = "URL", value_delimiter = ',', num_args = 1.., value_parser = server_url)]
    api_server: Vec<Uri>,

    #[command(flatten)]
    logging: super::logging::Logging,
}

impl Allocate {
    pub async fn execute(mut self) -> Result<()> {
        self.logging.start();
        if self.kubeconfig.is_none() && self.api_server.is_empty() {
            let url = apiserver_of_pod();
            (self.api_server).push(url.context("outside a pod, pass --kubeconfig")?);
        }
        let credentials = Credentials::new(self.kubeconfig, self.api_server).await?;
        let policy = Policy {
            pool: self.pool,
            class: self.load_balancer_class.filter(|class| !class.is_empty()),
        };
        tokio::select! {
            result = until_signalled() => result,
            never = allocation::run(credentials, self.lease, policy) => match never {},
        }
    }
}

/// Unlike an agent, the allocator can use the apiservers' ClusterIP, since the agents serve it.
fn apiserver_of_pod() -> Option<Uri> {
    let variable = |name| env::var(format!("KUBERNETES_SERVICE_{name}")).ok();
    let (host, port) = (variable("HOST")?, variable("PORT")?.parse().ok()?);
    let authority = match host.parse() {
        Ok(address) => SocketAddr::new(address, port).to_string(),
        Err(_) => format!("{host}:{port}"),
    };
    server_url(&authority).ok()
}

fn lease_name(text: &str) -> Result<Name, String> {
    let is_valid = |part: &str| {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
        part.starts_with(char::is_alphanumeric)
            && part.ends_with(char::is_alphanumeric)
            && part.chars().all(is_allowed)
    };
    match text.split_once('/') {
        Some((namespace, name)) if is_valid(namespace) && is_valid(name) => {
            Ok(Name::new(namespace, name))
        }
        _ => Err("expected NAMESPACE/NAME, in lower case".to_owned()),
    }
}
