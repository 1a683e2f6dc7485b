//! Asking a running kube-proxy how it is set up.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: u64 = 1 << 20;
const MODES: [&str; 3] = ["iptables", "nftables", "ipvs"];

pub struct KubeProxy {
    pub mode: &'static str,
    /// What `/configz` gives, or null.
    pub config: Value,
}

impl KubeProxy {
    /// `None` unless it is kube-proxy that holds the metrics port.
    pub fn ask(metrics: SocketAddr) -> Option<Self> {
        let mode = get(metrics, "/proxyMode")?;
        let mode = MODES.into_iter().find(|known| *known == mode.trim())?;
        let page = get(metrics, "/configz").and_then(|page| page.parse().ok());
        let config = page.map(|page: Value| page["kubeproxy.config.k8s.io"].clone());
        Some(Self {
            mode,
            config: config.unwrap_or_default(),
        })
    }

    /// The first of these settings that it has. Releases differ in where they keep one, and in case.
    pub fn setting(&self, paths: &[&str]) -> &Value {
        let find = |path: &&str| {
            path.split('.').try_fold(&self.config, |parent, name| {
                let mut fields = parent.as_object()?.iter();
                Some(fields.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1)
            })
        };
        paths.iter().find_map(find).unwrap_or(&Value::Null)
    }
}

/// HTTP/1.0 keeps the body in one piece.
fn get(server: SocketAddr, path: &str) -> Option<String> {
    let mut stream = TcpStream::connect_timeout(&server, TIMEOUT).ok()?;
    stream.set_read_timeout(Some(TIMEOUT)).ok()?;
    (stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())).ok()?;
    let mut response = String::new();
    (stream
        .take(MAX_RESPONSE_BYTES)
        .read_to_string(&mut response))
    .ok()?;
    Some(response.split_once("\r\n\r\n")?.1.to_owned())
}
