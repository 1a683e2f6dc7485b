//! Timelines as text: one line for each half second, one character for each request.

use std::io::{self, IsTerminal};
use std::slice::ChunksExact;
use std::time::Duration;

use lb_tests::story::{INTERVAL, PATIENCE, Record, is_on_master};
use lb_tests::{Attempt, Timeline};

const STEP: Duration = Duration::from_millis(500);
const STEPS_BEFORE_CUT: usize = 2;
const CELL: usize = (STEP.as_millis() / INTERVAL.as_millis()) as usize;
const FAILED: &str = "X";

type Runs<'a> = [(&'a str, &'a Record); 2];

pub fn side_by_side(runs: Runs) -> String {
    let records = runs.map(|(_, record)| record);
    let mut text = line("", runs.map(|(title, _)| title.to_owned()), "");
    text += &line(
        "",
        records.map(|record| cells(record, |name, _| name.to_owned())),
        "",
    );

    let lines = |record: &Record| rows(record, &record.clients[0].1).len();
    let outage = records[0].restored - records[0].cut;
    for step in 0..records.map(lines).into_iter().max().unwrap_or(0) {
        let requests = records.map(|record| {
            cells(record, |_, timeline| {
                let row = rows(record, timeline).nth(step).unwrap_or_default();
                row.iter().map(glyph).collect()
            })
        });
        let note = match step.checked_sub(STEPS_BEFORE_CUT) {
            Some(0) => "master off",
            Some(steps) if steps == outage.div_duration_f32(STEP).round() as usize => "master on",
            _ => "",
        };
        let seconds = (step as f64 - STEPS_BEFORE_CUT as f64) * STEP.as_secs_f64();
        text += &line(&format!("{seconds:+.1} s"), requests, note);
    }

    text += "\n";
    let failed = records.map(|record| {
        cells(record, |_, timeline| {
            let outage = timeline.during(record.cut..record.restored);
            format!("{}/{}", outage.failures().len(), outage.attempts().len())
        })
    });
    text += &line("failed", failed, "while off");
    let last = |record: &Record| match record.last_failure() {
        Some(last) => format!("{:.2} s after the loss of power", last.as_secs_f64()),
        None => "none".to_owned(),
    };
    text += &line("the last", records.map(last), "");
    text += &format!(
        "\nAnswered by: m the master, . the worker, {FAILED} nobody within {PATIENCE:?}\n"
    );

    if io::stdout().is_terminal() {
        return text.replace(FAILED, &format!("\x1b[1;31m{FAILED}\x1b[0m"));
    }
    text
}

/// A client's requests, cut into lines so that one line begins with the loss of power.
fn rows<'a>(record: &Record, timeline: &'a Timeline) -> ChunksExact<'a, Attempt> {
    let before_cut = timeline.during(..record.cut).attempts().len();
    timeline.attempts()[before_cut.saturating_sub(STEPS_BEFORE_CUT * CELL)..].chunks_exact(CELL)
}

fn glyph(attempt: &Attempt) -> &'static str {
    match &attempt.outcome {
        Ok(server) if is_on_master(server) => "m",
        Ok(_) => ".",
        Err(_) => FAILED,
    }
}

/// One cell for each client.
fn cells(record: &Record, cell: impl Fn(&str, &Timeline) -> String) -> String {
    let cells = record
        .clients
        .iter()
        .map(|(name, timeline)| format!("{:CELL$}", cell(name, timeline)));
    cells.collect::<Vec<_>>().join(" ")
}

fn line(label: &str, [left, right]: [String; 2], note: &str) -> String {
    let width = 3 * CELL + 2;
    format!("{label:>8}  {left:width$} | {right:width$}  {note}")
        .trim_end()
        .to_owned()
        + "\n"
}
