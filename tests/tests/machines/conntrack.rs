//! The size of conntrack's table, which only the machine's first network namespace may set.

use std::fs;
use std::process::Command;

use lb_tests::{SETTLE, agent_binary, eventually, output_of};

lb_tests::tests![the_table_is_raised_as_by_kube_proxy];

fn the_table_is_raised_as_by_kube_proxy() {
    let prepare = "mkdir /objects /sys/fs/cgroup/agent && mount -t bpf bpf /sys/fs/bpf && modprobe nf_conntrack";
    output_of(Command::new("sh").args(["-c", prepare]), "").unwrap();
    let read =
        |name| fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}")).unwrap();
    assert_ne!(read("max"), "262144\n");

    let mut agent = Command::new(agent_binary());
    agent.args([
        "run",
        "--from-file=/objects",
        "--cgroup-root=/sys/fs/cgroup/agent",
    ]);
    let mut agent = agent
        .arg("--conntrack-max-per-core=131072")
        .spawn()
        .unwrap();
    eventually("there is room for each of the two cores", SETTLE, || {
        read("max") == "262144\n"
    });
    assert!(read("buckets").trim().parse::<u32>().unwrap() >= 65_536);
    agent.kill().and_then(|()| agent.wait()).unwrap();
}
