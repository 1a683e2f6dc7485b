//! Tables and JSON on standard output.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;
use tabwriter::TabWriter;

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// How to print the result
    #[arg(
        short,
        long,
        env = "HOLDFAST_OUTPUT",
        value_name = "FORMAT",
        default_value = "table"
    )]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
}

impl Output {
    pub fn is_json(self) -> bool {
        self.output == Format::Json
    }

    pub fn print<T: Serialize>(self, value: &T, fill: impl FnOnce(&T, &mut Table)) -> Result<()> {
        if self.is_json() {
            return text(&(serde_json::to_string_pretty(value)? + "\n"));
        }
        let mut table = Table::default();
        fill(value, &mut table);
        let mut aligned = TabWriter::new(Vec::new()).padding(2);
        aligned.write_all(table.0.as_bytes())?;
        let aligned = String::from_utf8(aligned.into_inner()?)?;
        text(
            &aligned
                .lines()
                .flat_map(|line| [line.trim_end(), "\n"])
                .collect::<String>(),
        )
    }
}

pub fn text(text: &str) -> Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

pub fn is_closed(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Rows are aligned with each other up to the next gap.
#[derive(Default)]
pub struct Table(String);

impl Table {
    pub fn row(&mut self, cells: &[&dyn Display]) {
        self.0 += &cells
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join("\t");
        self.0.push('\n');
    }

    pub fn heading(&mut self, titles: &[&str]) {
        self.gap();
        self.row(&[&titles.join("\t")]);
    }

    pub fn gap(&mut self) {
        if !self.0.is_empty() {
            self.0.push('\n');
        }
    }

    /// A paragraph of lines that start with `prefix`, if there are any.
    pub fn notes(&mut self, prefix: &str, notes: impl IntoIterator<Item = impl Display>) {
        for (index, note) in notes.into_iter().enumerate() {
            if index == 0 {
                self.gap();
            }
            self.row(&[&format!("{prefix}: {note}")]);
        }
    }
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let list = items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(",");
    or_dash(Some(list).filter(|list| !list.is_empty()))
}

/// In its largest unit, as `kubectl` prints ages.
pub fn age(seconds: f64) -> String {
    match seconds as u64 {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
