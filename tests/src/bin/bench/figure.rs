//! One line of results.

use serde::{Deserialize, Deserializer, Serialize};

use crate::measure::{median, worst};

/// The time until something that did not happen while it was watched. In JSON it is `null`.
pub const NEVER: f64 = f64::INFINITY;

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    pub unit: String,
    #[serde(deserialize_with = "null_is_never")]
    pub holdfast: f64,
    pub peer: Option<Peer>,
    pub must: Option<Bound>,
    pub aim: Option<Bound>,
    pub charted: bool,
}

/// The same figure for something else, from the same run.
#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    #[serde(deserialize_with = "null_is_never")]
    pub value: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

impl Figure {
    pub fn new(name: impl Into<String>, unit: &str, holdfast: f64) -> Self {
        Self {
            name: name.into(),
            unit: unit.to_owned(),
            holdfast,
            peer: None,
            must: None,
            aim: None,
            charted: false,
        }
    }

    /// The median and the worst of some runs, beside kube-proxy's if it had any.
    pub fn of_runs(name: &str, unit: &str, ours: &[f64], kube_proxy: &[f64]) -> [Self; 2] {
        let figure = |which, pick: fn(Vec<f64>) -> f64| {
            let figure = Self::new(format!("{name}, {which}"), unit, pick(ours.to_vec()));
            match kube_proxy {
                [] => figure,
                theirs => figure.beside("kube-proxy", pick(theirs.to_vec())),
            }
        };
        [figure("median", median), figure("worst", worst)]
    }

    pub fn beside(self, name: &str, value: f64) -> Self {
        let name = name.to_owned();
        let peer = Some(Peer { name, value });
        Self { peer, ..self }
    }

    pub fn must(self, bound: Bound) -> Self {
        let must = Some(bound);
        Self { must, ..self }
    }

    pub fn aim(self, bound: Bound) -> Self {
        let aim = Some(bound);
        Self { aim, ..self }
    }

    /// Puts it in the chart, if it has a peer.
    pub fn charted(self, charted: bool) -> Self {
        Self { charted, ..self }
    }

    /// A value in this figure's unit, to three digits.
    pub fn show(&self, value: f64) -> String {
        let decimals = match value.abs() {
            NEVER => return "no recovery".to_owned(),
            size if size >= 100.0 || size.fract() == 0.0 => 0,
            10.0.. => 1,
            _ => 2,
        };
        format!("{value:.decimals$} {}", self.unit)
    }
}

impl Bound {
    pub fn judge(self, value: f64) -> String {
        let (sign, limit, is_met) = match self {
            Self::AtMost(limit) => ("<=", limit, value <= limit),
            Self::AtLeast(limit) => (">=", limit, value >= limit),
        };
        format!("{sign} {limit} {}", if is_met { "met" } else { "MISSED" })
    }
}

fn null_is_never<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or(NEVER))
}
