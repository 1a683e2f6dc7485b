//! How verdicts leave a guest: as marked lines of JSON on its console.

use std::io::{BufRead, BufReader, Read};

use crate::harness::{Report, Verdict};

const MARK: &str = "the guest's verdict: ";

/// In the guest, sends a verdict.
pub(super) fn send(name: &str, verdict: Verdict) {
    // One write, so that no other output lands inside the line.
    let line = format!("{MARK}{}\n", serde_json::json!([name, verdict]));
    print!("{line}");
}

/// On the host, reports the verdicts and prints all else, until the console closes.
pub(super) fn relay(console: impl Read, report: Report) {
    for line in BufReader::new(console).split(b'\n') {
        let line = line.expect("read the console");
        let line = String::from_utf8_lossy(&line);
        match parse(&line) {
            Some((name, verdict)) => report(&name, verdict),
            None => println!("{}", line.trim_end()),
        }
    }
}

fn parse(line: &str) -> Option<(String, Verdict)> {
    serde_json::from_str(line.split_once(MARK)?.1).ok()
}
