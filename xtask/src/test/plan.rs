//! Which steps a command line asks for.

use std::fmt::{self, Display};

use anyhow::{Result, ensure};

/// The suites that take many minutes, and run only when they are named.
pub const LONGER_TIER: [&str; 2] = ["rates", "machines"];
pub const NEEDING_THE_RELEASE: [&str; 2] = ["resilience", "upgrade"];

/// The one suite of which the quick tier runs a part.
pub const QUICK_SUITE: &str = "cli";
/// Filters for the tests of that suite that need neither root nor the lab's tools.
pub const QUICK_TESTS: [&str; 5] = [
    "plan::",
    "manifests::",
    "preview::",
    "manual::every_flag",
    "manual::every_command",
];

#[derive(Clone, PartialEq)]
pub enum Step {
    Rustfmt,
    Layers,
    Clippy,
    ReleasedAgent,
    Build,
    Package,
    Examples,
    UnitTests,
    Suite(String),
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Rustfmt => "rustfmt",
            Self::Layers => "The layers of lb-ebpf",
            Self::Clippy => "Clippy, in idle time",
            Self::ReleasedAgent => "The release, in idle time",
            Self::Build => "Build",
            Self::Package => "Packages",
            Self::Examples => "Examples in documentation",
            Self::UnitTests => "Unit tests",
            Self::Suite(name) => return write!(f, "Suite {name}"),
        })
    }
}

pub struct Plan {
    pub steps: Vec<Step>,
    /// For every test executable: filters, and options such as `--exact`.
    pub arguments: Vec<String>,
    pub is_quick: bool,
}

impl Plan {
    /// `words` is the command line after `test`, and `suites` are all that there are.
    pub fn new(words: &[String], suites: &[String]) -> Result<Self> {
        use Step::*;

        let usual = suites.iter().filter(|it| !LONGER_TIER.contains(&&***it));
        let usual = usual.cloned().map(Suite);
        let is_quick = words.first().is_some_and(|word| word == "quick");
        let (steps, arguments): (Vec<_>, _) = match words {
            [] => {
                let steps = [Rustfmt, Layers, ReleasedAgent, Build, Package];
                let steps = steps.into_iter().chain([Examples, Clippy]);
                (steps.chain(usual).chain([UnitTests]).collect(), words)
            }
            [_, rest @ ..] if is_quick => {
                ensure!(rest.is_empty(), "the quick tier takes no filter or option");
                let suite = Suite(QUICK_SUITE.into());
                let steps = vec![Rustfmt, Layers, Build, Examples, suite, UnitTests];
                (steps, rest)
            }
            [name, rest @ ..] if suites.contains(name) => {
                let release = NEEDING_THE_RELEASE.contains(&&**name);
                let release = release.then_some(ReleasedAgent).into_iter();
                let steps = release.chain([Build, Package, Suite(name.clone())]);
                (steps.collect(), rest)
            }
            _ => {
                let steps = [ReleasedAgent, Build, Package, Examples].into_iter();
                (steps.chain(usual).chain([UnitTests]).collect(), words)
            }
        };
        Ok(Self {
            steps,
            arguments: arguments.to_vec(),
            is_quick,
        })
    }

    /// The names of the planned suites.
    pub fn suites(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().filter_map(|step| match step {
            Step::Suite(name) => Some(name.as_str()),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(line: &str) -> Plan {
        let words = Vec::from_iter(line.split_whitespace().map(String::from));
        Plan::new(&words, &["cli", "machines", "upgrade"].map(String::from)).unwrap()
    }

    #[test]
    fn the_longer_tier_runs_only_when_it_is_named() {
        for line in ["", "wireguard"] {
            assert_eq!(Vec::from_iter(plan(line).suites()), ["cli", "upgrade"]);
        }
        let named = plan("machines wireguard");
        assert_eq!(Vec::from_iter(named.suites()), ["machines"]);
        assert_eq!(named.arguments, ["wireguard"]);
    }

    #[test]
    fn the_quick_tier_builds_neither_the_release_nor_the_packages() {
        let steps = plan("quick").steps;
        assert!(!steps.contains(&Step::ReleasedAgent) && !steps.contains(&Step::Package));
    }
}
