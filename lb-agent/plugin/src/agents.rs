//! Which nodes to ask, and the agent's pod on each.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Args};
use k8s_openapi::api::core::v1;
use kube::{Client, Resource, api::ListParams, core::Request};
use serde::{Deserialize, de::DeserializeOwned};

/// The chart and the static pod both set it, whatever their names.
const AGENT_LABEL: &str = "app.kubernetes.io/component=agent";
const PAGE_SIZE: u32 = 500;

#[derive(Args)]
pub struct Selection {
    /// Ask only the nodes with these labels
    #[arg(short = 'l', long, global = true, value_name = "SELECTOR")]
    selector: Option<String>,
    /// Ask only these nodes, given as one list
    #[arg(long, global = true, value_name = "NAME,...", value_delimiter = ',', action = ArgAction::Set)]
    node: Vec<String>,
    /// Where the agents' pods are, if you may not list pods everywhere [default: any namespace]
    #[arg(long, global = true, value_name = "NAME")]
    agent_namespace: Option<String>,
}

/// A container that runs `lb-agent run`.
#[derive(Debug, PartialEq)]
pub struct Agent {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    /// It is not, once the control plane has noticed that its node is gone.
    pub is_ready: bool,
}

impl Selection {
    /// The selected nodes by name, each with its agent if it has one.
    pub async fn find(&self, client: &Client) -> Result<BTreeMap<String, Option<Agent>>> {
        let nodes = Request::new(v1::Node::url_path(&(), None));
        let pods = Request::new(v1::Pod::url_path(&(), self.agent_namespace.as_deref()));
        let (nodes, pods) = tokio::join!(
            list(client, self.selector.as_deref(), |page| nodes
                .list_metadata(page)),
            list(client, Some(AGENT_LABEL), |page| pods.list(page)),
        );
        let nodes: Vec<Node> = nodes.context("cannot list the nodes")?;
        let mut agents = by_node(pods.context("cannot list the agents' pods")?);
        ensure!(
            !agents.is_empty(),
            "no pod with the label {AGENT_LABEL} runs lb-agent; check the context and --agent-namespace"
        );

        let names = nodes.into_iter().map(|node| node.metadata.name);
        let wanted = names.filter(|name| self.node.is_empty() || self.node.contains(name));
        let found = BTreeMap::from_iter(wanted.map(|name| (name.clone(), agents.remove(&name))));
        for name in &self.node {
            ensure!(found.contains_key(name), "no selected node is named {name}");
        }
        ensure!(!found.is_empty(), "the selector matches no node");
        Ok(found)
    }
}

/// The agents with their indices. A lost rack's nodes have neighbouring names and each uses up a
/// whole time-out, so the order is random, and those that are known to be down come last.
pub fn in_asking_order(agents: Vec<Option<Agent>>) -> Vec<(usize, Option<Agent>)> {
    let mut order = Vec::from_iter(agents.into_iter().enumerate());
    fastrand::shuffle(&mut order);
    order.sort_by_key(|(_, agent)| agent.as_ref().is_some_and(|agent| !agent.is_ready));
    order
}

async fn list<T: DeserializeOwned, E: std::error::Error + Send + Sync + 'static>(
    client: &Client,
    labels: Option<&str>,
    request: impl Fn(&ListParams) -> Result<http::Request<Vec<u8>>, E>,
) -> Result<Vec<T>> {
    let mut params = ListParams::default().limit(PAGE_SIZE);
    params.label_selector = labels.map(str::to_owned);
    let mut all = Vec::new();
    loop {
        let page = client.request(request(&params)?).await;
        let Page { metadata, items } = page.map_err(crate::error::describe)?;
        all.extend(items.into_iter().flatten());
        if metadata.r#continue.is_empty() {
            return Ok(all);
        }
        params.continue_token = Some(metadata.r#continue);
    }
}

/// Where a node has two pods, as in a rollout, the one that runs and is not leaving counts.
fn by_node(mut pods: Vec<Pod>) -> BTreeMap<String, Agent> {
    pods.sort_by_key(|pod| {
        let is_staying = pod.metadata.deletion_timestamp.is_none();
        (pod.status.phase == "Running", is_staying)
    });
    let agent = |Pod {
                     metadata,
                     spec,
                     status,
                 }| {
        let mut containers = spec.containers.into_iter();
        let container = containers.find(Container::runs_the_agent)?;
        let agent = Agent {
            namespace: metadata.namespace,
            pod: metadata.name,
            container: container.name,
            is_ready: (status.conditions.iter())
                .any(|it| it.r#type == "Ready" && it.status == "True"),
        };
        // Anyone can give a pod the label, but a tenant's pod is not on the host's network.
        spec.host_network.then_some((spec.node_name, agent))
    };
    pods.into_iter().filter_map(agent).collect()
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: Metadata,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    deletion_timestamp: Option<String>,
    r#continue: String,
}

#[derive(Deserialize)]
struct Node {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    host_network: bool,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    command: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

impl Container {
    fn runs_the_agent(&self) -> bool {
        matches!(&*self.command, [program, verb, ..] if program == "lb-agent" && verb == "run")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(name: &str, edit: impl FnOnce(&mut Value)) -> Pod {
        let mut pod = json!({
            "metadata": { "name": name, "namespace": "kube-system" },
            "spec": {
                "nodeName": "a",
                "hostNetwork": true,
                "containers": [{ "name": "sidecar" }, { "name": "agent", "command": ["lb-agent", "run"] }],
            },
            "status": { "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] },
        });
        edit(&mut pod);
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn nodes_are_asked_in_no_order_but_that_the_unready_come_last() {
        fastrand::seed(1);
        let agent = |index| {
            let mut agent = by_node(vec![pod("p", |_| {})]).remove("a")?;
            agent.is_ready = index >= 10;
            Some(agent)
        };
        let order = in_asking_order((0..100).map(agent).collect());
        let order = Vec::from_iter(order.into_iter().map(|(index, _)| index));
        assert!(order[90..].iter().all(|&index| index < 10), "{order:?}");
        assert!(!order[..90].is_sorted(), "{order:?}");
    }

    #[test]
    fn only_the_agent_that_serves_a_node_is_asked() {
        let pods = vec![
            pod("serving", |_| {}),
            pod("starting", |it| it["status"]["phase"] = "Pending".into()),
            pod("leaving", |it| {
                it["metadata"]["deletionTimestamp"] = "now".into()
            }),
            pod("tenant", |it| it["spec"]["hostNetwork"] = false.into()),
            pod("foreign", |it| {
                it["spec"]["containers"][1]["command"][0] = "sh".into()
            }),
        ];
        let serving = Agent {
            namespace: "kube-system".into(),
            pod: "serving".into(),
            container: "agent".into(),
            is_ready: true,
        };
        assert_eq!(by_node(pods), BTreeMap::from([("a".into(), serving)]));
    }
}
