//! A report as text: disagreement, then the nodes that gave no answer, then the rest.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use tabwriter::TabWriter;

use crate::tally::{Answer, Report, Subject};

/// A cell lists no more names than this. The JSON has them all.
const MAX_NAMES: usize = 3;
/// For the names of the nodes that have one error.
const MAX_SILENT_ROWS: usize = 20;

/// A title, and what a subject has to show there.
type Column = (&'static str, fn(&Subject) -> Option<String>);

const COLUMNS: [Column; 4] = [
    ("SUBJECT", |it| Some(it.subject.to_owned())),
    ("ASPECT", |it| it.aspect.map(str::to_owned)),
    ("RUNS ON", |it| it.node.map(str::to_owned)),
    ("SERVICES", |it| {
        let names = it.services.iter().map(String::as_str);
        (!it.services.is_empty()).then(|| list(names, it.services.len()))
    }),
];

pub fn write(report: &Report, out: impl Write) -> io::Result<()> {
    let (disputed, agreed): (Vec<_>, _) = report.subjects.iter().partition(|it| it.disagreement);
    let mut sections = vec![
        ("The nodes disagree:", rows(&disputed, report.answered)),
        ("These nodes gave no answer:", silent_rows(report)),
        ("The nodes agree:", rows(&agreed, report.answered)),
    ];
    sections.retain(|(_, rows)| !rows.is_empty());
    if sections.is_empty() {
        sections.push(("No node has anything to show.", Vec::new()));
    }
    let mut out = TabWriter::new(out).padding(2);
    for (index, (title, rows)) in sections.iter().enumerate() {
        writeln!(out, "{}{title}", if index == 0 { "" } else { "\n" })?;
        for row in rows {
            let cells = Vec::from_iter(row.iter().map(|cell| printable(cell)));
            writeln!(out, "{}", cells.join("\t"))?;
        }
    }
    out.flush()
}

/// Columns in which no subject has anything are left out.
fn rows(subjects: &[&Subject], answered: usize) -> Vec<Vec<String>> {
    if subjects.is_empty() {
        return Vec::new();
    }
    let is_used = |(_, cell): &&Column| subjects.iter().any(|it| cell(it).is_some());
    let columns = Vec::from_iter(COLUMNS.iter().filter(is_used));
    let titles = columns.iter().map(|(title, _)| *title);
    let mut rows = vec![Vec::from_iter(
        titles.chain(["SAID BY", "ANSWER"]).map(String::from),
    )];
    for subject in subjects {
        let cells = columns
            .iter()
            .map(|(_, cell)| cell(subject).unwrap_or("-".into()));
        // Only a subject's first row repeats them.
        let mut cells = Vec::from_iter(cells);
        for line in subject.answers.iter().flat_map(|it| lines(it, answered)) {
            rows.push(cells.iter_mut().map(std::mem::take).chain(line).collect());
        }
    }
    rows
}

fn lines(answer: &Answer, answered: usize) -> impl Iterator<Item = [String; 2]> {
    let (value, count) = (answer.value, answer.count);
    let nodes = match count == answered {
        true => "all".to_owned(),
        false => list(answer.nodes.names(), count),
    };
    let detail = answer.detail.map(|detail| format!(": {detail}"));
    let text = format!(
        "{value} on {count} of {answered} nodes{}",
        detail.unwrap_or_default()
    );
    let note = answer.note.map(|note| [String::new(), format!("({note})")]);
    std::iter::once([nodes, text]).chain(note)
}

/// Those with the same error share a row.
fn silent_rows(report: &Report) -> Vec<Vec<String>> {
    let mut by_error = BTreeMap::<_, Vec<_>>::new();
    for it in &report.unanswered {
        by_error.entry(it.error).or_default().push(it.node);
    }
    let rows = by_error.into_iter().flat_map(|(error, nodes)| {
        let mut error = error.to_owned();
        let row = |names: &[&str]| vec![names.join(","), std::mem::take(&mut error)];
        let mut rows = Vec::from_iter(nodes.chunks(MAX_NAMES).take(MAX_SILENT_ROWS).map(row));
        let more = nodes.len().saturating_sub(MAX_NAMES * MAX_SILENT_ROWS);
        rows.extend((more > 0).then(|| vec![format!("and {more} more"), String::new()]));
        rows
    });
    rows.collect()
}

fn list<'a>(names: impl Iterator<Item = &'a str>, count: usize) -> String {
    let first = Vec::from_iter(names.take(MAX_NAMES)).join(",");
    match count.saturating_sub(MAX_NAMES) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// Escapes controls, and the invisible characters that reorder or hide text on a terminal.
pub fn printable(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\'' | '\\' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}
