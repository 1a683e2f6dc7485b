//! Which apiservers there are, and how to be admitted by them.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use hyper::Uri;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::source::printable;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// In every apiserver's certificate, whatever its address.
const SERVICE_NAME: &str = "kubernetes.default.svc";

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub url: Uri,
    /// It came from `default/kubernetes`, not from the operator.
    is_learned: bool,
}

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
        let config = load(kubeconfig.as_deref()).await?;
        if given.is_empty() {
            given.push(config.cluster_url.clone());
        }
        let may_learn = !config.accept_invalid_certs
            && given.iter().all(|url| url.scheme_str() == Some("https"));
        let credentials = Self {
            kubeconfig,
            given,
            may_learn,
        };
        Client::try_from(credentials.config(&credentials.first_server()).await?).map_err(
            |error| {
                anyhow!(
                    "the apiserver's credentials are unusable: {}; check --kubeconfig",
                    printable(&error.to_string())
                )
            },
        )?;
        Ok(credentials)
    }

    /// A random one of those given, so that a cluster's agents spread over them.
    pub(super) fn first_server(&self) -> Server {
        Server {
            url: self.given[fastrand::usize(..self.given.len())].clone(),
            is_learned: false,
        }
    }

    pub(super) fn servers(&self, learned: &[SocketAddr]) -> Vec<Server> {
        let learned = learned
            .iter()
            .filter(|_| self.may_learn)
            .filter_map(|address| format!("https://{address}").parse::<Uri>().ok());
        let is_new = |url: &Uri| {
            !self
                .given
                .iter()
                .any(|given| (given.host(), port(given)) == (url.host(), port(url)))
        };
        let given = self.given.iter().map(|url| Server {
            url: url.clone(),
            is_learned: false,
        });
        given
            .chain(learned.filter(is_new).map(|url| Server {
                url,
                is_learned: true,
            }))
            .collect()
    }

    /// Reads the files anew, so that a rotated token or certificate is picked up.
    pub(super) async fn config(&self, server: &Server) -> Result<Config> {
        let mut config = load(self.kubeconfig.as_deref()).await?;
        config.cluster_url = server.url.clone();
        if server.is_learned {
            ensure!(!config.accept_invalid_certs, "TLS is no longer verified");
            config.tls_server_name = Some(SERVICE_NAME.to_owned());
        }
        Ok(config)
    }
}

fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(443)
}

async fn load(kubeconfig: Option<&Path>) -> Result<Config> {
    let Some(path) = kubeconfig else {
        return service_account();
    };
    let config = match Kubeconfig::read_from(path) {
        Ok(kubeconfig) => {
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await
        }
        Err(error) => Err(error),
    };
    config.map_err(|error| {
        // A parser's later lines quote the file, which holds secrets.
        let cause = error.to_string();
        anyhow!(
            "cannot use the kubeconfig {}: {}; check --kubeconfig",
            path.display(),
            printable(cause.lines().next().unwrap_or_default())
        )
    })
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
