//! From kube-proxy to Holdfast, node by node, and back.

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::network::SERVICES;
use lb_tests::{Connection, Host, Lab, Node, Pod, Proxy, Service, eventually, output_of, tool};
use serde_json::json;

use crate::cluster::{Cluster, MASTER, PATIENCE, WORKER, must};
use crate::footprint::{Footprint, Links};
use crate::traffic::Clients;

const HEALTH_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;
const KUBE_PROXIES: [Proxy; 2] = [Proxy::Nftables, Proxy::Iptables];

#[test]
fn from_kube_proxy_and_back() {
    let lab = Lab::builder().proxy(KUBE_PROXIES[MASTER].clone());
    let cluster = Cluster::start(lab.proxy_on(WORKER, KUBE_PROXIES[WORKER].clone()));
    cluster.deploy_workloads();
    let lab = &cluster.lab;
    let pods = [MASTER, WORKER].map(|node| ["web", "dns"].map(|app| cluster.pod(app, node)));
    let [on_master, on_worker] =
        [MASTER, WORKER].map(|node| Clients::of(lab, lab.node(node), &format!("client-{node}")));
    let everyone_reaches_every_pod = || {
        on_master.reach(pods.as_flattened());
        on_worker.reach(pods.as_flattened());
    };
    everyone_reaches_every_pod();
    let database = Database::start(lab);
    let inherited = database.connect();
    lab.nodes().iter().for_each(|node| node.add_clsact_qdiscs());
    let footprints = || Vec::from_iter(cluster.nodes().map(Footprint::of));
    let before = footprints();

    // With clsact, the host link and a later pod get qdiscs for the cleanup to remove.
    cluster.install(
        r"--set-string nodeSelector.holdfast\.lb/agent=true
          --set extraEnv[0].name=HOLDFAST_TC_ATTACH,extraEnv[0].value=clsact",
    );
    on_master.notice_nothing(|| {
        on_worker.notice_nothing(|| {
            for (index, node) in lab.nodes().iter().enumerate() {
                start_agent(&cluster, node, index + 1);
                hand_over_ports(node, &database);
                expect_alive(&inherited);
            }
            database.stale_rules_do_no_harm(lab);
            lab.nodes().iter().for_each(remove_stale_rules);
            select_every_node(&cluster);
        });
    });
    expect_alive(&inherited);
    everyone_reaches_every_pod();

    let opened_by_holdfast = database
        .client
        .dial(Tcp, database.service.cluster_ip(V4, 80));
    let opened_by_holdfast = opened_by_holdfast.connect().unwrap();
    opened_by_holdfast.ask().unwrap();
    roll_back(&cluster, &database, &before);
    everyone_reaches_every_pod();
    assert_eq!(footprints(), before);
    // What a rollback costs: only Holdfast knew where this connection went.
    assert!(opened_by_holdfast.ask().is_err());
    expect_alive(&inherited);
}

fn start_agent(cluster: &Cluster, node: &Node, ready_then: usize) {
    cluster.kubectl(&format!(
        "label node {} holdfast.lb/agent=true",
        node.name()
    ));
    cluster.wait(&format!(
        "-n kube-system wait daemonset/holdfast --for=jsonpath={{.status.numberReady}}={ready_then}"
    ));
}

fn hand_over_ports(node: &Node, database: &Database) {
    assert_ne!(proxy_mode(node).unwrap(), "holdfast");
    node.proxy().stop();
    eventually("the agent has the metrics port", PATIENCE, || {
        proxy_mode(node).is_some_and(|mode| mode == "holdfast")
    });
    expect_health_ports(node, database);
}

fn remove_stale_rules(node: &Node) {
    assert!(has_kube_proxy_rules(node));
    must(output_of(
        node.command(tool("kube-proxy")).arg("--cleanup"),
        "",
    ));
    assert!(!has_kube_proxy_rules(node));
}

fn select_every_node(cluster: &Cluster) {
    cluster.upgrade(r"--set nodeSelector.holdfast\.lb/agent=null");
    let daemon_set = cluster.get("-n kube-system daemonset/holdfast");
    assert_eq!(
        daemon_set["spec"]["template"]["spec"]["nodeSelector"],
        json!({ "kubernetes.io/os": "linux" })
    );
}

fn roll_back(cluster: &Cluster, database: &Database, before: &[Footprint]) {
    cluster.helm(
        "upgrade holdfast CHART --reuse-values --set cleanup=true,updateStrategy.type=OnDelete",
    );
    for (((node, machine), proxy), before) in cluster.nodes().zip(KUBE_PROXIES).zip(before) {
        node.start_proxy(proxy);
        eventually("kube-proxy has made its rules", PATIENCE, || {
            has_kube_proxy_rules(node)
        });
        assert!(machine.agent_container().is_some());
        assert_ne!(Footprint::of((node, machine)).qdiscs, before.qdiscs);
        let links = Links::of((node, machine));

        let here = format!(
            "-n kube-system --field-selector=spec.nodeName={}",
            node.name()
        );
        cluster.kubectl(&format!(
            "delete pods {here} -l app.kubernetes.io/name=holdfast"
        ));
        eventually("the node is clean", PATIENCE, || {
            cluster.try_kubectl(&format!(
                "wait pods {here} -l app.kubernetes.io/component=cleanup --for=condition=Ready"
            ))
        });
        links.expect_gone();

        // Left alone, it would try the health-check ports again only at its next sync.
        node.proxy().stop();
        node.proxy().start();
        node.wait_for_proxy();
        expect_health_ports(node, database);
    }
    cluster.uninstall();
}

fn expect_health_ports(node: &Node, database: &Database) {
    // The database's one backend is on the master.
    let local = if node.name() == "master" { 200 } else { 503 };
    for (port, status) in [
        (HEALTH_PORT, 200),
        (database.service.health_check_port(), local),
    ] {
        eventually(&format!("port {port} says {status}"), PATIENCE, || {
            let response = database.outside.get(node.port(V4, port), "/healthz");
            response.is_ok_and(|response| response.status == status)
        });
    }
}

fn proxy_mode(node: &Node) -> Option<String> {
    let response = node.get(([127, 0, 0, 1], METRICS_PORT).into(), "/proxyMode");
    Some(response.ok()?.body)
}

fn has_kube_proxy_rules(node: &Node) -> bool {
    let web = SERVICES.host(80).v4.to_string();
    node.run("nft list ruleset; iptables-save").contains(&web)
}

fn expect_alive(connections: &[Connection]) {
    for connection in connections {
        let server = connection.ask().map(|answer| answer.server);
        assert_eq!(server.as_deref(), Ok("database"), "{connection:?}");
    }
}

/// A Service whose clients keep their connections open, with a health-check port.
struct Database {
    service: Service,
    client: Pod,
    worker: Host,
    master: Host,
    outside: Host,
}

impl Database {
    fn start(lab: &Lab) -> Self {
        let (master, worker) = (lab.node(MASTER), lab.node(WORKER));
        let backend = master.pod("database");
        backend.serve(8080);
        let service = lab
            .service("database")
            .port(Tcp, 80, 8080)
            .load_balancer(master.virtual_ips())
            .spec(json!({ "externalTrafficPolicy": "Local" }));
        lab.apply(&service);
        lab.apply(&service.slices([&backend]));
        Self {
            service,
            client: worker.pod("database-client"),
            worker: Host::clone(worker),
            master: Host::clone(master),
            outside: lab.outside().clone(),
        }
    }

    /// Opens a connection from a pod, from a node and from outside.
    fn connect(&self) -> Vec<Connection> {
        let cluster_ip = self.service.cluster_ip(V4, 80);
        let node_port = self.master.port(V4, self.service.node_port(80));
        let calls = [
            (&*self.client, cluster_ip),
            (&self.worker, cluster_ip),
            (&self.outside, node_port),
        ];
        let connect = |(from, to): (&Host, _)| {
            eventually("the database answers", PATIENCE, || {
                from.dial(Tcp, to).connect()
            })
        };
        calls.map(connect).into()
    }

    /// New connections follow the Service, though kube-proxy's rules still name its old backend.
    fn stale_rules_do_no_harm(&self, lab: &Lab) {
        let successor = lab.node(MASTER).pod("successor");
        successor.serve(8080);
        lab.apply(&self.service.slices([&successor]));
        eventually("every client reaches the successor", PATIENCE, || {
            let mut answers = self
                .connect()
                .into_iter()
                .map(|connection| connection.ask());
            answers.all(|answer| answer.is_ok_and(|answer| answer.server == "successor"))
        });
    }
}
