//! What clients see when the node that holds a load-balancer address fails, in the lab of
//! `lb_tests::takeover`. The peer is kube-proxy with keepalived, at its defaults and tuned.
//!
//! - *Works again*: from the loss of power until a new connection has been answered, among 100
//!   attempts a second.
//! - *Broken*: of 300 connections that were open before a fault, those that fail or have no answer
//!   for 15 s. Half of them ask ten times a second, and half only after the fault.
//! - *One holder*: from the end of a split of 2 s until only one node's map has the address.
//! - *Steadiness*: ten minutes in which the switch drops 2% of each node's frames, or in which the
//!   holder's agent runs for 5 ms in every 400. It is taken once.

use std::collections::BTreeMap;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use lb_common::Stance;
use lb_tests::takeover::{Mover, Takeover};
use lb_tests::{Lab, Node, Proxy};

use crate::Options;
use crate::figure::Bound::AtMost;
use crate::figure::Figure;
use crate::measure::{await_that, median, on_own_thread, worst};

const CONNECTIONS: usize = 300;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Measure {
    WorksAgain,
    BrokenByDeath,
    BrokenByReturn,
    BrokenByReturnWithoutAgent,
    BrokenByUpgrade,
    BrokenByFlips,
    OneHolder,
}

type Samples = BTreeMap<Measure, Vec<f64>>;

pub fn run(options: &Options) -> Vec<Figure> {
    let movers = [Mover::Holdfast, Mover::Keepalived, Mover::TunedKeepalived];
    let [ours, default, tuned] =
        movers.map(|mover| side_by_side([true, false], |is_up| lane(mover, is_up, options.runs())));
    let mut figures = Vec::new();
    for (n, apiserver) in ["up", "down"].into_iter().enumerate() {
        for (measure, samples) in &ours[n] {
            let (what, unit, must, aim) = match measure {
                Measure::WorksAgain => ("holder dies: works again", "s", 0.5, Some(0.2)),
                Measure::BrokenByDeath => ("holder dies", "broken", 0.0, None),
                Measure::BrokenByReturn => ("holder returns", "broken", 0.0, None),
                Measure::BrokenByReturnWithoutAgent => {
                    ("holder returns, agent dead", "broken", 0.0, None)
                }
                Measure::BrokenByUpgrade => ("all agents restart in turn", "broken", 0.0, None),
                Measure::BrokenByFlips => ("route flips", "broken", 0.0, None),
                Measure::OneHolder => ("split heals: one holder", "s", 2.0, Some(0.5)),
            };
            let picks = [("median", median as fn(Vec<f64>) -> f64), ("worst", worst)];
            for (which, pick) in picks {
                let figure = |peer: &str| Figure {
                    aim: aim.map(AtMost),
                    ..Figure::new(
                        format!("Apiserver {apiserver}, {what}{peer}, {which}"),
                        unit,
                        pick(samples.clone()),
                    )
                    .must(AtMost(must))
                };
                let (Some(default), Some(tuned)) = (default[n].get(measure), tuned[n].get(measure))
                else {
                    figures.push(figure(""));
                    continue;
                };
                figures.push(figure("").beside("keepalived", pick(default.clone())));
                figures
                    .push(figure(" (peer tuned)").beside("tuned keepalived", pick(tuned.clone())));
            }
        }
    }
    figures
}

fn side_by_side<A: Send, T: Send>(inputs: [A; 2], lane: impl Fn(A) -> T + Sync) -> [T; 2] {
    thread::scope(|scope| {
        let lanes = inputs.map(|input| scope.spawn(|| on_own_thread(|| lane(input))));
        lanes.map(|lane| lane.join().expect("a lane finishes"))
    })
}

fn stage(mover: Mover) -> Takeover {
    let proxy = match mover {
        Mover::Holdfast => Proxy::holdfast(),
        _ => Proxy::Nftables,
    };
    Takeover::stage(Lab::builder(), proxy, mover)
}

fn lane(mover: Mover, is_apiserver_up: bool, runs: usize) -> Samples {
    let story = stage(mover);
    if !is_apiserver_up {
        // An agent saves its snapshot a moment after a change.
        sleep(SECOND);
        story.lab.apiserver(0).kill();
    }
    let (holder, mut samples) = (story.holder(), Samples::new());
    let mut note = |measure, value| samples.entry(measure).or_default().push(value);
    let broken_by = |fault: &mut dyn FnMut()| {
        let connections = story.open(CONNECTIONS);
        fault();
        connections.broken() as f64
    };
    for _ in 0..runs {
        let mut outage = Duration::ZERO;
        note(
            Measure::BrokenByDeath,
            broken_by(&mut || outage = story.cut_power()),
        );
        note(Measure::WorksAgain, outage.as_secs_f64());
        let mut bring_back = || {
            holder.restore();
            if mover != Mover::Holdfast {
                // keepalived can take the address back and leave the router with the stand-by's MAC.
                sleep(4 * SECOND);
                story.lab.router().ip("neighbour flush dev switch");
            }
            story.wait_for_holder();
        };
        note(Measure::BrokenByReturn, broken_by(&mut bring_back));
        if mover != Mover::Holdfast {
            continue;
        }

        story.cut_power();
        holder.proxy().kill();
        let mut without_agent = || {
            holder.restore();
            // The next packet makes the router ask, and either node may answer first.
            story.lab.router().ip("neighbour flush dev switch");
            sleep(SECOND);
        };
        note(
            Measure::BrokenByReturnWithoutAgent,
            broken_by(&mut without_agent),
        );
        holder.proxy().start();
        story.wait_for_holder();

        note(
            Measure::BrokenByUpgrade,
            broken_by(&mut || restart_in_turn(&story)),
        );
        note(Measure::BrokenByFlips, broken_by(&mut || flip(&story)));
        note(Measure::OneHolder, split(&story).as_secs_f64());
    }
    samples
}

fn restart_in_turn(story: &Takeover) {
    for node in story.lab.nodes() {
        node.proxy().stop();
        node.proxy().start();
        node.wait_for_proxy();
    }
    story.wait_for_holder();
}

fn flip(story: &Takeover) {
    for node in [story.stand_by(), story.holder()].repeat(2) {
        story.route_by(Some(node));
        sleep(SECOND);
    }
    story.route_by(None);
}

fn split(story: &Takeover) -> Duration {
    let holds = |node: &Node| {
        let mut entries = node.agent().dump("lb_announced").into_iter();
        // The address is IPv4, mapped into IPv6.
        entries.any(|entry| entry["value"] == Stance::HOLDING && entry["key"]["octets"][11] == 255)
    };
    story.holder().cut_off();
    sleep(2 * SECOND);
    assert!(
        holds(story.holder()) && holds(story.stand_by()),
        "each side has a holder"
    );
    story.holder().restore();
    let healed = Instant::now();
    await_that("one holder is left", |_| {
        holds(story.stand_by()) != holds(story.holder())
    });
    let took = healed.elapsed();
    story.wait_for_holder();
    took
}

pub fn steadiness(options: &Options) -> Vec<Figure> {
    let length = options.size(600, 10) * SECOND;
    let lane = |is_lossy| {
        let story = stage(Mover::Holdfast);
        let takeovers = || {
            let nodes = story.lab.nodes().iter();
            nodes
                .map(|node| node.metric("holdfast_takeovers_total"))
                .sum::<f64>()
        };
        let (before, connections, start) =
            (takeovers(), story.open(CONNECTIONS / 10), Instant::now());
        if is_lossy {
            for name in story.lab.nodes().iter().map(|node| node.name()) {
                story.lab.router().nft(&format!(
                    "table netdev loss {{ chain {name} {{ type filter hook ingress device {name} priority 0; numgen random mod 100 < 2 drop; }}; }}"
                ));
            }
        }
        while let Some(left) = length.checked_sub(start.elapsed()) {
            // A load ends by itself after some minutes.
            let _starving = (!is_lossy).then(|| story.holder().starve_proxy());
            sleep(left.min(120 * SECOND));
        }
        let fault = if is_lossy {
            "2% loss"
        } else {
            "Holder's agent starved"
        };
        [
            Figure::new(
                format!("{fault}: connections"),
                "broken",
                connections.broken() as f64,
            )
            .must(AtMost(0.0)),
            Figure::new(format!("{fault}: takeovers"), "times", takeovers() - before)
                .aim(AtMost(0.0)),
        ]
    };
    side_by_side([true, false], lane)
        .into_iter()
        .flatten()
        .collect()
}
