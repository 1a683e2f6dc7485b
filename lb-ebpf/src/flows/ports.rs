//! Finding a source port with which a new flow's replies have a key of their own.
//!
//! Each backend has a cursor that goes round all ports in a secret order. So the port that comes
//! next is the one that was handed out longest ago, and has most likely left the backend's
//! TIME_WAIT. Where long-lived flows hold a run of that order, random ports are tried instead.

use core::marker::PhantomData;

use lb_common::{hash, maps::CURSORS};

use super::{
    established,
    replies::{self, Claim},
    young,
};
use crate::{
    context::scratch::{Scratch, SourcePort, Workspace},
    maps::{
        declared::{Ip, PORT_CURSORS},
        helpers::{LoopBody, random, repeat},
        table::Find,
    },
};

const UNPRIVILEGED_PORTS: u16 = 1024;
/// As in netfilter, a privileged port stays privileged, for servers such as NFS that check.
const PRIVILEGED_PORTS: u16 = 600;
/// By default, clients take their own ports from here upward.
const EPHEMERAL_PORTS: u16 = 32_768;

/// With 98% of the ports held, one new flow in 30,000 finds none.
const ATTEMPTS: u32 = 512;
/// Attempts come in series, each of which starts with some in the cursor's order.
const SERIES: u32 = 16;
const ATTEMPTS_IN_ORDER: u32 = 4;

/// How long a flow must have been finished to give up its port. The first series looks for a free
/// one, and the second spares flows to which a late packet may still be on its way.
#[inline(always)]
const fn rest_millis(round: u32) -> u32 {
    match round / SERIES {
        0 => u32::MAX,
        1 => 1000,
        _ => 0,
    }
}

/// Gives `flow` its source port and claims its reply key. Sets `opening.has_reply_key`.
#[inline(always)]
pub fn claim<A: Ip>(scratch: &mut Scratch<A>) {
    scratch.opening.has_reply_key = false;
    let is_required = scratch.opening.source_port == SourcePort::Required;
    repeat::<Attempt<A>>(if is_required { 1 } else { ATTEMPTS });
}

struct Attempt<A>(PhantomData<A>);

impl<A: Ip> LoopBody for Attempt<A> {
    #[inline(always)]
    fn run(round: u32) -> bool {
        let Some(Workspace { scratch, .. }) = Workspace::<A>::get() else {
            return true;
        };
        let keeps_port = round == 0 && scratch.opening.source_port != SourcePort::Any;
        if !keeps_port && !propose(scratch, round) {
            return false;
        }
        established::set_key(&mut scratch.key, &scratch.flow, true);
        replies::prefetch_line(scratch);
        // The claim is a barrier, so only a look before it overlaps with the index's cache miss.
        if is_held(scratch) || !claim_key(scratch, rest_millis(round)) {
            return false;
        }
        // A flow enters a hash map before it leaves the index, so this look cannot miss it.
        if is_held(scratch) {
            replies::remove::<A>(scratch.flow.reply_position);
            return false;
        }
        scratch.opening.has_reply_key = true;
        true
    }
}

/// Whether another flow has the reply key in a hash map. One that moves back from there has its own.
#[inline(always)]
fn is_held<A: Ip>(scratch: &Scratch<A>) -> bool {
    scratch.opening.source_port != SourcePort::Required
        && established::entry(&scratch.key).is_some()
}

#[inline(always)]
fn claim_key<A: Ip>(scratch: &mut Scratch<A>, rest_millis: u32) -> bool {
    let now = scratch.flow.state.seen_at;
    match replies::claim(scratch) {
        Claim::Won => true,
        Claim::Taken => {
            young::remove_if_over::<A>(scratch.opening.rival_slot, now, rest_millis)
                && replies::claim(scratch) == Claim::Won
        }
        Claim::Failed => false,
    }
}

/// Sets a source port to try. False if it drew one that is not to be used.
#[inline(never)]
fn propose<A: Ip>(scratch: &mut Scratch<A>, round: u32) -> bool {
    let flow = &mut scratch.flow;
    if flow.from.ports.source < UNPRIVILEGED_PORTS {
        let range = UNPRIVILEGED_PORTS - PRIVILEGED_PORTS;
        flow.to.ports.source = PRIVILEGED_PORTS + hash::scale(random(), range.into()) as u16;
        return true;
    }
    // A first attempt keeps its client's port, and a retry frees that while conntrack still holds it
    // half open. Conntrack would then find invalid a connection that took the port with a lower ISN.
    let is_retry = flow.retries != 0 && round < 2 * SERIES;
    flow.to.ports.source = if is_retry || round % SERIES < ATTEMPTS_IN_ORDER {
        let service = u64::from(flow.to.ports.destination) << 8 | u64::from(flow.protocol);
        let backend = hash::address(scratch.settings.secret, &flow.to.destination);
        let backend = hash::mix(backend, service);
        let Some(cursor) = PORT_CURSORS.find(&hash::scale(backend as u32, CURSORS as u32)) else {
            return false;
        };
        // Two CPUs may draw the same port here. One then loses the claim, and draws again.
        *cursor += 1;
        hash::shuffle(backend, *cursor as u16)
    } else {
        random() as u16
    };
    let port = flow.to.ports.source;
    port >= UNPRIVILEGED_PORTS && !(is_retry && port >= EPHEMERAL_PORTS)
}
