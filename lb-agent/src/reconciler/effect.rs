//! What the reconciler asks of its shell.

use std::net::{IpAddr, SocketAddr};

use crate::{
    announce::Wanted,
    events::Notice,
    health::{Outcome, Probe, Survey},
    model::{Backend, Frontend, Name, NodeName, Replaces, SocketAddress},
    routing::{HealthCheck, Placements},
    source::snapshot::Snapshot,
};

/// Effects are to be carried out in the order that they come. A crash after any of them, or in the
/// middle of one, leaves a state from which the next agent can resume.
#[derive(Debug)]
pub enum Effect {
    /// It comes before the changes to the maps that it numbers.
    SetRevision(u64),
    /// The same, for changes that verdicts cause.
    SetVerdicts(u64),
    /// The maps hold a complete set of Services.
    SetSynced,
    SetRetry(bool),
    SetNodeAddresses(Box<[IpAddr]>),
    WatchTraffic(Backend),
    UnwatchTraffic(Backend),
    /// The nodes of a Service's backends, for direct return.
    Place(Name, Placements),
    /// Answer with [`super::Reconciler::on_programmed`].
    Program(Name, Frontend, Replaces),
    Withdraw(SocketAddress),
    /// A batch of changes to the maps is complete.
    Commit,
    /// It comes after the frontends of these addresses are in the maps.
    Announce(Wanted),
    HealthCheck(Name, Option<HealthCheck>),
    /// Answer with [`super::Reconciler::on_outcome`].
    Probe(Probe),
    /// Whether a suspect's connections are to be reset. With `None` it is no suspect any more.
    SetSuspect(Backend, Option<bool>),
    /// Answer with [`super::Reconciler::on_survey`].
    Survey(Survey),
    FetchNode(NodeName),
    /// The endpoints of `default/kubernetes`, to fall back on.
    LearnApiservers(Vec<SocketAddr>),
    /// Answer with [`super::Reconciler::on_saved`].
    Save(Box<Snapshot>),
    /// `is_synced` or `is_leaving` may have changed.
    ReviewReadiness,
    /// Much has been freed.
    ReleaseMemory,
    Count(Tally),
    /// Something that is worth an Event.
    Record(Notice),
}

/// An occurrence that has a metric.
#[derive(Debug)]
pub enum Tally {
    Probe(Outcome),
    Eviction(&'static str),
    Death,
    Restoration,
}
