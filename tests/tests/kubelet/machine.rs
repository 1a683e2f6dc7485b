//! A lab node's kubelet and containerd, on a root of their own.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lb_tests::{Daemon, Family, Host, Node, agent_binary, eventually};
use lb_tests::{lab_path, output_of, tool, write_file};
use serde_json::{Value, json};

use crate::cgroups::Cgroups;
use crate::cluster::{PATIENCE, must};
use crate::package;

const PROGRAMS: [&str; 8] = [
    "kubelet",
    "containerd",
    "containerd-shim-runc-v2",
    "runc",
    "bridge",
    "host-local",
    "loopback",
    "coredns",
];

const FILES: [(&str, &str); 7] = [
    (
        "etc/containerd.toml",
        include_str!("fixtures/containerd.toml"),
    ),
    ("etc/kubelet.yaml", include_str!("fixtures/kubelet.yaml")),
    ("etc/hosts", "127.0.0.1 localhost\n"),
    ("etc/resolv.conf", ""),
    ("etc/passwd", "root:x:0:0::/:/bin/sh\n"),
    ("etc/os-release", "PRETTY_NAME=lab\n"),
    ("etc/machine-id", "00000000000000000000000000000001\n"),
];

/// The lab numbers its own pods, on the same bridge, from the bottom of the node's range.
const FIRST_POD: usize = 100;

pub struct Machine {
    host: Host,
    root: PathBuf,
    bpffs: PathBuf,
    daemon: Arc<Daemon>,
    cgroups: Cgroups,
}

impl Machine {
    /// Starts it. Does not wait for it.
    pub fn boot(node: &Node) -> Self {
        let (root, bpffs) = (lab_path(node.name()).join("root"), node.agent().bpffs());
        for (path, contents) in FILES {
            write_file(root.join(path), contents);
        }
        write_file(
            root.join("etc/cni/net.d/lab.conflist"),
            cni(node).to_string(),
        );
        copy_kubeconfig("admin.kubeconfig", &root, "/etc/kubernetes");
        for folder in [&root.join("etc/kubernetes/manifests"), &bpffs] {
            fs::create_dir_all(folder).expect("make a folder");
        }

        let cgroups = Cgroups::create(node);
        let flag = |name, path: &Path| format!("--{name}={}", path.display());
        let [v4, v6] = node.addresses().both();
        let mut args = vec![
            format!("--hostname={}", node.name()),
            flag("root", &root),
            flag("bpffs", &bpffs),
            flag("cgroup", &node.cgroup_root().join("daemons")),
            "--daemon=containerd --config=/etc/containerd.toml".to_owned(),
            format!(
                "--daemon=kubelet --config=/etc/kubelet.yaml \
                 --kubeconfig=/etc/kubernetes/kubeconfig --node-ip={v4},{v6}"
            ),
        ];
        args.extend(cgroups.roots().map(|root| flag("cgroup-root", root)));
        args.extend(PROGRAMS.map(|name| flag("program", &tool(name))));
        Self {
            daemon: node.spawn(Path::new(env!("CARGO_BIN_EXE_lab-machine")), args),
            host: Host::clone(node),
            root,
            bpffs,
            cgroups,
        }
    }

    pub fn import_images(&self) {
        eventually("containerd listens", PATIENCE, || {
            assert!(self.daemon.is_running(), "{}", self.daemon.log());
            self.socket().exists()
        });
        for image in [tool("busybox.oci.tar"), package::image()] {
            must(self.ctr(&["images", "import", image.to_str().unwrap()]));
        }
    }

    /// Ends every process and forgets every pin, as a loss of power does. The disk stays.
    pub fn switch_off(&self) {
        self.daemon.kill();
        self.cgroups.reset();
        fs::remove_dir_all(self.bpffs.join("holdfast")).expect("remove the pins");
        fs::remove_dir_all(self.path("/run")).expect("empty /run");
    }

    pub fn switch_on(&self) {
        self.daemon.start();
    }

    /// Where the test sees one of the machine's files.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.root.join(inside.trim_start_matches('/'))
    }

    /// Where the test sees the machine's `/sys/fs/bpf`.
    pub fn bpffs(&self) -> &Path {
        &self.bpffs
    }

    /// Puts the credentials of a proxy where the static pod expects them.
    pub fn add_proxy_kubeconfig(&self) {
        copy_kubeconfig("kubeconfig", &self.root, "/etc/holdfast");
    }

    /// Runs `lb-agent` on the node, outside any pod.
    pub fn lb_agent(&self, args: &[&str]) -> Result<String, String> {
        let mut command = self.host.command(agent_binary());
        command.env("HOLDFAST_STATE_DIR", self.path("/var/lib/holdfast"));
        output_of(command.args(args), "")
    }

    /// The id of the agent's running container.
    pub fn agent_container(&self) -> Option<String> {
        let filter = r#"labels."io.kubernetes.container.name"==agent"#;
        let agents = must(self.ctr(&["containers", "list", "--quiet", filter]));
        let tasks = must(self.ctr(&["tasks", "list"]));
        let is_running = |id: &&str| {
            let mut tasks = tasks.lines();
            tasks.any(|task| task.starts_with(id) && task.contains("RUNNING"))
        };
        agents.lines().find(is_running).map(str::to_owned)
    }

    pub fn kill_container(&self, id: &str) {
        must(self.ctr(&["tasks", "kill", "--signal=KILL", id]));
    }

    fn ctr(&self, args: &[&str]) -> Result<String, String> {
        let mut ctr = self.host.command(tool("ctr"));
        ctr.arg("--address").arg(self.socket());
        output_of(ctr.arg("--namespace=k8s.io").args(args), "")
    }

    fn socket(&self) -> PathBuf {
        self.path("/run/containerd/containerd.sock")
    }

    /// The ends of its daemons' and its containers' logs. Never panics.
    pub fn describe(&self) -> String {
        let children = |folder: PathBuf| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.map(|entry| entry.path())
        };
        let logs = children(self.path("/var/log/pods"))
            .flat_map(children)
            .flat_map(children)
            .map(|log| tail(log.display(), &fs::read_to_string(&log).unwrap_or_default()));
        tail(self.host.name(), &self.daemon.log()) + &logs.collect::<String>()
    }
}

impl Drop for Machine {
    /// Its cgroups can go only once they are empty.
    fn drop(&mut self) {
        self.daemon.kill();
    }
}

fn tail(name: impl std::fmt::Display, log: &str) -> String {
    let lines: Vec<_> = log.lines().collect();
    let tail = &lines[lines.len().saturating_sub(25)..];
    format!("--- log of {name}\n{}\n", tail.join("\n"))
}

fn cni(node: &Node) -> Value {
    let manifest = node.manifest();
    let range = |family: Family| {
        let subnet = manifest["spec"]["podCIDRs"][family as usize].as_str();
        let subnet: ipnet::IpNet = subnet.unwrap().parse().unwrap();
        json!([{ "subnet": subnet, "rangeStart": subnet.hosts().nth(FIRST_POD) }])
    };
    json!({
        "cniVersion": "1.0.0",
        "name": "lab",
        "plugins": [{
            "type": "bridge",
            "bridge": "cni0",
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": { "type": "host-local", "ranges": Family::BOTH.map(range) },
        }],
    })
}

/// Copies one of the lab's kubeconfigs, with the authority that it names, into a machine's folder.
fn copy_kubeconfig(name: &str, root: &Path, folder: &str) {
    let mut config: Value = serde_json::from_slice(&fs::read(lab_path(name)).unwrap()).unwrap();
    let authority = &mut config["clusters"][0]["cluster"]["certificate-authority"];
    let outside = root.join(&folder[1..]);
    write_file(
        outside.join("ca.crt"),
        fs::read(authority.as_str().unwrap()).unwrap(),
    );
    *authority = format!("{folder}/ca.crt").into();
    write_file(outside.join("kubeconfig"), config.to_string());
}
