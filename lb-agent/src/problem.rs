//! What can be wrong with a node, as values. They become text only when they are shown.

use std::{borrow::Cow, fmt};

/// Something that is wrong, and what an operator can do about it.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub finding: String,
    pub cure: Option<Cow<'static, str>>,
}

impl Problem {
    pub fn new(finding: impl fmt::Display, cure: impl Into<Cow<'static, str>>) -> Self {
        Self {
            cure: Some(cure.into()),
            ..Self::without_cure(finding)
        }
    }

    /// An error is given with all its causes.
    pub fn without_cure(finding: impl fmt::Display) -> Self {
        Self {
            finding: format!("{finding:#}"),
            cure: None,
        }
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(Self::without_cure)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.finding)?;
        self.cure.iter().try_for_each(|cure| write!(f, "; {cure}"))
    }
}

impl std::error::Error for Problem {}

/// Why the node's Services cannot be relied on.
#[derive(Clone, Debug, PartialEq)]
pub enum NotReady {
    Starting,
    /// The socket hooks miss the node's processes.
    Cgroup(Problem),
    Uplink(String),
    /// Clients outside could reach no pod.
    Forwarding {
        is_v6: bool,
    },
    Unsynced,
}

impl fmt::Display for NotReady {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starting => write!(f, "starting"),
            Self::Cgroup(problem) => write!(f, "{problem}"),
            Self::Uplink(name) => write!(f, "cannot attach to the uplink {name}"),
            Self::Forwarding { is_v6 } => {
                let family = if *is_v6 { "IPv6" } else { "IPv4" };
                write!(
                    f,
                    "the node does not forward {family}, and a Service takes such traffic from outside"
                )
            }
            Self::Unsynced => write!(f, "waiting for the first full list of Services"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cure_survives_being_an_error_and_no_text_is_taken_for_one() {
        let problem = Problem::new("cannot open /a; b", "check the flag");
        assert_eq!(Problem::from(anyhow::Error::new(problem.clone())), problem);
        assert_eq!(Problem::from(anyhow::anyhow!("{problem}")).cure, None);
    }
}
