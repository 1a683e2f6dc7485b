//! Objects as files in a folder.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::identity;
use crate::system::{lab_path, write_file};

pub(crate) struct Manifests(PathBuf);

impl Manifests {
    pub(crate) fn create() -> Self {
        let folder = lab_path("manifests");
        fs::create_dir(&folder).expect("make the manifest folder");
        Self(folder)
    }

    pub(super) fn folder(&self) -> &Path {
        &self.0
    }

    /// The file appears whole or not at all.
    pub(super) fn apply(&self, manifest: &Value) {
        let name = file_name(manifest);
        let draft = write_file(format!("drafts/{name}"), format!("{manifest:#}"));
        fs::rename(draft, self.0.join(name)).expect("move a manifest into place");
    }

    pub(super) fn delete(&self, manifest: &Value) {
        fs::remove_file(self.0.join(file_name(manifest))).expect("remove a manifest");
    }
}

fn file_name(manifest: &Value) -> String {
    let (kind, namespace, name) = identity(manifest);
    format!("{kind}_{namespace}_{name}.json")
}
