//! Whether a node is fit for Holdfast, and what to do where it is not. Changes nothing.

mod nftables;

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
    path::Path,
    time::Duration,
};

use self::nftables::Ruleset;
use crate::{
    datapath::inspect,
    problem::Problem,
    source::printable,
    view::{Finding, Severity},
};

const KUBE_PROXY_METRICS_PORT: u16 = 10_249;
const KUBE_PROXY_MODES: [&str; 3] = ["iptables", "nftables", "ipvs"];

/// A check's result: its severity, what was found and the cure.
type Outcome = (Severity, String, Option<String>);

fn ok(found: impl Into<String>) -> Outcome {
    (Severity::Ok, found.into(), None)
}

fn warning(found: impl Into<String>, cure: &str) -> Outcome {
    (Severity::Warning, found.into(), Some(cure.to_owned()))
}

fn failure(problem: impl Into<Problem>) -> Outcome {
    let Problem { finding, cure } = problem.into();
    let cure = cure.unwrap_or("run this as root, on the node's own network".into());
    (Severity::Error, finding, Some(cure.into()))
}

pub async fn examine(bpffs: &Path, cgroup_root: Option<&Path>, state_dir: &Path) -> Vec<Finding> {
    let ruleset = Ruleset::read();
    let mut outcomes = vec![
        (
            "privileges",
            inspect::privileges().map_or_else(failure, |()| {
                ok("CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON are held")
            }),
        ),
        ("kernel", kernel()),
        (
            "bpffs",
            inspect::bpffs(bpffs).map_or_else(failure, |()| {
                ok(format!("{} is on a BPF file system", bpffs.display()))
            }),
        ),
        (
            "cgroup",
            inspect::cgroup(cgroup_root).map_or_else(failure, |path| {
                ok(format!("{} holds the node's processes", path.display()))
            }),
        ),
        ("state folder", state_folder(state_dir)),
    ];
    outcomes.extend(
        sysctls()
            .await
            .into_iter()
            .map(|outcome| ("sysctls", outcome)),
    );
    outcomes.push(("kube-proxy", kube_proxy(ruleset.as_ref().ok())));
    let leftovers = inspect::leftovers(bpffs).into_iter();
    outcomes.extend(leftovers.map(|problem| ("other agents", failure(problem))));
    outcomes.push(("other proxies", other_proxies(bpffs, cgroup_root)));
    outcomes.extend(
        firewall(ruleset)
            .into_iter()
            .map(|outcome| ("firewall", outcome)),
    );
    outcomes
        .into_iter()
        .map(|(check, (severity, finding, cure))| Finding {
            check: check.to_owned(),
            severity,
            finding,
            cure,
        })
        .collect()
}

fn kernel() -> Outcome {
    match inspect::load_programs() {
        Ok(true) => ok("every program loads; TC attaches through TCX"),
        Ok(false) => ok(
            "every program loads; TC attaches through clsact, which the bandwidth plugin's qdisc rules out",
        ),
        Err(error) => failure(error),
    }
}

fn state_folder(folder: &Path) -> Outcome {
    let existing = folder
        .ancestors()
        .find(|ancestor| ancestor.exists())
        .unwrap_or(Path::new("."));
    match nix::unistd::access(existing, nix::unistd::AccessFlags::W_OK) {
        Ok(()) => ok(format!("{} is writable", folder.display())),
        Err(error) => warning(
            format!(
                "no snapshot can be saved in {}: {}",
                folder.display(),
                error.desc()
            ),
            "make it writable, or change --state-dir",
        ),
    }
}

async fn sysctls() -> Vec<Outcome> {
    let needs = match inspect::needed_sysctls().await {
        Ok(needs) => needs,
        Err(error) => return vec![failure(error)],
    };
    let off = needs.iter().filter(|sysctl| !sysctl.is_on());
    let problems: Vec<_> = off.map(|sysctl| failure(sysctl.problem())).collect();
    if problems.is_empty() {
        vec![ok(format!(
            "on: {}",
            needs
                .iter()
                .map(|sysctl| sysctl.name)
                .collect::<Vec<_>>()
                .join(", ")
        ))]
    } else {
        problems
    }
}

fn kube_proxy(ruleset: Option<&Ruleset>) -> Outcome {
    if let Some(mode) = proxy_mode().filter(|mode| KUBE_PROXY_MODES.contains(&mode.as_str())) {
        return warning(
            format!("kube-proxy is running, in {mode} mode"),
            "stop it once Holdfast is ready; until then the two work side by side",
        );
    }
    if ruleset.is_some_and(|ruleset| ruleset.has_kube_proxy) {
        return warning(
            "kube-proxy has left its rules behind",
            "once its old connections have ended, run `kube-proxy --cleanup`",
        );
    }
    ok("not running, and none of its rules found")
}

/// What the holder of kube-proxy's metrics port says it is.
fn proxy_mode() -> Option<String> {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let mut stream = TcpStream::connect_timeout(
        &SocketAddr::from((Ipv4Addr::LOCALHOST, KUBE_PROXY_METRICS_PORT)),
        TIMEOUT,
    )
    .ok()?;
    stream.set_read_timeout(Some(TIMEOUT)).ok()?;
    stream.write_all(b"GET /proxyMode HTTP/1.0\r\n\r\n").ok()?;
    let mut response = String::new();
    stream.take(4096).read_to_string(&mut response).ok()?;
    Some(response.split_once("\r\n\r\n")?.1.trim().to_owned())
}

fn other_proxies(bpffs: &Path, cgroup_root: Option<&Path>) -> Outcome {
    match inspect::foreign_connect_hooks(bpffs, cgroup_root) {
        Ok(programs) if programs.is_empty() => ok("no other program rewrites connect calls"),
        Ok(programs) => warning(
            format!(
                "another eBPF program sees connect calls, and may be a Service proxy: {}",
                printable(&programs.join(", "))
            ),
            "turn off the CNI's own Service handling, such as Cilium's kubeProxyReplacement or Calico's BPF mode",
        ),
        Err(error) => warning(format!("cannot tell: {error:#}"), "mend the findings above"),
    }
}

fn firewall(ruleset: std::io::Result<Ruleset>) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    match ruleset {
        Ok(Ruleset {
            matching_dnat,
            matching_node_ports,
            ..
        }) => {
            outcomes.extend(matching_dnat.iter().map(|chain| {
                warning(
                    format!(
                        "{chain} matches DNAT connections, and Service traffic is not among them"
                    ),
                    "match the backends' addresses and ports instead",
                )
            }));
            outcomes.extend(matching_node_ports.iter().map(|chain| {
                warning(
                    format!("{chain} matches a NodePort, which netfilter no longer sees"),
                    "match the backends' addresses and ports instead, with --direct-forwarding off",
                )
            }));
        }
        Err(error) => outcomes.push(warning(
            format!("cannot read nftables: {error}"),
            "look for rules on NodePorts and on `ct status dnat` yourself",
        )),
    }
    let has_legacy_tables = ["ip_tables_names", "ip6_tables_names"].iter().any(|file| {
        fs::read(Path::new("/proc/net").join(file)).is_ok_and(|names| !names.is_empty())
    });
    if has_legacy_tables {
        outcomes.push(warning(
            "iptables-legacy has tables, which this cannot read",
            "search `iptables-legacy-save` for KUBE-SERVICES, NodePorts and DNAT matches",
        ));
    }
    if outcomes.is_empty() {
        outcomes.push(ok("no rule matches a NodePort or DNAT connections"));
    }
    outcomes
}
