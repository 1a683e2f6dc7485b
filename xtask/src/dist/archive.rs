//! Tar archives whose bytes depend on nothing but their contents.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

/// Entries by path, so that each folder comes before what it holds.
#[derive(Default)]
pub struct Archive(BTreeMap<PathBuf, Entry>);

enum Entry {
    Folder,
    File { mode: u32, contents: Vec<u8> },
    Link(PathBuf),
}

impl Archive {
    pub fn file(&mut self, path: impl AsRef<Path>, contents: impl Into<Vec<u8>>) {
        let (mode, contents) = (0o644, contents.into());
        self.insert(path.as_ref(), Entry::File { mode, contents });
    }

    pub fn copy(&mut self, path: impl AsRef<Path>, source: &Path) -> Result<()> {
        read(source).map(|contents| self.file(path, contents))
    }

    pub fn program(&mut self, path: impl AsRef<Path>, source: &Path) -> Result<()> {
        let (mode, contents) = (0o755, read(source)?);
        self.insert(path.as_ref(), Entry::File { mode, contents });
        Ok(())
    }

    pub fn link(&mut self, path: impl AsRef<Path>, target: impl Into<PathBuf>) {
        self.insert(path.as_ref(), Entry::Link(target.into()));
    }

    fn insert(&mut self, path: &Path, entry: Entry) {
        let path = path.strip_prefix("/").unwrap_or(path);
        let folders = path.ancestors().skip(1);
        for folder in folders.filter(|folder| folder.file_name().is_some()) {
            self.0.insert(folder.to_owned(), Entry::Folder);
        }
        self.0.insert(path.to_owned(), entry);
    }

    pub fn to_tar(&self) -> Result<Vec<u8>> {
        let mut tar = tar::Builder::new(Vec::new());
        for (path, entry) in &self.0 {
            let mut header = Header::new_ustar();
            let (kind, mode, contents) = match entry {
                Entry::Folder => (EntryType::Directory, 0o755, &[][..]),
                Entry::File { mode, contents } => (EntryType::Regular, *mode, &contents[..]),
                Entry::Link(target) => {
                    header.set_link_name(target)?;
                    (EntryType::Symlink, 0o777, &[][..])
                }
            };
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(contents.len() as u64);
            tar.append_data(&mut header, path, contents)?;
        }
        Ok(tar.into_inner()?)
    }
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
