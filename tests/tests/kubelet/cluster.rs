//! A lab of two nodes with kubelets, a scheduler and controllers, and its administrator's tools.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use lb_tests::network::PODS;
use lb_tests::{Builder, Family, Lab, Node, lab_path, output_of, tool};
use serde_json::Value;

use crate::machine::Machine;
use crate::package;

/// Bounds a wait for the kubelet or a controller, which retry at their own pace.
pub const PATIENCE: Duration = Duration::from_secs(90);
pub const MASTER: usize = 0;
pub const WORKER: usize = 1;

const CONTROLLERS: &str = "deployment,replicaset,daemonset,endpointslice,garbagecollector,\
                           nodelifecycle,serviceaccount,root-ca-cert-publisher";

pub struct Cluster {
    // Dropped before the lab, whose files and cgroups they use.
    pub machines: Vec<Machine>,
    pub lab: Lab,
    /// Where the tarballs are unpacked.
    programs: [PathBuf; 2],
}

impl Cluster {
    pub fn start(lab: Builder) -> Self {
        let lab = lab.nodes(2).start();
        let machines = lab.nodes().iter().map(Machine::boot).collect();
        let programs = [package::unpack(), package::unpack_plugin()];
        let cluster = Self {
            machines,
            lab,
            programs,
        };
        cluster.start_controller("kube-scheduler", &[]);
        cluster.start_controller(
            "kube-controller-manager",
            &[
                format!("--controllers={CONTROLLERS}"),
                format!("--root-ca-file={}", lab_path("pki/ca.crt").display()),
                "--node-monitor-period=1s".to_owned(),
            ],
        );
        cluster.machines.iter().for_each(Machine::import_images);
        cluster.wait("wait nodes --all --for=condition=Ready");
        cluster
    }

    fn start_controller(&self, name: &str, flags: &[String]) {
        let common = [
            format!("--kubeconfig={}", lab_path("admin.kubeconfig").display()),
            "--leader-elect=false".to_owned(),
            "--secure-port=0".to_owned(),
        ];
        let args = [&common, flags].concat();
        self.lab.node(MASTER).spawn(&tool(name), args);
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&Node, &Machine)> {
        self.lab.nodes().iter().zip(&self.machines)
    }

    /// Runs kubectl with arguments that are separated by spaces.
    #[track_caller]
    pub fn kubectl(&self, args: &str) -> String {
        must(self.try_kubectl(args))
    }

    pub fn try_kubectl(&self, args: &str) -> Result<String, String> {
        output_of(&mut self.command("kubectl", args), "")
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    /// Runs a kubectl command that takes a deadline.
    #[track_caller]
    pub fn wait(&self, args: &str) {
        self.kubectl(&format!("{args} --timeout={PATIENCE:?}"));
    }

    /// The name of an application's pod on a node.
    #[track_caller]
    pub fn pod(&self, app: &str, node: usize) -> String {
        let node = self.lab.node(node).name();
        let pods = self.get(&format!(
            "pods -l app={app} --field-selector=spec.nodeName={node}"
        ));
        let name = pods["items"][0]["metadata"]["name"].as_str();
        name.expect("the node has such a pod").to_owned()
    }

    /// Starts the web servers and CoreDNS, and waits for them.
    pub fn deploy_workloads(&self) {
        let manifests = include_str!("fixtures/workloads.yaml");
        must(output_of(
            &mut self.command("kubectl", "create -f -"),
            manifests,
        ));
        self.wait("rollout status deployment/web deployment/dns");
    }

    /// Installs the packaged chart, with further arguments. Does not wait for its pods.
    pub fn install(&self, args: &str) {
        let apiserver = self.lab.node(MASTER).port(Family::V4, 6443);
        let [v4, v6] = PODS.both();
        self.helm(&format!(
            "install holdfast CHART --set apiServers={{https://{apiserver}}} \
             --set clusterCIDRs={{{v4},{v6}}} --set minReadySeconds=0 \
             --set conntrack.maxPerCore=0 {args}"
        ));
    }

    /// Changes values of the release, and waits until every node has a new pod.
    pub fn upgrade(&self, args: &str) {
        self.helm(&format!(
            "upgrade holdfast CHART --reset-then-reuse-values {args}"
        ));
        self.wait_for_rollout();
    }

    pub fn wait_for_rollout(&self) {
        self.wait("-n kube-system rollout status daemonset/holdfast");
    }

    /// Uninstalls the release, and waits until its pods have gone.
    pub fn uninstall(&self) {
        self.helm("uninstall holdfast --cascade=foreground");
        self.wait("-n kube-system wait --for=delete daemonset/holdfast");
    }

    /// Runs helm with arguments that are separated by spaces. `CHART` stands for the packaged chart.
    pub fn helm(&self, args: &str) {
        let mut helm = self.command("helm", "--namespace=kube-system");
        for arg in args.split_whitespace() {
            match arg {
                "CHART" => helm.arg(package::chart()),
                _ => helm.arg(arg),
            };
        }
        must(output_of(&mut helm, ""));
    }

    pub fn command(&self, program: &str, args: &str) -> Command {
        let mut command = self.lab.router().command(tool(program));
        self.as_administrator(&mut command)
            .args(args.split_whitespace());
        command
    }

    /// Leaves a command only the environment of someone who has installed the packages' programs.
    pub fn as_administrator<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let tools = tool("kubectl").with_file_name("");
        let system = env::var_os("PATH").unwrap();
        let folders = self.programs.iter().cloned().chain([tools]);
        command
            .env_clear()
            .env(
                "PATH",
                env::join_paths(folders.chain(env::split_paths(&system))).unwrap(),
            )
            .env("HOME", lab_path("home"))
            .env("KUBECONFIG", lab_path("admin.kubeconfig"))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            for machine in &self.machines {
                eprintln!("{}", machine.describe());
            }
            for what in ["pods -o wide", "events --field-selector=type=Warning"] {
                let listing = self.try_kubectl(&format!("get {what} -A --request-timeout=3s"));
                eprintln!("{}", listing.unwrap_or_else(|error| error));
            }
        }
    }
}

/// The output of a command that must succeed.
#[track_caller]
pub fn must(result: Result<String, String>) -> String {
    match result {
        Ok(output) => output,
        Err(error) => panic!("{error}"),
    }
}
