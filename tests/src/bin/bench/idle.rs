//! What an agent costs while nothing happens.
//!
//! - *Idle CPU*: the process's own time over thirty seconds without changes or traffic.

use std::thread;
use std::time::{Duration, Instant};

use crate::Options;
use crate::crowd::Crowd;
use crate::figure::Figure;
use crate::measure::cpu_time;

pub fn idle_cpu(crowd: &Crowd, services: usize, options: &Options) -> Figure {
    let proxies = [crowd.holdfast().proxy(), crowd.kube_proxy().proxy()];
    let used = || proxies.each_ref().map(|proxy| cpu_time(proxy));
    let (before, start) = (used(), Instant::now());
    thread::sleep(Duration::from_secs(options.size(30, 1)));
    let (after, seconds) = (used(), start.elapsed().as_secs_f64());
    let [ours, theirs] = [0, 1].map(|n| 100.0 * (after[n] - before[n]) / seconds);
    Figure::new(
        format!("{services} Services: idle CPU, of one core"),
        "%",
        ours,
    )
    .beside("kube-proxy", theirs)
}
