//! Named network namespaces, and running code and commands in them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{panic, thread};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

/// Where `ip` looks names up.
const FOLDER: &str = "/run/netns";

const SYSCTLS: &[(&str, &str)] = &[
    // Duplicate detection would hold up each address for a second.
    ("ipv6/conf/all/accept_dad", "0"),
    ("ipv6/conf/default/accept_dad", "0"),
    ("ipv6/conf/default/accept_ra", "0"),
    // A refusal must not depend on how many came before it.
    ("ipv4/icmp_ratelimit", "0"),
    ("ipv6/icmp/ratelimit", "0"),
    // A new namespace inherits these from the machine.
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/ip_forward", "0"),
];

#[derive(Clone)]
pub(crate) struct Netns {
    path: PathBuf,
    file: Arc<File>,
}

impl Netns {
    pub(crate) fn create(name: &str) -> Self {
        let path = Path::new(FOLDER).join(name);
        fs::create_dir_all(FOLDER)
            .and_then(|()| File::create_new(&path))
            .unwrap_or_else(|error| panic!("cannot name a host {name}: {error}"));
        on_another_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("make a network namespace");
            let own = Some("/proc/thread-self/ns/net");
            mount(own, &path, None::<&str>, MsFlags::MS_BIND, None::<&str>)
                .expect("name a network namespace");
        });
        let file = Arc::new(File::open(&path).expect("open a network namespace"));
        let netns = Self { path, file };
        netns.sysctls(SYSCTLS);
        netns
    }

    /// Frees the name. The namespace lasts while anything refers to it.
    pub(crate) fn unname(&self) {
        umount2(&self.path, MntFlags::MNT_DETACH).expect("unmount a network namespace");
        fs::remove_file(&self.path).expect("remove a network namespace's name");
    }

    pub(crate) fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_another_thread(|| {
            setns(self, CloneFlags::CLONE_NEWNET).expect("enter a network namespace");
            work()
        })
    }

    /// Sets values under `/proc/sys/net`, which belongs to the namespace.
    pub(crate) fn sysctls(&self, settings: &[(&str, &str)]) {
        self.enter(|| {
            for (name, value) in settings {
                fs::write(Path::new("/proc/sys/net").join(name), value)
                    .unwrap_or_else(|error| panic!("cannot set net/{name}: {error}"));
            }
        });
    }

    /// A command that runs in this namespace and dies with the thread that spawns it.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let file = Arc::clone(&self.file);
        let mut command = Command::new(program);
        // SAFETY: the closure makes two system calls and does not allocate.
        unsafe {
            command.pre_exec(move || {
                set_pdeathsig(Signal::SIGKILL)?;
                Ok(setns(&file, CloneFlags::CLONE_NEWNET)?)
            })
        };
        command
    }

    /// Runs `ip` or `bridge` once for many commands.
    pub(crate) fn batch(&self, program: &str, script: &str) {
        output_of(self.command(program).args(["-batch", "-"]), script)
            .unwrap_or_else(|error| panic!("{error}\n{script}"));
    }

    pub(crate) fn nft(&self, script: &str) {
        output_of(self.command("nft").args(["-f", "-"]), script)
            .unwrap_or_else(|error| panic!("{error}"));
    }

    /// Switches features of a device, as in `tx off rx off`.
    pub(crate) fn ethtool(&self, device: &str, features: &str) {
        output_of(
            self.command("ethtool")
                .args(["-K", device])
                .args(features.split(' ')),
            "",
        )
        .unwrap_or_else(|error| panic!("{error}"));
    }
}

impl AsFd for Netns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}

/// Runs `command` on `input`, and returns what it printed or why it failed.
pub fn output_of(command: &mut Command, input: &str) -> Result<String, String> {
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let output = command.spawn().and_then(|mut child| {
        // A command that stops reading says why in its own output.
        let _ = child
            .stdin
            .take()
            .expect("piped")
            .write_all(input.as_bytes());
        child.wait_with_output()
    });
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    match &output {
        Ok(output) if output.status.success() => Ok(text(&output.stdout)),
        Ok(output) => Err(format!(
            "{command:?}: {}: {}",
            output.status,
            text(&output.stderr)
        )),
        Err(error) => Err(format!("{command:?}: {error}")),
    }
}
