//! Whether a node is fit for Holdfast, and what to do where it is not. Changes nothing.

mod kube_proxy;
mod migration;

use std::{fs, net::SocketAddr, path::Path};

use anyhow::{Context, Result};

use self::{kube_proxy::KubeProxy, migration::Migration};
use crate::{
    datapath::inspect,
    problem::Problem,
    source::printable,
    surroundings::{AnyServices, Surroundings},
    view::{Finding, Severity},
};

/// A check's result: its severity, what was found and the cure.
type Outcome = (Severity, String, Option<String>);

fn ok(found: impl Into<String>) -> Outcome {
    (Severity::Ok, found.into(), None)
}

fn warning(found: impl Into<String>, cure: &str) -> Outcome {
    (Severity::Warning, found.into(), Some(cure.to_owned()))
}

fn caution(Problem { finding, cure }: Problem) -> Outcome {
    (Severity::Warning, finding, cure.map(String::from))
}

fn failure(problem: impl Into<Problem>) -> Outcome {
    let Problem { finding, cure } = problem.into();
    let cure = cure.unwrap_or("run this as root, on the node's own network".into());
    (Severity::Error, finding, Some(cure.into()))
}

/// The chart's values that keep the behaviour of the kube-proxy with this metrics address.
pub fn chart_values(kube_proxy: SocketAddr) -> Result<serde_json::Value> {
    let migration = KubeProxy::ask(kube_proxy).and_then(|proxy| Migration::from(&proxy));
    let migration = migration.with_context(|| {
        format!("no kube-proxy tells its settings on {kube_proxy}; give its metrics address with --kube-proxy")
    })?;
    Ok(migration.values)
}

pub async fn examine(
    bpffs: &Path,
    cgroup_root: Option<&Path>,
    state_dir: &Path,
    kube_proxy: SocketAddr,
) -> Vec<Finding> {
    let (surroundings, proxy) = (Surroundings::read(bpffs).await, KubeProxy::ask(kube_proxy));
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
    outcomes.push((
        "kube-proxy",
        presence(proxy.as_ref(), surroundings.as_ref().ok()),
    ));
    outcomes.extend(
        proxy
            .iter()
            .flat_map(migration)
            .map(|outcome| ("migration", outcome)),
    );
    let leftovers = inspect::leftovers(bpffs).into_iter();
    outcomes.extend(leftovers.map(|problem| ("other agents", failure(problem))));
    outcomes.push(("other proxies", other_proxies(bpffs, cgroup_root)));
    outcomes.extend(
        firewall(surroundings)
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
        Ok(false) => ok("every program loads; TC attaches through clsact"),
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

fn presence(proxy: Option<&KubeProxy>, surroundings: Option<&Surroundings>) -> Outcome {
    if let Some(KubeProxy { mode, .. }) = proxy {
        return warning(
            format!("kube-proxy is running, in {mode} mode"),
            "stop it once Holdfast is ready; until then the two work side by side",
        );
    }
    if surroundings.is_some_and(|found| found.ruleset.has_kube_proxy || found.links.has_ipvs) {
        return warning(
            "kube-proxy has left its rules behind",
            "once its old connections have ended, run `kube-proxy --cleanup`",
        );
    }
    ok("not running, and none of its rules found")
}

fn migration(proxy: &KubeProxy) -> Vec<Outcome> {
    let Some(Migration { values, changes }) = Migration::from(proxy) else {
        return vec![warning(
            "kube-proxy does not tell its settings",
            "compare its configuration with the chart's values yourself",
        )];
    };
    let kept = ok(format!("these chart values keep its behaviour: {values}"));
    [kept]
        .into_iter()
        .chain(changes.into_iter().map(caution))
        .collect()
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

fn firewall(surroundings: Result<Surroundings>) -> Vec<Outcome> {
    let mut outcomes = match surroundings {
        Ok(found) => Vec::from_iter(found.conflicts(&AnyServices, None).into_iter().map(caution)),
        Err(error) => vec![warning(
            format!("{error:#}"),
            "look for rules on NodePorts and on `ct status dnat` yourself",
        )],
    };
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
        outcomes.push(ok("no rule or filter is in the way of Services"));
    }
    outcomes
}
