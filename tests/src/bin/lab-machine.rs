//! Boots a lab node's kubelet and containerd as if on a machine of their own.
//!
//! They get their own root, cgroups, processes and host name, and can write no setting of the real
//! machine. When this program ends, so does everything that they started.

use std::convert::Infallible;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::sys::wait::wait;
use nix::unistd::pivot_root;

const NONE: Option<&str> = None;
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const RESTART_GAP: Duration = Duration::from_millis(250);
const MAX_RESTARTS: usize = 40;

/// The kubelet insists on these values. It is shown plain files that hold them.
const KERNEL_SETTINGS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

#[derive(Parser)]
struct Machine {
    #[arg(long)]
    hostname: String,
    /// The folder that becomes its root
    #[arg(long)]
    root: PathBuf,
    /// The folder on a BPF file system that becomes its /sys/fs/bpf
    #[arg(long)]
    bpffs: PathBuf,
    /// A cgroup that it sees as a root; one in every hierarchy
    #[arg(long)]
    cgroup_root: Vec<PathBuf>,
    /// The cgroup, below its v2 root, that its daemons run in
    #[arg(long)]
    cgroup: PathBuf,
    /// A program to put in its /opt/bin
    #[arg(long)]
    program: Vec<PathBuf>,
    /// A command line to keep running
    #[arg(long)]
    daemon: Vec<String>,
}

fn main() -> ExitCode {
    let machine = Machine::parse();
    let Err(error) = if process::id() == 1 {
        machine.init()
    } else {
        machine.power_on()
    };
    // Without a backtrace, which would push the cause out of the end of the log.
    eprintln!("{error:#}");
    ExitCode::FAILURE
}

impl Machine {
    /// Runs this program again as the first process of new namespaces.
    fn power_on(&self) -> Result<Infallible> {
        self.cgroup_root.iter().try_for_each(|root| join(root))?;
        let cgroups = fs::read_to_string("/proc/self/cgroup")?;
        ensure!(
            cgroups.lines().all(|line| line.contains("/holdfast-lab-")),
            "the kubelet would manage cgroups that are not the lab's:\n{cgroups}"
        );
        unshare(CloneFlags::CLONE_NEWCGROUP | CloneFlags::CLONE_NEWPID)?;
        join(&self.cgroup)?;

        let mut init = Command::new(env::current_exe()?);
        // SAFETY: the closure makes one system call and does not allocate.
        unsafe { init.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        bail!(
            "init ended: {}",
            init.args(env::args_os().skip(1)).status()?
        )
    }

    fn init(&self) -> Result<Infallible> {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC)?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        fs::write("/proc/sys/kernel/hostname", &self.hostname)?;

        bind(&self.root, &self.root)?;
        env::set_current_dir(&self.root)?;
        self.mount_programs()?;
        mount_devices()?;
        mount_proc()?;
        self.mount_sys()?;
        pivot_root(".", ".")?;
        umount2(".", MntFlags::MNT_DETACH)?;
        env::set_current_dir("/")?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SHARED, NONE)?;
        self.supervise()
    }

    /// Does a service manager's part. The kubelet counts on one: it exits if containerd is not yet
    /// serving, which after a reboot takes a while.
    fn supervise(&self) -> Result<Infallible> {
        let start = |line: &String| {
            let mut words = line.split(' ');
            let mut command = Command::new(words.next().unwrap_or_default());
            command
                .env_clear()
                .env("PATH", "/opt/bin:/usr/sbin:/usr/bin");
            Ok(command.args(words).spawn().context(line.clone())?.id())
        };
        let mut daemons = self.daemon.iter().map(start).collect::<Result<Vec<_>>>()?;
        let mut restarts = 0;
        loop {
            let status = wait()?;
            let pid = status.pid().map_or(0, |pid| pid.as_raw().cast_unsigned());
            let Some(ended) = daemons.iter().position(|daemon| *daemon == pid) else {
                continue;
            };
            let line = &self.daemon[ended];
            eprintln!("{line} ended: {status:?}");
            restarts += 1;
            ensure!(restarts <= MAX_RESTARTS, "the daemons keep ending");
            thread::sleep(RESTART_GAP);
            daemons[ended] = start(line)?;
        }
    }

    fn mount_programs(&self) -> Result<()> {
        bind_read_only("/usr", "usr")?;
        for folder in ["bin", "sbin", "lib", "lib64"] {
            link(format!("usr/{folder}"), folder)?;
        }
        for program in &self.program {
            let name = program.file_name().context("a program has a name")?;
            bind_read_only(program, Path::new("opt/bin").join(name))?;
        }
        for folder in ["run", "tmp", "var"] {
            fs::create_dir_all(folder)?;
        }
        link("../run", "var/run")
    }

    /// Mounted anew in a cgroup namespace, a hierarchy shows nothing above the namespace's root.
    fn mount_sys(&self) -> Result<()> {
        mount_new("sysfs", "sys", MsFlags::MS_RDONLY, "")?;
        bind(&self.bpffs, "sys/fs/bpf")?;
        mount_new("tmpfs", "sys/fs/cgroup", MsFlags::empty(), "")?;
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let is_controller = |option: &&str| own.split([':', ',']).any(|name| name == *option);
        for line in fs::read_to_string("/proc/self/mounts")?.lines() {
            if let [_, path, kind @ ("cgroup" | "cgroup2"), options, ..] =
                line.split(' ').collect::<Vec<_>>()[..]
                && path.starts_with("/sys/fs/cgroup")
            {
                let controllers: Vec<_> = options.split(',').filter(is_controller).collect();
                mount_new(kind, &path[1..], MsFlags::empty(), &controllers.join(","))?;
            }
        }
        Ok(())
    }
}

fn mount_devices() -> Result<()> {
    for device in DEVICES {
        bind(format!("/dev/{device}"), format!("dev/{device}"))?;
    }
    link("null", "dev/kmsg")
}

/// Only the network's settings, which belong to the node's namespace, stay writable.
fn mount_proc() -> Result<()> {
    mount_new("proc", "proc", MsFlags::empty(), "")?;
    bind_read_only("proc/sys", "proc/sys")?;
    bind("/proc/sys/net", "proc/sys/net")?;
    for (name, value) in KERNEL_SETTINGS {
        let file = Path::new("run").join(name.replace('/', "."));
        fs::write(&file, value)?;
        bind(file, Path::new("proc/sys").join(name))?;
    }
    Ok(())
}

fn join(cgroup: &Path) -> Result<()> {
    fs::write(cgroup.join("cgroup.procs"), "0")
        .with_context(|| format!("cannot join {}", cgroup.display()))
}

fn link(target: impl AsRef<Path>, at: &str) -> Result<()> {
    if !Path::new(at).is_symlink() {
        symlink(target, at)?;
    }
    Ok(())
}

fn mount_new(kind: &str, at: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(at)?;
    mount(Some(kind), at, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {kind} on {at}"))
}

fn bind(source: impl AsRef<Path>, at: impl AsRef<Path>) -> Result<()> {
    let (source, at) = (source.as_ref(), at.as_ref());
    if source.is_dir() {
        fs::create_dir_all(at)?;
    } else if !at.exists() {
        fs::create_dir_all(at.parent().context("a file is in a folder")?)?;
        fs::File::create_new(at)?;
    }
    mount(Some(source), at, NONE, MsFlags::MS_BIND, NONE)
        .with_context(|| format!("cannot bind {} to {}", source.display(), at.display()))
}

fn bind_read_only(source: impl AsRef<Path>, at: impl AsRef<Path>) -> Result<()> {
    bind(source, &at)?;
    let flags = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
    Ok(mount(NONE, at.as_ref(), NONE, flags, NONE)?)
}
