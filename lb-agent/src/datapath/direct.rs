//! The kernel's side of direct return, for the task that talks to the other nodes.

use std::{collections::BTreeMap, io};

use anyhow::Result;
use bytemuck::Zeroable;
use lb_common::{
    Address, Family, FlowFlags, FlowKey, Handoff, Hook, Inquiry, Ipv4, L4Address, Mac, NodeId,
    Peer, Record, Settings, State,
    lifecycle::{FlowState, Status},
    maps, protocol,
};

use super::{
    FlowTables, Surveyor, encode,
    flows::{is_in_conntrack, request_key},
    maps::{
        Maps,
        table::{Map, Table, reconcile},
    },
    rings::Inquiries,
    state::Shared,
};

#[derive(Clone)]
pub struct DirectMaps {
    maps: Maps,
    state: Shared<State>,
    settings: Shared<Settings>,
    flows: FlowTables,
    surveyor: Surveyor,
}

impl super::Datapath {
    pub fn direct_maps(&self) -> DirectMaps {
        DirectMaps {
            maps: self.maps.clone(),
            state: self.state.clone(),
            settings: self.settings.clone(),
            flows: self.flows.clone(),
            surveyor: self.surveyor.clone(),
        }
    }
}

impl DirectMaps {
    /// Call it on the thread that is to read them.
    pub fn inquiries(&self) -> Result<Inquiries> {
        Inquiries::open(&self.maps)
    }

    /// Turns direct return on for a device, or off. The caches take their memory only while it is on.
    pub fn set_segment(&self, ifindex: Option<u32>) -> Result<()> {
        let set = |ifindex| self.settings.edit(|it| it.segment_ifindex = ifindex);
        if ifindex.is_none() {
            set(0);
        }
        for map in [
            self.maps.get(maps::HANDOFFS4),
            self.maps.get(maps::HANDOFFS6),
        ] {
            let size = ifindex.map_or(map.fitting_size(0), |_| map.limit);
            let is_wanted = |_: &[u8], _: &[u8]| ifindex.is_some();
            map.drain_into(map, is_wanted)?;
            if map.size() != size {
                map.resize(size)?;
                map.drain_into(map, is_wanted)?;
            }
        }
        ifindex.map(set);
        Ok(())
    }

    /// The peers that an earlier agent knew, each with whether it takes this node's flows.
    pub fn peers(&self) -> io::Result<Vec<(Mac, Peer, bool)>> {
        let (mut peers, mut owners) = (Vec::new(), Vec::new());
        (self.maps.table(maps::OWNERS)).scan(&mut |_, mac| owners.push(mac))?;
        (self.maps.table(maps::PEERS))
            .scan(&mut |mac, peer| peers.push((mac, peer, owners.contains(&mac))))?;
        Ok(peers)
    }

    /// A peer is to be told that it may hand flows to this node only after this.
    pub fn set_peers(
        &self,
        peers: &BTreeMap<Mac, Peer>,
        owners: &BTreeMap<NodeId, Mac>,
    ) -> io::Result<()> {
        let mut gone = Vec::new();
        (self.maps.table(maps::PEERS))
            .scan(&mut |mac, _| gone.extend((!peers.contains_key(&mac)).then_some(mac)))?;
        let may_bypass_stack = self.state.get().direct != 0;
        let peers = || peers.iter().map(|(mac, peer)| (*mac, *peer));
        let owners = || owners.iter().map(|(id, mac)| (*id, *mac));
        reconcile(&self.maps.table(maps::PEERS), peers)?;
        reconcile(&self.maps.table(maps::OWNERS), || {
            owners().filter(|_| may_bypass_stack)
        })?;
        // A flow that was handed to an address which is no peer's any more has its owner asked for.
        if !gone.is_empty() {
            forget(&self.maps.table(maps::HANDOFFS4), &gone)?;
            forget(&self.maps.table(maps::HANDOFFS6), &gone)?;
        }
        Ok(())
    }

    /// The flow's backend, if this node owns it.
    pub fn owned_backend(&self, inquiry: &Inquiry) -> Option<L4Address> {
        (self.flows).owned_backend(inquiry, self.settings.get().secret)
    }

    /// If conntrack has the connection, leaves it to the stack from now on and returns true.
    pub fn leave_to_conntrack(&self, inquiry: &Inquiry) -> bool {
        let is_there = inquiry.protocol == protocol::TCP && is_in_conntrack(inquiry);
        if is_there {
            self.hand_over(inquiry, Mac::default(), L4Address::zeroed());
        }
        is_there
    }

    /// Notes who owns a flow. If that fails, the flow's next packet has it asked for again.
    pub fn hand_over(&self, inquiry: &Inquiry, owner: Mac, backend: L4Address) {
        let _ = if inquiry.tuple.destination.is_v4() {
            let table = self.maps.table(maps::HANDOFFS4);
            table.put(
                &request_key(inquiry),
                &handoff::<Ipv4>(inquiry, owner, backend),
            )
        } else {
            let table = self.maps.table(maps::HANDOFFS6);
            table.put(
                &request_key(inquiry),
                &handoff::<Address>(inquiry, owner, backend),
            )
        };
    }

    /// Resets the client that sent the segment. If its owner `may_have_died`, the rules for resets
    /// of dead backends apply. True if the reset is on its way.
    pub fn reset(&self, inquiry: &Inquiry, may_have_died: bool) -> bool {
        (!may_have_died || self.allows_resets(&inquiry.tuple))
            && self.reset_client(&inquiry.tuple, inquiry.acknowledgement)
    }

    fn allows_resets<A: Family>(&self, request: &lb_common::Tuple<A>) -> bool {
        self.state.get().retry != 0 && self.surveyor.allows_resets(request)
    }

    fn reset_client<A: Family>(&self, request: &lb_common::Tuple<A>, expected: u32) -> bool {
        let relay = self.settings.get().segment_ifindex;
        self.surveyor.reset(request.reversed(), expected, relay)
    }

    /// Resets the open connections that were handed to a node that has died, and returns how many.
    pub fn reset_connections_of(&self, owner: Mac) -> io::Result<u64> {
        let in_v4 = self.reset_in(&self.maps.table(maps::HANDOFFS4), owner)?;
        Ok(in_v4 + self.reset_in(&self.maps.table(maps::HANDOFFS6), owner)?)
    }

    fn reset_in<A: Family>(
        &self,
        table: &Table<FlowKey<A>, Handoff<A>>,
        owner: Mac,
    ) -> io::Result<u64> {
        let mut open = Vec::new();
        table.scan(&mut |key, Handoff { flow, peer, .. }| {
            let status = flow.state.status;
            if (key.hook, key.protocol, peer) == (Hook::INGRESS, protocol::TCP, owner)
                && status.is_established()
                && !status.has(Status::CLIENT_FIN)
            {
                open.push((key, flow.state.client.acknowledged));
            }
        })?;
        let mut resets = 0;
        for (key, expected) in open
            .iter()
            .filter(|(key, _)| self.allows_resets(&key.tuple))
        {
            // If the reset is lost, the client's next segment has its owner asked for.
            table.delete(key)?;
            resets += u64::from(self.reset_client(&key.tuple, *expected));
        }
        Ok(resets)
    }
}

fn forget<A: Family>(table: &Table<FlowKey<A>, Handoff<A>>, peers: &[Mac]) -> io::Result<()> {
    let mut keys = Vec::new();
    table.scan(&mut |key, handoff| keys.extend(peers.contains(&handoff.peer).then_some(key)))?;
    keys.iter().try_for_each(|key| table.delete(key))
}

fn handoff<A: Family>(inquiry: &Inquiry, peer: Mac, backend: L4Address) -> Handoff<A> {
    let from = request_key::<A>(inquiry).tuple;
    let mut to = from;
    (to.destination, to.ports.destination) = (A::narrow(&backend.address), backend.port);
    let mut state = FlowState::open(inquiry.protocol == protocol::TCP, 0, encode::now());
    state.status = state.status | Status::ANSWERED | Status::ESTABLISHED;
    state.client.acknowledged = inquiry.acknowledgement;
    state.server.acknowledged = inquiry.sequence;
    Handoff {
        flow: Record {
            from,
            to,
            flags: FlowFlags::SERVICE | FlowFlags::DIRECT,
            protocol: inquiry.protocol,
            state,
            ..Zeroable::zeroed()
        },
        peer,
        last_hop: inquiry.last_hop,
    }
}
