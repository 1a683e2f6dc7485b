//! Where objects come from: the apiserver, manifest files, or the snapshot of an earlier run.

mod annotations;
pub mod apiserver;
mod convert;
pub mod files;
mod shared;
pub mod snapshot;
mod wire;

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

pub use convert::lenient_ip;

/// How the source is doing, for `status` and metrics. Readiness never depends on it.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// The apiserver in use, or the manifests' paths.
    pub location: String,
    /// Whether it answers, be it with refusals.
    pub is_connected: bool,
    /// When the source last proved to be current. For an apiserver, that is its worst watch.
    pub contact: Option<Instant>,
    pub error: Option<String>,
    pub errors: u64,
    pub malformed_objects: u64,
}

#[derive(Clone, Debug, Default)]
pub struct SharedStatus(Arc<Mutex<Status>>);

impl SharedStatus {
    pub fn get(&self) -> Status {
        self.edit(|status| status.clone())
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut Status) -> T) -> T {
        edit(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn succeeded(&self) {
        self.edit(|status| {
            (status.contact, status.error) = (Some(Instant::now()), None);
            status.is_connected = true;
        });
    }

    /// True if the error differs from the last one, and so is worth logging.
    fn failed(&self, error: &str) -> bool {
        self.edit(|status| {
            (status.errors, status.is_connected) = (status.errors + 1, false);
            status.error.replace(error.to_owned()).as_deref() != Some(error)
        })
    }

    fn skipped(&self, warning: &str) {
        tracing::warn!("{warning}");
        self.edit(|status| status.malformed_objects += 1);
    }
}

/// Makes text from outside fit for one line of a log or a terminal.
pub fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 400;
    let mut out = String::new();
    for character in text.trim().chars().take(MAX_CHARS) {
        if is_printable(character) {
            out.push(character);
        } else {
            out.extend(character.escape_default());
        }
    }
    out
}

/// Excludes controls, and the invisible characters that reorder or hide text.
fn is_printable(character: char) -> bool {
    matches!(character, '"' | '\'' | '\\') || character.escape_debug().len() == 1
}
