//! What an operator can tune.

use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use crate::datapath::Switch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Probe, evict and retry
    Enforce,
    /// Probe and report what would be evicted, but change nothing
    Observe,
    /// Do not probe
    Off,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Observe => "observe",
            Self::Off => "off",
        }
    }
}

#[derive(Clone, Debug, Args)]
#[group(skip)]
pub struct Settings {
    /// Time between probes of a backend, where the budgets allow; nodes get twice as many
    #[arg(long = "probe-interval", env = "HOLDFAST_PROBE_INTERVAL", value_name = "TIME", default_value = "1s", value_parser = duration)]
    pub interval: Duration,

    /// Least time a probe may take; a distant backend gets four times its round trip
    #[arg(long = "probe-timeout", env = "HOLDFAST_PROBE_TIMEOUT", value_name = "TIME", default_value = "100ms", value_parser = duration)]
    pub timeout: Duration,

    /// Probes that must fail in a row
    #[arg(long = "probe-fall", env = "HOLDFAST_PROBE_FALL", value_name = "N", default_value_t = 3, value_parser = value_parser!(u8).range(1..=100))]
    pub fall: u8,

    /// Probes that must pass in a row for an evicted backend to return
    #[arg(long = "probe-rise", env = "HOLDFAST_PROBE_RISE", value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(1..=100))]
    pub rise: u8,

    /// Routine probes a second from this node; checking suspects may take five times that
    #[arg(long = "probe-budget", env = "HOLDFAST_PROBE_BUDGET", value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=10_000))]
    pub node_budget: u32,

    /// Routine probes a second at one backend, from all nodes together
    #[arg(long = "probe-backend-budget", env = "HOLDFAST_PROBE_BACKEND_BUDGET", value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..=10_000))]
    pub backend_budget: u32,

    /// When a backend that only probes spoke against gets real traffic again; doubles each time
    #[arg(long = "readmit-after", env = "HOLDFAST_READMIT_AFTER", value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub readmit_after: Duration,

    /// How long an evicted backend must be silent for its sessions to move and its connections to be reset
    #[arg(long, env = "HOLDFAST_DEAD_AFTER", value_name = "TIME", default_value = "5s", value_parser = long_duration)]
    pub dead_after: Duration,

    /// Whether to reset the TCP connections to a dead backend
    #[arg(
        long,
        env = "HOLDFAST_RESETS",
        value_name = "SWITCH",
        default_value = "on"
    )]
    pub resets: Switch,

    /// Whether to send the HTTP and gRPC probes that Services ask for, and to check the apiservers' /readyz
    #[arg(
        long,
        env = "HOLDFAST_APPLICATION_PROBES",
        value_name = "SWITCH",
        default_value = "on"
    )]
    pub application_probes: Switch,
}

fn duration(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    humantime::parse_duration(text)
        .ok()
        .filter(|duration| allowed.contains(duration))
        .ok_or_else(|| "expected a time from 10ms to 1h".to_owned())
}

fn long_duration(text: &str) -> Result<Duration, String> {
    let parsed = duration(text)
        .ok()
        .filter(|duration| duration.as_secs() >= 2);
    parsed.ok_or_else(|| "expected a time from 2s to 1h".to_owned())
}
