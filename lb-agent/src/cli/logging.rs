//! The log of the commands that keep running.

use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

#[derive(Args)]
pub struct Logging {
    /// error, warn, info or debug; debug includes the kernel programs' own log
    #[arg(
        long,
        env = "HOLDFAST_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: LevelFilter,

    /// How to write each line of the log
    #[arg(
        long,
        env = "HOLDFAST_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    pub fn start(&self) {
        // Libraries' errors come back to us, and are logged once, with their cure.
        let targets = Targets::new()
            .with_target("lb_agent", self.log_level)
            .with_target("lb_ebpf", self.log_level);
        let lines = fmt::layer().with_writer(std::io::stderr).with_target(false);
        let lines = match self.log_format {
            Format::Text => lines.boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry()
            .with(lines)
            .with(targets)
            .init();
    }
}
