//! Long-running programs that a test can stop, kill, pause and start again.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::Pid;

use super::write_file;
use crate::{SETTLE, eventually};

/// The soft limit that a service starts with.
const SYSTEMD_DESCRIPTORS: u64 = 1024;

#[cfg(target_arch = "x86_64")]
const EPOLL_WAIT: libc::c_long = libc::SYS_epoll_wait;
#[cfg(not(target_arch = "x86_64"))]
const EPOLL_WAIT: libc::c_long = libc::SYS_epoll_pwait;

/// A program with a log that spans its restarts. It is killed when dropped.
pub struct Daemon {
    name: String,
    log: PathBuf,
    command: Box<dyn Fn() -> Command + Send + Sync>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    child: Option<Child>,
    paused: bool,
}

impl Daemon {
    pub(crate) fn spawn(
        name: String,
        command: impl Fn() -> Command + Send + Sync + 'static,
    ) -> Self {
        let log = write_file(format!("logs/{name}.log"), "");
        let daemon = Self {
            name,
            log,
            command: Box::new(command),
            state: Mutex::default(),
        };
        daemon.start();
        daemon
    }

    /// Starts it again. Does not wait for it to be ready.
    pub fn start(&self) {
        self.start_with(|_| {});
    }

    /// Starts it again, with a change to its command for this run.
    pub fn start_with(&self, change: impl FnOnce(&mut Command)) {
        assert!(self.pid().is_none(), "{} is already running", self.name);
        let log = || {
            File::options()
                .append(true)
                .open(&self.log)
                .expect("open a log")
        };
        let mut command = (self.command)();
        command.stdin(Stdio::null()).stdout(log()).stderr(log());
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).expect("read a limit");
        let limit = move || {
            Ok(setrlimit(
                Resource::RLIMIT_NOFILE,
                SYSTEMD_DESCRIPTORS,
                hard,
            )?)
        };
        // SAFETY: it makes one system call, and allocates nothing.
        unsafe { command.pre_exec(limit) };
        change(&mut command);
        *self.state() = State {
            child: Some(spawn_supervised(command)),
            paused: false,
        };
    }

    /// Sends SIGTERM and waits for the exit.
    pub fn stop(&self) {
        self.signal(Signal::SIGTERM);
        eventually(&format!("{} exits", self.name), SETTLE, || {
            self.pid().is_none()
        });
    }

    /// Sends SIGKILL and waits for the exit.
    pub fn kill(&self) {
        if let Some(mut child) = self.state().child.take() {
            // Either fails only if the process is gone already.
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Sends SIGSTOP, and waits until all of its threads stand still.
    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
        if let Some(pid) = self.pid() {
            let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
            waitid(Id::Pid(Pid::from_raw(pid.cast_signed())), flags).expect("it stops");
        }
        self.state().paused = true;
    }

    /// Sends SIGCONT.
    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
        self.state().paused = false;
    }

    /// Runs `meanwhile` while one of its threads, which was waiting for events, stands still.
    pub fn with_stalled_thread(&self, name: &str, meanwhile: impl FnOnce()) {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid().expect("it runs")));
        let read = |task: &PathBuf, file| fs::read_to_string(task.join(file)).unwrap_or_default();
        let task = (tasks.expect("list threads").flatten())
            .map(|task| task.path())
            .find(|task| read(task, "comm").trim() == name)
            .unwrap_or_else(|| panic!("{} has no thread {name}", self.name));
        let id = task.file_name().and_then(|id| id.to_str()?.parse().ok());
        let id: i32 = id.expect("a thread id");
        // SAFETY: these requests take no pointers.
        let trace = |request| assert_eq!(unsafe { libc::ptrace(request, id, 0usize, 0usize) }, 0);
        // In any other place it might hold a lock.
        eventually("the thread is caught waiting", SETTLE, || {
            trace(libc::PTRACE_SEIZE);
            trace(libc::PTRACE_INTERRUPT);
            waitpid(Pid::from_raw(id), Some(WaitPidFlag::__WALL)).expect("it stops");
            let call = read(&task, "syscall");
            let is_waiting = call.starts_with(&format!("{EPOLL_WAIT} "));
            if !is_waiting {
                trace(libc::PTRACE_DETACH);
            }
            is_waiting.then_some(()).ok_or(call)
        });
        let outcome = catch_unwind(AssertUnwindSafe(meanwhile));
        trace(libc::PTRACE_DETACH);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    }

    /// Its process id, unless it has exited.
    pub fn pid(&self) -> Option<u32> {
        let mut state = self.state();
        let child = state.child.as_mut()?;
        matches!(child.try_wait(), Ok(None)).then(|| child.id())
    }

    /// Whether it is alive and not paused.
    pub fn is_running(&self) -> bool {
        self.pid().is_some() && !self.state().paused
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The end of its log, under a heading.
    pub(crate) fn log_tail(&self, lines: usize) -> String {
        let log = self.log();
        let tail: Vec<_> = log
            .lines()
            .skip(log.lines().count().saturating_sub(lines))
            .collect();
        format!("--- log of {}\n{}", self.name, tail.join("\n"))
    }

    #[track_caller]
    pub fn assert_alive(&self) {
        assert!(
            self.pid().is_some(),
            "{} has exited\n{}",
            self.name,
            self.log_tail(30)
        );
    }

    fn signal(&self, signal: Signal) {
        let pid = self
            .pid()
            .unwrap_or_else(|| panic!("{} is not running", self.name));
        kill(Pid::from_raw(pid.cast_signed()), signal).expect("signal a child");
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The parent-death signal fires when the spawning *thread* ends, so each child is spawned from a
/// thread that lives as long as it does.
pub(super) fn spawn_supervised(mut command: Command) -> Child {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let child = command
            .spawn()
            .map_err(|error| format!("cannot run {command:?}: {error}"));
        drop(command);
        let pid = child
            .as_ref()
            .ok()
            .map(|child| Pid::from_raw(child.id().cast_signed()));
        sender.send(child).expect("the caller is waiting");
        if let Some(pid) = pid {
            // Reaping is left to the owner of the `Child`, who may already have done it.
            let _ = waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
        }
    });
    receiver
        .recv()
        .expect("the supervisor reports")
        .unwrap_or_else(|error| panic!("{error}"))
}
