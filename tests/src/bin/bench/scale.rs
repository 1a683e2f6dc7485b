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

use lb_tests::Family::V4;
use lb_tests::Proxy;

use crate::crowd::Crowd;
use crate::figure::Bound::{AtLeast, AtMost};
use crate::figure::Figure;
use crate::idle::idle_cpu;
use crate::maps::kernel_memory;
use crate::measure::{median, memory};
use crate::overhead::Connects;
use crate::packet::Rig;
use crate::{Options, recovery};

pub fn run(options: &Options) -> Vec<Figure> {
    let (services, flows) = options.size((10_000, 250_000), (300, 2_000));
    // Each of these runs takes seconds.
    let runs = options.runs().div_ceil(2);
    let crowd = Crowd::start(2, services);
    let connects = Connects::new(&crowd);

    let mut starts: Vec<_> = (0..runs / 2).map(|_| crowd.start_afresh(0)).collect();
    let their_start = crowd.start_kube_proxy();
    starts.extend((runs / 2..runs).map(|_| crowd.start_afresh(0)));
    let writes = crowd.time_writes(runs);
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
        ("write to traffic", "ms", writes, 100.0, 2000.0),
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
    crowd.start_afresh(0);
    figure.must(AtMost(96.0)).aim(AtMost(64.0))
}
