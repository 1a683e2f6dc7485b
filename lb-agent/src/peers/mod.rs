//! How the agents on one segment know each other without an apiserver, and find the owners of flows.
//!
//! Nothing here runs until a flag or a Service asks for direct return or announcement.

mod message;
mod options;
mod peer;
mod report;
mod roster;
mod search;
mod segment;
mod sockets;
mod task;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use tokio::sync::{mpsc, watch};

pub use self::{
    message::{Key, Rejection},
    options::Options,
    peer::Census,
    report::{Outcome, Report},
    segment::{Link, Mac, Member, Presence, Segment},
};
use self::{peer::Obstacle, task::Task};
use crate::{
    announce::Offer,
    datapath::{DirectMaps, Switch},
    health,
    model::NodeName,
    problem::Problem,
};

/// The addresses of the Nodes that have been fetched.
pub type Nodes = BTreeMap<NodeName, Box<[IpAddr]>>;

pub struct Peers {
    options: Options,
    pub has_secret_key: bool,
    /// `None` once it runs.
    task: Option<Task>,
    is_cleared: bool,
    link: watch::Sender<Option<Link>>,
    nodes: watch::Sender<Nodes>,
    census: watch::Sender<Census>,
    /// What this node tells the others in each hello.
    pub offer: watch::Sender<Offer>,
    pub segment: watch::Receiver<Segment>,
    pub report: watch::Receiver<Report>,
}

impl Peers {
    /// Also returns the names of the Nodes that it wants fetched.
    pub fn new(
        name: NodeName,
        options: Options,
        key: Key,
        health: &health::Settings,
        maps: DirectMaps,
    ) -> (Self, mpsc::UnboundedReceiver<NodeName>) {
        let (link, nodes, census, offer) = Default::default();
        let (segment, report): (watch::Sender<_>, watch::Sender<_>) = Default::default();
        let (wanted_nodes, wishes) = mpsc::unbounded_channel();
        let mut peers = Self {
            has_secret_key: key.is_secret,
            options,
            task: None,
            is_cleared: false,
            link,
            nodes,
            census,
            offer,
            segment: segment.subscribe(),
            report: report.subscribe(),
        };
        peers.task = Some(Task {
            name,
            port: peers.options.peer_port,
            key,
            dead_after: health.dead_after,
            resets: health.resets == Switch::On,
            maps,
            link: peers.link.subscribe(),
            nodes: peers.nodes.subscribe(),
            census: peers.census.subscribe(),
            offer: peers.offer.subscribe(),
            wanted_nodes,
            segment,
            report,
        });
        (peers, wishes)
    }

    pub fn is_running(&self) -> bool {
        self.task.is_none()
    }

    /// Starts the task once it is needed. It then runs on, for connections outlive their Services.
    /// If all Services are known and none needs it, undoes what an earlier agent may have left.
    pub fn review(&mut self, has_direct_return: bool, knows_all_services: bool) -> Result<()> {
        let is_needed =
            has_direct_return || self.options.direct_return || !self.options.announce.is_empty();
        if let Some(task) = self.task.take_if(|_| is_needed) {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime = runtime.enable_all().build()?;
            let thread = std::thread::Builder::new().name("peers".into());
            thread.spawn(move || runtime.block_on(task.run()))?;
        } else if let Some(task) = self.task.as_ref().filter(|_| knows_all_services)
            && !std::mem::replace(&mut self.is_cleared, true)
        {
            task.maps.set_segment(None)?;
            task.maps.set_peers(&BTreeMap::new(), &BTreeMap::new())?;
        }
        Ok(())
    }

    /// `links` are the devices that could be on a segment, the likeliest first.
    pub fn set_links(&self, links: &[Link]) {
        let named = self.options.segment_interface.as_ref();
        let link = (links.iter()).find(|link| named.is_none_or(|name| *name == link.name));
        (self.link).send_if_modified(|old| std::mem::replace(old, link.cloned()).as_ref() != link);
    }

    pub fn set_nodes(&self, nodes: Nodes) {
        self.nodes.send_replace(nodes);
    }

    pub fn set_census(&self, census: Census) {
        (self.census).send_if_modified(|old| std::mem::replace(old, census) != *old);
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let lacks_link = (self.is_running() && self.link.borrow().is_none()).then(|| {
            let which = (self.options.segment_interface.as_deref()).unwrap_or("no device");
            let verb = self.options.segment_interface.as_ref().map_or("is", |_| "is not");
            Problem::new(
                format!("direct return and announcement are off, because {which} {verb} an Ethernet uplink that has an address and is no port of a bridge"),
                "name such a device in --uplink and --segment-interface",
            )
        });
        lacks_link
            .into_iter()
            .chain(self.report.borrow().problems())
    }

    /// How outside clients of a frontend with direct return reach a backend on this node.
    pub fn explain(&self, own: &NodeName, node: Option<&NodeName>, may_bypass: bool) -> String {
        let segment = self.segment.borrow();
        let why = match node {
            _ if segment.link.is_none() => "this node has no link to a segment".to_owned(),
            None => "its endpoint names no node".to_owned(),
            Some(node) if node == own => return "owned by this node".to_owned(),
            Some(_) if !may_bypass => "--direct-forwarding is off".to_owned(),
            Some(node) => match self.report.borrow().obstacles.get(node) {
                Some(None) => return format!("handed to {node}"),
                Some(Some(Obstacle::Unwelcome)) => {
                    format!("{node} is heard, but has not shown that it hears this node")
                }
                Some(Some(Obstacle::NoAgent)) => format!("the agent on {node} has gone silent"),
                Some(Some(Obstacle::OtherBackends)) => format!(
                    "{node} and this node disagree on its backends: one is out of date, or has other flags"
                ),
                None => format!(
                    "{node} is not heard on this segment: it is on another, runs kube-proxy or an older agent, or has another key"
                ),
            },
        };
        format!("masqueraded, because {why}")
    }
}
