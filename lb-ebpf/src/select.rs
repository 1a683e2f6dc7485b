//! Finding a frontend and choosing among its backends. Shared by packets and sockets.

use lb_common::{
    Address, Affinity, AffinityKey, Audience, Backend, Frontend, FrontendKey, MemberKey, SlotKey,
    Ticks,
};

use crate::maps::{ADDRESSES, AFFINITY, BACKENDS, FRONTENDS, MEMBERS, Table};

/// A selection in progress.
#[repr(C)]
pub struct Choice {
    pub client: Address,
    /// The frontend's key as it is in the map, and the backend once one is chosen.
    pub member: MemberKey,
}

/// Finds the frontend for a dialled address, and stores its key in `key`. A NodePort matches if
/// the address is the node's and is open to at least `access`, one of `NodePorts`.
#[inline(always)]
pub fn frontend(
    dialled: &Backend,
    access: u32,
    key: &mut FrontendKey,
) -> Option<&'static Frontend> {
    let Backend {
        address,
        port,
        protocol,
        ..
    } = *dialled;
    let wildcard = address.wildcard();
    *key = FrontendKey {
        address,
        port,
        protocol,
        audience: Audience::ANYONE,
    };
    if address != wildcard
        && let Some(frontend) = FRONTENDS.find(key)
    {
        return Some(frontend);
    }
    if *ADDRESSES.find(&key.address)? < access {
        return None;
    }
    key.address = wildcard;
    FRONTENDS.find(key).map(|frontend| &*frontend)
}

/// The entry of `frontend` that serves this node and its pods.
#[inline(always)]
pub fn for_inside(frontend: &'static Frontend, key: &mut FrontendKey) -> &'static Frontend {
    if frontend.has_inside != 0 {
        key.audience = Audience::INSIDE;
        if let Some(inside) = FRONTENDS.find(key) {
            return inside;
        }
        key.audience = Audience::ANYONE;
    }
    frontend
}

/// Whether a UDP flow may stay with the chosen backend.
#[inline(always)]
pub fn still_serves(choice: &Choice) -> bool {
    MEMBERS.find(&choice.member).is_some()
}

/// Chooses a backend: the client's last, under affinity, or else the one that `hash` falls on.
/// False if there is none.
#[inline(never)]
pub fn backend(choice: &mut Choice, frontend: &Frontend, hash: u32, now: Ticks) -> bool {
    if frontend.affinity_seconds == 0 {
        return by_hash(choice, frontend, hash);
    }
    let key = AffinityKey {
        group: frontend.affinity_group,
        client: choice.client,
    };
    if let Some(affinity) = AFFINITY.find(&key)
        && now.millis_since(affinity.used_at) < u64::from(frontend.affinity_seconds) * 1000
    {
        choice.member.backend = affinity.backend;
        if MEMBERS
            .find(&choice.member)
            .is_some_and(|slot| *slot != MemberKey::NO_SLOT)
        {
            affinity.used_at = now;
            return true;
        }
    }
    let found = by_hash(choice, frontend, hash);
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

/// Maps the range of `hash` onto the slots in order, so adding a fraction of that range to a hash
/// moves on by the same fraction of the backends.
#[inline(always)]
fn by_hash(choice: &mut Choice, frontend: &Frontend, hash: u32) -> bool {
    let count = frontend.backends;
    if count == 0 {
        return false;
    }
    let slot = ((u64::from(hash) * u64::from(count)) >> u32::BITS) as u32;
    let mut key = SlotKey {
        frontend: choice.member.frontend,
        slot,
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
