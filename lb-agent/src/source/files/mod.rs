//! Objects from manifest files, for use without a cluster.

mod parse;
mod watch;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

use self::parse::{Entry, Id};
pub use self::watch::watch;
use super::printable;
use crate::model::{Change, Listing, NodeName};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const MAX_OBJECTS: usize = 1_000_000;

/// The manifests under some paths, as last read.
pub struct Manifests {
    paths: Vec<PathBuf>,
    files: BTreeMap<PathBuf, File>,
    /// The Nodes last reported, which must be withdrawn when they go.
    nodes: Vec<NodeName>,
}

#[derive(Default)]
struct File {
    /// Of the last attempt to read it. The entries are those of the last one that succeeded.
    version: Version,
    error: Option<String>,
    entries: Vec<Entry>,
}

/// Inode, size and change time. Following links makes it notice a ConfigMap's update.
#[derive(Clone, Copy, Default, PartialEq)]
struct Version(u64, u64, i64, i64);

impl Manifests {
    /// Reads everything once. A file that cannot be read is an error; a bad object, a warning.
    pub fn open(paths: &[PathBuf], warn: &mut dyn FnMut(&str)) -> Result<Self> {
        let mut manifests = Self {
            paths: paths.to_vec(),
            files: BTreeMap::new(),
            nodes: Vec::new(),
        };
        manifests.refresh(&|_| false, warn)?;
        if let Some(error) = manifests.broken_file() {
            bail!("{error}");
        }
        manifests.objects().map(drop)?;
        Ok(manifests)
    }

    /// Reads the files that changed, except those that are `busy`. True if any objects may differ.
    fn refresh(
        &mut self,
        busy: &dyn Fn(&Path) -> bool,
        warn: &mut dyn FnMut(&str),
    ) -> Result<bool> {
        let found = self.list()?;
        let before = self.files.len();
        self.files.retain(|path, _| found.contains_key(path));
        let mut changed = self.files.len() != before;
        for (path, version) in found {
            let file = self.files.entry(path.clone()).or_default();
            if file.version == version || busy(&path) {
                continue;
            }
            let result = parse::file(&path, warn);
            // A writer came in while we read. Its close will bring us back.
            if file.version != Version::default() && Version::of(&path).ok() != Some(version) {
                continue;
            }
            file.version = version;
            file.error = result.as_ref().err().map(|error| format!("{error:#}"));
            if let Ok(mut entries) = result {
                keep_last_good(&mut entries, std::mem::take(&mut file.entries));
                file.entries = entries;
                changed = true;
            }
        }
        Ok(changed)
    }

    fn broken_file(&self) -> Option<&str> {
        self.files.values().find_map(|file| file.error.as_deref())
    }

    /// A folder gives its own YAML and JSON files, but no hidden ones: those are editors' drafts.
    fn list(&self) -> Result<BTreeMap<PathBuf, Version>> {
        let mut found = BTreeMap::new();
        for path in &self.paths {
            let unreadable = || format!("cannot read {}; check --from-file", shown(path));
            if !path.is_dir() {
                found.insert(path.clone(), Version::of(path).with_context(unreadable)?);
                continue;
            }
            for entry in fs::read_dir(path).with_context(unreadable)? {
                let path = entry.with_context(unreadable)?.path();
                let is_manifest = path.extension().is_some_and(|extension| {
                    EXTENSIONS
                        .iter()
                        .any(|known| extension.eq_ignore_ascii_case(known))
                });
                let is_hidden = path
                    .file_name()
                    .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
                if is_manifest
                    && !is_hidden
                    && path.is_file()
                    && let Ok(version) = Version::of(&path)
                {
                    found.insert(path, version);
                }
            }
        }
        Ok(found)
    }

    /// Each object once. Two different objects of one name are an error: either could be meant.
    fn objects(&self) -> Result<impl Iterator<Item = &Change>> {
        let mut objects = BTreeMap::<&Id, (&Path, u64, &Change)>::new();
        for (path, file) in &self.files {
            for Entry { id, line, change } in &file.entries {
                let Some(change) = change else { continue };
                if let Some((first_path, first_line, first)) =
                    objects.insert(id, (path, *line, change))
                {
                    ensure!(
                        first == change,
                        "{}:{line}: {} differs from its namesake at {}:{first_line}; remove one",
                        shown(path),
                        id.description,
                        shown(first_path)
                    );
                }
            }
        }
        ensure!(
            objects.len() <= MAX_OBJECTS,
            "the manifests hold more than {MAX_OBJECTS} objects"
        );
        Ok(objects.into_values().map(|(_, _, change)| change))
    }

    /// The changes that bring a cluster to the manifests' state.
    pub fn changes(&mut self) -> Result<Vec<Change>> {
        let mut listing = Listing::default();
        let mut nodes = BTreeMap::from_iter(self.nodes.iter().map(|name| (name.clone(), None)));
        for change in self.objects()? {
            match change {
                Change::Service(_, service) => listing.services.extend(service.clone()),
                Change::Slice(_, slice) => listing.slices.extend(slice.clone()),
                Change::Node(name, node) => _ = nodes.insert(name.clone(), node.clone()),
                Change::NodeCount(_) | Change::Listed(_) => {}
            }
        }
        self.nodes = nodes
            .values()
            .flatten()
            .map(|node| node.name.clone())
            .collect();
        let nodes = nodes
            .into_iter()
            .map(|(name, node)| Change::Node(name, node));
        Ok(nodes.chain([Change::Listed(listing)]).collect())
    }
}

/// An object that an edit has spoilt stays as it was.
fn keep_last_good(entries: &mut [Entry], previous: Vec<Entry>) {
    if entries.iter().all(|entry| entry.change.is_some()) {
        return;
    }
    let mut previous: BTreeMap<_, _> = previous
        .into_iter()
        .map(|entry| (entry.id, entry.change))
        .collect();
    for entry in entries.iter_mut().filter(|entry| entry.change.is_none()) {
        entry.change = previous.remove(&entry.id).flatten();
    }
}

impl Version {
    fn of(path: &Path) -> std::io::Result<Self> {
        let metadata = fs::metadata(path)?;
        Ok(Self(
            metadata.ino(),
            metadata.size(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        ))
    }
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
