//! `lb-agent` as a command: what it reads, what it prints, and whether the manual agrees.

mod aftermath;
mod doctor;
mod manifests;
mod manual;
mod plan;
mod preview;
mod tools;

use std::io::Write;
use std::process::{Command, Output, Stdio};

use lb_tests::agent_binary;

/// Runs a subcommand that needs no node, with `input` on its standard input.
fn lb_agent(args: &[&str], input: &[u8]) -> Output {
    let mut command = Command::new(agent_binary());
    command
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().expect("start lb-agent");
    // It may refuse the input before it has read all of it.
    let _ = child.stdin.take().expect("a pipe").write_all(input);
    child.wait_with_output().expect("wait for lb-agent")
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).expect("UTF-8")
}
