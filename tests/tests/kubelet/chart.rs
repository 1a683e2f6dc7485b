//! The packaged chart, with no cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use lb_tests::{agent_binary, output_of, tool};
use serde_json::{Value, json};

use crate::cluster::must;
use crate::package::{self, repository};

fn required() -> Value {
    json!({ "apiServers": ["https://192.0.2.1:6443"] })
}

/// Values that switch on all that is optional.
fn everything() -> Value {
    json!({
        "apiServers": ["https://192.0.2.1:6443", "https://[2001:db8::1]:6443"],
        "clusterCIDRs": ["10.244.0.0/16", "fd00:244::/32"],
        "uplinks": ["eth0", "eth1"],
        "directForwarding": false,
        "masqueradeAll": true,
        "conntrack": { "maxPerCore": 0 },
        "sizes": { "maxFlows": 4_000_000 },
        "health": { "resets": false },
        "extraEnv": [{ "name": "HOLDFAST_MAX_SOCKETS", "value": "99" }],
        "xdp": { "mode": "native", "interfaces": ["eth0"] },
        "loadBalancer": {
            "pool": ["192.0.2.64/26", "2001:db8::10-2001:db8::20"],
            "announce": ["198.51.100.0/24"],
            "class": "holdfast.lb/pool",
            "directReturn": true,
            "segmentInterface": "eth1",
        },
        "events": { "enabled": true },
        "peers": { "port": 7946 },
        "image": { "repository": "example.com/holdfast", "digest": format!("sha256:{:064}", 0) },
        "metrics": {
            "podMonitor": { "enabled": true },
            "prometheusRule": { "enabled": true },
            "dashboard": { "enabled": true },
        },
    })
}

#[test]
fn helm_finds_no_fault() {
    for values in [required(), everything(), json!({ "cleanup": true })] {
        must(helm(&["lint", "--strict"], &values));
    }
}

#[test]
fn a_missing_apiserver_is_explained() {
    let error = helm(&["template"], &json!({})).unwrap_err();
    assert!(error.contains("apiServers is required"), "{error}");
    assert!(error.contains("kubectl get endpointslice"), "{error}");
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    for (name, value) in [
        ("apiServer", json!("https://192.0.2.1:6443")),
        ("apiServers", json!(["http://192.0.2.1:8080"])),
        ("clusterCIDRs", json!(["10.244.0.0"])),
        ("xdp", json!({ "mode": "on" })),
        ("xdp", json!({ "interfaces": ["eth0"] })),
        ("healthz", json!({ "port": 65536 })),
        ("sizes", json!({ "maxFlows": 1 })),
        ("health", json!({ "deadAfter": 5 })),
        ("conntrack", json!({ "max": 1 })),
        ("loadBalancer", json!({ "pool": ["192.0.2.10-20"] })),
        ("loadBalancer", json!({ "announce": ["eth0"] })),
        ("peers", json!({ "port": 0 })),
        ("allocator", json!({ "replicas": 2 })),
        ("fullnameOverride", json!("two: lines")),
        ("hostPaths", json!({ "stateDir": "/" })),
        (
            "updateStrategy",
            json!({ "rollingUpdate": { "maxSurge": 1 } }),
        ),
    ] {
        let mut values = required();
        values[name] = value;
        let error = helm(&["template"], &values).expect_err(&values.to_string());
        assert!(error.contains(name), "{error}");
    }
}

#[test]
fn values_become_variables_that_the_agent_knows() {
    let variables = variables(&everything());
    let help = must(output_of(
        Command::new(agent_binary()).args(["run", "--help"]),
        "",
    ));
    for name in variables.keys() {
        assert!(help.contains(&format!("{name}=")), "no flag has {name}");
    }
    for (name, value) in [
        (
            "HOLDFAST_API_SERVER",
            "https://192.0.2.1:6443,https://[2001:db8::1]:6443",
        ),
        ("HOLDFAST_UPLINK", "eth0,eth1"),
        ("HOLDFAST_DIRECT_FORWARDING", "off"),
        ("HOLDFAST_XDP", "native"),
        ("HOLDFAST_MASQUERADE_ALL", "true"),
        ("HOLDFAST_CONNTRACK_MAX_PER_CORE", "0"),
        ("HOLDFAST_MAX_FLOWS", "4000000"),
        ("HOLDFAST_RESETS", "off"),
        ("HOLDFAST_MAX_SOCKETS", "99"),
        ("HOLDFAST_METRICS_BIND_ADDRESS", "0.0.0.0:10249"),
        (
            "HOLDFAST_ANNOUNCE",
            "192.0.2.64/26,2001:db8::10-2001:db8::20,198.51.100.0/24",
        ),
        ("HOLDFAST_LOAD_BALANCER_CLASS", "holdfast.lb/pool"),
        ("HOLDFAST_DIRECT_RETURN", "true"),
        ("HOLDFAST_SEGMENT_INTERFACE", "eth1"),
        ("HOLDFAST_PEER_PORT", "7946"),
        ("HOLDFAST_EVENTS", "on"),
    ] {
        assert_eq!(variables[name], value);
    }
}

#[test]
fn the_charts_defaults_are_the_agents() {
    let help = must(output_of(
        Command::new(agent_binary()).args(["run", "--help"]),
        "",
    ));
    let own = [
        "API_SERVER",
        "NODE_NAME",
        "BPFFS",
        "CGROUP_ROOT",
        "NET_SYSCTLS",
        "PEER_KEY_FILE",
    ];
    for (name, value) in variables(&required()) {
        let entry = help
            .split_once(&format!("{name}=]"))
            .unwrap()
            .1
            .trim_start();
        let is_same = entry.starts_with(&format!("[default: {value}]"));
        assert!(
            is_same || own.iter().any(|own| name.ends_with(own)),
            "{name}={value}"
        );
    }
}

#[test]
fn the_values_of_the_release_are_enough() {
    let absent = [
        "conntrack",
        "sizes",
        "serviceAccount",
        "masqueradeAll",
        "extraArgs",
        "nameOverride",
        "loadBalancer",
        "peers",
        "allocator",
    ];
    let mut values = required();
    absent.iter().for_each(|name| values[name] = Value::Null);
    values["healthz"] = json!({ "bindAddress": null });
    assert_eq!(
        render(&values)["ServiceAccount"]["metadata"]["name"],
        "holdfast"
    );
    assert_eq!(
        variables(&values)["HOLDFAST_HEALTHZ_BIND_ADDRESS"],
        "0.0.0.0:10256"
    );

    values["loadBalancer"] = json!({ "pool": ["192.0.2.64/26"], "announcePool": null });
    assert_eq!(variables(&values)["HOLDFAST_ANNOUNCE"], "192.0.2.64/26");
    assert!(render(&values).contains_key("Deployment"));
}

#[test]
fn the_agent_accepts_the_ranges_that_the_chart_has_it_announce() {
    // It reads its variables before it finds that it has no credentials.
    let mut agent = Command::new(agent_binary());
    agent.args(["run", "--kubeconfig=/nonexistent"]);
    agent.env(
        "HOLDFAST_ANNOUNCE",
        &variables(&everything())["HOLDFAST_ANNOUNCE"],
    );
    let error = output_of(&mut agent, "").unwrap_err();
    assert!(error.contains("cannot use the kubeconfig"), "{error}");
}

#[test]
fn a_routed_pool_is_allocated_and_not_announced() {
    let mut values = required();
    values["loadBalancer"] = json!({ "pool": ["192.0.2.64/26"], "announcePool": false });
    assert_eq!(variables(&values).get("HOLDFAST_ANNOUNCE"), None);
    assert!(render(&values).contains_key("Deployment"));
}

#[test]
fn only_a_pool_and_events_bring_a_right_to_write() {
    let writers = |values: &Value| {
        let objects = all_objects(values);
        let writes = |role: &&Value| {
            let rules = role["rules"].as_array().into_iter().flatten();
            let mut verbs = rules.flat_map(|rule| rule["verbs"].as_array().unwrap());
            verbs.any(|verb| !["get", "list", "watch"].contains(&verb.as_str().unwrap()))
        };
        let account = |role: &Value| {
            let binding = objects.iter().find(|it| {
                it["roleRef"]["kind"] == role["kind"]
                    && it["roleRef"]["name"] == role["metadata"]["name"]
            });
            binding.unwrap()["subjects"][0]["name"].clone()
        };
        Vec::from_iter(objects.iter().filter(writes).map(account))
    };
    const ALLOCATOR: &str = "holdfast-allocator";
    assert_eq!(writers(&required()), [""; 0]);
    for (patch, expected) in [
        (
            json!({ "events": { "enabled": false } }),
            &[ALLOCATOR; 2][..],
        ),
        (json!({ "loadBalancer": { "pool": [] } }), &["holdfast"]),
        (json!({ "cleanup": true }), &[]),
    ] {
        let mut values = everything();
        json_patch::merge(&mut values, &patch);
        assert_eq!(writers(&values), expected, "{patch}");
        let has_allocator = render(&values).contains_key("Deployment");
        assert_eq!(has_allocator, expected.contains(&ALLOCATOR), "{patch}");
    }
}

#[test]
fn the_allocator_is_unprivileged_and_is_not_taken_for_an_agent() {
    let objects = render(&everything());
    let template = &objects["Deployment"]["spec"]["template"];
    let (pod, container) = (&template["spec"], &template["spec"]["containers"][0]);
    assert!(pod["hostNetwork"].is_null() && pod["volumes"].is_null());
    assert_eq!(container["securityContext"]["runAsNonRoot"], true);
    assert_eq!(
        container["securityContext"]["capabilities"],
        json!({ "drop": ["ALL"] })
    );
    let class = json!({ "name": "HOLDFAST_LOAD_BALANCER_CLASS", "value": "holdfast.lb/pool" });
    assert!(container["env"].as_array().unwrap().contains(&class));

    let agents = &objects["DaemonSet"]["spec"]["selector"]["matchLabels"];
    let is_on_allocator =
        |(name, value): (&String, _)| &template["metadata"]["labels"][name] == value;
    assert!(!agents.as_object().unwrap().iter().all(is_on_allocator));
}

#[test]
fn the_agents_get_a_random_key_or_the_one_that_is_named() {
    let mounted_secret = |values: &Value| {
        let pod = pod(&render(values));
        let find = |list: &Value, key: &str, value: &Value| {
            let mut items = list.as_array().unwrap().iter();
            items.find(|item| item[key] == *value).unwrap().clone()
        };
        let file = variables(values).remove("HOLDFAST_PEER_KEY_FILE").unwrap();
        let (folder, name) = file.rsplit_once('/').unwrap();
        let mount = find(
            &pod["containers"][0]["volumeMounts"],
            "mountPath",
            &json!(folder),
        );
        let secret = &find(&pod["volumes"], "name", &mount["name"])["secret"];
        assert_eq!(secret["items"], json!([{ "key": "key", "path": name }]));
        secret["secretName"].clone()
    };
    let [first, second] = [(); 2].map(|()| render(&required()).remove("Secret").unwrap());
    assert_eq!(mounted_secret(&required()), first["metadata"]["name"]);
    assert_ne!(first["data"]["key"], second["data"]["key"]);
    assert_eq!(first["data"]["key"].as_str().unwrap().len(), 64);

    let mut values = required();
    values["peers"] = json!({ "existingSecret": "ours" });
    assert_eq!(mounted_secret(&values), "ours");
    assert!(!render(&values).contains_key("Secret"));
}

#[test]
fn names_arguments_and_volumes_can_be_chosen() {
    let mut values = required();
    let (volume, mount) = (
        json!({ "name": "ca", "emptyDir": {} }),
        json!({ "name": "ca", "mountPath": "/ca" }),
    );
    json_patch::merge(
        &mut values,
        &json!({
            "nameOverride": "proxy",
            "fullnameOverride": "edge-proxy",
            "serviceAccount": { "create": false, "name": "kube-proxy" },
            "extraArgs": ["--service-metrics"],
            "extraVolumes": [volume],
            "extraVolumeMounts": [mount],
        }),
    );
    let mut objects = render(&values);
    let secret = objects.remove("Secret").unwrap();
    assert_eq!(secret["metadata"]["name"], "edge-proxy-peer-key");
    assert!(
        objects
            .values()
            .all(|object| object["metadata"]["name"] == "edge-proxy")
    );
    assert_eq!(
        objects["DaemonSet"]["metadata"]["labels"]["app.kubernetes.io/name"],
        "proxy"
    );
    assert_eq!(
        objects["ClusterRoleBinding"]["subjects"][0]["name"],
        "kube-proxy"
    );
    let (pod, last) = (pod(&objects), |list: &Value| {
        list.as_array().unwrap().last().cloned()
    });
    assert_eq!(pod["serviceAccountName"], "kube-proxy");
    assert_eq!(pod["containers"][0]["args"], values["extraArgs"]);
    assert_eq!(last(&pod["volumes"]), Some(volume));
    assert_eq!(last(&pod["containers"][0]["volumeMounts"]), Some(mount));
}

#[test]
fn the_static_pod_is_confined_and_probed_like_the_charts() {
    let (chart, alone) = (pod(&render(&required())), read("helm/static-pod.yaml"));
    let agent = &chart["containers"][0];
    assert_eq!(
        agent["securityContext"]["capabilities"],
        json!({ "drop": ["ALL"], "add": ["BPF", "NET_ADMIN", "PERFMON"] })
    );
    for key in [
        "image",
        "securityContext",
        "readinessProbe",
        "livenessProbe",
    ] {
        assert_eq!(alone["spec"]["containers"][0][key], agent[key], "{key}");
    }
}

#[test]
fn monitoring_is_optional_and_carries_the_tested_files() {
    let plain = render(&required());
    assert!(plain.keys().eq([
        "ClusterRole",
        "ClusterRoleBinding",
        "DaemonSet",
        "Secret",
        "ServiceAccount"
    ]));

    let objects = render(&everything());
    assert_eq!(
        objects["PrometheusRule"]["spec"],
        read("helm/holdfast/files/alerts.yaml")
    );
    let dashboard = objects["ConfigMap"]["data"]["holdfast.json"]
        .as_str()
        .unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(dashboard).unwrap(),
        read("helm/holdfast/files/dashboard.json")
    );

    let monitor = &objects["PodMonitor"]["spec"];
    let labels = &objects["DaemonSet"]["spec"]["template"]["metadata"]["labels"];
    assert_eq!(&monitor["selector"]["matchLabels"], labels);
    assert_eq!(
        pod(&objects)["containers"][0]["ports"],
        json!([{ "name": monitor["podMetricsEndpoints"][0]["port"], "containerPort": 10249 }])
    );
}

#[test]
fn the_manual_lists_every_value_with_its_default() {
    let manual = fs::read_to_string(repository().join("docs/install.md")).unwrap();
    let table = manual
        .lines()
        .skip_while(|line| !line.starts_with("| Value |"));
    let rows = table.skip(2).take_while(|line| line.starts_with('|'));
    let mut values = read("helm/holdfast/values.yaml");

    for row in rows {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let name = cells[1].trim_matches('`');
        let value = values.pointer_mut(&format!("/{}", name.replace('.', "/")));
        let value = value
            .unwrap_or_else(|| panic!("the chart has no {name}"))
            .take();
        // A default that is too long for the table is described in words.
        if let Some(default) = cells[2].strip_prefix('`') {
            let default: Value = serde_saphyr::from_str(default.trim_end_matches('`')).unwrap();
            assert_eq!(default, value, "{name}");
        }
    }
    assert_eq!(
        not_taken("", &values),
        BTreeSet::new(),
        "missing from the manual"
    );
}

fn not_taken(path: &str, value: &Value) -> BTreeSet<String> {
    match value {
        Value::Null => BTreeSet::new(),
        Value::Object(fields) if !fields.is_empty() => fields
            .iter()
            .flat_map(|(name, field)| not_taken(&format!("{path}.{name}"), field))
            .collect(),
        _ => [path.to_owned()].into(),
    }
}

fn helm(args: &[&str], values: &Value) -> Result<String, String> {
    let mut helm = Command::new(tool("helm"));
    helm.args(args).arg(package::chart()).arg("--values=-");
    output_of(&mut helm, &values.to_string())
}

fn all_objects(values: &Value) -> Vec<Value> {
    serde_saphyr::from_multiple(&must(helm(&["template"], values))).unwrap()
}

/// One object of each kind.
fn render(values: &Value) -> BTreeMap<String, Value> {
    let objects = all_objects(values);
    let with_kind = |object: Value| (object["kind"].as_str().unwrap().to_owned(), object);
    objects.into_iter().map(with_kind).collect()
}

/// The agent's variables, each of which must be given once.
pub fn variables(values: &Value) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for variable in pod(&render(values))["containers"][0]["env"]
        .as_array()
        .unwrap()
    {
        let text = |key| variable[key].as_str().unwrap_or_default().to_owned();
        assert_eq!(
            variables.insert(text("name"), text("value")),
            None,
            "{variable}"
        );
    }
    variables
}

fn pod(objects: &BTreeMap<String, Value>) -> Value {
    objects["DaemonSet"]["spec"]["template"]["spec"].clone()
}

/// A YAML or JSON file of the repository.
pub fn read(path: &str) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(repository().join(path)).unwrap()).unwrap()
}
