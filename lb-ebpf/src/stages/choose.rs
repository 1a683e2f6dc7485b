//! Finding a frontend and choosing among its backends. Shared by packets and sockets.

use lb_common::{
    Address, Affinity, AffinityKey, Audience, Family, FrontendKey, L4Address, MemberKey, Record,
    SlotKey, Ticks, hash,
};

use crate::{
    context::scratch::Choice,
    maps::{
        declared::{ADDRESSES, AFFINITY, BACKENDS, CLUSTER_IPS, FRONTENDS, MEMBERS, may_be_vip},
        memory::copy,
        table::{Find, Table},
    },
};

/// Finds the frontend for the original destination, which is in `member.backend`. A NodePort
/// matches if the address is the node's and is open to at least `access`, one of `NodePorts`.
#[inline(always)]
pub fn frontend(choice: &mut Choice, access: u32) -> bool {
    let L4Address {
        address,
        port,
        protocol,
        ..
    } = choice.member.backend;
    let wildcard = address.wildcard();
    choice.member.frontend = FrontendKey {
        address,
        port,
        protocol,
        audience: Audience::ANYONE,
    };
    if address != wildcard && may_be_vip(&address) && load_frontend(choice) {
        return true;
    }
    let key = &mut choice.member.frontend;
    if ADDRESSES
        .find(&key.address)
        .is_none_or(|open| *open < access)
    {
        return false;
    }
    key.address = wildcard;
    load_frontend(choice)
}

#[inline(always)]
fn load_frontend(choice: &mut Choice) -> bool {
    FRONTENDS
        .find(&choice.member.frontend)
        .map(|frontend| copy(&mut choice.frontend, frontend))
        .is_some()
}

/// The entry of `lb_cluster_ips` for an address, unless the node holds that address itself.
#[inline(never)]
pub fn cluster_ip(address: &Address) -> Option<&'static u32> {
    let entry = may_be_vip(address).then(|| CLUSTER_IPS.find(address))??;
    ADDRESSES.find(address).is_none().then_some(entry)
}

/// Switches to the frontend's entry for this node and its pods, if it has one.
#[inline(always)]
pub fn for_inside(choice: &mut Choice) {
    if choice.frontend.has_inside != 0 {
        choice.member.frontend.audience = Audience::INSIDE;
        if !load_frontend(choice) {
            choice.member.frontend.audience = Audience::ANYONE;
        }
    }
}

/// Chooses the backend that a flow has.
#[inline(always)]
pub fn as_before<A: Family>(choice: &mut Choice, flow: &Record<A>) {
    let backend = &mut choice.member.backend;
    copy(&mut backend.address, &flow.to.destination.widen());
    backend.port = flow.to.ports.destination;
}

/// Whether a UDP flow may stay with the chosen backend.
#[inline(always)]
pub fn still_serves(choice: &Choice) -> bool {
    MEMBERS
        .find(&choice.member)
        .is_some_and(|value| choice.member.keeps_flows(*value))
}

/// Chooses a backend: the client's last, under affinity, or else the one that `hash` falls on.
/// False if there is none.
#[inline(never)]
pub fn backend(choice: &mut Choice, hash: u32, now: Ticks) -> bool {
    let seconds = choice.frontend.affinity_seconds;
    choice.is_lent = false;
    if seconds == 0 {
        return by_hash(choice, hash);
    }
    let key = AffinityKey {
        group: choice.frontend.affinity_group,
        client: choice.client,
    };
    if let Some(affinity) = AFFINITY.find(&key)
        && now.millis_since(affinity.used_at) < u64::from(seconds) * 1000
    {
        (choice.member.backend, affinity.used_at) = (affinity.backend, now);
        match MEMBERS.find(&choice.member).copied() {
            // By the client alone, so that all its flows meet at one sibling.
            Some(MemberKey::SUSPENDED) => {
                choice.is_lent = true;
                return by_hash(choice, hash::address(key.group, &key.client) as u32);
            }
            Some(MemberKey::NO_SLOT) | None => {}
            Some(_) => return true,
        }
    }
    let found = by_hash(choice, hash);
    if found {
        AFFINITY.put(
            &key,
            &Affinity {
                backend: choice.member.backend,
                used_at: now,
            },
        );
    }
    found
}

/// Adding a fraction of its range to `hash` moves on by the same fraction of the backends.
#[inline(always)]
fn by_hash(choice: &mut Choice, hash: u32) -> bool {
    let count = choice.frontend.backends;
    if count == 0 {
        return false;
    }
    let mut key = SlotKey {
        frontend: choice.member.frontend,
        slot: hash::scale(hash, count),
    };
    // The list may have shrunk since the count was read. Slot 0 is the last to go.
    let backend = BACKENDS.find(&key).or_else(|| {
        key.slot = 0;
        BACKENDS.find(&key)
    });
    backend
        .map(|backend| choice.member.backend = *backend)
        .is_some()
}
