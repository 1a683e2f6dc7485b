//! The pass over the young flows that the agent runs every second. An idle connection sends no
//! packet that could move it to the hash map, so this does.

use core::marker::PhantomData;

use lb_common::young::{SWEEP_SLOTS, SweepRequest};

use super::{table, young};
use crate::{
    context::scratch::Workspace,
    maps::{
        declared::{Ip, ScratchUser},
        helpers::{LoopBody, now, repeat},
    },
};

/// Returns how many unfinished flows are left in the slots.
#[inline(always)]
pub fn run<A: Ip>(request: SweepRequest) -> u32 {
    let Some(Workspace { scratch, .. }) = Workspace::<A>::of(ScratchUser::Sweep) else {
        return 0;
    };
    let sweep = &mut scratch.sweep;
    (sweep.request, sweep.now, sweep.unfinished) = (request, now(), 0);
    repeat::<Slot<A>>(SWEEP_SLOTS);
    scratch.sweep.unfinished
}

struct Slot<A>(PhantomData<A>);

impl<A: Ip> LoopBody for Slot<A> {
    #[inline(always)]
    fn run(round: u32) -> bool {
        let Some(Workspace { scratch, .. }) = Workspace::<A>::of(ScratchUser::Sweep) else {
            return true;
        };
        let (request, now) = (scratch.sweep.request, scratch.sweep.now);
        let (slot, moves_all) = (request.first_slot + round, request.moves_all != 0);
        let tag = young::tag_at::<A>(slot);
        let status = tag.status();
        if !tag.is_published() || (status.is_finished() && (!moves_all || status.is_closed())) {
            return false;
        }
        scratch.place.slot = slot;
        if !young::read(scratch) {
            return false;
        }
        let state = &scratch.flow.state;
        let has_left = if state.has_idled(now) {
            young::remove::<A>(slot, scratch.place.tag)
        } else {
            (moves_all || state.has_lasted(now)) && table::promote(scratch)
        };
        scratch.sweep.unfinished += u32::from(!has_left);
        false
    }
}
