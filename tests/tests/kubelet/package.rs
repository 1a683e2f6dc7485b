//! The files that `cargo xtask dist` makes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{Lab, Proxy, SETTLE, agent_binary, eventually, lab_path, output_of};

use crate::cluster::{MASTER, WORKER, must};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn chart() -> PathBuf {
    file(&format!("holdfast-{VERSION}.tgz"))
}

/// One of the values files.
pub fn values(name: &str) -> PathBuf {
    repository().join(format!("helm/values/{name}.yaml"))
}

pub fn image() -> PathBuf {
    file(&format!("holdfast-{VERSION}-linux-amd64.oci.tar"))
}

/// Unpacks the tarball among the lab's files and returns its folder.
pub fn unpack() -> PathBuf {
    let name = format!("holdfast-{VERSION}-linux-amd64");
    extract(&name, &lab_path(""));
    lab_path(name)
}

/// The same, for the kubectl plugin.
pub fn unpack_plugin() -> PathBuf {
    let folder = lab_path("plugin");
    fs::create_dir_all(&folder).unwrap();
    extract_plugin(&folder);
    folder
}

pub fn extract_plugin(folder: &Path) {
    extract(&format!("kubectl-holdfast-{VERSION}-linux-amd64"), folder);
}

fn extract(name: &str, folder: &Path) {
    let mut tar = Command::new("tar");
    tar.arg("-xf").arg(file(&format!("{name}.tar.gz")));
    must(output_of(tar.current_dir(folder), ""));
}

fn file(name: &str) -> PathBuf {
    let path = repository().join("target/dist").join(name);
    assert!(path.exists(), "{name} is missing: run `cargo xtask dist`");
    path
}

#[test]
fn the_checksums_are_right() {
    let sums = file("SHA256SUMS");
    let mut check = Command::new("sha256sum");
    check.current_dir(sums.parent().unwrap());
    assert_eq!(
        must(output_of(check.arg("--check").arg(&sums), ""))
            .lines()
            .count(),
        fs::read_dir(sums.parent().unwrap()).unwrap().count() - 1
    );
}

#[test]
fn the_agent_needs_no_library_of_the_node() {
    let root = tempfile::tempdir().unwrap();
    // A file that this process wrote could still be open in another test's child, and so not run.
    let mut copy = Command::new("cp");
    must(output_of(
        copy.arg(agent_binary()).arg(root.path().join("lb-agent")),
        "",
    ));
    let mut chroot = Command::new("chroot");
    let version = output_of(chroot.arg(root.path()).args(["/lb-agent", "--version"]), "");
    assert_eq!(must(version), format!("lb-agent {VERSION}\n"));
}

#[test]
fn the_tarballs_agent_outlives_the_master() {
    let lab = Lab::builder().nodes(2).proxy(Proxy::None).start();
    let (folder, worker) = (unpack(), lab.node(WORKER));
    assert!(
        fs::read(folder.join("lb-agent")).unwrap() == fs::read(agent_binary()).unwrap(),
        "the tarball has another agent than the one under test: run `cargo xtask dist`"
    );

    let client = worker.pod("client");
    let backends = [("near", WORKER), ("far", MASTER)].map(|(name, node)| lab.node(node).pod(name));
    backends.iter().for_each(|backend| _ = backend.serve(8080));
    let web = lab.service("web").port(Tcp, 80, 8080);
    lab.apply(&web);
    lab.apply(&web.slices(&backends));

    let flag = |name, path: &Path| format!("--{name}={}", path.display());
    let args = vec![
        "--ignore-environment".to_owned(),
        flag("chdir", &folder),
        "./lb-agent".to_owned(),
        "run".to_owned(),
        "--conntrack-max-per-core=0".to_owned(),
        format!("--node-name={}", worker.name()),
        flag("kubeconfig", &lab_path("kubeconfig")),
        flag("state-dir", &worker.agent().state_dir()),
        flag("bpffs", &worker.agent().bpffs()),
        flag("cgroup-root", worker.cgroup_root()),
    ];
    worker.spawn(Path::new("env"), args);

    let frontend = web.cluster_ip(V4, 80);
    let server = || client.ask(Tcp, frontend).map(|answer| answer.server);
    for name in ["near", "far"] {
        eventually("each backend answers", SETTLE, || {
            server().as_deref() == Ok(name)
        });
    }
    worker.agent().wait_for_nodes(1);
    lab.node(MASTER).cut();
    eventually("the master's backend is evicted", SETTLE, || {
        worker.agent().programmed_backends(frontend) == [backends[0].port(V4, 8080)].into()
    });
    assert_eq!(server().as_deref(), Ok("near"));
}
