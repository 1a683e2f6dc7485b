//! Finding what agents with another `--bpffs` have pinned for this node.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use bytemuck::Zeroable;
use lb_common::{State, maps::STATE};

use super::{
    preflight::mounts,
    state::netns_cookie,
    sys::{self, RawMap},
};
use crate::{problem::Problem, source::printable};

/// How far below a mount the search goes.
const DEPTH: u32 = 4;

/// A folder of pins. Its programs are attached, and serve from maps that nobody keeps up to date.
pub struct Leftover(PathBuf);

/// Searches every BPF file system that is mounted here.
pub fn find(own: &Path) -> Vec<Leftover> {
    let identity = |folder: &Path| {
        fs::metadata(folder)
            .ok()
            .map(|folder| (folder.dev(), folder.ino()))
    };
    let mut folders = Vec::new();
    mounts("bpf").for_each(|mount| search(&mount, DEPTH, &mut folders));
    // One file system may be mounted twice.
    folders.sort_by_key(|folder| identity(folder));
    folders.dedup_by_key(|folder| identity(folder));
    folders.retain(|folder| identity(folder) != identity(own));
    folders.into_iter().map(Leftover).collect()
}

fn search(folder: &Path, depth: u32, found: &mut Vec<PathBuf>) {
    if is_for_this_node(folder).unwrap_or(false) {
        found.push(folder.to_owned());
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if depth > 0 && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            search(&entry.path(), depth - 1, found);
        }
    }
}

fn is_for_this_node(folder: &Path) -> std::io::Result<bool> {
    let map = RawMap::new(sys::open_pin(&folder.join(STATE.spec.name))?)?;
    let mut state = State::zeroed();
    if (map.info().key_size, map.info().value_size) != (4, size_of::<State>() as u32) {
        return Ok(false);
    }
    map.get(&[0; 4], bytemuck::bytes_of_mut(&mut state))?;
    Ok(state.netns_cookie == netns_cookie()?)
}

impl Leftover {
    /// The first release takes no lock on the node, but it does lock its folder.
    pub fn running_agent(&self) -> Option<Problem> {
        let is_locked = File::open(&self.0).ok()?.try_lock_shared().is_err();
        let finding = format!(
            "an agent is running on this node already, with its pins in {}",
            self.shown()
        );
        is_locked.then(|| Problem::new(finding, "stop it first"))
    }

    /// `None` once it has been removed.
    pub fn problem(&self) -> Option<Problem> {
        let folder = self.shown();
        self.0.join(STATE.spec.name).exists().then(|| {
            Problem::new(
                format!("another agent has left programs attached, which may serve Services as they once were; its pins are in {folder}"),
                format!("run `lb-agent cleanup --bpffs {folder}`"),
            )
        })
    }

    fn shown(&self) -> String {
        printable(&self.0.to_string_lossy())
    }
}
