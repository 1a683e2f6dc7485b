//! Which apiservers there are, and how to be admitted by them.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::{follower::Server, transport};
use crate::source::printable;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// In every apiserver's certificate, whatever its address.
const SERVICE_NAME: &str = "kubernetes.default.svc";

pub struct Credentials {
    kubeconfig: Option<PathBuf>,
    /// Never empty.
    given: Vec<Uri>,
    /// Without verified TLS, whoever can write that slice could have our token sent to them.
    may_learn: bool,
}

impl Credentials {
    /// Checks all that can be checked without an apiserver.
    pub async fn new(kubeconfig: Option<PathBuf>, mut given: Vec<Uri>) -> Result<Self> {
        ensure!(
            kubeconfig.is_some() || !given.is_empty(),
            "no source of Services: pass --kubeconfig, or --api-server inside a pod, or --from-file"
        );
        let (mut config, _) = load(kubeconfig.as_deref()).await?;
        if given.is_empty() {
            given.push(config.cluster_url.clone());
        }
        let may_learn = !config.accept_invalid_certs
            && given.iter().all(|url| url.scheme_str() == Some("https"));
        // A credential plugin may be slow, or fail until the network is up. It runs later.
        (config.auth_info.exec, config.auth_info.auth_provider) = (None, None);
        transport::tls(&config).map_err(|error| {
            anyhow!(
                "the apiserver's credentials are unusable: {}; check --kubeconfig",
                printable(&format!("{error:#}"))
            )
        })?;
        Ok(Self {
            kubeconfig,
            given,
            may_learn,
        })
    }

    pub(super) fn given(&self) -> &[Uri] {
        &self.given
    }

    pub(super) fn urls_to_learn(&self, addresses: &[SocketAddr]) -> Vec<Uri> {
        let addresses = addresses.iter().filter(|_| self.may_learn);
        let urls = addresses.filter_map(|address| format!("https://{address}").parse().ok());
        urls.collect()
    }

    /// Reads the files anew, so that a rotated token or certificate is picked up. Also returns the
    /// proxy to go through.
    pub(super) async fn config(&self, server: &Server) -> Result<(Config, Option<Intercept>)> {
        let (mut config, proxy_url) = load(self.kubeconfig.as_deref()).await?;
        config.cluster_url = server.url.clone();
        if server.is_learned {
            ensure!(!config.accept_invalid_certs, "TLS is no longer verified");
            config.tls_server_name = Some(SERVICE_NAME.to_owned());
        }
        let proxy = match proxy_url {
            Some(url) => {
                let proxy = Matcher::builder().all(url).build().intercept(&server.url);
                Some(proxy.context("the kubeconfig's proxy-url is not valid")?)
            }
            // A pod's proxy variables are mostly injected, and meant for traffic that leaves.
            None if self.kubeconfig.is_none() => None,
            None => transport::proxy_from_environment(&server.url),
        };
        Ok((config, proxy))
    }
}

/// Also returns the cluster's own `proxy-url`, which kube-rs does not tell from the environment's.
async fn load(kubeconfig: Option<&Path>) -> Result<(Config, Option<String>)> {
    let Some(path) = kubeconfig else {
        return Ok((service_account()?, None));
    };
    let config = async {
        let kubeconfig = Kubeconfig::read_from(path)?;
        let proxy_url = proxy_url(&kubeconfig);
        let config =
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        anyhow::Ok((config, proxy_url))
    };
    config.await.map_err(|error| {
        // A parser's later lines quote the file, which holds secrets.
        let cause = error.to_string();
        anyhow!(
            "cannot use the kubeconfig {}: {}; check --kubeconfig",
            path.display(),
            printable(cause.lines().next().unwrap_or_default())
        )
    })
}

fn proxy_url(kubeconfig: &Kubeconfig) -> Option<String> {
    let current = kubeconfig.current_context.as_ref()?;
    let context = kubeconfig
        .contexts
        .iter()
        .find(|context| context.name == *current)?;
    let name = &context.context.as_ref()?.cluster;
    let cluster = kubeconfig
        .clusters
        .iter()
        .find(|cluster| cluster.name == *name)?;
    (cluster.cluster.as_ref()?.proxy_url.clone()).filter(|url| !url.is_empty())
}

/// Unlike `Config::incluster`, this needs no address from the environment: that one is a ClusterIP.
fn service_account() -> Result<Config> {
    let [token, authority] = ["token", "ca.crt"].map(|name| Path::new(SERVICE_ACCOUNT).join(name));
    for file in [&token, &authority] {
        std::fs::File::open(file).with_context(|| {
            format!(
                "cannot read {}; outside a pod, pass --kubeconfig",
                file.display()
            )
        })?;
    }
    let mut config = Config::new(Uri::from_static("https://kubernetes.default.svc"));
    // Without a list, even an empty one, kube first loads the system's roots, and the image has none.
    config.root_cert = Some(Vec::new());
    config.root_cert_file = Some(authority);
    config.auth_info.token_file = Some(token.to_string_lossy().into_owned());
    Ok(config)
}
