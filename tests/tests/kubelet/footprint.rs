//! What Holdfast may leave on a node.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use lb_tests::{Node, SETTLE, eventually, output_of};
use serde_json::Value;

use crate::cluster::must;
use crate::machine::Machine;

#[derive(Debug, PartialEq)]
pub struct Footprint {
    pub pins: BTreeSet<String>,
    pub has_state: bool,
    pub cgroup_programs: String,
    /// Other than a device's default.
    pub qdiscs: BTreeSet<String>,
}

impl Footprint {
    pub fn of((node, machine): (&Node, &Machine)) -> Self {
        let mut pins = names(machine.bpffs());
        pins.extend(names(&machine.bpffs().join("holdfast")));
        let qdiscs = node.run("tc qdisc show");
        let qdiscs = qdiscs.lines().filter(|line| !line.contains("noqueue"));
        Self {
            pins,
            has_state: machine.path("/var/lib/holdfast").exists(),
            cgroup_programs: node.run(&format!(
                "bpftool cgroup show {}",
                node.cgroup_root().display()
            )),
            qdiscs: qdiscs.map(str::to_owned).collect(),
        }
    }
}

/// The kernel's ids of a node's pinned links. A link whose pin has gone could still be attached.
pub struct Links<'a>(&'a Node, Vec<u64>);

impl<'a> Links<'a> {
    pub fn of((node, machine): (&'a Node, &Machine)) -> Self {
        let folder = machine.bpffs().join("holdfast");
        let pins = names(&folder)
            .into_iter()
            .map(|name| (folder.join(&name), name));
        let links = pins.filter(|(path, name)| name.starts_with("link_") && path.is_file());
        let id = |(path, _): (std::path::PathBuf, _)| {
            let link = must(show_link(node, &["pinned", path.to_str().unwrap()]));
            serde_json::from_str::<Value>(&link).unwrap()["id"]
                .as_u64()
                .unwrap()
        };
        let ids: Vec<_> = links.map(id).collect();
        assert!(!ids.is_empty(), "{} has no links", node.name());
        Self(node, ids)
    }

    pub fn expect_gone(&self) {
        for id in &self.1 {
            eventually(&format!("link {id} is gone"), SETTLE, || {
                show_link(self.0, &["id", &id.to_string()]).is_err()
            });
        }
    }
}

fn show_link(node: &Node, which: &[&str]) -> Result<String, String> {
    let mut bpftool = node.command("bpftool");
    output_of(bpftool.args(["--json", "link", "show"]).args(which), "")
}

fn names(folder: &Path) -> BTreeSet<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.file_name().display().to_string())
        .collect()
}
