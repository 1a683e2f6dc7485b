//! What real traffic shows of a backend's health. The programs only take notes and ask the agent
//! to look; the verdict is the agent's.

use lb_common::{Backend, ClientKey, Failure, Record, Ticks, Traffic, Tuple};

use crate::{
    context::header::destination,
    maps::{
        declared::{FAILURES, Ip, SIGNALS, TRAFFIC},
        table::{Find, Table},
    },
};

/// A flow that has waited this long when the next one comes is worth a probe.
const STALL_MILLIS: u64 = 20;
/// How often the agent hears of one backend: in trouble, and merely in use.
const TROUBLE_GAP_MILLIS: u64 = 50;
const IN_USE_GAP_MILLIS: u64 = 10_000;
/// How long a client's failure can testify. It covers a client's first two SYN time-outs.
const WITNESS_MILLIS: u64 = 4000;

/// A request that awaits its first answer went out on `flow`.
#[inline(never)]
pub fn asked<A: Ip>(flow: &Record<A>, now: Ticks) {
    let backend = destination(&flow.to, flow.protocol);
    let Some(traffic) = TRAFFIC.find(&backend) else {
        return;
    };
    traffic.used_at = now;
    if traffic.waiting_since == Ticks::NEVER {
        tell(traffic, &backend, now, IN_USE_GAP_MILLIS);
    } else if now.millis_since(traffic.waiting_since) >= STALL_MILLIS {
        FAILURES.put(
            &traffic.waiter,
            &Failure {
                backend,
                at: traffic.waiting_since,
            },
        );
        traffic.stalled_at = now;
        tell(traffic, &backend, now, TROUBLE_GAP_MILLIS);
    } else {
        return;
    }
    traffic.waiting_since = now;
    traffic.waiter = client_key(&flow.from, flow.protocol);
}

/// The client of `flow` has timed out once.
#[inline(never)]
pub fn unanswered<A: Ip>(flow: &Record<A>, now: Ticks) {
    let backend = destination(&flow.to, flow.protocol);
    let Some(traffic) = TRAFFIC.find(&backend) else {
        return;
    };
    FAILURES.put(
        &client_key(&flow.from, flow.protocol),
        &Failure { backend, at: now },
    );
    traffic.stalled_at = now;
    tell(traffic, &backend, now, TROUBLE_GAP_MILLIS);
}

#[inline(never)]
pub fn refused<A: Ip>(flow: &Record<A>, now: Ticks) {
    let backend = destination(&flow.to, flow.protocol);
    let Some(traffic) = TRAFFIC.find(&backend) else {
        return;
    };
    // The first refusal after a quiet time must get through: for plain UDP it may be the only one.
    let gap = if now.millis_since(traffic.refused_at) > TROUBLE_GAP_MILLIS {
        0
    } else {
        TROUBLE_GAP_MILLIS
    };
    traffic.refused_at = now;
    FAILURES.put(
        &client_key(&flow.from, flow.protocol),
        &Failure { backend, at: now },
    );
    tell(traffic, &backend, now, gap);
}

#[inline(never)]
pub fn answered<A: Ip>(flow: &Record<A>, now: Ticks) {
    let backend = destination(&flow.to, flow.protocol);
    let client = flow.from.source.word_sum() as u32;
    if let Some(traffic) = TRAFFIC.find(&backend) {
        if traffic.answered != client {
            (traffic.answered, traffic.other_answered_at) = (client, traffic.answered_at);
        }
        traffic.answered_at = now;
        traffic.waiting_since = Ticks::NEVER;
        traffic.witnesses = 0;
    }
    // A client that is answered here shows that no policy against it explains its failure there.
    let key = client_key(&flow.from, flow.protocol);
    let Some(failure) = FAILURES.find(&key) else {
        return;
    };
    let failed_for = now.millis_since(failure.at);
    if failure.backend != backend
        && failed_for < WITNESS_MILLIS
        && let Some(traffic) = TRAFFIC.find(&failure.backend)
        && now.millis_since(traffic.answered_at) >= failed_for
    {
        if traffic.witnesses == 0 {
            traffic.vouched_at = if traffic.answered == client {
                traffic.other_answered_at
            } else {
                traffic.answered_at
            };
        } else if traffic.witness != client {
            traffic.vouched_at = Ticks::NEVER;
        }
        (traffic.witness, traffic.witnessed_at) = (client, now);
        traffic.witnesses += 1;
        tell(traffic, &failure.backend, now, TROUBLE_GAP_MILLIS);
    }
    FAILURES.delete(&key);
}

/// One of the node's own sockets was given `backend`. Its packets are not ours to watch.
#[inline(always)]
pub fn used(backend: &Backend, now: Ticks) {
    if let Some(traffic) = TRAFFIC.find(backend) {
        traffic.used_at = now;
        tell(traffic, backend, now, IN_USE_GAP_MILLIS);
    }
}

#[inline(always)]
fn tell(traffic: &mut Traffic, backend: &Backend, now: Ticks, gap_millis: u64) {
    if now.millis_since(traffic.told_at) >= gap_millis {
        traffic.told_at = now;
        // If the ring is full the agent is down or busy, and its probes will have to do.
        let _ = SIGNALS.output(backend, 0);
    }
}

/// `request` is the tuple as the client sent it.
#[inline(always)]
pub fn client_key<A: Ip>(request: &Tuple<A>, protocol: u8) -> ClientKey {
    ClientKey {
        client: request.source.widen(),
        dialled: destination(request, protocol),
    }
}
