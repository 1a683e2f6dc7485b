//! The part of `cargo xtask bench` that runs as root. Each benchmark's module defines its figures.

mod catalogue;
mod chart;
mod connections;
mod crowd;
mod download;
mod entry;
mod failover;
mod farm;
mod figure;
mod forwarding;
mod frames;
mod growth;
mod idle;
mod lane;
mod maps;
mod measure;
mod overhead;
mod packet;
mod programs;
mod recovery;
mod release;
mod report;
mod requests;
mod scale;
#[path = "../../../floor/src/shared.rs"]
mod shared;
mod sustained;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, value_parser};

use crate::figure::Figure;
use crate::report::Report;

/// Measure Holdfast beside kube-proxy, on a machine that does nothing else
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// The benchmarks to run [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<Benchmark>,
    /// How often to take each figure
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u8).range(1..=50))]
    runs: u8,
    /// Use small sizes: checks the benchmarks, but gives no figures worth keeping
    #[arg(long)]
    quick: bool,
    /// Save the figures in this file, beside those of other benchmarks that it holds
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the main figures, those of the JSON file included, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Run nothing; print and draw what the JSON file holds
    #[arg(long, requires = "json", conflicts_with = "names")]
    saved: bool,
    /// The object file of lb-floor
    #[arg(long, hide = true)]
    floor: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// Nanoseconds a packet in XDP, against the floor program
    Packet,
    /// Packets a second per core through a NodePort, in XDP and TC
    Forwarding,
    /// New connections a second per core through a NodePort, in XDP and TC
    Connections,
    /// A minute of short UDP and TCP flows to one backend
    Sustained,
    /// The cost of a connect, to traffic that is not for a Service, and of an idle agent
    Overhead,
    /// What clients see when a node or a backend dies
    Failover,
    /// What clients see when the node that holds a load-balancer address fails
    Entry,
    /// Ten minutes in which that address is not to move
    Steadiness,
    /// An entry node's CPU for a download, under direct return
    Download,
    /// Restart, reboot, a lost apiserver and tampering, in a small cluster
    Recovery,
    /// Start, change, memory, CPU, connect and recovery among 10,000 Services
    Scale,
    /// Up to 100,000 Services, and a Service of 5,000 endpoints
    Growth,
    /// Requests to the apiserver, while idle and on reconnecting
    Requests,
    /// Packets, start, change and memory beside the last release
    Release,
}

impl Benchmark {
    fn run(self, options: &Options) -> Vec<Figure> {
        match self {
            Self::Packet => packet::run(options),
            Self::Forwarding => forwarding::run(options),
            Self::Connections => connections::run(options),
            Self::Sustained => sustained::run(options),
            Self::Overhead => overhead::run(options),
            Self::Failover => failover::run(options),
            Self::Entry => entry::run(options),
            Self::Steadiness => entry::steadiness(options),
            Self::Download => download::run(options),
            Self::Recovery => recovery::run(options),
            Self::Scale => scale::run(options),
            Self::Growth => growth::run(options),
            Self::Requests => requests::run(options),
            Self::Release => release::run(options),
        }
    }
}

impl Options {
    fn runs(&self) -> usize {
        self.size(self.runs, self.runs.min(2)).into()
    }

    fn size<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    fn benchmarks(&self) -> &[Benchmark] {
        if self.names.is_empty() && !self.saved {
            Benchmark::value_variants()
        } else {
            &self.names
        }
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let saved = options.json.as_deref().map(Report::load);
    let mut report = saved.transpose()?.unwrap_or_default();
    if options.saved {
        report.print();
    }
    for benchmark in options.benchmarks() {
        let name = benchmark.to_possible_value().expect("none is skipped");
        eprintln!("==> Benchmark {}", name.get_name());
        let start = Instant::now();
        let figures = measure::on_own_thread(|| benchmark.run(&options));
        report.add(name.get_name(), figures, &options, start.elapsed());
        if let Some(path) = &options.json {
            report.save(path)?;
        }
    }
    if let Some(path) = &options.chart {
        fs::write(path, chart::draw(&report))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
