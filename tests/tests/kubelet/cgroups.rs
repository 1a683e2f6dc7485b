//! The cgroups that a node's kubelet takes for the roots of its machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use lb_tests::{Node, SETTLE, remove_cgroup, sweep_cgroups};

/// The node's own cgroup in v2, and a new one in each v1 hierarchy.
pub struct Cgroups {
    v2: PathBuf,
    v1: Vec<PathBuf>,
}

impl Cgroups {
    pub fn create(node: &Node) -> Self {
        let v2 = node.cgroup_root().to_owned();
        let lab = v2.parent().expect("a node's cgroup is in its lab's");
        switch_controllers(lab, '+');

        let name = format!("{}-{}", lab.file_name().unwrap().display(), node.name());
        let mut cgroups = Self { v2, v1: Vec::new() };
        for parent in own_v1_cgroups() {
            sweep_cgroups(&parent);
            let cgroup = parent.join(&name);
            fs::create_dir(&cgroup).expect("make a cgroup");
            cgroups.v1.push(cgroup.clone());
            // A new cpuset has no processors, and so admits no process.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                if let Ok(value) = fs::read(parent.join(file)) {
                    fs::write(cgroup.join(file), value).expect("fill a cpuset");
                }
            }
        }
        cgroups
    }

    pub fn roots(&self) -> impl Iterator<Item = &PathBuf> {
        self.v1.iter().chain([&self.v2])
    }

    /// Waits until the pods of a machine that was switched off have gone, and undoes what its
    /// kubelet did.
    pub fn reset(&self) {
        self.roots()
            .for_each(|root| remove_when_empty(&root.join("kubepods")));
        switch_controllers(&self.v2, '-');
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        self.v1.iter().for_each(|cgroup| remove_when_empty(cgroup));
    }
}

/// Hands a v2 cgroup's controllers to its children, or takes them back.
fn switch_controllers(cgroup: &Path, sign: char) {
    for controller in read(cgroup.join("cgroup.controllers")).split_whitespace() {
        let change = format!("{sign}{controller}");
        fs::write(cgroup.join("cgroup.subtree_control"), change).expect("switch a controller");
    }
}

/// New cgroups go below these, so that any limit on the tests holds for the nodes too.
fn own_v1_cgroups() -> Vec<PathBuf> {
    let (mounts, own) = (read("/proc/self/mounts"), read("/proc/self/cgroup"));
    let folder = |line: &str| {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let controller = controllers.split(',').next()?;
        mounts
            .lines()
            .find_map(|mount| match mount.split(' ').collect::<Vec<_>>()[..] {
                [_, at, "cgroup", options, ..] if options.split(',').any(|o| o == controller) => {
                    Some(PathBuf::from(format!("{at}{path}")))
                }
                _ => None,
            })
    };
    own.lines().filter_map(folder).collect()
}

/// A killed process keeps its cgroup busy until it has exited.
fn remove_when_empty(cgroup: &Path) {
    let start = Instant::now();
    while let Err(error) = remove_cgroup(cgroup)
        && cgroup.exists()
    {
        if start.elapsed() > SETTLE {
            return eprintln!("cannot remove {}: {error}", cgroup.display());
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).expect("read a kernel file")
}
