//! Clocks, cores and statistics.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{array, fs, panic, thread};

use lb_tests::Protocol::Tcp;
use lb_tests::{Daemon, Host, Node};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);
/// Bounds a hang. kube-proxy takes over a minute to start among 10,000 Services.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2])
}

pub fn worst(samples: impl IntoIterator<Item = f64>) -> f64 {
    samples.into_iter().reduce(f64::max).expect("a sample")
}

/// Returns as soon as `check` holds. It looks every millisecond, or every hundredth of the time so
/// far, and gives `check` as long to wait for an answer.
#[track_caller]
pub fn await_that(what: &str, mut check: impl FnMut(Duration) -> bool) {
    let start = Instant::now();
    loop {
        let (asked, step) = (
            Instant::now(),
            Duration::from_millis(1).max(start.elapsed() / 100),
        );
        if check(step) {
            return;
        }
        assert!(
            start.elapsed() < LONGEST_WAIT,
            "waited in vain until {what}"
        );
        thread::sleep(step.saturating_sub(asked.elapsed()));
    }
}

/// Returns as soon as a new connection is answered by a server whose name passes `is_wanted`.
#[track_caller]
pub fn await_answer(client: &Host, to: SocketAddr, is_wanted: impl Fn(&str) -> bool) {
    await_that(&format!("{to} answers {}", client.name()), |patience| {
        let answer = client.dial(Tcp, to).timeout(2 * patience).ask();
        answer.is_ok_and(|answer| is_wanted(&answer.server))
    });
}

/// The seconds from `start` until each of `services` has answered.
#[track_caller]
pub fn serving_after(start: Instant, client: &Host, services: &[SocketAddr]) -> f64 {
    for &service in services {
        await_answer(client, service, |_| true);
    }
    start.elapsed().as_secs_f64()
}

/// Waits for what an agent does after it has begun to serve, such as adding routes and saving.
pub fn await_quiet(node: &Node) {
    const GAP: Duration = Duration::from_millis(250);
    await_that("the agent is idle", |_| {
        let before = cpu_time(&node.proxy());
        thread::sleep(GAP);
        cpu_time(&node.proxy()) - before < GAP.as_secs_f64() / 5.0
    });
}

/// A size from the status of a process, such as `VmRSS`, in MiB.
pub fn memory(process: &Daemon, field: &str) -> f64 {
    let size = proc_field(
        &format!("{}/status", process.pid().expect("running")),
        field,
    );
    size.trim_end_matches(" kB").parse::<f64>().expect("a size") / 1024.0
}

/// The seconds that a process has run on any core, in user and kernel mode.
pub fn cpu_time(process: &Daemon) -> f64 {
    task_cpu_time(Pid::from_raw(process.pid().expect("running").cast_signed()))
}

pub fn task_cpu_time(pid: Pid) -> f64 {
    let time = clock_getcpuclockid(pid).and_then(ClockId::now);
    Duration::from(time.expect("read a process's clock")).as_secs_f64()
}

/// Samples each of several contenders in turn, round after round, so that whatever disturbs the
/// machine disturbs them alike.
pub fn take_turns<const N: usize>(
    rounds: usize,
    mut sample: impl FnMut(usize) -> f64,
) -> Rounds<N> {
    let round = |round| {
        let mut samples = [0.0; N];
        for contender in (round..round + N).map(|turn| turn % N) {
            samples[contender] = sample(contender);
        }
        samples
    };
    Rounds((0..rounds).map(round).collect())
}

/// The median of each contender, when they [`take_turns`].
pub fn interleave<const N: usize>(rounds: usize, sample: impl FnMut(usize) -> f64) -> [f64; N] {
    take_turns(rounds, sample).medians()
}

pub struct Rounds<const N: usize>(Vec<[f64; N]>);

impl<const N: usize> Rounds<N> {
    pub fn medians(&self) -> [f64; N] {
        array::from_fn(|n| median(self.0.iter().map(|round| round[n])))
    }

    /// The median of each contender's ratio to the last, round by round. A machine that changes
    /// speed moves a ratio of medians by more than the few percent that are to be told apart.
    pub fn over_last(&self) -> [f64; N] {
        array::from_fn(|n| median(self.0.iter().map(|round| round[n] / round[N - 1])))
    }
}

/// Keeps a lab's namespaces, and a choice of core, from outlasting `work`.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}

/// Confines this thread to the `nth` of the cores that it may use.
pub fn pin_to_core(nth: usize) {
    pin_task_to_core(THIS_THREAD, nth);
}

/// Confines a task to the `nth` of the cores that this thread may use.
pub fn pin_task_to_core(task: Pid, nth: usize) {
    let allowed = sched_getaffinity(THIS_THREAD).expect("read the affinity");
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let mut only = CpuSet::new();
    only.set(cores.nth(nth).expect("the benchmarks need two cores"))
        .and_then(|()| sched_setaffinity(task, &only))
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
