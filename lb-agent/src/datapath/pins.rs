//! The folder on bpffs that keeps maps and links alive while no agent runs.

use std::{
    fs::{self, File},
    io,
    os::fd::{BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::sys;
use crate::problem::Problem;

/// Where a pin is made before it takes its name.
const DRAFT_PREFIX: &str = "new_";

#[derive(Clone)]
pub struct Pins {
    folder: PathBuf,
    /// Locked for as long as any copy lives, so that two agents never share the maps.
    _lock: Arc<File>,
}

impl Pins {
    pub fn create(folder: &Path) -> Result<Self> {
        check_bpffs(folder)?;
        fs::create_dir_all(folder).with_context(|| {
            format!(
                "cannot create {}; mount bpffs writable, or change --bpffs",
                folder.display()
            )
        })?;
        let lock = File::open(folder)?;
        if lock.try_lock().is_err() {
            bail!("an agent is running on {}; stop it first", folder.display());
        }
        Ok(Self {
            folder: folder.to_owned(),
            _lock: Arc::new(lock),
        })
    }

    /// For looking only.
    pub fn unlocked(folder: &Path) -> Result<Self> {
        let handle =
            File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
        Ok(Self {
            folder: folder.to_owned(),
            _lock: Arc::new(handle),
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn has(&self, name: &str) -> bool {
        self.folder.join(name).exists()
    }

    pub fn open(&self, name: &str) -> Result<Option<OwnedFd>> {
        match sys::open_pin(&self.folder.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => result
                .map(Some)
                .with_context(|| format!("cannot open the pin {name}")),
        }
    }

    /// Pins an object, in one step replacing whatever had the name.
    pub fn put(&self, name: &str, object: BorrowedFd) -> Result<()> {
        let draft = self.folder.join(format!("{DRAFT_PREFIX}{name}"));
        let put = || {
            fs::create_dir_all(&self.folder)?;
            let _ = fs::remove_file(&draft);
            sys::pin(object, &draft)?;
            fs::rename(&draft, self.folder.join(name))
        };
        put().with_context(|| format!("cannot pin {name} in {}", self.folder.display()))
    }

    /// Pins the object again if its pin is gone, and returns how many pins that took.
    pub fn restore(&self, name: &str, object: BorrowedFd) -> Result<u64> {
        if self.has(name) {
            Ok(0)
        } else {
            self.put(name, object).map(|()| 1)
        }
    }

    /// Notes something that cannot be pinned. An empty folder is the only file bpffs can hold.
    pub fn mark(&self, name: &str) -> Result<()> {
        Ok(fs::create_dir_all(self.folder.join(name))?)
    }

    /// Removes a pin or a mark, if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.folder.join(name);
        match if path.is_dir() {
            fs::remove_dir(&path)
        } else {
            fs::remove_file(&path)
        } {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).context(format!("cannot remove {}", path.display()))
            }
            _ => Ok(()),
        }
    }

    pub fn names(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(&self.folder)
            .with_context(|| format!("cannot read {}", self.folder.display()))?;
        Ok(entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect())
    }

    /// A draft that a crash left behind keeps its link attached, beside the next agent's.
    pub fn remove_drafts(&self) -> Result<()> {
        self.names()?
            .iter()
            .filter(|name| name.starts_with(DRAFT_PREFIX))
            .try_for_each(|name| self.remove(name))
    }
}

/// The folder need not exist yet.
pub fn check_bpffs(folder: &Path) -> Result<()> {
    let absolute = std::path::absolute(folder)?;
    let existing = absolute
        .ancestors()
        .find(|ancestor| ancestor.exists())
        .unwrap_or(&absolute);
    ensure!(
        statfs(existing).is_ok_and(|filesystem| filesystem.filesystem_type() == BPF_FS_MAGIC),
        Problem::new(
            format!("{} is not on a BPF file system", folder.display()),
            "mount one (mount -t bpf bpf /sys/fs/bpf) or change --bpffs"
        )
    );
    Ok(())
}
