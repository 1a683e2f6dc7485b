//! Objects from manifest files, for use without a cluster.

mod endpoints;
mod objects;
mod parse;
mod preview;
mod watch;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use self::{objects::Objects, parse::Id};
pub use self::{preview::is_placeholder, watch::watch};
use super::printable;
use crate::model::{Change, Cluster};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const MAX_OBJECTS: usize = 1_000_000;

/// The manifests under some paths, as last read.
pub struct Manifests {
    paths: Vec<PathBuf>,
    /// By path, which is much slower to compare as a `Path`.
    files: BTreeMap<OsString, File>,
    objects: Objects,
    is_preview: bool,
}

#[derive(Default)]
struct File {
    /// Of the last attempt to read it. The objects are those of the last one that succeeded.
    version: Version,
    is_link: bool,
    error: Option<String>,
    objects: Vec<Id>,
}

/// Files by path, each with whether it is a link in a folder of manifests.
type Found = BTreeMap<OsString, (Version, bool)>;

/// Inode, size and change time. Following links makes it notice a ConfigMap's update.
#[derive(Clone, Copy, Default, PartialEq)]
struct Version(u64, u64, i64, i64);

impl Manifests {
    /// Reads everything once. A file that cannot be read is an error; a bad object, a warning.
    pub fn open(paths: &[PathBuf], warn: &mut dyn FnMut(&str)) -> Result<Self> {
        Self::load(paths, false, warn)
    }

    /// The same for `plan`, which also takes Services that have no address yet, and warns of more.
    pub fn preview(paths: &[PathBuf], warn: &mut dyn FnMut(&str)) -> Result<Self> {
        Self::load(paths, true, warn)
    }

    /// Whether some Service is sound, but of no concern to a proxy.
    pub fn has_unproxied_services(&self) -> bool {
        (self.objects.changes()).any(|change| matches!(change, Change::Service(_, None)))
    }

    /// Warnings of slices' ports that their Services lack.
    pub fn unmatched_ports(&self, cluster: &Cluster) -> impl Iterator<Item = String> {
        let in_use =
            (self.objects.slices()).filter(|(_, it, ..)| cluster.slices(&it.service).contains(it));
        in_use.flat_map(|(id, slice, path, line)| {
            let notes = preview::unmatched_ports(slice, cluster).into_iter();
            notes.map(move |note| format!("{}:{line}: {}: {note}", shown(path), id.description))
        })
    }

    fn load(paths: &[PathBuf], is_preview: bool, warn: &mut dyn FnMut(&str)) -> Result<Self> {
        let mut manifests = Self {
            paths: paths.to_vec(),
            files: BTreeMap::new(),
            objects: Objects::default(),
            is_preview,
        };
        manifests.refresh(&mut |_| false, warn)?;
        if let Some(error) = manifests.broken_file() {
            bail!("{error}");
        }
        manifests.objects.check()?;
        Ok(manifests)
    }

    /// Reads the files that changed, except those that are `busy`.
    fn refresh(
        &mut self,
        busy: &mut dyn FnMut(&Path) -> bool,
        warn: &mut dyn FnMut(&str),
    ) -> Result<()> {
        let found = self.list()?;
        let gone = self
            .files
            .extract_if(.., |path, _| !found.contains_key(path));
        for (path, file) in gone {
            self.objects
                .replace(path.as_ref(), file.objects, Vec::new());
        }
        self.read(found, busy, warn);
        Ok(())
    }

    /// Those of `paths`, if they are all known files and a change to them can concern no other.
    fn list_only(&self, paths: &[PathBuf]) -> Option<Found> {
        if self.paths.len() > 1 || self.files.values().any(|file| file.is_link) {
            return None;
        }
        let look_at = |path: &PathBuf| {
            let (known, _) = self.files.get_key_value(path.as_os_str())?;
            let metadata = path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
            Some((known.clone(), (metadata.into(), false)))
        };
        paths.iter().map(look_at).collect()
    }

    fn read(
        &mut self,
        found: Found,
        busy: &mut dyn FnMut(&Path) -> bool,
        warn: &mut dyn FnMut(&str),
    ) {
        for (path, (version, is_link)) in found {
            let file = self.files.entry(path.clone()).or_default();
            let path = PathBuf::from(path);
            file.is_link = is_link;
            if file.version == version || busy(&path) {
                continue;
            }
            let result = parse::file(&path, self.is_preview, warn);
            // A writer came in while we read. Its close will bring us back.
            let is_new = file.version == Version::default();
            if busy(&path) || (!is_new && Version::of(&path).ok() != Some(version)) {
                continue;
            }
            file.version = version;
            file.error = result.as_ref().err().map(|error| format!("{error:#}"));
            if let Ok(entries) = result {
                let old = std::mem::take(&mut file.objects);
                file.objects = self.objects.replace(&path, old, entries);
            }
        }
    }

    fn broken_file(&self) -> Option<&str> {
        self.files.values().find_map(|file| file.error.as_deref())
    }

    /// A folder gives its own YAML and JSON files, but no hidden ones: those are editors' drafts.
    fn list(&self) -> Result<Found> {
        let mut found = BTreeMap::new();
        for path in &self.paths {
            let unreadable = || format!("cannot read {}; check --from-file", shown(path));
            if !path.is_dir() {
                let version = Version::of(path).with_context(unreadable)?;
                found.insert(path.into(), (version, false));
                continue;
            }
            for entry in fs::read_dir(path).with_context(unreadable)? {
                let entry = entry.with_context(unreadable)?;
                let (path, is_link) = (
                    entry.path(),
                    entry.file_type().is_ok_and(|it| it.is_symlink()),
                );
                let name = entry.file_name();
                let is_manifest = Path::new(&name).extension().is_some_and(|extension| {
                    EXTENSIONS
                        .iter()
                        .any(|known| extension.eq_ignore_ascii_case(known))
                });
                let is_hidden = name.as_encoded_bytes().starts_with(b".");
                if is_manifest
                    && !is_hidden
                    && let Ok(metadata) = fs::metadata(&path)
                    && metadata.is_file()
                {
                    found.insert(path.into(), (Version::from(metadata), is_link));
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
