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
    let objects = render(&values);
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

/// The objects, by kind.
fn render(values: &Value) -> BTreeMap<String, Value> {
    let manifests = must(helm(&["template"], values));
    let objects: Vec<Value> = serde_saphyr::from_multiple(&manifests).unwrap();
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
