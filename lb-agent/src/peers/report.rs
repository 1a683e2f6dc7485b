//! What the task has done, for the commands and the metrics.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use super::{message::Rejection, peer::Obstacle};
use crate::{model::NodeName, problem::Problem};

/// A node with another key repeats itself every second.
const RECENT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct Report {
    /// For each member, why it gets no new flows from this node.
    pub obstacles: BTreeMap<NodeName, Option<Obstacle>>,
    /// The members whose kernel has answered a probe, and which can therefore be found dead.
    pub answered: BTreeSet<NodeName>,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub rejections: BTreeMap<Rejection, u64>,
    pub(super) problem: Option<Problem>,
    last_unsigned: Option<(IpAddr, Instant)>,
}

/// What became of a connection whose owner was unknown or had died.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::EnumIter,
)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Found,
    Conntrack,
    Reset,
    Unanswered,
}

impl Report {
    pub(super) fn note_rejection(&mut self, rejection: Rejection, from: IpAddr) {
        *self.rejections.entry(rejection).or_default() += 1;
        if rejection == Rejection::Unsigned {
            self.last_unsigned = Some((from, Instant::now()));
        }
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = Problem> + use<> {
        let recent = self.last_unsigned.filter(|(_, at)| at.elapsed() < RECENT);
        let other_key = recent.map(|(from, _)| {
            Problem::new(
                format!("messages from {from} are not signed with this node's key"),
                "give all nodes the same --peer-key-file, and another cluster on this segment its own --peer-port",
            )
        });
        self.problem.clone().into_iter().chain(other_key)
    }
}
