//! Nodes and their pods.

use std::collections::BTreeMap;
use std::ops::{Deref, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde_json::{Value, json};

use crate::host::Machine;
use crate::lab::Settings;
use crate::network::{Fabric, Subnet, Tunnel, cni, node_addresses, pod_subnet, virtual_subnet};
use crate::system::Cgroup;
use crate::{
    Addresses, Agent, Daemon, Failure, Family, Host, Load, Protocol, Proxy, SETTLE, eventually,
};

const HEALTH_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;
/// Nothing listens on it.
const DISCARD_PORT: u16 = 9;
const POD_NUMBERS: RangeInclusive<u16> = 2..=254;
const FIRST_POD_IFINDEX: u32 = 1000;

/// A node. It is a [`Host`] too.
pub struct Node {
    host: Host,
    index: u8,
    settings: Settings,
    cgroup: Cgroup,
    router: Host,
    /// The flag that tells a proxy where the objects are.
    source: Mutex<String>,
    proxy: Mutex<(Proxy, Option<Arc<Daemon>>)>,
    /// By the host part of their addresses.
    pods: Mutex<BTreeMap<u16, Pod>>,
    next_ifindex: AtomicU32,
    next_virtual_ip: AtomicU16,
    _tunnel: Option<Tunnel>,
}

/// A cheap handle to a pod. It is a [`Host`] too.
#[derive(Clone)]
pub struct Pod {
    host: Host,
    node_name: String,
    ifindex: u32,
}

impl Node {
    pub(crate) fn create(
        name: &str,
        index: u8,
        cgroup: Cgroup,
        fabric: &Fabric,
        settings: Settings,
    ) -> Self {
        let host = Host::create(name, node_addresses(index), &Machine::new(&cgroup));
        fabric.connect(&host, index, &settings);
        Self {
            _tunnel: cni::install(&host, index, &settings),
            host,
            index,
            settings,
            cgroup,
            router: fabric.router.clone(),
            source: Mutex::default(),
            proxy: Mutex::new((Proxy::None, None)),
            pods: Mutex::default(),
            next_ifindex: AtomicU32::new(FIRST_POD_IFINDEX),
            next_virtual_ip: AtomicU16::new(1),
        }
    }

    /// Each node is in a zone of its own.
    pub fn zone(&self) -> String {
        format!("zone-{}", self.index)
    }

    /// The Node object that the lab applied, for a test to change.
    pub fn manifest(&self) -> Value {
        let pod_cidrs = pod_subnet(self.index).both();
        let addresses = self
            .addresses()
            .both()
            .map(|ip| json!({ "type": "InternalIP", "address": ip }));
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": self.name(),
                "labels": { "topology.kubernetes.io/zone": self.zone() },
            },
            "spec": { "podCIDR": pod_cidrs[0], "podCIDRs": pod_cidrs },
            "status": {
                "addresses": addresses,
                "daemonEndpoints": { "kubeletEndpoint": { "Port": 10250 } },
            },
        })
    }

    /// The addresses that it may masquerade behind: its own, and those the CNI gave its devices.
    pub fn source_addresses(&self) -> [Addresses; 3] {
        let pods = pod_subnet(self.index);
        [self.addresses(), pods.host(0), pods.host(1)]
    }

    /// The addresses of its pods.
    pub fn pod_subnet(&self) -> Subnet {
        pod_subnet(self.index)
    }

    /// A host on this machine with no links yet: a pod that the lab's CNI does not make.
    pub fn unlinked_host(&self, name: &str, addresses: Addresses) -> Host {
        let host = Host::create(name, addresses, self.machine());
        host.ip("link set lo up");
        host
    }

    /// Unused load-balancer or external IPs, which the router delivers to this node.
    pub fn virtual_ips(&self) -> Addresses {
        let number = self.next_virtual_ip.fetch_add(1, Ordering::Relaxed);
        assert!(number < 255, "{} is out of virtual IPs", self.name());
        virtual_subnet(self.index).host(number)
    }

    /// The cgroup that holds everything on this node.
    pub fn cgroup_root(&self) -> &Path {
        self.cgroup.path()
    }

    /// Makes a pod, and waits until it has a network and a running agent has attached to it.
    pub fn pod(&self, name: &str) -> Pod {
        let ifindex = self.next_ifindex.fetch_add(1, Ordering::Relaxed);
        let pod = {
            let mut pods = lock(&self.pods);
            // Like a real IPAM, it reuses an address as late as it can.
            let mut numbers = POD_NUMBERS
                .cycle()
                .skip((ifindex - FIRST_POD_IFINDEX) as usize)
                .take(POD_NUMBERS.len());
            let number = numbers
                .find(|number| !pods.contains_key(number))
                .expect("a free pod address");
            let host = Host::create(name, pod_subnet(self.index).host(number), self.machine());
            let pod = Pod {
                host,
                node_name: self.name().to_owned(),
                ifindex,
            };
            pods.insert(number, pod.clone());
            pod
        };
        cni::attach(&pod, self, self.index, ifindex, &self.settings);

        if self.runs_holdfast() && self.proxy().is_running() {
            eventually("the agent attaches to a new pod", SETTLE, || {
                self.agent().is_attached(&pod)
            });
        }
        self.wait_until_reachable(&pod);
        pod
    }

    /// Removes a pod with all that runs in it.
    pub fn delete_pod(&self, pod: &Pod) {
        self.ip(&format!("link delete {}", pod.device()));
        pod.halt();
        pod.netns().unname();
        lock(&self.pods).retain(|_, other| other.ifindex != pod.ifindex);
    }

    pub(crate) fn wait_until_reachable(&self, other: &Host) {
        for family in Family::BOTH {
            let dial = self.dial(Protocol::Tcp, other.port(family, DISCARD_PORT));
            eventually(
                &format!("{} reaches {} over {family:?}", self.name(), other.name()),
                SETTLE,
                || dial.timeout(Duration::from_millis(200)).ask() == Err(Failure::Refused),
            );
        }
    }

    /// A loss of power: its daemons halt and its packets vanish. Nobody is told.
    pub fn cut(&self) {
        self.cut_off();
        self.machine().daemons.set_frozen(true);
        self.cgroup.child("proxy").set_frozen(true);
    }

    /// The switch stops carrying its frames. It runs on, and its link stays up.
    pub fn cut_off(&self) {
        // Callers time the outage from the return, so this does not wait as `Host::ip` does.
        let script = format!("link set dev {} nomaster", self.name());
        self.router.netns().batch("ip", &script);
    }

    /// Undoes either of the two.
    pub fn restore(&self) {
        self.machine().daemons.set_frozen(false);
        self.cgroup.child("proxy").set_frozen(false);
        self.router
            .ip(&format!("link set dev {} master switch", self.name()));
    }

    /// Lets its proxy run for only 5 ms in every 400, until the result is dropped.
    pub fn starve_proxy(&self) -> Load {
        let proxy = Mutex::new(self.proxy());
        Load::start(Duration::from_millis(400), move |_| {
            // A late turn's SIGCONT could cancel the stop that the next turn is waiting for.
            let proxy = lock(&proxy);
            std::thread::sleep(Duration::from_millis(2));
            let began = std::time::Instant::now();
            proxy.pause();
            std::thread::sleep(Duration::from_millis(395).saturating_sub(began.elapsed()));
            proxy.resume();
            Ok(String::new())
        })
    }

    /// Pulls or replaces the uplink's cable. The node keeps running and sees the carrier change.
    pub fn set_carrier(&self, up: bool) {
        self.router.ip(&format!(
            "link set dev {} {}",
            self.name(),
            if up { "up" } else { "down" }
        ));
    }

    /// Sets the flag, such as `--kubeconfig=FILE`, that tells the next proxy where the objects are.
    pub fn set_source(&self, flag: String) {
        *lock(&self.source) = flag;
    }

    /// Starts a proxy in place of one that has been stopped, or of none. Does not wait for it.
    pub fn start_proxy(&self, proxy: Proxy) {
        let daemon = proxy
            .command_line(self, lock(&self.source).clone(), self.settings.xdp)
            .map(|(program, args)| self.spawn_in(self.cgroup.child("proxy"), &program, args));
        *lock(&self.proxy) = (proxy, daemon);
    }

    /// Waits until the proxy has programmed all that it was given.
    pub fn wait_for_proxy(&self) {
        let Some(daemon) = self.proxy_daemon() else {
            return;
        };
        eventually(
            &format!("the proxy on {} is ready", self.name()),
            3 * SETTLE,
            || {
                daemon.assert_alive();
                if self.runs_holdfast() {
                    let health = self.get(self.port(Family::V4, HEALTH_PORT), "/healthz");
                    return health.is_ok_and(|response| response.status == 200);
                }
                // kube-proxy calls itself healthy before it has any rules.
                Family::BOTH.iter().all(|family| {
                    let series = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
                    let series = format!("{series}{{ip_family=\"{}\"}}", family.name());
                    self.try_metric(&series).is_ok_and(|time| time > 0.0)
                })
            },
        );
    }

    /// The process of its proxy.
    pub fn proxy(&self) -> Arc<Daemon> {
        self.proxy_daemon()
            .unwrap_or_else(|| panic!("{} has no proxy", self.name()))
    }

    fn proxy_daemon(&self) -> Option<Arc<Daemon>> {
        lock(&self.proxy).1.clone()
    }

    pub fn runs_holdfast(&self) -> bool {
        lock(&self.proxy).0.is_holdfast()
    }

    pub(crate) fn agent_binary(&self) -> PathBuf {
        lock(&self.proxy).0.agent_binary()
    }

    pub fn agent(&self) -> Agent<'_> {
        Agent::of(self)
    }

    /// The value of a series such as `name{label="value"}`, or the sum of all series of a name.
    /// What has not been counted yet is 0.
    pub fn metric(&self, series: &str) -> f64 {
        self.try_metric(series)
            .unwrap_or_else(|error| panic!("no metrics on {}: {error:?}", self.name()))
    }

    fn try_metric(&self, series: &str) -> Result<f64, Failure> {
        let metrics = self
            .get((Addresses::LOOPBACK.v4, METRICS_PORT).into(), "/metrics")?
            .body;
        let samples = metrics.lines().filter_map(|line| line.strip_prefix(series));
        let samples = samples.filter(|rest| rest.starts_with([' ', '{']));
        Ok(samples
            .filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok())
            .sum())
    }

    /// What to print when a test fails. Never panics.
    pub(crate) fn describe(&self, most_lines: usize) -> String {
        let Some(daemon) = self.proxy_daemon() else {
            return String::new();
        };
        self.cgroup.child("proxy").set_frozen(false);
        let maps = self
            .runs_holdfast()
            .then(|| self.agent().describe(most_lines));
        format!(
            "{}\n{}",
            daemon.log_tail(most_lines),
            maps.unwrap_or_default()
        )
    }
}

impl Pod {
    pub fn node_name(&self) -> &str {
        &self.node_name
    }

    /// The node's end of its veth.
    pub fn device(&self) -> String {
        cni::pod_device(self.ifindex)
    }

    /// The index of that device.
    pub fn ifindex(&self) -> u32 {
        self.ifindex
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// One failed check must not keep others, or the failure report, from using the node.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
