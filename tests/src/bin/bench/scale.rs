//! Both proxies in one cluster of 10,000 Services with two live endpoints each.
//!
//! - *Start to serving*: from starting the process on a clean node until twenty Services from all
//!   over the cluster have answered a pod. kube-proxy starts once, Holdfast before and after it.
//! - *Write to traffic*: from sending a Service's new EndpointSlice to the apiserver until a pod's
//!   new connection reaches the new endpoint. Both proxies are timed on the same writes.
//! - *Resident memory* and its peak: `VmRSS` and `VmHWM` after those writes. kube-proxy's `nft`
//!   processes are not counted.
//! - *Kernel memory*: `memlock` of all pinned maps at their default sizes, holding the cluster and
//!   250,000 established IPv4 flows.
//!
//! `idle` defines idle CPU, `overhead` the connect figures, and `recovery` the rest.

use std::thread;
use std::time::{Duration, Instant};

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{Object, Proxy, Service};

use crate::crowd::Crowd;
use crate::farm::Farm;
use crate::figure::Bound::{AtLeast, AtMost};
use crate::figure::Figure;
use crate::idle::idle_cpu;
use crate::maps::kernel_memory;
use crate::measure::{await_answer, median, memory};
use crate::overhead::Connects;
use crate::packet::{Rig, TARGET_PORT};
use crate::{Options, recovery};

pub fn run(options: &Options) -> Vec<Figure> {
    let (services, flows) = options.size((10_000, 250_000), (300, 2_000));
    // Each of these runs takes seconds.
    let runs = options.runs().div_ceil(2);
    let crowd = Crowd::start(2, services);
    let connects = Connects::new(&crowd);
    let moving = crowd.lab.service("moving").port(Tcp, 80, TARGET_PORT);
    crowd.lab.apply(&moving.slices([crowd.farm.endpoint(0)]));
    crowd.lab.apply(&moving);

    let mut starts: Vec<_> = (0..runs / 2).map(|_| crowd.start_holdfast()).collect();
    let their_start = crowd.start_kube_proxy();
    starts.extend((runs / 2..runs).map(|_| crowd.start_holdfast()));
    let writes: Vec<_> = (1..=runs).map(|to| write(&crowd, &moving, to)).collect();
    let [our_write, their_write] = [0, 1].map(|n| median(writes.iter().map(|times| times[n])));
    let proxies = [crowd.holdfast().proxy(), crowd.kube_proxy().proxy()];
    let [resident, peak] =
        ["VmRSS", "VmHWM"].map(|field| proxies.each_ref().map(|proxy| memory(proxy, field)));

    let rows = [
        (
            "start to serving",
            "s",
            [median(starts), their_start],
            25.0,
            100.0,
        ),
        (
            "write to traffic",
            "ms",
            [our_write, their_write],
            100.0,
            2000.0,
        ),
        ("resident memory", "MiB", resident, 5.0, 10.0),
        ("peak memory", "MiB", peak, 5.0, 10.0),
    ];
    let mut figures = Vec::new();
    for (name, unit, [ours, theirs], must, aim) in rows {
        let name = format!("{services} Services: {name}");
        let lead = Figure::new(
            format!("{name}, kube-proxy's over ours"),
            "x",
            theirs / ours,
        );
        figures.push(
            Figure::new(name, unit, ours)
                .beside("kube-proxy", theirs)
                .charted(true),
        );
        figures.push(lead.must(AtLeast(must)).aim(AtLeast(aim)));
    }
    let idle = idle_cpu(&crowd, services, options);
    figures.push(idle.must(AtMost(1.2)).aim(AtMost(0.5)));
    figures.extend(connects.measure(services, options));

    crowd.kube_proxy().proxy().kill();
    figures.push(maps_holding(&crowd, services, flows, options));
    figures.extend(recovery::measure(&crowd, services, 5.0, runs));
    figures
}

/// Moves a Service to another backend. Returns the milliseconds until each proxy had followed.
fn write(crowd: &Crowd, service: &Service, backend: usize) -> [f64; 2] {
    // kube-proxy syncs at most once a second, and is not to be timed waiting for that.
    thread::sleep(Duration::from_secs(1));
    let ipv4_slice = &service.slices([crowd.farm.endpoint(backend)]).manifests()[0];
    let (name, start) = (Farm::addresses(backend).v4.to_string(), Instant::now());
    let follow = |n: usize| {
        await_answer(&crowd.clients[n], service.cluster_ip(V4, 80), |server| {
            server == name
        });
        start.elapsed().as_secs_f64() * 1e3
    };
    thread::scope(|scope| {
        let clients = [0, 1].map(|n| scope.spawn(move || follow(n)));
        crowd.lab.apply(ipv4_slice);
        clients.map(|client| client.join().expect("the change arrives"))
    })
}

/// Leaves a fresh agent with default settings.
fn maps_holding(crowd: &Crowd, services: usize, flows: u32, options: &Options) -> Figure {
    // XDP is only the quickest way to open so many flows.
    let node = crowd.holdfast();
    node.proxy().kill();
    node.start_proxy(Proxy::holdfast_with(&["--xdp=generic"]));
    node.wait_for_proxy();
    Rig::new(&crowd.lab, node, &crowd.farm, options).establish(V4, flows);
    let name = format!("{services} Services and {flows} flows: kernel memory");
    let figure = Figure::new(name, "MiB", kernel_memory(node));

    node.proxy().kill();
    node.start_proxy(Proxy::holdfast());
    node.wait_for_proxy();
    crowd.start_holdfast();
    figure.must(AtMost(96.0)).aim(AtMost(64.0))
}
