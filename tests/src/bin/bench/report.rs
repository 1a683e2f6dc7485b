//! The figures of all benchmarks, with what they were measured on: as a table and as JSON.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{array, fs, io, thread};

use anyhow::{Context, Result};
use lb_tests::{agent_binary, tool};
use serde::{Deserialize, Serialize};

use crate::Options;
use crate::figure::{Bound, Figure};
use crate::measure::proc_field;

/// By the name of the benchmark.
#[derive(Default, Serialize, Deserialize)]
pub struct Report(BTreeMap<String, Results>);

#[derive(Serialize, Deserialize)]
struct Results {
    setting: BTreeMap<String, String>,
    quick: bool,
    runs: usize,
    seconds: u64,
    figures: Vec<Figure>,
}

impl Report {
    pub fn load(path: &Path) -> Result<Self> {
        let report = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        report.with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        fs::write(path, serde_json::to_string_pretty(self)? + "\n")
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Prints a benchmark's figures, and keeps them in place of its earlier ones.
    pub fn add(&mut self, name: &str, figures: Vec<Figure>, options: &Options, took: Duration) {
        let results = Results {
            setting: setting(),
            quick: options.quick,
            runs: options.runs(),
            seconds: took.as_secs(),
            figures,
        };
        results.print(name);
        self.0.insert(name.to_owned(), results);
    }

    pub fn print(&self) {
        for (name, results) in &self.0 {
            results.print(name);
        }
    }

    pub fn figures(&self) -> impl Iterator<Item = &Figure> {
        self.0.values().flat_map(|results| &results.figures)
    }
}

impl Results {
    fn print(&self, name: &str) {
        let sizes = if self.quick { ", at small sizes" } else { "" };
        let setting: Vec<_> = self.setting.values().map(String::as_str).collect();
        println!("\n{name}: {} runs in {} s{sizes}", self.runs, self.seconds);
        println!("{}\n", setting.join("; "));

        let mut rows = vec![["FIGURE", "HOLDFAST", "PEER", "MUST", "AIM"].map(str::to_owned)];
        rows.extend(self.figures.iter().map(cells));
        let widths: [_; 5] = array::from_fn(|column| {
            let lengths = rows.iter().map(|row| row[column].chars().count());
            lengths.max().unwrap_or(0)
        });
        for row in &rows {
            let cells = row.iter().zip(widths);
            let line: String = cells
                .map(|(cell, width)| format!("{cell:width$}  "))
                .collect();
            println!("{}", line.trim_end());
        }
    }
}

fn cells(figure: &Figure) -> [String; 5] {
    let judge = |bound: Option<Bound>| bound.map(|bound| bound.judge(figure.holdfast));
    let peer = figure.peer.as_ref();
    [
        Some(figure.name.clone()),
        Some(figure.show(figure.holdfast)),
        peer.map(|peer| format!("{} {}", peer.name, figure.show(peer.value))),
        judge(figure.must),
        judge(figure.aim),
    ]
    .map(Option::unwrap_or_default)
}

fn setting() -> BTreeMap<String, String> {
    let cores = thread::available_parallelism().expect("count the cores");
    let hardware = format!(
        "{}, {cores} cores, {}",
        proc_field("cpuinfo", "model name"),
        proc_field("meminfo", "MemTotal")
    );
    let entries = [
        ("hardware", hardware),
        ("kernel", output("uname", "-sr")),
        ("holdfast", output(agent_binary(), "--version")),
        ("kube-proxy", output(tool("kube-proxy"), "--version")),
        ("nft", output("nft", "--version")),
    ];
    entries.map(|(key, value)| (key.to_owned(), value)).into()
}

fn output(program: impl AsRef<OsStr>, flag: &str) -> String {
    let output = Command::new(program).arg(flag).output();
    let output = output.expect("ask for a version").stdout;
    String::from_utf8_lossy(&output).trim().to_owned()
}
