//! `plan` on manifests that no apiserver has seen.

use serde_json::{Value, json};

use crate::plan::{SHOP, plan};
use crate::{lb_agent, text};

const APPLICATION: &str = "\
# Source: shop/templates/web.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: LoadBalancer
  selector: {app: web}
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: api}
spec:
  ports: [{name: http, port: 80}]
";

const ENDPOINTS: &str = "\
---
apiVersion: v1
kind: Endpoints
metadata: {name: api}
subsets:
- addresses: [{ip: 192.0.2.1}]
  notReadyAddresses: [{ip: 192.0.2.2}]
  ports: [{name: http, port: 8080}]
- addresses: [{ip: 192.0.2.3}]
  ports: [{name: http, port: 9090}]
";

const SLICE: &str = "\
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: api-1, labels: {kubernetes.io/service-name: api}}
addressType: IPv4
ports: [{name: http, port: 8080}]
endpoints: [{addresses: [192.0.2.9]}]
";

/// The standard output and the warnings.
fn preview(manifests: &str, flags: &[&str]) -> (String, String) {
    let output = lb_agent(
        &[&["plan", "--from-file", "-"], flags].concat(),
        manifests.as_bytes(),
    );
    assert!(output.status.success(), "{}", text(&output.stderr));
    (
        text(&output.stdout).to_owned(),
        text(&output.stderr).to_owned(),
    )
}

fn frontends(manifests: &str) -> Vec<Value> {
    let (output, warnings) = preview(manifests, &["-o", "json"]);
    assert_eq!(warnings, "");
    let mut plan: Value = serde_json::from_str(&output).unwrap();
    serde_json::from_value(plan["frontends"].take()).unwrap()
}

#[test]
fn an_application_has_its_frontends_with_their_addresses_pending() {
    let (table, _) = preview(APPLICATION, &[]);
    let rows = table
        .lines()
        .filter(|line| line.contains("(pending):80/TCP"));
    let mut rows =
        Vec::from_iter(rows.map(|row| Vec::from_iter(row.split_whitespace().take(2)).join(" ")));
    rows.sort();
    assert_eq!(
        rows,
        [
            "default/api ClusterIP",
            "default/web ClusterIP",
            "default/web LoadBalancer"
        ]
    );
    assert!(
        table.contains("default/web has no endpoints in these manifests"),
        "{table}"
    );
    for frontend in frontends(APPLICATION) {
        assert_eq!(
            [&frontend["pending"], &frontend["address"]],
            [&json!(true), &json!("0.0.0.0")]
        );
    }
}

#[test]
fn endpoints_give_the_backends_unless_there_is_a_slice() {
    let backends =
        |more: &[&str]| frontends(&(APPLICATION.to_owned() + &more.concat()))[0]["backends"].take();
    assert_eq!(
        backends(&[ENDPOINTS]),
        json!(["192.0.2.1:8080", "192.0.2.3:9090"])
    );
    assert_eq!(backends(&[ENDPOINTS, SLICE]), json!(["192.0.2.9:8080"]));
}

#[test]
fn what_would_silently_do_nothing_is_named_with_its_line() {
    let cases = [
        (
            ", labels: {kubernetes.io/service-name: api}",
            "",
            "has no label kubernetes.io/service-name",
        ),
        (
            "name: http",
            "name: web",
            "its port \"web\" (TCP) matches no port of Service default/api",
        ),
        (
            "endpoints:",
            "endpoint:",
            "ignoring the unknown field endpoint",
        ),
        (
            "{addresses:",
            "{node: a, addresses:",
            "unknown field endpoints[0].node",
        ),
        (
            "name: api-1",
            "name: api-1, namespace: SHOP",
            "\"SHOP\" has capitals",
        ),
    ];
    for (right, wrong, cause) in cases {
        let (_, warnings) = preview(
            &(APPLICATION.to_owned() + &SLICE.replace(right, wrong)),
            &[],
        );
        assert!(
            warnings.starts_with("warning: /dev/stdin:20: EndpointSlice "),
            "{warnings}"
        );
        assert!(
            warnings.contains(cause) && warnings.lines().count() == 1,
            "{warnings}"
        );
    }
    let (_, warnings) = preview(APPLICATION, &["--node-name", "worker-9"]);
    assert!(
        warnings.contains("no Node and no endpoint names worker-9"),
        "{warnings}"
    );
}

#[test]
fn an_empty_plan_says_why() {
    let service = "kind: Service\nmetadata: {name: a}\nspec: ";
    let cases = [
        (String::new(), "/dev/stdin:1: the file is empty"),
        (SLICE.to_owned(), "the manifests hold no usable Service"),
        (
            format!("{service}{{clusterIP: None}}"),
            "each Service is headless",
        ),
        (
            format!("{service}{{clusterIP: 10.96.0.1}}"),
            "no Service has a port",
        ),
    ];
    for (manifests, cause) in cases {
        let (_, warnings) = preview(&manifests, &[]);
        assert!(
            warnings.contains("nothing to show") && warnings.contains(cause),
            "{warnings}"
        );
    }
}

#[test]
fn a_no_break_space_is_named_as_the_cause() {
    for place in ["kind: Service", "clusterIP: ", "  name: "] {
        let line = 1 + SHOP[..SHOP.find(place).unwrap()].matches('\n').count();
        let output = plan(
            SHOP.replacen(place, &place.replace(": ", ":\u{a0}"), 1),
            "json",
        );
        let said = text(&output.stderr);
        assert!(
            said.contains(&format!("/dev/stdin:{line}: YAML takes the no-break space")),
            "{place}: {said}"
        );
    }
}
