//! The cgroup v2 subtree of a lab. Socket hooks attach to a node's part of it and nowhere else.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::SETTLE;

const PREFIX: &str = "holdfast-lab-";

#[derive(Clone)]
pub(crate) struct Cgroup(PathBuf);

impl Cgroup {
    pub(crate) fn child(&self, name: &str) -> Self {
        let path = self.0.join(name);
        fs::create_dir_all(&path)
            .unwrap_or_else(|error| panic!("cannot make {}: {error}", path.display()));
        Self(path)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Makes `command` start in this cgroup.
    pub(crate) fn adopt(&self, command: &mut Command) {
        let procs = File::options()
            .write(true)
            .open(self.0.join("cgroup.procs"));
        let mut procs = procs.expect("open cgroup.procs");
        // SAFETY: the closure makes one system call and does not allocate.
        unsafe { command.pre_exec(move || procs.write_all(b"0")) };
    }

    pub(crate) fn set_frozen(&self, frozen: bool) {
        fs::write(self.0.join("cgroup.freeze"), if frozen { "1" } else { "0" })
            .expect("write cgroup.freeze");
    }
}

/// The top of a lab's subtree. Dropping it ends every process inside.
pub(crate) struct CgroupTree(Cgroup);

impl CgroupTree {
    pub(crate) fn create() -> Self {
        static LABS: AtomicUsize = AtomicUsize::new(0);

        let mount = mount_point();
        sweep_cgroups(&mount);
        let name = format!(
            "{PREFIX}{}-{}",
            process::id(),
            LABS.fetch_add(1, Ordering::Relaxed)
        );
        Self(Cgroup(mount).child(&name))
    }

    pub(crate) fn child(&self, name: &str) -> Cgroup {
        self.0.child(name)
    }
}

impl Drop for CgroupTree {
    fn drop(&mut self) {
        let path = self.0.path();
        let start = Instant::now();
        // A killed process keeps its cgroup busy until it has exited.
        while let Err(error) =
            fs::write(path.join("cgroup.kill"), "1").and_then(|()| remove_cgroup(path))
        {
            if start.elapsed() > SETTLE {
                return eprintln!("cannot remove {}: {error}", path.display());
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

fn mount_point() -> PathBuf {
    let mounts = fs::read_to_string("/proc/mounts").expect("read /proc/mounts");
    let found = mounts
        .lines()
        .find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, path, "cgroup2", ..] => Some(path.into()),
            _ => None,
        });
    found.expect("the lab needs a cgroup2 mount")
}

/// Removes what killed labs left behind. The kernel refuses to remove a cgroup that is in use.
pub fn sweep_cgroups(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.split('-').next());
        if owner.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
            // Another lab may be sweeping too.
            let _ = remove_cgroup(&entry.path());
        }
    }
}

/// Removes a cgroup and all below it.
pub fn remove_cgroup(cgroup: &Path) -> io::Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_cgroup(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}
