//! The life of one watch.
//!
//! ```text
//! unlisted ── list ──> listed ── the other lists are in too ──> watching ──┐
//!     └────────────────── expired, or etcd may have been restored ─────────┘
//! ```

use crate::{health::Moment, model::Change};

#[derive(Default)]
enum Phase {
    #[default]
    Unlisted,
    /// The objects are held back, since nothing may be pruned on half a view.
    Listed {
        version: String,
        objects: Vec<Change>,
    },
    /// Only here is there a version to resume from.
    Watching { version: String, is_open: bool },
}

#[derive(Default)]
pub struct Watch {
    phase: Phase,
    /// When the server last sent something for this topic.
    heard_at: Option<Moment>,
    /// When what we have of it was last known to be current.
    current_at: Option<Moment>,
    /// The last watch froze, so silence proves nothing until one has shown that it works.
    has_frozen: bool,
}

impl Watch {
    pub fn is_unlisted(&self) -> bool {
        matches!(self.phase, Phase::Unlisted)
    }

    pub fn is_listed(&self) -> bool {
        matches!(self.phase, Phase::Listed { .. })
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Watching { is_open: true, .. })
    }

    pub fn version(&self) -> Option<&str> {
        match &self.phase {
            Phase::Watching { version, .. } => Some(version),
            _ => None,
        }
    }

    pub fn current_at(&self) -> Option<Moment> {
        self.current_at
    }

    pub fn forget(&mut self) {
        self.phase = Phase::Unlisted;
    }

    pub fn on_listed(&mut self, version: String, objects: Vec<Change>, now: Moment) {
        (self.phase, self.heard_at) = (Phase::Listed { version, objects }, Some(now));
    }

    /// Hands over the objects of the list, and goes on from its version.
    pub fn take_list(&mut self) -> Vec<Change> {
        let Phase::Listed { version, objects } = std::mem::take(&mut self.phase) else {
            return Vec::new();
        };
        let is_open = false;
        (self.phase, self.current_at) = (Phase::Watching { version, is_open }, self.heard_at);
        objects
    }

    pub fn set_open(&mut self, open: bool) {
        if let Phase::Watching { is_open, .. } = &mut self.phase {
            *is_open = open;
        }
    }

    /// An event or a bookmark has come, or with no version the watch has lasted its time.
    pub fn on_heard(&mut self, new_version: String, now: Moment) {
        if let Phase::Watching { version, .. } = &mut self.phase
            && !new_version.is_empty()
        {
            *version = new_version;
        }
        (self.heard_at, self.current_at, self.has_frozen) = (Some(now), Some(now), false);
    }

    /// The server is well, so an open watch that is silent has nothing to tell.
    pub fn on_server_alive(&mut self, now: Moment) {
        if self.is_open() && !self.has_frozen {
            self.current_at = Some(now);
        }
    }

    pub fn on_frozen(&mut self) {
        (self.current_at, self.has_frozen) = (self.heard_at, true);
    }
}
