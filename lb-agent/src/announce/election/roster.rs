//! The segment's nodes, and their order for each address.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use crate::{
    announce::wanted::Demand,
    model::NodeName,
    peers::{Mac, Member, Presence},
};

pub struct Roster {
    pub name: NodeName,
    seed: u64,
    peers: BTreeMap<Mac, Peer>,
    /// The members' own addresses, as far as they have told them.
    taken: BTreeSet<IpAddr>,
}

pub struct Peer {
    pub member: Member,
    seed: u64,
}

/// Where this node stands among the candidates for one address.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    /// How many better-ranked nodes are able to take it.
    pub ahead: usize,
    /// The best-ranked node that would take it if its agent ran, unless that is this one.
    pub favourite: Option<Mac>,
}

/// FNV-1a. Nodes of different releases must agree on this and on [`score`].
fn seed(name: &str) -> u64 {
    name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// The rendezvous hash of a node and an address. The highest ranks first.
fn score(seed: u64, address: IpAddr) -> u64 {
    // The finaliser of SplitMix64.
    let mix = |word: u64| {
        let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    };
    let bits = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    };
    mix(mix(seed ^ (bits >> 64) as u64) ^ bits as u64)
}

/// The order of [`Roster::is_better`], for tests that know every node.
#[cfg(test)]
pub fn rank(name: &str, address: IpAddr) -> u64 {
    score(seed(name), address)
}

impl Peer {
    pub fn is_running(&self) -> bool {
        self.member.presence == Presence::Running
    }

    fn is_willing(&self, address: IpAddr, demand: &Demand) -> bool {
        let Member { name, offer, .. } = &self.member;
        offer.covers(address) && !offer.declines(address) && demand.admits(name)
    }

    pub fn is_able(&self, address: IpAddr, demand: &Demand) -> bool {
        self.is_running() && self.is_willing(address, demand)
    }
}

impl Roster {
    pub fn new(name: NodeName, members: &[Member]) -> Self {
        let mut members = Vec::from_iter(members);
        // A machine that has been renamed is listed twice for a while, and the running one counts.
        members.sort_by_key(|member| member.presence == Presence::Running);
        let peer = |member: &&Member| {
            let (seed, member) = (seed(&member.name), (*member).clone());
            (member.mac, Peer { member, seed })
        };
        Self {
            seed: seed(&name),
            name,
            peers: members.iter().map(peer).collect(),
            taken: (members.iter())
                .flat_map(|member| member.offer.own().iter().chain([&member.address]))
                .copied()
                .collect(),
        }
    }

    pub fn member(&self, mac: Mac) -> Option<&Member> {
        self.peers.get(&mac).map(|peer| &peer.member)
    }

    /// `None` unless a member has this MAC address and takes part in announcing `address`.
    pub fn peer(&self, mac: Mac, address: IpAddr) -> Option<&Peer> {
        (self.peers.get(&mac)).filter(|peer| peer.member.offer.covers(address))
    }

    /// A node's name, or else the MAC address.
    pub fn describe(&self, mac: Mac) -> String {
        (self.member(mac)).map_or_else(|| mac.to_string(), |member| member.name.to_string())
    }

    pub fn is_taken(&self, address: IpAddr) -> bool {
        self.taken.contains(&address)
    }

    /// Whether `peer` ranks better than this node.
    pub fn is_better(&self, peer: &Peer, address: IpAddr) -> bool {
        (score(peer.seed, address), &peer.member.name) > (score(self.seed, address), &self.name)
    }

    pub fn has_successor(&self, address: IpAddr, demand: &Demand) -> bool {
        (self.peers.values()).any(|peer| peer.is_able(address, demand))
    }

    pub fn standing(&self, address: IpAddr, demand: &Demand) -> Standing {
        let better = (self.peers.values())
            .filter(|peer| self.is_better(peer, address) && peer.is_willing(address, demand));
        let mut ahead = 0;
        let favourite = better
            .inspect(|peer| ahead += usize::from(peer.is_running()))
            .max_by_key(|peer| score(peer.seed, address));
        Standing {
            favourite: favourite.map(|peer| peer.member.mac),
            ahead,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixtures::ip;

    #[test]
    fn scores_are_the_same_in_every_release() {
        let scores = ["192.0.2.1", "2001:db8::1"].map(|text| score(seed("worker-1"), ip(text)));
        assert_eq!(scores, [0xf4fb_7c46_994e_9e85, 0xc053_049c_d5f9_c7ba]);
    }
}
