//! From the agents' output to the table.

use anyhow::anyhow;
use serde_json::{Value, json};

use super::*;
use crate::{table, tally::Tally};

/// The nodes are named `n0`, `n1` and so on. One whose output is text fails with that text.
fn tally(question: &Question, outputs: &[Value]) -> Tally {
    let mut tally = Tally::new(
        (0..outputs.len())
            .map(|index| format!("n{index}"))
            .collect(),
    );
    for (index, output) in outputs.iter().enumerate().rev() {
        let answer = match output.as_str() {
            Some(error) => Err(anyhow!("{error}")),
            None => question.read(output.to_string().as_bytes()),
        };
        tally.add(index, answer);
    }
    tally
}

fn text(question: &Question, outputs: &[Value]) -> String {
    let mut out = Vec::new();
    table::write(&tally(question, outputs).report(), &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

const BACKENDS: Question = Question::Backends {
    all_namespaces: false,
    namespace: None,
};

/// A backend for each state, as the first release prints them.
fn backends(states: &[&str]) -> Value {
    let backend = |(index, &state): (usize, &&str)| {
        json!({
            "address": format!("10.0.0.{index}"), "port": 80, "protocol": "TCP", "node": "m",
            "state": state, "reason": (state == "evicted").then_some("node_silent"),
            "evidence": "no probe passes", "services": [format!("team-{index}/web")],
        })
    };
    states.iter().enumerate().map(backend).collect()
}

#[test]
fn disagreement_comes_first_and_the_silent_are_named() {
    let mut outputs = vec![backends(&["healthy", "evicted", "evicted"]); 47];
    outputs.extend(vec![backends(&["healthy", "evicted", "healthy"]); 3]);
    outputs.extend([json!("it is off"), json!("it is off"), json!({})]);
    assert_eq!(
        text(&BACKENDS, &outputs),
        "\
The nodes disagree:
SUBJECT          RUNS ON  SERVICES    SAID BY               ANSWER
10.0.0.2:80/TCP  m        team-2/web  n0,n1,n2 and 44 more  evicted on 47 of 50 nodes: node_silent
                                                            (no probe passes)
                                      n47,n48,n49           healthy on 3 of 50 nodes

These nodes gave no answer:
n50,n51  it is off
n52      its answer cannot be read: invalid type: map, expected a sequence at line 1 column 0

The nodes agree:
SUBJECT          RUNS ON  SERVICES    SAID BY  ANSWER
10.0.0.1:80/TCP  m        team-1/web  all      evicted on 50 of 50 nodes: node_silent
                                               (no probe passes)
10.0.0.0:80/TCP  m        team-0/web  all      healthy on 50 of 50 nodes
"
    );
}

#[test]
fn a_node_without_an_opinion_contradicts_only_an_eviction() {
    for (one, other, expected) in [
        (&["healthy"][..], &["unknown"][..], false),
        (&["unprobeable"], &["unknown"], false),
        (&["evicted"], &["unknown"], true),
        (&["evicted"], &[], false),
    ] {
        let tally = tally(&BACKENDS, &[backends(one), backends(other)]);
        let disagreement = tally.report().subjects[0].disagreement;
        assert_eq!(disagreement, expected, "{one:?} and {other:?}");
    }
}

#[test]
fn the_namespace_narrows_backends_and_completes_a_name() {
    let mut question = BACKENDS;
    question.place(Some("team-1"), "default");
    let tally = tally(&question, &[backends(&["healthy", "healthy"])]);
    let subjects = Vec::from_iter(tally.report().subjects.iter().map(|it| it.subject));
    assert_eq!(subjects, ["10.0.0.1:80/TCP"]);
    question.place(Some("team"), "default");
    let nothing = text(&question, &[backends(&["healthy"])]);
    assert_eq!(nothing, "No node has anything to show.\n");

    for (name, asked, expected) in [
        ("web", None, "context/web"),
        ("web", Some("flag"), "flag/web"),
        ("own/web", Some("flag"), "own/web"),
    ] {
        let service = service_name(name).unwrap();
        let mut question = Question::Explain { service };
        question.place(asked, "context");
        assert_eq!(question.command().last().unwrap(), expected);
    }
    for name in ["", "--help", "a/", "a/b/c", "a b"] {
        assert!(service_name(name).is_err(), "{name}");
    }
}

#[test]
fn an_error_of_doctor_fails_the_command_and_stays_text() {
    let output = |severity| json!([{ "check": "kernel", "severity": severity, "finding": "a\tb\n\u{1b}[2J\u{202e}", "cure": null }]);
    let judge =
        |outputs: &[Value]| Question::Doctor.judge(&tally(&Question::Doctor, outputs).report());
    assert!(judge(&[output("ok"), output("warning")]).is_ok());
    assert!(judge(&[output("ok"), output("error")]).is_err());
    let table = text(&Question::Doctor, &[output("error")]);
    assert!(
        table.ends_with("error on 1 of 1 nodes: a\\tb\\n\\u{1b}[2J\\u{202e}\n"),
        "{table}"
    );
}
