//! Following manifest files as they change.

use std::{
    collections::{HashMap, HashSet},
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor},
};
use tokio::sync::mpsc;

use super::{Manifests, shown};
use crate::{model::Change, source::SharedStatus};

/// Catches what inotify misses: a folder that was replaced, a network file system.
const RESCAN_GAP: Duration = Duration::from_secs(1);
/// Lets a burst of renames finish, so that an object moving between files is not seen missing.
const SETTLE_MILLIS: u16 = 10;
const MAX_SETTLE_ROUNDS: usize = 50;

/// Sends the manifests' objects, now and after every change, from a thread of its own.
pub fn watch(
    manifests: Manifests,
    changes: mpsc::Sender<Change>,
    status: SharedStatus,
) -> Result<()> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)
        .context("cannot watch the manifests; raise fs.inotify.max_user_instances")?;
    status.edit(|status| {
        status.location = manifests
            .paths
            .iter()
            .map(|path| shown(path))
            .collect::<Vec<_>>()
            .join(", ")
    });
    let watcher = Watcher {
        manifests,
        inotify,
        folders: HashMap::new(),
        being_written: HashSet::new(),
        named: Vec::new(),
        needs_scan: true,
        next_scan: Instant::now(),
        status,
    };
    std::thread::Builder::new()
        .name("files".into())
        .spawn(move || watcher.run(&changes))?;
    Ok(())
}

struct Watcher {
    manifests: Manifests,
    inotify: Inotify,
    folders: HashMap<WatchDescriptor, PathBuf>,
    /// Files written to and not yet closed. Half a file may well be valid YAML.
    being_written: HashSet<PathBuf>,
    /// What the events since the last reload have named.
    named: Vec<PathBuf>,
    /// That is not known to be all that has changed.
    needs_scan: bool,
    next_scan: Instant,
    status: SharedStatus,
}

impl Watcher {
    fn run(mut self, changes: &mpsc::Sender<Change>) {
        while !changes.is_closed() {
            match self.reload(changes) {
                Ok(()) => self.status.succeeded(),
                Err(error) => {
                    let error = format!("{error:#}");
                    if self.status.failed(&error) {
                        tracing::warn!("keeping the last good state: {error}");
                    }
                }
            }
            let until_scan = self.next_scan.saturating_duration_since(Instant::now());
            if self.take_events(until_scan.as_millis() as u16 + 1)
                && (0..MAX_SETTLE_ROUNDS).all(|_| self.take_events(SETTLE_MILLIS))
            {
                // The rest of the burst is unread.
                self.needs_scan = true;
            }
        }
    }

    fn reload(&mut self, changes: &mpsc::Sender<Change>) -> Result<()> {
        let named = self.manifests.list_only(&std::mem::take(&mut self.named));
        let named = named.filter(|_| !self.needs_scan && Instant::now() < self.next_scan);
        if named.is_none() {
            self.watch_folders();
        }
        let is_busy = |path: &Path| {
            path.canonicalize()
                .is_ok_and(|path| self.being_written.contains(&path))
        };
        let warn = &mut |warning: &str| self.status.skipped(warning);
        if let Some(found) = named {
            self.manifests.read(found, &is_busy, warn);
        } else {
            let scanned = self.manifests.refresh(&is_busy, warn);
            (self.needs_scan, self.next_scan) = (scanned.is_err(), Instant::now() + RESCAN_GAP);
            // A new link may lead to another folder.
            self.watch_folders();
            scanned?;
        }
        for change in self.manifests.changes()? {
            changes.blocking_send(change)?;
        }
        self.manifests
            .broken_file()
            .map_or(Ok(()), |error| Err(anyhow::anyhow!("{error}")))
    }

    /// Folders rather than files, since editors and ConfigMaps replace a file instead of writing it.
    fn watch_folders(&mut self) {
        let events = AddWatchFlags::IN_MODIFY
            | AddWatchFlags::IN_CLOSE_WRITE
            | AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE;
        let Manifests { paths, files, .. } = &self.manifests;
        let links =
            (files.iter()).filter_map(|(path, file)| file.is_link.then_some(Path::new(path)));
        let paths = (paths.iter().map(PathBuf::as_path).chain(links))
            .filter_map(|path| path.canonicalize().ok());
        let folders: HashSet<_> = paths
            .filter_map(|path| {
                if path.is_dir() {
                    Some(path)
                } else {
                    path.parent().map(Into::into)
                }
            })
            .collect();
        self.folders = folders
            .into_iter()
            .filter_map(|folder| Some((self.inotify.add_watch(&folder, events).ok()?, folder)))
            .collect();
    }

    /// False if nothing happened within the time.
    fn take_events(&mut self, timeout_millis: u16) -> bool {
        let _ = poll(
            &mut [PollFd::new(self.inotify.as_fd(), PollFlags::POLLIN)],
            timeout_millis,
        );
        let Ok(events) = self.inotify.read_events() else {
            return false;
        };
        for event in events {
            if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                self.being_written.clear();
            }
            let (Some(folder), Some(name)) = (self.folders.get(&event.wd), event.name) else {
                self.needs_scan = true;
                continue;
            };
            self.named.push(folder.join(&name));
            if event.mask.contains(AddWatchFlags::IN_MODIFY) {
                self.being_written.insert(folder.join(name));
            } else {
                self.being_written.remove(&folder.join(name));
            }
        }
        true
    }
}
