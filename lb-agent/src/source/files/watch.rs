//! Following manifest files as they change.

use std::{
    collections::{HashMap, HashSet},
    mem,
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
    let watcher = Watcher::new(manifests, status)?;
    std::thread::Builder::new()
        .name("files".into())
        .spawn(move || watcher.run(&changes))?;
    Ok(())
}

struct Watcher {
    manifests: Manifests,
    events: Events,
    next_scan: Instant,
    status: SharedStatus,
}

/// What inotify has reported.
struct Events {
    inotify: Inotify,
    folders: HashMap<WatchDescriptor, PathBuf>,
    /// Files written to and not yet closed. Half a file may well be valid YAML.
    being_written: HashSet<PathBuf>,
    /// What the events since the last reload began have named.
    named: Vec<PathBuf>,
    /// That is not known to be all that has changed.
    needs_scan: bool,
    /// Some were taken during a reload, and call for another.
    came_in_reload: bool,
}

impl Watcher {
    fn new(manifests: Manifests, status: SharedStatus) -> Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)
            .context("cannot watch the manifests; raise fs.inotify.max_user_instances")?;
        let paths = Vec::from_iter(manifests.paths.iter().map(|path| shown(path)));
        status.edit(|status| status.location = paths.join(", "));
        let events = Events {
            inotify,
            folders: HashMap::new(),
            being_written: HashSet::new(),
            named: Vec::new(),
            needs_scan: true,
            came_in_reload: false,
        };
        Ok(Self {
            manifests,
            events,
            next_scan: Instant::now(),
            status,
        })
    }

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
            let events = &mut self.events;
            let has_events = mem::take(&mut events.came_in_reload)
                || events.take(until_scan.as_millis() as u16 + 1);
            if has_events && (0..MAX_SETTLE_ROUNDS).all(|_| events.take(SETTLE_MILLIS)) {
                // The rest of the burst is unread.
                events.needs_scan = true;
            }
        }
    }

    fn reload(&mut self, changes: &mpsc::Sender<Change>) -> Result<()> {
        let named = self.manifests.list_only(&mem::take(&mut self.events.named));
        let needs_scan = mem::take(&mut self.events.needs_scan);
        let named = named.filter(|_| !needs_scan && Instant::now() < self.next_scan);
        if named.is_none() {
            self.watch_folders();
        }
        let is_busy = &mut |path: &Path| self.events.is_being_written(path);
        let warn = &mut |warning: &str| self.status.skipped(warning);
        if let Some(found) = named {
            self.manifests.read(found, is_busy, warn);
        } else {
            let scanned = self.manifests.refresh(is_busy, warn);
            self.events.needs_scan |= scanned.is_err();
            self.next_scan = Instant::now() + RESCAN_GAP;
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
        let inotify = &self.events.inotify;
        self.events.folders = folders
            .into_iter()
            .filter_map(|folder| Some((inotify.add_watch(&folder, events).ok()?, folder)))
            .collect();
    }
}

impl Events {
    /// A write may have begun since the events were last taken, so this takes them first.
    fn is_being_written(&mut self, path: &Path) -> bool {
        self.came_in_reload |= self.take(0);
        path.canonicalize()
            .is_ok_and(|path| self.being_written.contains(&path))
    }

    /// False if nothing happened within the time.
    fn take(&mut self, timeout_millis: u16) -> bool {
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

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    #[test]
    fn a_scan_leaves_out_a_file_whose_write_has_only_just_begun() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("web.yaml");
        let service = "{apiVersion: v1, kind: Service, metadata: {name: web},
            spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}}";
        fs::write(&path, service).unwrap();
        let manifests = Manifests::open(&[folder.path().into()], &mut |_| {}).unwrap();
        let mut watcher = Watcher::new(manifests, SharedStatus::default()).unwrap();
        let (sender, mut changes) = mpsc::channel(8);
        let mut scan = || {
            watcher.events.needs_scan = true;
            watcher.reload(&sender).unwrap();
            std::iter::from_fn(|| changes.try_recv().ok()).count()
        };
        assert!(scan() > 0);

        let writer = File::create(&path).unwrap();
        assert_eq!(scan(), 0);
        drop(writer);
        assert_eq!(scan(), 1);
    }
}
