//! Objects from manifest files, for use without a cluster.

mod objects;
mod parse;
mod watch;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

pub use self::watch::watch;
use self::{objects::Objects, parse::Id};
use super::printable;
use crate::model::Change;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const MAX_OBJECTS: usize = 1_000_000;

/// The manifests under some paths, as last read.
pub struct Manifests {
    paths: Vec<PathBuf>,
    files: BTreeMap<PathBuf, File>,
    objects: Objects,
}

#[derive(Default)]
struct File {
    /// Of the last attempt to read it. The objects are those of the last one that succeeded.
    version: Version,
    is_link: bool,
    error: Option<String>,
    objects: Vec<Id>,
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
            objects: Objects::default(),
        };
        manifests.refresh(&|_| false, warn)?;
        if let Some(error) = manifests.broken_file() {
            bail!("{error}");
        }
        manifests.objects.check()?;
        Ok(manifests)
    }

    /// Reads the files that changed, except those that are `busy`.
    fn refresh(&mut self, busy: &dyn Fn(&Path) -> bool, warn: &mut dyn FnMut(&str)) -> Result<()> {
        let found = self.list()?;
        let gone = self
            .files
            .extract_if(.., |path, _| !found.contains_key(path));
        for (path, file) in gone {
            self.objects.replace(&path, file.objects, Vec::new());
        }
        for (path, (version, is_link)) in found {
            let file = self.files.entry(path.clone()).or_default();
            file.is_link = is_link;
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
            if let Ok(entries) = result {
                let old = std::mem::take(&mut file.objects);
                file.objects = self.objects.replace(&path, old, entries);
            }
        }
        Ok(())
    }

    fn broken_file(&self) -> Option<&str> {
        self.files.values().find_map(|file| file.error.as_deref())
    }

    /// A folder gives its own YAML and JSON files, but no hidden ones: those are editors' drafts.
    /// Each comes with whether it is a link in such a folder.
    fn list(&self) -> Result<BTreeMap<PathBuf, (Version, bool)>> {
        let mut found = BTreeMap::new();
        for path in &self.paths {
            let unreadable = || format!("cannot read {}; check --from-file", shown(path));
            if !path.is_dir() {
                let version = Version::of(path).with_context(unreadable)?;
                found.insert(path.clone(), (version, false));
                continue;
            }
            for entry in fs::read_dir(path).with_context(unreadable)? {
                let entry = entry.with_context(unreadable)?;
                let (path, is_link) = (
                    entry.path(),
                    entry.file_type().is_ok_and(|it| it.is_symlink()),
                );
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
                    && let Ok(metadata) = if is_link {
                        fs::metadata(&path)
                    } else {
                        entry.metadata()
                    }
                    && metadata.is_file()
                {
                    found.insert(path, (Version::from(metadata), is_link));
                }
            }
        }
        Ok(found)
    }

    /// The changes that bring a cluster from the state last reported to the manifests' own.
    pub fn changes(&mut self) -> Result<Vec<Change>> {
        self.objects.report()
    }
}

impl Version {
    fn of(path: &Path) -> std::io::Result<Self> {
        fs::metadata(path).map(Self::from)
    }
}

impl From<fs::Metadata> for Version {
    fn from(metadata: fs::Metadata) -> Self {
        Self(
            metadata.ino(),
            metadata.size(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        )
    }
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
