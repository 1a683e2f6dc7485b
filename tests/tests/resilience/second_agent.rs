//! A node has one agent, whatever flags another is given.

use std::fs;

use lb_tests::{Proxy, agent_binary, lab_path, output_of};
use serde_json::Value;

use crate::world::{World, from_files};

#[test]
fn it_is_refused_and_told_of_the_first() {
    let w = World::without_agent(from_files());
    let (other, manifests) = (lab_path("bpf/other"), lab_path("none"));
    fs::create_dir(&manifests).unwrap();
    let flags = [
        format!("--cgroup-root={}", w.here().cgroup_root().display()),
        format!("--from-file={}", manifests.display()),
    ];
    let refusal = || {
        let mut command = w.here().command("timeout");
        command
            .arg("10")
            .arg(agent_binary())
            .arg("run")
            .args(&flags);
        command
            .arg("--bpffs")
            .arg(&other)
            .arg("--state-dir")
            .arg(lab_path("elsewhere"));
        output_of(&mut command, "").unwrap_err()
    };
    let pins = w.here().agent().bpffs().display().to_string();

    for first in [Proxy::released_with(&[]), Proxy::holdfast()] {
        w.here().start_proxy(first.clone());
        w.here().wait_for_proxy();
        let error = refusal();
        assert!(
            error.contains("an agent is running") && error.contains(&pins),
            "{error}"
        );
        assert!(!other.exists());
        if first == Proxy::holdfast() {
            w.here().proxy().pause();
            let (error, process) = (
                refusal(),
                format!("process {}", w.here().proxy().pid().unwrap()),
            );
            assert!(error.contains(&process), "{error}");
        }
        w.here().proxy().kill();
    }
}

#[test]
fn what_one_has_left_is_reported_and_can_be_removed_beside_the_agent() {
    let w = World::start(from_files(), &[]);
    w.here().proxy().stop();
    let other = lab_path("bpf/other");
    fs::rename(w.here().agent().bpffs(), &other).unwrap();
    w.start_agent(&[]);
    let cure = format!("lb-agent cleanup --bpffs {}", other.display());
    let problems = || w.here().agent().json::<Value>("status")["problems"].to_string();
    assert!(problems().contains(&cure), "{}", problems());
    let mut doctor = w.here().agent().command();
    doctor
        .arg("doctor")
        .arg("--bpffs")
        .arg(w.here().agent().bpffs());
    let findings = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
    assert!(findings.contains(&cure), "{findings}");

    let before = w.inventory();
    w.here()
        .agent()
        .try_run(&["cleanup", "--bpffs", other.to_str().unwrap()])
        .unwrap();
    assert!(!other.exists());
    assert_eq!((problems(), w.inventory()), ("[]".to_owned(), before));
    w.move_web_to(&w.backends[..1]);
    w.servers[1..].iter().for_each(|server| server.stop());
    w.traffic().finish();
}
