//! The things that an Event can be about.

use crate::model::Name;

/// An Event's `reason`. People filter by these names, so they stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
pub enum Reason {
    BackendEvicted,
    BackendRestored,
    AllBackendsEvicted,
    ConnectionsReset,
    CannotServe,
    SettingIgnored,
}

impl Reason {
    /// The Event's `type`.
    pub fn severity(self) -> &'static str {
        match self {
            Self::BackendRestored => "Normal",
            _ => "Warning",
        }
    }

    /// Whether it is about a state that lasts, and not about something that health has done.
    pub(super) fn is_standing(self) -> bool {
        matches!(self, Self::CannotServe | Self::SettingIgnored)
    }

    /// What comes before the details in the Event's message.
    pub(super) fn preamble(self) -> &'static str {
        match self {
            Self::BackendEvicted => "Evicted ",
            Self::BackendRestored => "Restored ",
            Self::AllBackendsEvicted => "Every backend is evicted, so all are in use, for ",
            Self::ConnectionsReset => "Reset the connections to the dead ",
            Self::CannotServe | Self::SettingIgnored => "",
        }
    }
}

/// One thing that has happened to a Service on this node.
#[derive(Clone, Debug)]
pub struct Notice {
    pub service: Name,
    pub reason: Reason,
    /// A backend, a frontend or a problem, fit to print.
    pub detail: String,
}

impl Notice {
    pub fn new(service: &Name, reason: Reason, detail: impl ToString) -> Self {
        Self {
            service: service.clone(),
            reason,
            detail: detail.to_string(),
        }
    }
}
