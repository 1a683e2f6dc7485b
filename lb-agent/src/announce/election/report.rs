//! What the election knows, for the commands, the metrics and the log.

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
};

use strum::VariantArray;

use super::{
    Election, Reason,
    seat::{Obstacle, Phase, Seat},
};
use crate::{health::Moment, model::Name, problem::Problem, view};

/// How many takeovers `status` lists.
const HISTORY: usize = 20;

/// What has happened since the agent started.
#[derive(Default)]
pub struct Record {
    takeovers: BTreeMap<Reason, u64>,
    /// The latest, oldest first.
    history: VecDeque<Takeover>,
    /// How often another host was found to answer for a held address.
    pub duplicates: u64,
}

pub struct Takeover {
    pub address: IpAddr,
    pub reason: Reason,
    pub from: Option<String>,
    pub at: Moment,
}

impl Record {
    pub fn note(&mut self, takeover: Takeover) {
        let why = takeover.reason.explanation(takeover.from.as_deref());
        tracing::info!("holding {}, because {why}", takeover.address);
        *self.takeovers.entry(takeover.reason).or_default() += 1;
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(takeover);
    }
}

impl Reason {
    fn explanation(self, predecessor: Option<&str>) -> String {
        let predecessor = predecessor.unwrap_or("its holder");
        match self {
            Self::Vacant => "nobody answered for it".to_owned(),
            Self::Silence => format!("{predecessor} stopped answering"),
            Self::Handover => format!("{predecessor} was stopping or could not serve it"),
            Self::Rank => format!("this node ranks better than {predecessor}"),
            Self::Duplicate => format!(
                "{predecessor} and another node answered for it, with no agent to settle that"
            ),
        }
    }
}

impl Obstacle {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::NodeAddress => "it is a node's own address",
            Self::Stopping => "this agent is stopping",
            Self::Excluded => "this node is excluded from load balancers, or is being deleted",
            Self::NoBackend => "the policy is Local and this node has no usable backend",
            Self::NoForwarding => "this node does not forward its family",
        }
    }
}

impl Election {
    pub fn report(&self, now: Moment) -> view::Announcement {
        let record = &self.record;
        let total = |reason: &Reason| (*reason, record.takeovers.get(reason).map_or(0, |n| *n));
        let takeover = |takeover: &Takeover| view::Takeover {
            address: takeover.address,
            reason: takeover.reason,
            from: takeover.from.clone(),
            seconds_ago: now.since(takeover.at).as_secs_f64(),
        };
        view::Announcement {
            addresses: (self.seats.iter())
                .map(|(address, seat)| self.describe(*address, seat, now))
                .collect(),
            watched_nodes: self.watches.len(),
            takeovers: Reason::VARIANTS.iter().map(total).collect(),
            recent_takeovers: record.history.iter().map(takeover).collect(),
            duplicates: record.duplicates,
        }
    }

    fn describe(&self, address: IpAddr, seat: &Seat, now: Moment) -> view::AnnouncedAddress {
        let roster = &self.roster;
        let own_part = |holder| match (seat.obstacle, seat.place(address, holder, roster)) {
            (Some(obstacle), _) => obstacle.explanation().to_owned(),
            (None, 0) => "this node is next in line".to_owned(),
            (None, place) => format!("this node is number {} in line", place + 1),
        };
        let (state, holder, why) = match &seat.phase {
            Phase::Held(tenure) => {
                let predecessor = tenure.predecessor.map(|mac| roster.describe(mac));
                let why = match tenure.reason {
                    Some(reason) => reason.explanation(predecessor.as_deref()),
                    None => "the datapath held it when this agent started".to_owned(),
                };
                (view::Holding::Held, Some(roster.name.to_string()), why)
            }
            _ if seat.obstacle == Some(Obstacle::NodeAddress) => {
                (view::Holding::Refused, None, own_part(None))
            }
            Phase::Vacant(_) => {
                let why = format!("no holder has been heard; {}", own_part(None));
                (view::Holding::Vacant, None, why)
            }
            Phase::Elsewhere(holder) => {
                let (state, why) = match roster.peer(holder.mac, address) {
                    _ if holder.is_foreign(address, roster) => {
                        (view::Holding::Foreign, "a foreign host answers for it")
                    }
                    None => (
                        view::Holding::Elsewhere,
                        "it answers, and its agent is unknown",
                    ),
                    Some(peer) if !peer.is_running() => {
                        (view::Holding::Elsewhere, "it answers without its agent")
                    }
                    Some(peer) if roster.is_better(peer, address) => {
                        (view::Holding::Elsewhere, "it ranks better")
                    }
                    Some(_) => (view::Holding::Elsewhere, "it has claimed it"),
                };
                let why = format!("{why}; {}", own_part(Some(holder.mac)));
                (state, Some(roster.describe(holder.mac)), why)
            }
        };
        let tenure = seat.tenure();
        view::AnnouncedAddress {
            address,
            services: seat.demand.services.clone(),
            state,
            holder,
            why,
            seconds_held: tenure.map(|tenure| now.since(tenure.since).as_secs_f64()),
            rival: tenure.and_then(|tenure| Some(roster.describe(tenure.rival.as_ref()?.mac))),
        }
    }
}

impl view::AnnouncedAddress {
    pub fn problem(&self) -> Option<Problem> {
        let (address, holder) = (self.address, self.holder.as_deref().unwrap_or_default());
        let services = Vec::from_iter(self.services.iter().map(Name::as_str)).join(" and ");
        match (&self.rival, self.state) {
            (Some(rival), _) => Some(Problem::new(
                format!("{address} has two holders: this node and {rival}"),
                "if that lasts, take the address off that host, or let the agents' messages reach each other",
            )),
            (None, view::Holding::Foreign) => Some(Problem::new(
                format!(
                    "{address} is not announced, because the foreign host {holder} answers for it"
                ),
                format!("take it off that host, or give {services} another address"),
            )),
            _ => None,
        }
    }
}
