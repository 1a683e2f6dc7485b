//! The life of a release, on a cluster that never had kube-proxy.

use std::collections::BTreeSet;
use std::fs;

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::network::NODES;
use lb_tests::{Lab, Proxy, eventually, write_file};

use crate::cluster::{Cluster, MASTER, PATIENCE, WORKER, must};
use crate::footprint::{Footprint, Links};
use crate::traffic::Clients;
use crate::{manual, monitoring, package, plugin};

#[test]
fn a_release_from_install_to_uninstall() {
    let cluster = Cluster::start(Lab::builder().proxy(Proxy::None));
    let before: Vec<_> = cluster.nodes().map(Footprint::of).collect();

    cluster.install(&format!(
        "--values={} --set events.enabled=true --set loadBalancer.pool={{{}-{}}}",
        package::values("kubeadm").display(),
        NODES.host(200).v4,
        NODES.host(209).v4,
    ));
    cluster.deploy_workloads();
    cluster.wait_for_rollout();
    let pods_on = |node| ["web", "dns"].map(|app| cluster.pod(app, node));
    let on_worker = pods_on(WORKER);
    let everywhere = [pods_on(MASTER), on_worker.clone()].concat();
    let clients = Clients::of(&cluster.lab, cluster.lab.node(WORKER), "client");
    clients.reach(&everywhere);

    pods_reach_services_by_name(&cluster);
    the_tools_work_through_exec(&cluster);
    the_role_is_part_of_kube_proxys(&cluster);
    manual::its_commands_run(&cluster);
    an_upgrade_fails_no_connection(&cluster, &clients);
    monitoring::prometheus_has_what_the_chart_asks_for(&cluster);
    an_exposed_deployment_gets_an_address(&cluster);
    plugin::all_nodes_are_asked_at_once(&cluster);
    clients.reach(&everywhere);

    cluster.lab.node(MASTER).cut();
    clients.reach(&on_worker);
    a_killed_agent_comes_back(&cluster, &clients);
    Clients::of(&cluster.lab, cluster.lab.node(WORKER), "newcomer").reach(&on_worker);
    cluster.lab.node(MASTER).restore();
    clients.reach(&everywhere);
    eventually("kubectl describe tells of the evictions", PATIENCE, || {
        let story = cluster.try_kubectl("describe service web")?;
        let is_told = story.contains("BackendEvicted") && story.contains("BackendRestored");
        is_told.then_some(()).ok_or(story)
    });

    uninstalling_alone_removes_nothing(&cluster, &clients);
    cleanup_removes_everything(&cluster, &before);
    a_static_pod_serves_after_a_reboot_with_no_apiserver(&cluster);
}

fn pods_reach_services_by_name(cluster: &Cluster) {
    let pods = [MASTER, WORKER].map(|node| cluster.pod("web", node));
    for pod in &pods {
        let curl = |args: &str| cluster.kubectl(&format!("exec {pod} -- curl -sSf -m 20 {args}"));
        let answers = curl("http://web/hostname?[1-30]");
        assert_eq!(
            BTreeSet::from_iter(answers.lines()),
            pods.iter().map(String::as_str).collect()
        );
        let authority = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
        let health = curl(&format!(
            "--cacert {authority} https://kubernetes.default/livez"
        ));
        assert_eq!(health, "ok");
    }
}

fn the_tools_work_through_exec(cluster: &Cluster) {
    let lb_agent = |args| {
        cluster.kubectl(&format!(
            "-n kube-system exec daemonset/holdfast -- lb-agent {args}"
        ))
    };
    let status: serde_json::Value = serde_json::from_str(&lb_agent("status -o json")).unwrap();
    assert_eq!(status["problems"], serde_json::json!([]));
    // It fails if it finds an error.
    lb_agent("doctor");
    for listing in ["services", "backends", "explain default/web"] {
        assert!(lb_agent(listing).contains("default/web"), "{listing}");
    }
}

fn the_role_is_part_of_kube_proxys(cluster: &Cluster) {
    let rights = |role| {
        let mut rights = BTreeSet::new();
        let role = cluster.get(&format!("clusterrole {role}"));
        for rule in role["rules"].as_array().unwrap() {
            let list = |key| {
                rule[key]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|v| v.as_str().unwrap())
            };
            for group in list("apiGroups") {
                for resource in list("resources") {
                    let right = |verb| [verb, group, resource].map(str::to_owned);
                    rights.extend(list("verbs").map(right));
                }
            }
        }
        rights
    };
    let ours = rights("holdfast");
    assert!(ours.is_subset(&rights("system:node-proxier")), "{ours:?}");
    let reads = |[verb, ..]: &[String; 3]| matches!(verb.as_str(), "get" | "list" | "watch");
    assert!(ours.iter().all(reads), "{ours:?}");
}

fn an_upgrade_fails_no_connection(cluster: &Cluster, clients: &Clients) {
    let containers = || {
        cluster
            .machines
            .iter()
            .map(|machine| machine.agent_container())
    };
    let old: Vec<_> = containers().collect();
    clients.notice_nothing(|| cluster.upgrade("--set metrics.bindAddress=0.0.0.0"));
    assert!(containers().all(|new| new.is_some() && !old.contains(&new)));
}

fn an_exposed_deployment_gets_an_address(cluster: &Cluster) {
    cluster.kubectl(
        "expose deployment web --name=shop --port=80 --target-port=8080 --type=LoadBalancer",
    );
    let address = NODES.host(200).v4;
    cluster.wait(&format!(
        "wait service/shop --for=jsonpath={{.status.loadBalancer.ingress[0].ip}}={address}"
    ));
    // An address that has been given does not depend on the allocator.
    cluster.kubectl("-n kube-system scale deployment/holdfast-allocator --replicas=0");
    cluster.wait("-n kube-system wait --for=delete pods -l app.kubernetes.io/component=allocator");
    // The router has no route for it, and so must find a node that answers its ARP request.
    let response = eventually("the address answers from outside", PATIENCE, || {
        cluster.lab.outside().get((address, 80).into(), "/hostname")
    });
    assert!(response.body.starts_with("web-"), "{}", response.body);
    cluster.kubectl("delete service shop");
}

fn a_killed_agent_comes_back(cluster: &Cluster, clients: &Clients) {
    let machine = &cluster.machines[WORKER];
    let killed = machine.agent_container().unwrap();
    clients.notice_nothing(|| {
        machine.kill_container(&killed);
        eventually("the kubelet restarts the agent", PATIENCE, || {
            machine.agent_container().is_some_and(|id| id != killed)
        });
        eventually("the new agent is ready", PATIENCE, || {
            machine.lb_agent(&["status", "--check"])
        });
    });
}

fn uninstalling_alone_removes_nothing(cluster: &Cluster, clients: &Clients) {
    let installed: Vec<_> = cluster.nodes().map(Footprint::of).collect();
    clients.notice_nothing(|| cluster.uninstall());
    assert!(
        cluster
            .machines
            .iter()
            .all(|machine| machine.agent_container().is_none())
    );
    assert_eq!(
        cluster.nodes().map(Footprint::of).collect::<Vec<_>>(),
        installed
    );
}

fn cleanup_removes_everything(cluster: &Cluster, before: &[Footprint]) {
    let links: Vec<_> = cluster.nodes().map(Links::of).collect();
    cluster.install("--set cleanup=true");
    cluster.wait_for_rollout();
    cluster.uninstall();
    links.iter().for_each(Links::expect_gone);
    assert_eq!(
        cluster.nodes().map(Footprint::of).collect::<Vec<_>>(),
        before
    );
}

fn a_static_pod_serves_after_a_reboot_with_no_apiserver(cluster: &Cluster) {
    let (lab, machine) = (&cluster.lab, &cluster.machines[WORKER]);
    // The kubelet will start no other pods, so these are the lab's own.
    let [client, backend] = ["caller", "callee"].map(|name| lab.node(WORKER).pod(name));
    backend.serve(8080);
    let service = lab.service("survivor").port(Tcp, 80, 8080);
    lab.apply(&service);
    lab.apply(&service.slices([&backend]));
    let ask = || client.ask(Tcp, service.cluster_ip(V4, 80));

    let manifest = fs::read_to_string(package::unpack().join("static-pod.yaml")).unwrap();
    machine.add_proxy_kubeconfig();
    write_file(
        machine.path("/etc/kubernetes/manifests/holdfast.yaml"),
        manifest,
    );
    eventually("the static pod serves", PATIENCE, ask);
    eventually("it has saved a snapshot", PATIENCE, || {
        machine.path("/var/lib/holdfast/snapshot").exists()
    });

    // Were it silent instead, the kubelet would let several calls time out before it started pods.
    lab.apiserver(MASTER).kill();
    machine.switch_off();
    eventually("the node has no Services", PATIENCE, || ask().is_err());
    machine.switch_on();
    assert_eq!(
        eventually("it serves again", PATIENCE, ask).server,
        "callee"
    );
    assert!(must(machine.lb_agent(&["status"])).contains("serving from saved state"));
}
