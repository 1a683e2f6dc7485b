//! Clocks, cores and statistics.

use std::{fs, panic, thread};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2])
}

/// Samples each of several contenders in turn, round after round, so that whatever disturbs the
/// machine disturbs them alike. Returns the median of each.
pub fn interleave<const N: usize>(rounds: usize, mut sample: impl FnMut(usize) -> f64) -> [f64; N] {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..rounds {
        for contender in (round..round + N).map(|turn| turn % N) {
            samples[contender].push(sample(contender));
        }
    }
    samples.map(median)
}

/// Keeps a lab's namespaces, and a choice of core, from outlasting `work`.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}

/// Confines this thread to the `nth` of the cores that it may use.
pub fn pin_to_core(nth: usize) {
    let allowed = sched_getaffinity(THIS_THREAD).expect("read the affinity");
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let mut only = CpuSet::new();
    only.set(cores.nth(nth).expect("the benchmarks need two cores"))
        .and_then(|()| sched_setaffinity(THIS_THREAD, &only))
        .expect("set the affinity");
}

/// The first value of a field in a file under `/proc`.
pub fn proc_field(file: &str, name: &str) -> String {
    let text = fs::read_to_string(format!("/proc/{file}")).expect("read /proc");
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let field = fields.find(|(key, _)| key.trim() == name);
    field
        .map_or("unknown", |(_, value)| value.trim())
        .to_owned()
}
