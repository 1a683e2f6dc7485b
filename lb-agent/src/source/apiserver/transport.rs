//! The client for one apiserver: kube-rs's layers over a connector of our own.
//!
//! kube-rs's default connector would look the name up for each connection, send no TCP keep-alives,
//! reject an X.509 v1 client certificate, and choose its proxy for the kubeconfig's address alone.

use std::{
    env, fs,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::connect::{
            Connect, HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioExecutor,
};
use kube::{Client, Config, client::ConfigExt};
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;
use tower::{BoxError, ServiceBuilder};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Each watch has a connection of its own, which a middlebox can forget while the others live.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(10);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEPALIVE_RETRIES: u32 = 3;

/// The proxy that `HTTPS_PROXY` and `NO_PROXY` name for a server.
pub fn proxy_from_environment(server: &Uri) -> Option<Intercept> {
    let variable = |name: &str| env::var(name).or_else(|_| env::var(name.to_lowercase()));
    let exempt = variable("NO_PROXY").unwrap_or_default() + ",localhost,127.0.0.0/8,::1";
    let matcher = Matcher::builder()
        .https(variable("HTTPS_PROXY").ok()?)
        .no(exempt);
    matcher.build().intercept(server)
}

/// It blocks: on files, on the name servers and on a credential plugin.
pub fn client(config: &Config, proxy: Option<Intercept>) -> Result<Client> {
    let tls = tls(config)?;
    let first_hop = proxy.as_ref().map_or(&config.cluster_url, Intercept::uri);
    let host = first_hop
        .host()
        .unwrap_or_default()
        .trim_matches(['[', ']']);
    let addresses = (host, 0).to_socket_addrs();
    let addresses: Vec<SocketAddr> = addresses
        .with_context(|| format!("cannot look up {host}"))?
        .collect();
    let resolver = tower::service_fn(move |_| {
        std::future::ready(std::io::Result::Ok(addresses.clone().into_iter()))
    });
    let mut tcp = HttpConnector::new_with_resolver(resolver);
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE_IDLE));
    tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_retries(Some(KEEPALIVE_RETRIES));

    let name = config.tls_server_name.as_deref();
    let Some(proxy) = proxy else {
        return layered(config, secure(tcp, tls, name)?);
    };
    match proxy.uri().scheme_str() {
        Some("http" | "https") => {
            let mut tunnel = Tunnel::new(proxy.uri().clone(), secure(tcp, tls.clone(), None)?);
            if let Some(credentials) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(credentials.clone());
            }
            layered(config, secure(tunnel, tls, name)?)
        }
        Some("socks5" | "socks5h") => {
            let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.to_owned(), password.to_owned());
            }
            layered(config, secure(socks, tls, name)?)
        }
        _ => bail!("the proxy's scheme must be http, https or socks5"),
    }
}

fn secure<C>(connector: C, tls: ClientConfig, name: Option<&str>) -> Result<HttpsConnector<C>> {
    let mut builder = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http();
    if let Some(name) = name {
        let name = name
            .to_owned()
            .try_into()
            .context("invalid tls-server-name")?;
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    Ok(builder.enable_http1().wrap_connector(connector))
}

fn layered(
    config: &Config,
    connector: impl Connect + Clone + Send + Sync + 'static,
) -> Result<Client> {
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

/// rustls can present any certificate. Only its check that the key matches cannot parse version 1.
pub fn tls(config: &Config) -> Result<ClientConfig> {
    let mut config = config.clone();
    let user = &mut config.auth_info;
    let key_data = user.client_key_data.take();
    let key = pem(
        key_data.as_ref().map(ExposeSecret::expose_secret),
        user.client_key.take(),
    );
    let chain = pem(
        user.client_certificate_data.take().as_deref(),
        user.client_certificate.take(),
    );
    let mut tls = config.rustls_client_config()?;
    match (
        chain.context("client certificate")?,
        key.context("client key")?,
    ) {
        (Some(chain), Some(key)) => {
            let chain: Vec<_> = CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?;
            anyhow::ensure!(!chain.is_empty(), "the client certificate is not in PEM");
            let key = PrivateKeyDer::from_pem_slice(&key)
                .ok()
                .context("the client key is not in PEM")?;
            let key = tls.crypto_provider().key_provider.load_private_key(key)?;
            tls.client_auth_cert_resolver =
                Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
        }
        (None, None) => {}
        _ => bail!("a client certificate and its key must be given together"),
    }
    Ok(tls)
}

/// A kubeconfig has it inline or names its file.
fn pem(inline: Option<&str>, file: Option<String>) -> Result<Option<Vec<u8>>> {
    Ok(match (inline, file) {
        (Some(text), _) => Some(
            BASE64_STANDARD
                .decode(text.trim())
                .ok()
                .context("it is not in base64")?,
        ),
        (None, Some(path)) => Some(fs::read(&path).with_context(|| format!("cannot read {path}"))?),
        (None, None) => None,
    })
}
