use anyhow::Result;
use clap::{Args, ValueEnum};

use super::client::Client;
use crate::{
    health::Mode,
    serve::admin::{HealthCommand, Request},
    view::HealthSwitch,
};

/// Show or switch the health mode of this node, at once and with no apiserver
///
/// A switch outlasts restarts, until it is reset.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  lb-agent health observe     (put every evicted backend back, and stop retrying)\n  lb-agent health reset"
)]
pub struct Health {
    #[arg(value_name = "MODE")]
    switch: Option<Switch>,
    #[command(flatten)]
    client: Client,
}

#[derive(Clone, Copy, ValueEnum)]
enum Switch {
    /// Probe, evict and retry
    Enforce,
    /// Probe and report, but change nothing
    Observe,
    /// Do not probe
    Off,
    /// Return to what --health says
    Reset,
}

impl Health {
    pub fn execute(self) -> Result<()> {
        let command = match self.switch {
            None => HealthCommand::Show,
            Some(Switch::Enforce) => HealthCommand::Switch(Mode::Enforce),
            Some(Switch::Observe) => HealthCommand::Switch(Mode::Observe),
            Some(Switch::Off) => HealthCommand::Switch(Mode::Off),
            Some(Switch::Reset) => HealthCommand::Reset,
        };
        let state: HealthSwitch = self.client.ask(&Request::Health(command))?;
        self.client.output.print(&state, |state, table| {
            let note = if state.switched {
                format!(" (switched; --health says {})", state.configured.name())
            } else {
                String::new()
            };
            table.row(&[&format!("{}{note}", state.mode.name())]);
        })
    }
}
