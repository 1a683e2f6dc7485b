//! A private `/run`, which holds every file and mount of a lab.
//!
//! The kernel frees it with the last thread or process that sees it, so named network namespaces
//! and BPF pins cannot outlive a test, even one that is killed.

use std::fs;
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::Uid;

const ROOT: &str = "/run/lab";
const NONE: Option<&str> = None;

/// Seen by the thread that made it and by the threads that it starts afterwards.
pub(crate) struct Sandbox(());

impl Sandbox {
    pub(crate) fn enter() -> Self {
        assert!(
            Uid::effective().is_root(),
            "the lab needs root: run `cargo xtask test`"
        );
        assert!(!Path::new(ROOT).exists(), "this thread already has a lab");

        unshare(CloneFlags::CLONE_NEWNS).expect("make a mount namespace");
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)
            .expect("make mounts private");
        mount_new("tmpfs", Path::new("/run"));
        mount_new("bpf", &lab_path("bpf"));
        Self(())
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if let Err(error) = umount2("/run", MntFlags::MNT_DETACH) {
            eprintln!("cannot unmount the lab's /run: {error}");
        }
    }
}

fn mount_new(kind: &str, at: &Path) {
    fs::create_dir_all(at).expect("make a mount point");
    mount(Some(kind), at, Some(kind), MsFlags::empty(), NONE)
        .unwrap_or_else(|error| panic!("cannot mount {kind} on {}: {error}", at.display()));
}

/// A path among the lab's files.
pub fn lab_path(relative: impl AsRef<Path>) -> PathBuf {
    Path::new(ROOT).join(relative)
}

/// Writes one of the lab's files and returns its path.
pub fn write_file(relative: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = lab_path(relative);
    fs::create_dir_all(path.parent().expect("a path under the lab's root"))
        .and_then(|()| fs::write(&path, contents))
        .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    path
}
