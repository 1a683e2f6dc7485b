//! Real kube-apiservers, and an administrator's client for them.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http::{Method, Request, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::etcd::Etcd;
use super::identity;
use super::pki::{Authority, new_key};
use crate::network::SERVICES;
use crate::system::{tool, write_file};
use crate::{Daemon, Family, Host, Protocol, SETTLE, eventually};

const PORT: u16 = 6443;
const STARTUP: Duration = Duration::from_secs(90);
const ADMIN_TOKEN: &str = "admin";
/// Its user has kube-proxy's stock role and nothing more.
const PROXY_TOKEN: &str = "proxy";

pub struct ControlPlane {
    etcd: Etcd,
    authority: Authority,
    apiservers: Vec<(SocketAddr, Arc<Daemon>)>,
    kubeconfig: PathBuf,
    client: ureq::Agent,
    /// The administrator calls from here, so that no node sees its traffic as its own.
    router: Host,
}

impl ControlPlane {
    pub(crate) fn start(masters: &[&Host], router: &Host, flags: &[&str]) -> Self {
        // With several apiservers, etcd must not go down with any one of them.
        let etcd = Etcd::start(if let [only] = masters { only } else { router });
        let authority = Authority::new();
        let authority_file = write_file("pki/ca.crt", authority.certificate());
        let tokens = write_file(
            "pki/tokens.csv",
            format!("{ADMIN_TOKEN},admin,1,system:masters\n{PROXY_TOKEN},system:kube-proxy,2\n"),
        );
        let signer = new_key();
        let signing_key = write_file("pki/service-accounts.key", signer.serialize_pem());
        let verifying_key = write_file("pki/service-accounts.pub", signer.public_key_pem());

        let start = |master: &&Host| {
            let address = master.port(Family::V4, PORT);
            let (certificate, key) = authority.issue(address.ip());
            let certificate = write_file(format!("pki/{}.crt", master.name()), certificate);
            let key = write_file(format!("pki/{}.key", master.name()), key);
            let mut args = vec![
                format!("--etcd-servers={}", etcd.url()),
                format!("--client-ca-file={}", authority_file.display()),
                format!("--advertise-address={}", address.ip()),
                format!("--secure-port={PORT}"),
                format!("--tls-cert-file={}", certificate.display()),
                format!("--tls-private-key-file={}", key.display()),
                format!("--token-auth-file={}", tokens.display()),
                format!("--service-account-key-file={}", verifying_key.display()),
                format!(
                    "--service-account-signing-key-file={}",
                    signing_key.display()
                ),
                format!("--service-cluster-ip-range={}", SERVICES.flag()),
                "--service-account-issuer=https://kubernetes.default.svc".to_owned(),
                "--authorization-mode=RBAC".to_owned(),
                "--kubelet-preferred-address-types=InternalIP".to_owned(),
                "--enable-priority-and-fairness=false".to_owned(),
            ];
            args.extend(flags.iter().map(ToString::to_string));
            (address, master.spawn(&tool("kube-apiserver"), args))
        };
        let apiservers: Vec<_> = masters.iter().map(start).collect();

        write_kubeconfig(
            "admin.kubeconfig",
            ADMIN_TOKEN,
            apiservers[0].0,
            &authority_file,
        );
        let control_plane = Self {
            kubeconfig: write_kubeconfig(
                "kubeconfig",
                PROXY_TOKEN,
                apiservers[0].0,
                &authority_file,
            ),
            apiservers,
            client: client(&authority),
            router: router.clone(),
            etcd,
            authority,
        };
        control_plane.wait_until_ready();
        control_plane
    }

    pub fn wait_until_ready(&self) {
        for (address, daemon) in &self.apiservers {
            for path in ["/readyz", "/api/v1/namespaces/default/services/kubernetes"] {
                eventually("the apiserver is ready", STARTUP, || {
                    daemon.assert_alive();
                    self.request(*address, Method::GET, path, String::new())
                });
            }
        }
    }

    /// The proxies' credentials, with the first apiserver's address.
    pub(super) fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    pub(crate) fn apiserver(&self, index: usize) -> &Daemon {
        &self.apiservers[index].1
    }

    pub fn back_up_etcd(&self) {
        self.etcd.back_up();
    }

    /// Takes etcd back to the last backup. It is away for `downtime`.
    pub fn restore_etcd(&self, downtime: Duration) {
        self.etcd.restore(downtime);
    }

    /// The files of a certificate and a key for kube-proxy's user, of the kind that MicroK8s issues.
    pub fn version_1_certificate(&self) -> [PathBuf; 2] {
        let (certificate, key) = self.authority.issue_version_1("system:kube-proxy");
        [
            write_file("pki/old.crt", certificate),
            write_file("pki/old.key", key),
        ]
    }

    /// Asks the first apiserver, and returns the status and the body. The proxies' token is `proxy`.
    pub fn get(&self, token: &str, path: &str) -> Result<(u16, String), String> {
        let server = self.apiservers[0].0;
        let (status, body) = self.exchange(server, token, Method::GET, path, String::new())?;
        Ok((status.as_u16(), body))
    }

    /// Replaces or creates. Server-side apply would refuse a Node with two InternalIPs.
    pub(super) fn apply(&self, manifest: &Value) {
        let (server, path) = (self.live_server(), path_of(manifest));
        let write = |method, path: &str| self.request(server, method, path, manifest.to_string());
        let (collection, _) = path.rsplit_once('/').expect("a path");
        let mut result = write(Method::PUT, &path);
        if let Err((Some(StatusCode::NOT_FOUND), _)) = result {
            result = write(Method::POST, collection);
        }
        if manifest.get("status").is_some() {
            result = result.and_then(|()| write(Method::PUT, &format!("{path}/status")));
        }
        result.unwrap_or_else(|(_, error)| panic!("cannot write {path}: {error}"));
    }

    pub(super) fn delete(&self, manifest: &Value) {
        let path = path_of(manifest);
        self.request(self.live_server(), Method::DELETE, &path, String::new())
            .unwrap_or_else(|(_, error)| panic!("cannot delete {path}: {error}"));
    }

    /// The first apiserver that is neither stopped nor cut off.
    fn live_server(&self) -> SocketAddr {
        let is_up = |(address, daemon): &&(SocketAddr, Arc<Daemon>)| {
            let dial = self
                .router
                .dial(Protocol::Tcp, *address)
                .timeout(Duration::from_millis(500));
            self.apiservers.len() == 1 || daemon.is_running() && dial.connect().is_ok()
        };
        self.apiservers
            .iter()
            .find(is_up)
            .expect("an apiserver is up")
            .0
    }

    fn request(
        &self,
        server: SocketAddr,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<(), (Option<StatusCode>, String)> {
        match self.exchange(server, ADMIN_TOKEN, method, path, body) {
            Ok((status, _)) if status.is_success() => Ok(()),
            Ok((status, body)) => Err((Some(status), body)),
            Err(error) => Err((None, error)),
        }
    }

    fn exchange(
        &self,
        server: SocketAddr,
        token: &str,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<(StatusCode, String), String> {
        let request = Request::builder()
            .method(method)
            .uri(format!("https://{server}{path}"))
            .header("Authorization", format!("Bearer {token}"))
            .header("Content-Type", "application/json")
            .body(body)
            .expect("a valid request");
        let exchange = || {
            let mut response = self.client.run(request)?;
            Ok::<_, ureq::Error>((response.status(), response.body_mut().read_to_string()?))
        };
        self.router
            .netns()
            .enter(exchange)
            .map_err(|error| error.to_string())
    }
}

fn write_kubeconfig(name: &str, token: &str, server: SocketAddr, authority: &Path) -> PathBuf {
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{
            "name": "lab",
            "cluster": { "server": format!("https://{server}"), "certificate-authority": authority },
        }],
        "users": [{ "name": "lab", "user": { "token": token } }],
        "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
        "current-context": "lab",
    });
    write_file(name, format!("{kubeconfig:#}"))
}

#[expect(
    deprecated,
    reason = "ring builds far sooner than aws-lc; these keys last for one test"
)]
fn client(authority: &Authority) -> ureq::Agent {
    let root = Certificate::from_pem(authority.certificate().as_bytes()).expect("a valid CA");
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .root_certs(RootCerts::new_with_certs(&[root]))
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(SETTLE))
        .build()
        .into()
}

fn path_of(manifest: &Value) -> String {
    match identity(manifest) {
        ("Namespace", _, name) => format!("/api/v1/namespaces/{name}"),
        ("Node", _, name) => format!("/api/v1/nodes/{name}"),
        ("Service", namespace, name) => format!("/api/v1/namespaces/{namespace}/services/{name}"),
        ("EndpointSlice", namespace, name) => {
            format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices/{name}")
        }
        ("ClusterRole", _, name) => {
            format!("/apis/rbac.authorization.k8s.io/v1/clusterroles/{name}")
        }
        (kind @ ("FlowSchema" | "PriorityLevelConfiguration"), _, name) => {
            format!(
                "/apis/flowcontrol.apiserver.k8s.io/v1/{}s/{name}",
                kind.to_lowercase()
            )
        }
        (kind, ..) => panic!("the lab cannot write a {kind}"),
    }
}
