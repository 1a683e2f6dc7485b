//! Counting which nodes say what. It has no I/O.
//!
//! A node's facts are folded in as they arrive, and each then costs one bit. So thousands of nodes
//! can each report thousands of backends.

use std::collections::{BTreeMap, BTreeSet};

use fixedbitset::FixedBitSet;
use serde::{Serialize, Serializer};

/// Whether an answer is one to worry about.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Bad,
    Good,
    /// The node has no opinion, which contradicts a bad answer but not a good one.
    Neutral,
}

/// One thing that one node says, such as that a backend's health is `evicted`.
pub struct Fact {
    pub subject: String,
    /// Which side of the subject this is about, if it has several.
    pub aspect: Option<&'static str>,
    pub value: String,
    pub tone: Tone,
    /// Answers that differ in it are counted apart.
    pub detail: Option<String>,
    /// Evidence or a cure. Only that of one node is kept, as an example.
    pub note: Option<String>,
    /// Where a backend runs, and whose it is.
    pub node: Option<String>,
    pub services: Vec<String>,
}

impl Fact {
    pub fn new(subject: impl ToString, value: impl ToString, tone: Tone) -> Self {
        Self {
            subject: subject.to_string(),
            aspect: None,
            value: value.to_string(),
            tone,
            detail: None,
            note: None,
            node: None,
            services: Vec::new(),
        }
    }

    pub fn aspect(mut self, aspect: &'static str) -> Self {
        self.aspect = Some(aspect);
        self
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.detail = Some(detail.into());
        self
    }
}

pub struct Tally {
    nodes: Vec<String>,
    subjects: BTreeMap<(String, Option<&'static str>), Votes>,
    errors: BTreeMap<usize, String>,
}

#[derive(Default)]
struct Votes {
    node: Option<String>,
    services: BTreeSet<String>,
    /// Who gave each answer, and the note.
    answers: BTreeMap<Opinion, (FixedBitSet, Option<String>)>,
}

/// A fact's tone, value and detail.
type Opinion = (Tone, String, Option<String>);

/// What `--output=json` prints. Scripts read it, so fields are only ever added.
#[derive(Serialize)]
pub struct Report<'a> {
    pub asked: usize,
    pub answered: usize,
    pub unanswered: Vec<Unanswered<'a>>,
    /// Disagreement comes first, and then what is bad.
    pub subjects: Vec<Subject<'a>>,
}

#[derive(Serialize)]
pub struct Unanswered<'a> {
    pub node: &'a str,
    pub error: &'a str,
}

#[derive(Serialize)]
pub struct Subject<'a> {
    pub subject: &'a str,
    pub aspect: Option<&'a str>,
    pub node: Option<&'a str>,
    pub services: &'a BTreeSet<String>,
    pub disagreement: bool,
    /// The bad ones come first.
    pub answers: Vec<Answer<'a>>,
}

#[derive(Serialize)]
pub struct Answer<'a> {
    pub value: &'a str,
    pub detail: Option<&'a str>,
    pub note: Option<&'a str>,
    pub bad: bool,
    pub count: usize,
    pub nodes: Nodes<'a>,
}

/// Some of the nodes that were asked.
pub struct Nodes<'a> {
    all: &'a [String],
    members: &'a FixedBitSet,
}

impl Nodes<'_> {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.members.ones().map(|index| &*self.all[index])
    }
}

impl Serialize for Nodes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.names())
    }
}

impl Tally {
    pub fn new(nodes: Vec<String>) -> Self {
        Self {
            nodes,
            subjects: BTreeMap::new(),
            errors: BTreeMap::new(),
        }
    }

    /// `node` is an index into the names that the tally was made with.
    pub fn add(&mut self, node: usize, answer: anyhow::Result<Vec<Fact>>) {
        let facts = answer.unwrap_or_else(|error| {
            self.errors.insert(node, format!("{error:#}"));
            Vec::new()
        });
        for fact in facts {
            let votes = self
                .subjects
                .entry((fact.subject, fact.aspect))
                .or_default();
            votes.node = votes.node.take().or(fact.node);
            votes.services.extend(fact.services);
            let answer = votes.answers.entry((fact.tone, fact.value, fact.detail));
            let empty = || (FixedBitSet::with_capacity(self.nodes.len()), fact.note);
            answer.or_insert_with(empty).0.insert(node);
        }
    }

    pub fn report(&self) -> Report<'_> {
        let subjects = self
            .subjects
            .iter()
            .map(|((subject, aspect), votes)| Subject {
                subject,
                aspect: *aspect,
                node: votes.node.as_deref(),
                services: &votes.services,
                disagreement: votes.disagree(),
                answers: votes.answers(&self.nodes),
            });
        let mut subjects = Vec::from_iter(subjects);
        subjects.sort_by_key(|it| (!it.disagreement, !it.answers.iter().any(|it| it.bad)));
        let unanswered = self.errors.iter().map(|(&index, error)| Unanswered {
            node: &self.nodes[index],
            error,
        });
        Report {
            asked: self.nodes.len(),
            answered: self.nodes.len() - self.errors.len(),
            unanswered: unanswered.collect(),
            subjects,
        }
    }
}

impl Votes {
    /// A node that does not mention the subject, as with a backend that it does not use, takes no
    /// side.
    fn disagree(&self) -> bool {
        let is_bad = self.answers.keys().any(|(tone, ..)| *tone == Tone::Bad);
        let mut sides = (self.answers.iter())
            .filter(|((tone, ..), _)| is_bad || *tone != Tone::Neutral)
            .map(|(_, (nodes, _))| nodes);
        sides
            .next()
            .is_some_and(|first| sides.any(|other| other != first))
    }

    fn answers<'a>(&'a self, all: &'a [String]) -> Vec<Answer<'a>> {
        let answers = self.answers.iter();
        let answers = answers.map(|((tone, value, detail), (members, note))| Answer {
            value,
            detail: detail.as_deref(),
            note: note.as_deref(),
            bad: *tone == Tone::Bad,
            count: members.count_ones(..),
            nodes: Nodes { all, members },
        });
        answers.collect()
    }
}
