//! Manifests as people really have them.

use serde_json::{Value, json};

use crate::plan::{SHOP, plan};
use crate::text;

fn objects() -> Vec<Value> {
    serde_saphyr::from_multiple(SHOP).unwrap()
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn every_form_gives_the_plan_of_the_clean_file() {
    let list = json!({"apiVersion": "v1", "items": objects(), "kind": "List"});
    let yaml_list: String = objects()
        .iter()
        .map(|object| format!("- {object}\n"))
        .collect();
    let typed_lists = ["Node", "Service", "EndpointSlice"].map(|kind| {
        let mut items = objects();
        items.retain(|object| object["kind"] == kind);
        for item in &mut items {
            item.as_object_mut()
                .unwrap()
                .retain(|key, _| key != "kind" && key != "apiVersion");
        }
        json!({"items": items, "kind": format!("{kind}List")}).to_string()
    });
    let other_kinds = "---\nkind: Deployment\nspec: {ports: 3, type: [1]}\n\
        ---\napiVersion: serving.knative.dev/v1\nkind: Service\nmetadata: {name: web, namespace: shop}\n\
        ---\nkind: Inventory\nitems: [1, two]\n";
    let anchors = SHOP
        .replacen(
            "ports: [{port: 53, protocol: UDP}]",
            "ports: [{<<: {protocol: UDP}, port: 53}]",
            1,
        )
        .replace(
            "name: logs\n  labels: {kubernetes.io/service-name: logs}",
            "name: &name logs\n  labels: {kubernetes.io/service-name: *name}",
        );
    let powershell = format!("\u{feff}{}", SHOP.replace('\n', "\r\n"));
    let forms: [(&str, Vec<u8>); 18] = [
        ("CRLF", SHOP.replace('\n', "\r\n").into()),
        ("a BOM", format!("\u{feff}{SHOP}").into()),
        (
            "files with BOMs, concatenated",
            SHOP.replace("---\n", "\u{feff}---\n").into(),
        ),
        ("PowerShell", utf16(&powershell, u16::to_le_bytes)),
        ("UTF-16BE without a BOM", utf16(SHOP, u16::to_be_bytes)),
        (
            "a Latin-1 comment",
            [b"# caf\xe9\n", SHOP.as_bytes()].concat(),
        ),
        (
            "empty documents",
            format!(
                "---\n{}---\n",
                SHOP.replace("---\n", "---\n# nothing\n---\n---\n")
            )
            .into(),
        ),
        ("other kinds", format!("{SHOP}{other_kinds}").into()),
        ("anchors and merges", anchors.into()),
        ("every object twice", format!("{SHOP}---\n{SHOP}").into()),
        (
            "null fields",
            SHOP.replace(
                "\nspec:\n",
                "\nspec:\n  sessionAffinityConfig:\n  selector:\n",
            )
            .into(),
        ),
        (
            "whole numbers with a point",
            SHOP.replace("port: 53,", "port: 53.0,").into(),
        ),
        (
            "a time with an offset",
            SHOP.replace("T00:00:00Z", "T05:30:00+05:30").into(),
        ),
        (
            "leading zeros",
            SHOP.replace("10.96.0.10", "10.096.0.010").into(),
        ),
        (
            "kubectl get -o yaml",
            format!("apiVersion: v1\nitems:\n{yaml_list}kind: List\n").into(),
        ),
        (
            "kubectl get -o json",
            serde_json::to_string_pretty(&list).unwrap().into(),
        ),
        (
            "JSON objects in a row",
            objects()
                .iter()
                .map(|object| format!("{object:#}\n"))
                .collect::<String>()
                .into(),
        ),
        (
            "the apiserver's own lists",
            typed_lists.join("\n---\n").into(),
        ),
    ];
    let clean = plan(SHOP, "json").stdout;
    for (form, bytes) in forms {
        assert_ne!(bytes, SHOP.as_bytes(), "{form}");
        let output = plan(bytes, "json");
        assert_eq!(text(&output.stderr), "", "{form}");
        assert_eq!(text(&output.stdout), text(&clean), "{form}");
    }
}

/// A Service named `bad` on line 1, before the shop.
fn with_service(spec: &str) -> String {
    format!("kind: Service\nmetadata: {{name: bad}}\nspec: {spec}\n---\n{SHOP}")
}

#[test]
fn a_malformed_object_is_named_and_the_others_are_served() {
    let cases = [
        (
            "{clusterIP: 10.96.0.300}",
            "\"10.96.0.300\" is not an IP address",
        ),
        (
            "{clusterIP: 10.96.0.1, ports: [{port: \"80\"}]}",
            "a port number from 1 to 65535, without quotes",
        ),
        (
            "{clusterIP: 10.96.0.1, clusterIPs: [10.96.0.2]}",
            "not the first of spec.clusterIPs",
        ),
        (
            "{clusterIP: 10.96.0.1, ports: [{port: 70000}]}",
            "spec.ports[0].port",
        ),
        (
            "{clusterIP: 10.96.0.1, ports: [{port: 80, protocol: tcp}]}",
            "\"tcp\" is not one of TCP, UDP, SCTP",
        ),
        (
            "{clusterIP: 10.96.0.1, loadBalancerSourceRanges: [10.0.0.0]}",
            "is not a CIDR",
        ),
        (
            "{clusterIP: 10.96.0.1, ports: [{port: 80, name: \"\\e[2J\"}]}",
            "\\u{1b}[2J",
        ),
        ("text", "expected a mapping"),
    ];
    let clean = plan(SHOP, "json").stdout;
    for (spec, cause) in cases {
        let output = plan(with_service(spec), "json");
        let warning = text(&output.stderr);
        assert!(
            warning.starts_with("warning: /dev/stdin:1: skipping Service default/bad: "),
            "{warning}"
        );
        assert!(
            warning.contains(cause) && warning.lines().count() == 1,
            "{warning}"
        );
        assert!(output.status.success() && output.stdout == clean, "{spec}");
    }
}

#[test]
fn an_address_that_cannot_be_a_backend_is_left_out() {
    for address in ["127.0.0.1", "169.254.0.1", "224.0.0.1", "0.0.0.0"] {
        let output = plan(SHOP.replace("10.244.2.9", address), "table");
        assert!(text(&output.stderr).contains(&format!("ignoring the endpoint {address}")));
        assert!(!text(&output.stdout).contains(":5140"));
        assert!(
            text(&output.stdout)
                .lines()
                .any(|line| line.contains("10.96.0.20") && line.contains("refuse"))
        );
    }
}

#[test]
fn an_ambiguous_or_oversized_file_is_refused_with_its_line_and_cause() {
    let laughs: String = (1..12)
        .map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9)))
        .collect();
    let cases = [
        (
            "kind: Service\nmetadata:\n  name: a\n  name: b\n".to_owned(),
            ":4: ",
            "duplicate",
        ),
        (
            "kind: Service\nspec:\n  ports: [{port: 80\n".to_owned(),
            ":3: ",
            "{",
        ),
        (
            "apiVersion: v1\nitems:\n- kind: Service\n".to_owned(),
            ":1: ",
            "no kind",
        ),
        ("just some words\n".to_owned(), ":1: ", "expected"),
        (
            format!(
                "{}---\n{}",
                with_service("{clusterIP: 10.0.0.1}"),
                with_service("{clusterIP: 10.0.0.2}")
            ),
            "namesake at /dev/stdin:1",
            "Service default/bad",
        ),
        (
            format!("kind: X\na: {}", "[".repeat(100_000)),
            ":2: ",
            "limit",
        ),
        (
            format!("kind: X\na0: &a0 lol\n{laughs}"),
            "/dev/stdin:",
            "limit",
        ),
        ("---\n".repeat(1_000_002), "/dev/stdin:", "limit"),
    ];
    for (manifests, place, cause) in cases {
        let output = plan(manifests, "json");
        let error = text(&output.stderr);
        assert!(
            error.contains(place) && error.contains(cause) && error.lines().count() == 1,
            "{place} {cause}: {error}"
        );
        assert!(
            !output.status.success() && output.stdout.is_empty(),
            "{error}"
        );
    }
}

#[test]
fn a_file_past_the_size_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 40).unwrap();
    let output = crate::lb_agent(&["plan", "--from-file", file.path().to_str().unwrap()], b"");
    assert!(text(&output.stderr).contains("larger than 256 MiB") && !output.status.success());
}

#[test]
fn a_miswritten_kind_or_node_name_is_pointed_out() {
    let warning = |manifests: String| text(&plan(manifests, "json").stderr).to_owned();
    for kind in ["service", "Service.", "Ｓｅｒｖｉｃｅ"] {
        let said = warning(SHOP.replacen("kind: Service", &format!("kind: {kind}"), 1));
        assert!(said.contains(":12: ignoring the kind \""), "{kind}: {said}");
    }
    assert!(
        warning(SHOP.replacen("name: worker-1", "name: worker1", 1))
            .contains("none named worker-1")
    );
}
