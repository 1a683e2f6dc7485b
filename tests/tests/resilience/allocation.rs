//! The allocator against the real apiserver, with the settings and the rights that the chart gives.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use lb_tests::{Daemon, Lab, Proxy, SETTLE, agent_binary, eventually, lab_path};
use serde_json::{Value, json};

use crate::admin::{Admin, SERVICES};

const CLASS: &str = "example.com/other";
/// The first is the node's own address, so three are left to give.
const SMALL_POOL: &str = "192.168.50.10-192.168.50.13,2001:db8:1::/64";

#[test]
fn the_life_of_a_pool() {
    let w = World::start();
    let start = w.admin().get(SERVICES)["metadata"]["resourceVersion"].clone();
    w.admin().helm(
        "install",
        &format!("--set loadBalancer.pool={{{SMALL_POOL}}}"),
    );
    let key = w.peer_key();

    let allocator = w.start_allocator(&[]);
    services_get_what_they_ask_for(&w);
    those_that_wait_are_told_once_and_served_in_time(&w, &allocator);
    allocator.stop();

    w.admin()
        .helm("upgrade", "--set loadBalancer.pool={198.51.100.0/24}");
    assert_eq!(w.peer_key(), key, "an upgrade has changed the key");
    let allocator = w.start_allocator(&[]);
    a_write_that_may_yet_succeed_keeps_its_address(&w);
    a_stalled_allocator_completes_only_what_is_still_current(&w, &allocator);
    // It must make the Lease anew, with no more rights than it has.
    w.admin()
        .kubectl("-n kube-system delete lease holdfast-allocator", "");
    two_allocators_serve_a_crowd(&w);
    no_address_was_ever_given_twice(&w, start.as_str().unwrap());
    w.expect("requested", &["192.168.50.13"]);

    w.lab.apiserver(0).kill();
    w.lab.apiserver(0).start();
    w.lab.control_plane().wait_until_ready();
    w.create(
        "late",
        json!({ "spec": { "loadBalancerIP": "198.51.100.200" } }),
    );
    w.expect("late", &["198.51.100.200"]);
    allocator.assert_alive();
}

fn services_get_what_they_ask_for(w: &World) {
    w.create("foreign", json!({ "spec": { "loadBalancerClass": CLASS } }));
    w.create(
        "both",
        json!({ "spec": { "ipFamilyPolicy": "RequireDualStack" } }),
    );
    w.expect("both", &["192.168.50.11", "2001:db8:1::1"]);
    w.create(
        "requested",
        json!({ "spec": { "loadBalancerIP": "192.168.50.13" } }),
    );
    w.expect("requested", &["192.168.50.13"]);
    let annotated = json!({
        "metadata": { "annotations": { "holdfast.lb/addresses": "192.168.50.12,2001:db8:1::80" } },
        "spec": { "ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"] },
    });
    w.create("annotated", annotated);
    w.expect("annotated", &["2001:db8:1::80", "192.168.50.12"]);
    w.admin().expect_event("annotated", "AddressAssigned");
}

fn those_that_wait_are_told_once_and_served_in_time(w: &World, allocator: &Daemon) {
    let waiting = [
        ("any", "", "PoolExhausted"),
        ("envious", "192.168.50.12", "AddressInUse"),
        ("garbled", "twelve", "InvalidAddressRequest"),
        ("outside", "203.0.113.9", "AddressOutsidePool"),
    ];
    for (name, request, reason) in waiting {
        w.create(name, json!({ "spec": { "loadBalancerIP": request } }));
        w.admin().expect_event(name, reason);
    }

    allocator.kill();
    w.admin().kubectl("delete service annotated", "");
    allocator.start();
    w.expect("envious", &["192.168.50.12"]);
    w.expect("both", &["192.168.50.11", "2001:db8:1::1"]);
    w.admin()
        .kubectl(r#"patch service both -p {"spec":{"type":"ClusterIP"}}"#, "");
    w.expect("any", &["192.168.50.11"]);

    for (name, _, reason) in waiting {
        assert_eq!(w.admin().events(name, reason).len(), 1, "{reason}");
    }
    for name in ["both", "foreign", "garbled", "outside"] {
        w.expect(name, &[]);
    }
}

/// The second allocator has read the Lease before the first one reserves an address. It serves
/// another class, so only the Lease can tell it that the address is spoken for.
fn a_write_that_may_yet_succeed_keeps_its_address(w: &World) {
    w.admin().kubectl("delete service foreign", "");
    let second = w.start_allocator(&[&format!("--load-balancer-class={CLASS}")]);
    w.refuse_the_status_of_stuck();
    w.admin().kubectl(
        r#"patch service stuck -p {"spec":{"type":"LoadBalancer"}}"#,
        "",
    );
    let event = w.admin().expect_event("stuck", "StatusRefused");
    assert!(
        event["message"].to_string().contains("not today"),
        "{event}"
    );

    w.create("classy", json!({ "spec": { "loadBalancerClass": CLASS } }));
    w.expect("classy", &["198.51.100.2"]);
    w.create("bystander", json!({}));
    w.expect("bystander", &["198.51.100.3"]);
    second.stop();
}

/// It wakes with two writes to retry. If the outdated one succeeds, the history shows a move.
fn a_stalled_allocator_completes_only_what_is_still_current(w: &World, allocator: &Daemon) {
    w.create("stuck-too", json!({}));
    w.admin().expect_event("stuck-too", "StatusRefused");
    allocator.pause();
    w.admin().kubectl(
        r#"patch service stuck-too -p {"spec":{"loadBalancerIP":"198.51.100.250"}}"#,
        "",
    );
    w.admin()
        .kubectl("delete validatingadmissionpolicybinding stuck", "");
    eventually("the policy is lifted", SETTLE, || {
        w.touch_the_status_of_stuck()
    });
    allocator.resume();
    w.expect("stuck-too", &["198.51.100.250"]);
    // By now the attempts may be as much as 30 s apart.
    eventually("the status is written at last", 3 * SETTLE, || {
        w.addresses("stuck") == ["198.51.100.1"]
    });
}

fn two_allocators_serve_a_crowd(w: &World) {
    // Left to itself, it would choose other addresses for the same Services than the first does.
    let second = w.start_allocator(&["--pool=198.51.100.10-198.51.100.99,198.51.100.0/28"]);
    let names = Vec::from_iter((0..40).map(|index| format!("crowd-{index}")));
    names.iter().for_each(|name| w.create(name, json!({})));
    for name in &names {
        eventually("each has an address", SETTLE, || {
            w.addresses(name).len() == 1
        });
    }
    second.stop();
}

fn no_address_was_ever_given_twice(w: &World, since: &str) {
    let path = format!("{SERVICES}?watch=true&timeoutSeconds=1&resourceVersion={since}");
    let (_, history) = w.lab.control_plane().get("admin", &path).unwrap();
    let mut statuses = BTreeMap::new();
    for line in history.lines() {
        let event: Value = serde_json::from_str(line).unwrap();
        let name = event["object"]["metadata"]["name"].to_string();
        let old = statuses.remove(&name).unwrap_or_default();
        let new = ingress(&event["object"]);
        assert!(
            old == new || [&old, &new].contains(&&vec![]),
            "{name} has moved"
        );
        if event["type"] != "DELETED" {
            statuses.insert(name, new);
        }
        let mut given = BTreeSet::new();
        let is_unique = statuses.values().flatten().all(|it| given.insert(it));
        assert!(is_unique, "{statuses:?}");
    }
    assert!(statuses.len() > 40, "the history is incomplete: {history}");
}

fn ingress(service: &Value) -> Vec<String> {
    let entries = service["status"]["loadBalancer"]["ingress"].as_array();
    let address = |entry: &Value| entry["ip"].as_str().unwrap().to_owned();
    entries.into_iter().flatten().map(address).collect()
}

struct World {
    lab: Lab,
}

impl World {
    fn start() -> Self {
        let lab = Lab::builder().nodes(1).proxy(Proxy::None).start();
        assert_eq!(lab.node(0).addresses().v4.to_string(), "192.168.50.10");
        Self { lab }
    }

    fn admin(&self) -> Admin<'_> {
        Admin(&self.lab)
    }

    fn peer_key(&self) -> String {
        let secret = self
            .admin()
            .get("/api/v1/namespaces/kube-system/secrets/holdfast-peer-key");
        secret["data"]["key"].as_str().unwrap().to_owned()
    }

    /// Runs what the Deployment's pod would, as its user, and waits until it has read the cluster.
    fn start_allocator(&self, flags: &[&str]) -> Arc<Daemon> {
        let path = "/apis/apps/v1/namespaces/kube-system/deployments/holdfast-allocator";
        let pod = &self.admin().get(path)["spec"]["template"]["spec"];
        let text = |value: &Value| value.as_str().unwrap().to_owned();

        let account = text(&pod["serviceAccountName"]);

        let container = &pod["containers"][0];
        let variables = container["env"].as_array().unwrap().iter();
        let mut args = Vec::from_iter(
            variables.map(|it| format!("{}={}", text(&it["name"]), text(&it["value"]))),
        );
        args.push(agent_binary().display().to_string());
        args.push(text(&container["command"][1]));
        args.push(self.admin().flag_of(&account));
        args.extend(flags.iter().map(ToString::to_string));
        // A log is named after its host, so the second allocator has another.
        let host = if flags.is_empty() {
            self.lab.node(0)
        } else {
            self.lab.router()
        };
        let allocator = host.spawn(Path::new("env"), args);
        eventually("the allocator has read the cluster", SETTLE, || {
            let log = allocator.log();
            log.contains("watching").then_some(()).ok_or(log)
        });
        allocator
    }

    fn create(&self, name: &str, patch: Value) {
        let mut service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": name },
            "spec": { "type": "LoadBalancer", "ports": [{ "port": 80 }] },
        });
        json_patch::merge(&mut service, &patch);
        self.lab.apply(&service);
    }

    /// Makes a Service `stuck`, not yet a LoadBalancer, and a policy that refuses the status of
    /// every Service whose name starts so.
    fn refuse_the_status_of_stuck(&self) {
        self.create("stuck", json!({ "spec": { "type": "ClusterIP" } }));
        let policy = "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: stuck}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [''], apiVersions: [v1], operations: [UPDATE], resources: [services/status]}
  validations:
    - {expression: \"!object.metadata.name.startsWith('stuck')\", message: not today}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: stuck}
spec: {policyName: stuck, validationActions: [Deny]}
";
        self.admin().kubectl("create --validate=false -f -", policy);
        eventually("the policy is in force", SETTLE, || {
            (self.touch_the_status_of_stuck()).is_err_and(|error| error.contains("not today"))
        });
    }

    fn touch_the_status_of_stuck(&self) -> Result<String, String> {
        let args = "patch service stuck --subresource=status --dry-run=server -p {}";
        self.admin()
            .run("kubectl", &Vec::from_iter(args.split(' ')), "")
    }

    fn addresses(&self, service: &str) -> Vec<String> {
        ingress(&self.admin().get(&format!("{SERVICES}/{service}")))
    }

    #[track_caller]
    fn expect(&self, service: &str, addresses: &[&str]) {
        eventually(&format!("{service} has {addresses:?}"), SETTLE, || {
            let found = self.addresses(service);
            (found == addresses).then_some(()).ok_or(found)
        });
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for host in [self.lab.node(0).name(), self.lab.router().name()] {
                let log = fs::read_to_string(lab_path(format!("logs/{host}/env.log")));
                eprintln!("--- the allocator on {host}\n{}", log.unwrap_or_default());
            }
        }
    }
}
