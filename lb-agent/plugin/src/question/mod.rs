//! The subcommands: what each runs on a node, and how its output is read.

mod facts;
mod output;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Subcommand, ValueEnum};
use serde::de::DeserializeOwned;

use crate::tally::{Fact, Report};

#[derive(Subcommand)]
pub enum Question {
    /// Show whether the agents are ready, and what is wrong
    Status,
    /// Show each backend's health; with --namespace, only of the Services there
    Backends {
        /// Of all namespaces, as without --namespace
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        #[arg(skip)]
        namespace: Option<String>,
    },
    /// Show what the nodes make of one Service
    Explain {
        #[arg(value_name = "[NS/]NAME", value_parser = service_name)]
        service: String,
    },
    /// Check that the nodes are fit for Holdfast
    Doctor,
    /// Show or switch the health mode; a switch outlasts restarts, until it is reset
    Health {
        #[arg(value_name = "MODE")]
        switch: Option<Switch>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Switch {
    /// Probe, evict and retry
    Enforce,
    /// Probe and report, but change nothing
    Observe,
    /// Do not probe
    Off,
    /// Return to what the agent's --health says
    Reset,
}

fn service_name(text: &str) -> Result<String, String> {
    let is_label = |label: &str| {
        label.starts_with(|first: char| first.is_ascii_alphanumeric())
            && (label.bytes()).all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    (text.splitn(2, '/').all(is_label).then(|| text.to_owned()))
        .ok_or_else(|| "expected a Service's NAME or NAMESPACE/NAME".to_owned())
}

impl Question {
    /// Applies `--namespace`, and the context's namespace where one is needed.
    pub fn place(&mut self, asked: Option<&str>, of_context: &str) {
        match self {
            Self::Backends {
                all_namespaces: false,
                namespace,
            } => *namespace = asked.map(str::to_owned),
            Self::Explain { service } if !service.contains('/') => {
                *service = format!("{}/{service}", asked.unwrap_or(of_context));
            }
            _ => {}
        }
    }

    /// How long a node may take. For `doctor` its kernel verifies every program, which is slow on
    /// a busy node.
    pub fn patience(&self) -> Duration {
        Duration::from_secs(if matches!(self, Self::Doctor) { 40 } else { 10 })
    }

    /// Every release of the agent knows these.
    pub fn command(&self) -> Vec<String> {
        let (name, argument) = match self {
            Self::Status => ("status", None),
            Self::Backends { .. } => ("backends", None),
            Self::Explain { service } => ("explain", Some(service.clone())),
            Self::Doctor => ("doctor", None),
            Self::Health { switch } => {
                let value = switch.and_then(|switch| switch.to_possible_value());
                ("health", value.map(|value| value.get_name().to_owned()))
            }
        };
        let words = ["lb-agent", name, "--output=json"].map(str::to_owned);
        words.into_iter().chain(argument).collect()
    }

    pub fn read(&self, output: &[u8]) -> Result<Vec<Fact>> {
        Ok(match self {
            Self::Status => facts::of_status(parse(output)?),
            Self::Backends { namespace, .. } => {
                facts::of_backends(parse(output)?, namespace.as_deref())
            }
            Self::Explain { .. } => facts::of_explanation(parse(output)?),
            Self::Doctor => facts::of_findings(parse(output)?),
            Self::Health { .. } => facts::of_switch(parse(output)?),
        })
    }

    /// Fails where `lb-agent` itself would.
    pub fn judge(&self, report: &Report) -> Result<()> {
        let mut answers = report.subjects.iter().flat_map(|subject| &subject.answers);
        let has_failed = matches!(self, Self::Doctor) && answers.any(|it| it.value == "error");
        ensure!(!has_failed, "some of the checks failed");
        Ok(())
    }
}

fn parse<T: DeserializeOwned>(output: &[u8]) -> Result<T> {
    serde_json::from_slice(output).context("its answer cannot be read")
}
