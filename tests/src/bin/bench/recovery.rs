//! How soon Holdfast is whole again after something is done to it.
//!
//! - *Tampering*: from deleting a Service's entries in `lb_backends` until it answers again.
//! - *Restart*: from starting a killed agent until `/healthz` says 200, with no apiserver in reach.
//! - *Reboot*: from starting an agent whose maps and links are gone, with no apiserver in reach,
//!   until twenty Services from all over the cluster have answered.
//! - *Switch*: from the loss of power of the apiserver that the agent was given and watches, until
//!   a change written to the other apiserver carries traffic. It is taken once: the time is that of
//!   a fixed time-out.
//!
//! The cluster has 100 Services. `scale` takes the same figures among 10,000.

use std::thread;
use std::time::{Duration, Instant};

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;

use crate::Options;
use crate::crowd::Crowd;
use crate::farm::Farm;
use crate::figure::Bound::AtMost;
use crate::figure::Figure;
use crate::maps::Slots;
use crate::measure::{await_answer, await_that, serving_after};
use crate::packet::TARGET_PORT;

const SERVICES: usize = 100;
const HEALTH_PORT: u16 = 10256;

pub fn run(options: &Options) -> Vec<Figure> {
    measure(&Crowd::start(2, SERVICES), SERVICES, 1.0, options.runs())
}

/// The crowd must have two apiservers, and is left with neither.
pub fn measure(crowd: &Crowd, services: usize, repair_within: f64, runs: usize) -> Vec<Figure> {
    let repeat = |name, run: fn(&Crowd) -> f64| {
        let times: Vec<_> = (0..runs).map(|_| run(crowd)).collect();
        Figure::of_runs(&format!("{services} Services: {name}"), "s", &times, &[])
    };
    let mut figures = Vec::new();
    let repairs = repeat("tampering to repair", tamper);
    figures.extend(repairs.map(|figure| figure.must(AtMost(repair_within))));

    let name = format!("{services} Services: switch of apiserver");
    figures.push(Figure::new(name, "s", switch(crowd)).must(AtMost(15.0)));

    crowd.lab.node(1).cut();
    figures.extend(repeat("restart to ready", restart));
    let reboots = repeat("reboot to serving", reboot);
    figures.extend(reboots.map(|figure| figure.must(AtMost(1.0))));
    figures
}

fn tamper(crowd: &Crowd) -> f64 {
    // Otherwise each deletion would come just after an audit.
    thread::sleep(Duration::from_millis(fastrand::u64(..500)));
    let service = *fastrand::choice(&crowd.sample).expect("a Service");
    Slots::of(crowd.holdfast()).delete(service);
    serving_after(Instant::now(), &crowd.clients[0], &[service])
}

fn switch(crowd: &Crowd) -> f64 {
    let service = crowd.lab.service("switch").port(Tcp, 80, TARGET_PORT);
    let move_to = |backend| {
        crowd
            .lab
            .apply(&service.slices([crowd.farm.endpoint(backend)]));
        let name = Farm::addresses(backend).v4.to_string();
        await_answer(&crowd.clients[0], service.cluster_ip(V4, 80), |server| {
            server == name
        });
    };
    crowd.lab.apply(&service);
    move_to(0);
    crowd.lab.node(0).cut();
    let start = Instant::now();
    move_to(1);
    start.elapsed().as_secs_f64()
}

fn restart(crowd: &Crowd) -> f64 {
    let node = crowd.holdfast();
    node.proxy().kill();
    let start = Instant::now();
    node.proxy().start();
    await_that("the agent is ready", |_| {
        let health = node.get(node.port(V4, HEALTH_PORT), "/healthz");
        health.is_ok_and(|response| response.status == 200)
    });
    start.elapsed().as_secs_f64()
}

fn reboot(crowd: &Crowd) -> f64 {
    let (node, client) = (crowd.holdfast(), &crowd.clients[0]);
    node.proxy().kill();
    node.agent().lose_kernel_state();
    let dial = client.dial(Tcp, crowd.sample[0]);
    let answer = dial.timeout(Duration::from_millis(50)).ask();
    assert!(answer.is_err(), "a Service outlived the reboot");
    let start = Instant::now();
    node.proxy().start();
    serving_after(start, client, &crowd.sample)
}
