//! An agent that cannot run says why in one line, and leaves nothing behind.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use lb_tests::{SETTLE, agent_binary, eventually};
use nix::errno::Errno;

use crate::world::{World, from_files};

const CAP_NET_ADMIN: libc::c_ulong = 12;
const CAP_SYS_ADMIN: libc::c_ulong = 21;
const CAP_BPF: libc::c_ulong = 39;

/// The arguments of an agent that is confined to the node, with some flags added or replaced.
fn arguments(w: &World, changes: &[(&str, &str)]) -> Vec<String> {
    let (node, agent) = (w.here(), w.here().agent());
    let manifests = agent.state_dir().with_file_name("no-manifests");
    fs::create_dir_all(&manifests).unwrap();
    let places = [
        ("--state-dir", agent.state_dir()),
        ("--bpffs", agent.bpffs()),
        ("--cgroup-root", node.cgroup_root().to_owned()),
        ("--from-file", manifests),
    ];
    let mut flags: BTreeMap<_, _> = places
        .iter()
        .map(|(flag, path)| (*flag, path.to_str().unwrap()))
        .collect();
    flags.insert("--node-name", node.name());
    flags.extend(changes.iter().copied());
    if flags.contains_key("--kubeconfig") {
        flags.remove("--from-file");
    }
    let flags = flags.iter().map(|(flag, value)| format!("{flag}={value}"));
    ["run".to_owned()].into_iter().chain(flags).collect()
}

pub fn own_agent(w: &World, changes: &[(&str, &str)]) -> Command {
    let mut command = w.here().command(agent_binary());
    command.args(arguments(w, changes));
    command
}

#[track_caller]
pub fn assert_refused(agent: &mut Command, words: &[&str]) {
    let mut child = agent
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    eventually(&format!("{agent:?} exits"), SETTLE, || {
        child.try_wait().unwrap()
    });
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        output.status.code().is_some_and(|code| code != 0),
        "{}: {said}",
        output.status
    );
    assert_eq!(said.lines().count(), 1, "{said}");
    assert!(
        words.iter().all(|word| said.contains(word)),
        "{words:?} are not all in: {said}"
    );
}

#[track_caller]
pub fn assert_nothing_is_attached(w: &World) {
    assert_eq!(w.pins(), [].into());
    let hooks = format!("bpftool cgroup show {}", w.here().cgroup_root().display());
    assert_eq!(w.here().run(&hooks).trim(), "");
}

#[test]
fn a_wrong_setting_is_named_with_its_cure() {
    let w = World::without_agent(from_files());
    let folder = w.here().agent().state_dir().with_file_name("plain");
    fs::create_dir_all(&folder).unwrap();
    let garbage = folder.join("garbage");
    fs::write(&garbage, "users: [token: secret\n\tnext: line\n").unwrap();
    let missing = folder.join("missing");
    let [folder, garbage, missing] =
        [&folder, &garbage, &missing].map(|path| path.to_str().unwrap());

    let table: [(_, &[&str]); 12] = [
        (("--helth", "off"), &["--helth", "--health"]),
        (("--xdp", "fast"), &["--xdp", "native"]),
        (
            ("--cluster-cidr", "10.244.0.0/33"),
            &["--cluster-cidr", "10.244.0.0/33"],
        ),
        (
            ("--cluster-cidr", "10.1.0.0/16,10.2.0.0/16"),
            &["--cluster-cidr"],
        ),
        (("--max-flows", "0"), &["--max-flows"]),
        (("--kubeconfig", missing), &[missing, "--kubeconfig"]),
        (("--kubeconfig", garbage), &[garbage, "--kubeconfig"]),
        (("--from-file", missing), &[missing]),
        (("--from-file", garbage), &[garbage]),
        (("--bpffs", folder), &[folder, "mount -t bpf"]),
        (("--cgroup-root", missing), &[missing, "--cgroup-root"]),
        (
            ("--cgroup-root", folder),
            &["not a cgroup", "--cgroup-root"],
        ),
    ];
    for (flag, words) in table {
        assert_refused(&mut own_agent(&w, &[flag]), words);
        assert_nothing_is_attached(&w);
    }
}

#[test]
fn a_missing_privilege_is_named() {
    let w = World::without_agent(from_files());
    for (dropped, name) in [
        (&[CAP_NET_ADMIN][..], "CAP_NET_ADMIN"),
        (&[CAP_BPF, CAP_SYS_ADMIN], "CAP_BPF"),
    ] {
        let mut agent = own_agent(&w, &[]);
        // SAFETY: the closure only makes system calls, which take no pointers.
        unsafe {
            agent.pre_exec(move || {
                for &capability in dropped {
                    Errno::result(libc::prctl(libc::PR_CAPBSET_DROP, capability))?;
                }
                Ok(())
            })
        };
        assert_refused(&mut agent, &[name, "grant"]);
        assert_nothing_is_attached(&w);
    }
}

#[test]
fn a_kernel_without_bpf_is_named() {
    let w = World::without_agent(from_files());
    let mut agent = own_agent(&w, &[]);
    // SAFETY: the closure makes one system call and does not allocate.
    unsafe { agent.pre_exec(lose_the_bpf_call) };
    assert_refused(&mut agent, &["not implemented", "CONFIG_BPF_SYSCALL"]);
    assert_nothing_is_attached(&w);
}

/// Has `bpf` fail in this process as it does on a kernel that was built without it.
fn lose_the_bpf_call() -> std::io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = [
        // The call's number comes first in what a filter sees.
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_bpf as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: `program` and its filter outlive the call, which copies them.
    Errno::result(unsafe {
        libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program)
    })?;
    Ok(())
}

#[test]
fn a_second_agent_leaves_the_first_alone() {
    let w = World::start(from_files(), &[]);
    let (before, traffic) = (w.programs(), w.traffic());
    assert_refused(&mut own_agent(&w, &[]), &["an agent is running"]);
    assert_eq!(w.programs(), before);
    assert!(!w.here().agent().backends().is_empty());
    traffic.finish();
}

#[test]
fn hooks_on_a_cgroup_without_the_nodes_processes_are_not_ready() {
    let w = World::without_agent(from_files());
    let empty = w.here().cgroup_root().join("empty");
    fs::create_dir(&empty).unwrap();
    let agent = w.here().spawn(
        &agent_binary(),
        arguments(&w, &[("--cgroup-root", empty.to_str().unwrap())]),
    );
    eventually("the agent has its Services", SETTLE, || {
        agent.log().contains("the full list")
    });

    let health = w.healthz();
    assert_eq!(health.status, 503);
    for said in [health.body, agent.log()] {
        assert!(
            said.contains("does not hold the node's processes") && said.contains("--cgroup-root"),
            "{said}"
        );
    }
}
