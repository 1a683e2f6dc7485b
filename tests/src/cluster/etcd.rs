//! A real etcd.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::system::{lab_path, tool};
use crate::{Daemon, Family, Host, SETTLE, eventually};

pub(super) struct Etcd {
    host: Host,
    daemon: Arc<Daemon>,
}

fn address(host: &Host) -> SocketAddr {
    host.port(Family::V4, 2379)
}

impl Etcd {
    pub(super) fn start(host: &Host) -> Self {
        let url = format!("http://{}", address(host));
        let args = vec![
            format!("--data-dir={}", lab_path("etcd").display()),
            format!("--listen-client-urls={url}"),
            format!("--advertise-client-urls={url}"),
            "--unsafe-no-fsync".to_owned(),
            "--heartbeat-interval=20".to_owned(),
            "--election-timeout=100".to_owned(),
        ];
        let etcd = Self {
            host: host.clone(),
            daemon: host.spawn(&tool("etcd"), args),
        };
        etcd.wait_until_ready();
        etcd
    }

    pub(super) fn url(&self) -> String {
        format!("http://{}", address(&self.host))
    }

    /// The copy is what a loss of power would leave.
    pub(super) fn back_up(&self) {
        self.daemon.pause();
        self.copy("etcd", "etcd-backup");
        self.daemon.resume();
    }

    pub(super) fn restore(&self, downtime: Duration) {
        self.daemon.kill();
        self.copy("etcd-backup", "etcd");
        std::thread::sleep(downtime);
        self.daemon.start();
        self.wait_until_ready();
    }

    fn copy(&self, from: &str, to: &str) {
        let [from, to] = [from, to].map(|name| lab_path(name).display().to_string());
        self.host.run(&format!("rm -rf {to} && cp -a {from} {to}"));
    }

    fn wait_until_ready(&self) {
        eventually("etcd answers", SETTLE, || {
            self.daemon.assert_alive();
            self.host.get(address(&self.host), "/health")
        });
    }
}
