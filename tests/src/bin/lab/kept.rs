//! A lab that outlives the command that made it.
//!
//! A detached process holds the lab and answers on a Unix socket, so there is no record of it
//! that could go stale.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, iter};

use anyhow::{Context, Result, ensure};
use lb_tests::story::Story;
use lb_tests::{Family, Host, agent_binary};
use nix::sched::{CloneFlags, setns};
use nix::unistd::{dup2_stderr, dup2_stdout, setsid};
use serde::{Deserialize, Serialize};

use crate::demo;

const SOCKET: &str = "/run/holdfast-lab.sock";
const DESCRIBE: &str = "describe";
const DOWN: &str = "down";

/// The holder's answer to any request.
#[derive(Serialize, Deserialize)]
struct Description {
    holder: u32,
    recovered: bool,
    agent: PathBuf,
    hosts: BTreeMap<String, Entrance>,
}

#[derive(Serialize, Deserialize)]
struct Entrance {
    cgroup: PathBuf,
    environment: BTreeMap<String, PathBuf>,
}

/// Starts the holder and waits for its demo to end. Returns whether Holdfast recovered.
pub fn start() -> Result<bool> {
    ensure!(
        UnixStream::connect(SOCKET).is_err(),
        "a lab is up already: run `cargo xtask lab down`"
    );
    // Left by a holder that was killed, if it is there at all.
    let _ = fs::remove_file(SOCKET);
    let listener = UnixListener::bind(SOCKET).context(SOCKET)?;
    Command::new(env::current_exe()?)
        .arg("hold")
        .stdin(OwnedFd::from(listener))
        .spawn()?;
    Ok(request(DESCRIBE)?.recovered)
}

/// The holder. Its standard input is the listening socket.
pub fn hold() -> Result<()> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (story, recovered) = demo::play();
    print_directions(&story);
    let description = serde_json::to_vec(&describe(&story, recovered))?;

    // Until here, Ctrl-C ends the holder along with the command that started it.
    setsid()?;
    let null = File::options().write(true).open("/dev/null")?;
    dup2_stdout(&null)?;
    dup2_stderr(&null)?;

    loop {
        let (mut client, _) = listener.accept()?;
        let request = BufReader::new(&client).lines().next().and_then(Result::ok);
        if request.as_deref() == Some(DOWN) {
            drop(story);
            return Ok(client.write_all(&description)?);
        }
        // A client that has gone away is no reason to take the lab down.
        let _ = client.write_all(&description);
    }
}

pub fn enter(host: &str, command: &[OsString]) -> Result<()> {
    let lab = request(DESCRIBE)?;
    let entrance = lab.hosts.get(host).with_context(|| {
        let names: Vec<_> = lab.hosts.keys().map(String::as_str).collect();
        format!("the lab has no {host}; it has {}", names.join(", "))
    })?;

    let directory = env::current_dir()?;
    fs::write(entrance.cgroup.join("cgroup.procs"), "0").context("joining the host's cgroup")?;
    setns(
        File::open(format!("/proc/{}/ns/mnt", lab.holder))?,
        CloneFlags::CLONE_NEWNS,
    )?;
    setns(
        File::open(Path::new("/run/netns").join(host))?,
        CloneFlags::CLONE_NEWNET,
    )?;

    let shell = [env::var_os("SHELL").unwrap_or("sh".into())];
    let command = if command.is_empty() { &shell } else { command };
    let path = env::var_os("PATH").unwrap_or_default();
    let path = iter::once(lab.agent.with_file_name("")).chain(env::split_paths(&path));
    let error = Command::new(&command[0])
        .args(&command[1..])
        .current_dir(directory)
        .env("PATH", env::join_paths(path)?)
        .envs(&entrance.environment)
        .exec();
    Err(error).with_context(|| format!("cannot run {}", command[0].display()))
}

pub fn down() -> Result<()> {
    request(DOWN)?;
    fs::remove_file(SOCKET)?;
    println!("The lab is down.");
    Ok(())
}

fn request(request: &str) -> Result<Description> {
    let mut holder =
        UnixStream::connect(SOCKET).context("no lab is up: run `cargo xtask demo --keep`")?;
    writeln!(holder, "{request}")?;
    serde_json::from_reader(BufReader::new(holder)).context("the lab has gone away")
}

fn describe(story: &Story, recovered: bool) -> Description {
    let entrance = |host: &Host, environment| {
        (
            host.name().to_owned(),
            Entrance {
                cgroup: host.cgroup().to_owned(),
                environment,
            },
        )
    };
    let nodes = story.lab.nodes().iter().map(|node| {
        let environment = [
            ("HOLDFAST_STATE_DIR".to_owned(), node.agent().state_dir()),
            ("HOLDFAST_BPFFS".to_owned(), node.agent().bpffs()),
            (
                "HOLDFAST_CGROUP_ROOT".to_owned(),
                node.cgroup_root().to_owned(),
            ),
        ];
        entrance(node, environment.into())
    });
    let others = [&story.client, story.lab.outside(), story.lab.router()];
    let hosts = nodes
        .chain(others.map(|host: &Host| entrance(host, BTreeMap::new())))
        .collect();
    Description {
        holder: process::id(),
        recovered,
        agent: agent_binary(),
        hosts,
    }
}

fn print_directions(story: &Story) {
    let node = story.clients_node();
    let (name, pins) = (node.name(), node.agent().bpffs());
    let web = story.web.cluster_ip(Family::V4, 80);
    let node_port = node.port(Family::V4, story.web.node_port(80));
    println!(
        "The Holdfast lab is still up. Its hosts: master, worker-1, worker-2, client, outside, router.

  cargo xtask lab enter {name}    # a shell on the node
  cargo xtask lab enter {name} -- lb-agent backends
  cargo xtask lab enter {name} -- bpftool map dump pinned {}/lb_backends
  cargo xtask lab enter client -- curl -s {web}
  cargo xtask lab enter outside -- curl -s {node_port}
  cargo xtask lab enter router -- ip link set dev master down    # and up again
  cargo xtask lab down",
        pins.display()
    );
}
