//! Chooses a backend as every other node would, whatever the order of its slots. A client with
//! affinity or a UDP flow then keeps its backend when it comes in by another node.

use core::marker::PhantomData;

use lb_common::{SlotKey, hash};

use crate::{
    context::{
        header::Header,
        scratch::{Scratch, Workspace},
    },
    maps::{
        declared::{BACKENDS, Ip},
        helpers::{LoopBody, repeat},
        memory::{load, store},
        table::Find,
    },
};

/// Each backend costs a look-up, so among more than this many, the choice is by slot after all.
const MOST_BACKENDS: u32 = 512;

/// A hash that falls on the slot of the backend which ranks first for the packet.
#[inline(never)]
pub fn hash<A: Ip>(header: &Header<A>, scratch: &mut Scratch<A>) -> u32 {
    let (tuple, frontend) = (&header.key.tuple, &scratch.choice.frontend);
    let (count, port) = (frontend.backends, tuple.ports.source);
    let port = if frontend.affinity_seconds == 0 {
        port
    } else {
        0
    };
    let client = hash::address(port.into(), &tuple.source);
    if count == 0 || count > MOST_BACKENDS {
        return client as u32;
    }
    let ranking = &mut scratch.direct.ranking;
    // The compiler cannot see that the loop's body uses these.
    store(&mut ranking.client, client);
    store(&mut ranking.best_score, 0);
    store(&mut ranking.best_slot, 0);
    repeat::<Slot<A>>(count);
    let slot = u64::from(load(&ranking.best_slot));
    (slot << u32::BITS).div_ceil(count.into()) as u32
}

struct Slot<A>(PhantomData<A>);

impl<A: Ip> LoopBody for Slot<A> {
    #[inline(always)]
    fn run(slot: u32) -> bool {
        let Some(Workspace { scratch, .. }) = Workspace::<A>::get() else {
            return true;
        };
        let frontend = scratch.choice.member.frontend;
        let Some(backend) = BACKENDS.find(&SlotKey { frontend, slot }) else {
            return true;
        };
        let ranking = &mut scratch.direct.ranking;
        let score = hash::address(ranking.client, &backend.address);
        let score = hash::mix(hash::mix(score, backend.port.into()), ranking.client);
        if score >= ranking.best_score {
            (ranking.best_score, ranking.best_slot) = (score, slot);
        }
        false
    }
}
