//! The settings of netfilter's connection tracking that kube-proxy makes. Holdfast does not use that
//! table, but the CNI and the firewall fill it with the same connections.

use std::{fs, io, path::PathBuf, time::Duration};

use clap::Args;

use crate::problem::Problem;

const ENTRIES_PER_BUCKET: u64 = 4;

#[derive(Clone, Debug, Args)]
pub struct Conntrack {
    /// Raise nf_conntrack_max to this many entries for each core; 0 leaves it alone
    #[arg(
        long,
        env = "HOLDFAST_CONNTRACK_MAX_PER_CORE",
        value_name = "N",
        default_value_t = 32_768
    )]
    conntrack_max_per_core: u32,

    /// The least that nf_conntrack_max is raised to
    #[arg(
        long,
        env = "HOLDFAST_CONNTRACK_MIN",
        value_name = "N",
        default_value_t = 131_072
    )]
    conntrack_min: u32,

    /// How long conntrack keeps an idle TCP connection; 0s leaves it alone
    #[arg(long, env = "HOLDFAST_CONNTRACK_TCP_TIMEOUT_ESTABLISHED", value_name = "TIME", default_value = "24h", value_parser = humantime::parse_duration)]
    conntrack_tcp_timeout_established: Duration,

    /// The same in the state CLOSE_WAIT
    #[arg(long, env = "HOLDFAST_CONNTRACK_TCP_TIMEOUT_CLOSE_WAIT", value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    conntrack_tcp_timeout_close_wait: Duration,

    /// Where to write those settings: a writable mount of /proc/sys/net
    #[arg(
        long,
        env = "HOLDFAST_NET_SYSCTLS",
        value_name = "DIR",
        default_value = "/proc/sys/net"
    )]
    net_sysctls: PathBuf,
}

impl Conntrack {
    /// Makes the settings and returns what went wrong, or `None` if conntrack is not loaded yet.
    pub(super) fn apply(&self) -> Option<Vec<Problem>> {
        let folder = self.net_sysctls.join("netfilter");
        let limit = fs::metadata(folder.join("nf_conntrack_max")).ok()?;
        // SAFETY: the call has no preconditions.
        let cores = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.unsigned_abs();
        let mut entries =
            (cores * u64::from(self.conntrack_max_per_core)).max(self.conntrack_min.into());
        // The size is the whole machine's, and a node in a container may only read it.
        if self.conntrack_max_per_core == 0 || limit.permissions().readonly() {
            entries = 0;
        }
        let (established, close_wait) = (
            self.conntrack_tcp_timeout_established.as_secs(),
            self.conntrack_tcp_timeout_close_wait.as_secs(),
        );
        let settings = [
            ("buckets", entries / ENTRIES_PER_BUCKET, true),
            ("max", entries, true),
            ("tcp_timeout_established", established, false),
            ("tcp_timeout_close_wait", close_wait, false),
        ];
        let set = |(name, wanted, may_be_more): (&str, u64, bool)| {
            let path = folder.join(format!("nf_conntrack_{name}"));
            let write = || -> io::Result<()> {
                let old = fs::read_to_string(&path)?.trim().parse().unwrap_or(0);
                if wanted != 0 && old != wanted && !(may_be_more && old > wanted) {
                    fs::write(&path, wanted.to_string())?;
                    tracing::info!("nf_conntrack_{name} is now {wanted}, and was {old}");
                }
                Ok(())
            };
            write().err().map(|error| {
                Problem::new(
                    format!("cannot set nf_conntrack_{name} to {wanted}: {error}"),
                    "set it yourself, or give --net-sysctls a writable mount of /proc/sys/net",
                )
            })
        };
        Some(settings.into_iter().filter_map(set).collect())
    }
}
