//! The manual's reference pages say what the agent does.

use std::collections::BTreeSet;

use lb_tests::{Lab, Source};

use crate::{lb_agent, text};

const CONFIGURATION: &str = include_str!("../../../docs/configuration.md");
const METRICS: &str = include_str!("../../../docs/metrics.md");

/// The cells of the table rows whose first cell is code that starts with `prefix`.
fn rows<'a>(page: &'a str, prefix: &str) -> Vec<Vec<&'a str>> {
    let rows = page
        .lines()
        .filter(|line| line.starts_with(&format!("| `{prefix}")));
    rows.map(|row| {
        row.split(" | ")
            .map(|cell| cell.trim_matches(['|', ' ', '`']))
            .collect()
    })
    .collect()
}

#[test]
fn every_flag_has_its_variable_and_its_row_with_the_right_default() {
    let (before, rest) = CONFIGURATION.split_once("\n## The allocator").unwrap();
    let (allocator, after) = rest.split_once("\n## ").unwrap();
    expect_flags("run", &[before, after].join("\n"));
    expect_flags("allocate", allocator);
}

fn expect_flags(command: &str, page: &str) {
    let help = lb_agent(&[command, "--help"], b"").stdout;
    let mut documented = rows(page, "--");
    for entry in text(&help).split("\n      --").skip(1) {
        let name = entry.split_whitespace().next().unwrap();
        let variable = format!("[env: HOLDFAST_{}=]", name.to_uppercase().replace('-', "_"));
        assert!(entry.contains(&variable), "--{name} lacks {variable}");

        let row = documented
            .iter()
            .position(|row| row[0].split(' ').next() == Some(&format!("--{name}")));
        let row = documented.remove(row.unwrap_or_else(|| panic!("--{name} is not documented")));
        let default = entry
            .split_once("[default: ")
            .map_or("none", |(_, rest)| rest.split(']').next().unwrap());
        assert_eq!(row[1], default, "the default of --{name}");
    }
    assert_eq!(
        documented,
        Vec::<Vec<&str>>::new(),
        "documented, but no flags"
    );
}

#[test]
fn every_command_has_an_example_and_completions() {
    let completions = lb_agent(&["completions", "bash"], b"").stdout;
    for command in [
        "run", "plan", "status", "services", "backends", "explain", "flows", "trace", "health",
        "doctor", "bundle", "cleanup", "allocate",
    ] {
        assert!(
            text(&lb_agent(&[command, "--help"], b"").stdout)
                .contains(&format!("  lb-agent {command}")),
            "{command}"
        );
        assert!(
            text(&completions).contains(&format!(",{command})")),
            "{command}"
        );
    }
}

#[test]
fn every_metric_has_its_row() {
    let lab = Lab::builder().nodes(1).source(Source::Files).start();
    let scrape = lab.node(0).run("curl -s http://127.0.0.1:10249/metrics");
    let served: BTreeSet<_> = scrape
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        .collect();
    let documented = rows(METRICS, "holdfast_").into_iter().map(|row| row[0]);
    let by_default: BTreeSet<_> = documented
        .filter(|name| !name.starts_with("holdfast_service_") && *name != "holdfast_address_held")
        .collect();
    assert_eq!(served, by_default);
}
