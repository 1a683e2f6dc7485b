//! From manifests to what would be programmed.

use std::os::unix::process::CommandExt;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::{lb_agent, text};

pub const SHOP: &str = include_str!("fixtures/shop.yaml");

pub fn plan(manifests: impl AsRef<[u8]>, format: &str) -> Output {
    lb_agent(
        &[
            "plan",
            "--from-file",
            "/dev/stdin",
            "--node-name",
            "worker-1",
            "-o",
            format,
        ],
        manifests.as_ref(),
    )
}

#[test]
fn the_table_shows_every_rule_at_work() {
    let output = plan(SHOP, "table");
    assert_eq!(text(&output.stdout), include_str!("fixtures/shop.txt"));
    assert_eq!(text(&output.stderr), "");
}

#[test]
fn the_json_keeps_its_fields() {
    let plan: Value = serde_json::from_slice(&plan(SHOP, "json").stdout).unwrap();
    let frontends = plan["frontends"].as_array().unwrap();
    let balancer = frontends
        .iter()
        .find(|frontend| frontend["kind"] == "LoadBalancer");
    let expected = json!({
        "service": "shop/web", "kind": "LoadBalancer", "address": "203.0.113.7", "port": 80, "protocol": "TCP",
        "masquerade": "never", "affinitySeconds": 10_800, "sourceRanges": ["198.51.100.0/24"],
        "backends": ["10.244.1.5:8080"], "action": "forward", "failOpen": false,
        "inside": {"backends": ["10.244.2.6:9090"], "action": "forward", "failOpen": false},
        "directReturn": false,
    });
    assert_eq!(balancer, Some(&expected));
    assert_eq!(plan["unsupported"], json!([]));
    assert_eq!(plan["conflicts"][0]["loser"], "default/logs");
    assert_eq!(plan["healthChecks"][0]["localEndpointsV4"], 0);
}

#[test]
fn it_reads_a_folder_and_needs_no_privileges() {
    const NOBODY: u32 = 65_534;
    let folder = tempfile::tempdir().unwrap();
    let write =
        |name: &str, contents: &str| std::fs::write(folder.path().join(name), contents).unwrap();
    for (number, document) in SHOP.split("---\n").enumerate() {
        write(&format!("{number}.yml"), document);
    }
    write("README.md", "{ not YAML");
    write(".0.yaml.swp.yaml", "{ not YAML");
    // The checkout may lie where only its owner can go.
    let program = folder.path().join("lb-agent");
    assert!(
        Command::new("cp")
            .arg(lb_tests::agent_binary())
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    assert!(
        Command::new("chmod")
            .args(["-R", "a+rX"])
            .arg(folder.path())
            .status()
            .unwrap()
            .success()
    );

    let mut command = Command::new(program);
    // The quick tier runs this test as a user who has no privileges to give up.
    if nix::unistd::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.args(["plan", "--node-name", "worker-1", "--from-file"]);
    let output = command.arg(folder.path()).output().unwrap();
    assert_eq!(
        text(&output.stdout),
        include_str!("fixtures/shop.txt"),
        "{}",
        text(&output.stderr)
    );
}
