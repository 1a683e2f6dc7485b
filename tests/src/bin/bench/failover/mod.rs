//! What clients see when a backend dies, with default settings, and with the apiserver up or down.
//!
//! In each run, at one moment, a node goes silent, a web server and a CoreDNS die on a node that
//! lives, and a node with 100 backends goes silent. Each of these has Services of its own, made for
//! the run, with one backend that survives. Nobody changes the slices, as nobody can while the
//! apiserver is down; while it is up, Kubernetes would take tens of seconds to. Each kind of client
//! has its own node and agent, so that none gains from what another's traffic shows.
//!
//! A TCP attempt is a handshake: what a dying backend has already accepted, no proxy can save.
//!
//! - *Last failure*: the time from the fault to the start of the last attempt that failed, or 0,
//!   among 50 attempts a second with a time-out of 200 ms, over IPv4.
//! - *Failed connections*: those of a pod and of an outside client together, 50 a second each, with
//!   a time-out of 3 s.
//! - *Evicted*: the time from the fault until the kernel's map, read every 20 ms, has none of the
//!   dead backends: with no traffic, or with 50 connections a second from the node's own sockets.
//!   The 100 backends have no traffic; 50 are TCP, 25 plain UDP, and 25 have never passed a probe.
//! - *Serving again*: the time from the return to the start of the first attempt that it answered.
//!
//! The outage is watched for 4 s. *No recovery* means that attempts failed in its last half second,
//! or that the backends were still programmed at its end.

mod caller;
mod open;
mod run;
mod stage;

use std::collections::BTreeMap;
use std::thread;

use crate::Options;
use crate::figure::Bound::AtMost;
use crate::figure::Figure;
use stage::Stage;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Node,
    Process,
    CrowdedNode,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Measure {
    LastTcpFailure,
    LastDnsFailure,
    FailedConnections,
    FailedWithoutAgent,
    EvictedIdle,
    EvictedByOwnSockets,
    ServingAgain,
}

/// One figure of one run.
struct Sample {
    fault: Fault,
    measure: Measure,
    holdfast: f64,
    kube_proxy: Option<f64>,
}

pub fn run(options: &Options) -> Vec<Figure> {
    let lane = |is_apiserver_up| {
        let stage = Stage::new();
        let samples = (0..options.runs()).flat_map(|run| run::play(&stage, run, is_apiserver_up));
        figures(samples, is_apiserver_up)
    };
    let mut figures: Vec<_> = thread::scope(|scope| {
        let lanes = [true, false].map(|is_up| scope.spawn(move || lane(is_up)));
        let lanes = lanes.map(|lane| lane.join().expect("a lane finishes"));
        lanes.into_iter().flatten().collect()
    });
    figures.extend(open::run(options));
    figures
}

fn figures(samples: impl Iterator<Item = Sample>, is_apiserver_up: bool) -> Vec<Figure> {
    let mut rows = BTreeMap::<_, (Vec<f64>, Vec<f64>)>::new();
    for sample in samples {
        let (ours, theirs) = rows.entry((sample.fault, sample.measure)).or_default();
        ours.push(sample.holdfast);
        theirs.extend(sample.kube_proxy);
    }
    let figures = rows
        .into_iter()
        .flat_map(|((fault, measure), (ours, theirs))| {
            let (what, unit, must, aim) = match measure {
                Measure::LastTcpFailure => ("last TCP failure", "s", 0.5, Some(0.1)),
                Measure::LastDnsFailure => ("last DNS failure", "s", 0.5, Some(0.1)),
                Measure::FailedConnections => ("connections", "failed", 0.0, None),
                Measure::FailedWithoutAgent => ("connections, agent killed", "failed", 0.0, None),
                Measure::EvictedIdle if fault == Fault::CrowdedNode => {
                    ("all evicted", "s", 1.0, None)
                }
                Measure::EvictedIdle => ("evicted, no traffic", "s", 3.0, None),
                Measure::EvictedByOwnSockets => ("evicted, node's own sockets", "s", 3.0, None),
                Measure::ServingAgain => ("serving again", "s", 5.0, None),
            };
            let cause = match fault {
                Fault::Node => "node dies",
                Fault::Process => "process dies",
                Fault::CrowdedNode => "node of 100 backends dies",
            };
            let apiserver = if is_apiserver_up { "up" } else { "down" };
            let name = format!("Apiserver {apiserver}, {cause}: {what}");
            let [median, worst] = Figure::of_runs(&name, unit, &ours, &theirs);
            let is_charted =
                !is_apiserver_up && fault == Fault::Node && measure <= Measure::FailedConnections;
            [median.charted(is_charted), worst].map(|figure| Figure {
                aim: aim.map(AtMost),
                ..figure.must(AtMost(must))
            })
        });
    figures.collect()
}
