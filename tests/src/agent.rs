//! Looking at Holdfast on a node with the tools that an operator has.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;

use lb_common::ClusterIp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::system::{lab_path, output_of};
use crate::{Addresses, Node, Pod, SETTLE, eventually};

/// Holdfast's files, maps and commands on one node.
#[derive(Clone, Copy)]
pub struct Agent<'a>(&'a Node);

/// An entry of `lb-agent backends`.
#[derive(Clone, Debug, Deserialize)]
pub struct BackendStatus {
    pub address: IpAddr,
    pub port: u16,
    pub protocol: String,
    pub node: Option<String>,
    pub state: String,
    pub reason: Option<String>,
    pub services: Vec<String>,
}

impl<'a> Agent<'a> {
    pub(crate) fn of(node: &'a Node) -> Self {
        Self(node)
    }

    pub fn state_dir(self) -> PathBuf {
        lab_path(self.0.name()).join("state")
    }

    /// The folder of its pins.
    pub fn bpffs(self) -> PathBuf {
        lab_path("bpf").join(self.0.name())
    }

    /// The node's `lb-agent`, without arguments.
    pub fn command(self) -> Command {
        self.0.command(self.0.agent_binary())
    }

    /// Runs an `lb-agent` subcommand against the node's state folder, and returns its output.
    pub fn try_run(self, args: &[&str]) -> Result<String, String> {
        let mut command = self.command();
        output_of(
            command.args(args).arg("--state-dir").arg(self.state_dir()),
            "",
        )
    }

    /// The JSON output of a subcommand such as `status`.
    pub fn json<T: DeserializeOwned>(self, subcommand: &str) -> T {
        parse(self.try_run(&[subcommand, "-o", "json"]))
    }

    pub fn backends(self) -> Vec<BackendStatus> {
        self.json("backends")
    }

    /// The problems that `status` reports.
    pub fn problems(self) -> Vec<String> {
        Vec::deserialize(&self.json::<Value>("status")["problems"]).expect("a list of texts")
    }

    /// Waits until `status` reports a problem that has all these words.
    #[track_caller]
    pub fn wait_for_problem(self, words: &[&str]) {
        eventually(&format!("status says {words:?}"), 3 * SETTLE, || {
            let problems = self.problems();
            let is_it = |problem: &String| words.iter().all(|word| problem.contains(word));
            problems.iter().any(is_it).then_some(()).ok_or(problems)
        });
    }

    /// `lb-agent doctor`, told where the node's things are.
    pub fn doctor(self) -> Command {
        let mut command = self.command();
        command
            .args(["doctor", "--cgroup-root"])
            .arg(self.0.cgroup_root());
        command.arg("--bpffs").arg(self.bpffs());
        command.arg("--state-dir").arg(self.state_dir());
        command
    }

    /// Runs `lb-agent cleanup`.
    pub fn cleanup(self) {
        let bpffs = format!("--bpffs={}", self.bpffs().display());
        self.try_run(&["cleanup", &bpffs])
            .unwrap_or_else(|error| panic!("{error}"));
    }

    /// Removes what a reboot would. Unlike `cleanup`, that spares the snapshot.
    pub fn lose_kernel_state(self) {
        let (state, aside) = (self.state_dir(), self.state_dir().with_extension("aside"));
        fs::rename(&state, &aside).expect("set the state aside");
        self.cleanup();
        fs::rename(&aside, &state).expect("put the state back");
    }

    /// The entries of a pinned map as `bpftool` prints them: objects with a `key` and a `value`.
    pub fn dump(self, map: &str) -> Vec<Value> {
        // bpftool breaks off its JSON to mention an entry that was deleted while it was reading.
        let is_torn = |dump: &Result<String, String>| {
            dump.as_ref().is_ok_and(|text| text.contains("<no entry>"))
        };
        parse(eventually("the map is read whole", SETTLE, || {
            Some(self.bpftool_dump(map)).filter(|dump| !is_torn(dump))
        }))
    }

    /// The backends that the kernel has for a frontend's address and port.
    pub fn programmed_backends(self, frontend: SocketAddr) -> BTreeSet<SocketAddr> {
        let entries = self.dump("lb_backends");
        let entries = entries
            .iter()
            .filter(|entry| socket_address(&entry["key"]["frontend"]) == frontend);
        entries
            .map(|entry| socket_address(&entry["value"]))
            .collect()
    }

    /// Waits until the node's own sockets reach these ClusterIPs through the host link.
    #[track_caller]
    pub fn wait_for_routes(self, cluster_ips: Addresses) {
        let address = |entry: &Value| {
            let octets = <[u8; 16]>::deserialize(&entry["key"]["octets"]).ok()?;
            (entry["value"] == ClusterIp::ROUTED).then(|| Ipv6Addr::from(octets).to_canonical())
        };
        eventually("the ClusterIPs are routed", SETTLE, || {
            let routed: Vec<_> = self
                .dump("lb_cluster_ips")
                .iter()
                .filter_map(address)
                .collect();
            cluster_ips.both().iter().all(|ip| routed.contains(ip))
        });
    }

    /// The other nodes on its segment, as `status` lists them.
    pub fn peers(self) -> Vec<Value> {
        let status: Value = self.json("status");
        let peers = status["segment"]["peers"].as_array();
        peers.cloned().unwrap_or_default()
    }

    /// Waits until it hands flows to this many other nodes, instead of masquerading them.
    #[track_caller]
    pub fn wait_for_owners(self, count: usize) {
        eventually(
            &format!("{} knows its peers", self.0.name()),
            SETTLE,
            || {
                let peers = self.peers();
                let is_ready =
                    |peer: &&Value| peer["takesFlows"] == true && peer["presence"] == "running";
                let ready = peers.iter().filter(is_ready).count();
                (ready == count && self.dump("lb_owners").len() >= count)
                    .then_some(())
                    .ok_or(peers)
            },
        );
    }

    /// Waits until this many other nodes answer its probes, and so could be found silent.
    #[track_caller]
    pub fn wait_for_nodes(self, count: u8) {
        let what = format!("{count} nodes answer {}", self.0.name());
        eventually(&what, SETTLE, || {
            let found = self.0.metric("holdfast_answering_nodes");
            (found == f64::from(count)).then_some(()).ok_or(found)
        });
    }

    /// Whether both directions of a pod's device are hooked. Ingress is attached last.
    pub(crate) fn is_attached(self, pod: &Pod) -> bool {
        let has_pin = |name| {
            self.bpffs()
                .join(format!("{name}_{}", pod.ifindex()))
                .exists()
        };
        let filters = format!("tc filter show dev {} ingress", pod.device());
        has_pin("link_ingress")
            || has_pin("clsact_filters") && self.0.run(&filters).contains("lb_ingress")
    }

    /// Its verdicts and the contents of its backend map, one entry a line. Never panics.
    pub(crate) fn describe(self, most_lines: usize) -> String {
        let verdicts = self
            .0
            .proxy()
            .is_running()
            .then(|| self.try_run(&["backends"]));
        let verdicts = verdicts.map_or("not running".to_owned(), |text| {
            text.unwrap_or_else(|error| error)
        });
        let map = self.bpftool_dump("lb_backends").and_then(|text| {
            let entries: Vec<Value> =
                serde_json::from_str(&text).map_err(|error| error.to_string())?;
            let mut lines: Vec<_> = entries.iter().filter_map(describe_slot).collect();
            lines.sort();
            Ok(lines.concat())
        });
        let head = |text: &str| {
            text.split_inclusive('\n')
                .take(most_lines)
                .collect::<String>()
        };
        let (name, map) = (self.0.name(), map.unwrap_or_else(|error| error));
        format!(
            "--- backends on {name}\n{}--- lb_backends on {name}\n{}",
            head(&verdicts),
            head(&map)
        )
    }

    fn bpftool_dump(self, map: &str) -> Result<String, String> {
        let mut command = self.0.command("bpftool");
        output_of(
            command
                .args(["map", "dump", "pinned"])
                .arg(self.bpffs().join(map)),
            "",
        )
    }
}

fn parse<T: DeserializeOwned>(output: Result<String, String>) -> T {
    let text = output.unwrap_or_else(|error| panic!("{error}"));
    serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in {text}"))
}

fn describe_slot(entry: &Value) -> Option<String> {
    let (key, frontend) = (&entry["key"], &entry["key"]["frontend"]);
    let (from, to) = (
        try_socket_address(frontend)?,
        try_socket_address(&entry["value"])?,
    );
    let (protocol, audience, slot) = (&frontend["protocol"], &frontend["audience"], &key["slot"]);
    Some(format!(
        "{from} protocol {protocol} audience {audience} slot {slot} -> {to}\n"
    ))
}

fn socket_address(fields: &Value) -> SocketAddr {
    try_socket_address(fields).unwrap_or_else(|| panic!("no address and port in {fields}"))
}

fn try_socket_address(fields: &Value) -> Option<SocketAddr> {
    let octets = <[u8; 16]>::deserialize(&fields["address"]["octets"]).ok()?;
    Some(
        (
            Ipv6Addr::from(octets).to_canonical(),
            u16::deserialize(&fields["port"]).ok()?,
        )
            .into(),
    )
}
