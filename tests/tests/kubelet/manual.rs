//! Every command in the manual's `sh` blocks runs on a node of a real cluster, or is excused here.

use std::fs;
use std::path::PathBuf;

use lb_tests::{lab_path, output_of, write_file};

use crate::cluster::{Cluster, WORKER};
use crate::package::{self, repository};

/// Commands with these words are not run.
const EXCUSED: [&str; 11] = [
    // They build the project, or are the tests themselves.
    "cargo ",
    "rustup ",
    // The lab has no registry and no systemd.
    "skopeo ",
    "systemctl ",
    "install lb-agent",
    "install -m",
    "echo HOLDFAST_",
    // The lab itself imports the image, and the test of migration runs the others.
    "ctr -n",
    "agent=null",
    "kube-proxy --cleanup",
    "lb-agent doctor --chart-values",
];

/// Commands that would change the cluster or never end, and the flag that has them only checked.
/// Other tests carry them out.
const REHEARSED: [(&str, &str); 8] = [
    ("helm install ", "--dry-run=server"),
    ("helm upgrade ", "--dry-run=server"),
    ("helm uninstall ", "--dry-run"),
    ("kubectl expose ", "--dry-run=client"),
    ("kubectl label ", "--dry-run=server"),
    (" create secret ", "--dry-run=server"),
    (" delete pods ", "--dry-run=server"),
    ("lb-agent run ", "--help"),
];

pub fn its_commands_run(cluster: &Cluster) {
    let (node, machine) = (cluster.lab.node(WORKER), &cluster.machines[WORKER]);
    let path = |path: PathBuf| path.display().to_string();
    let placeholders = [
        ("target/dist", path(repository().join("target/dist"))),
        ("helm/holdfast", path(repository().join("helm/holdfast"))),
        (
            "./chart",
            path(repository().join("helm/holdfast")) + " --set cleanup=true",
        ),
        ("/usr/local/bin", path(lab_path("home"))),
        ("/sys/fs/bpf", path(machine.bpffs().to_owned())),
        ("CHART", path(package::chart())),
        ("NODE", node.name().to_owned()),
        ("REGISTRY", "localhost".to_owned()),
        ("shop/web", "default/web".to_owned()),
        (" --watch", String::new()),
    ];
    write_file("home/values.json", "{}");

    let mut failures = Vec::new();
    let blocks = blocks();
    assert!(blocks.len() > 20, "the manual has been misread");
    for block in blocks {
        let mut script = String::from_iter(block.lines().filter_map(to_run));
        for (placeholder, value) in &placeholders {
            script = script.replace(placeholder, value);
        }
        let mut shell = node.command("bash");
        cluster
            .as_administrator(&mut shell)
            .current_dir(lab_path("home"))
            .env("HOLDFAST_STATE_DIR", machine.path("/var/lib/holdfast"))
            .env("HOLDFAST_BPFFS", machine.bpffs().join("holdfast"))
            .env("HOLDFAST_CGROUP_ROOT", node.cgroup_root())
            .args(["-eo", "pipefail", "-c", &script]);
        failures.extend(output_of(&mut shell, "").err());
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

/// With continued lines joined.
fn blocks() -> Vec<String> {
    let docs = fs::read_dir(repository().join("docs")).unwrap();
    let pages = docs.map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let mut blocks = Vec::new();
    for page in pages.chain([repository().join("README.md")]) {
        let text = fs::read_to_string(page).unwrap().replace("\\\n", " ");
        let block = |rest: &str| rest.split_once("```").unwrap().0.to_owned();
        blocks.extend(text.split("```sh\n").skip(1).map(block));
    }
    blocks
}

fn to_run(line: &str) -> Option<String> {
    let line = line.split("  # ").next()?.trim();
    if EXCUSED.iter().any(|words| line.contains(words)) {
        return None;
    }
    let rehearsed = REHEARSED.iter().find(|(words, _)| line.contains(words));
    Some(format!(
        "{line} {}\n",
        rehearsed.map_or("", |(_, flag)| flag)
    ))
}
