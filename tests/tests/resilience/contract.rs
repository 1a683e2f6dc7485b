//! What the agent takes for granted of an apiserver. The real one and the fake must both do it.

use lb_tests::{Family, Lab, Object, Proxy, Source};
use serde_json::{Value, json};

use crate::fake_apiserver::{FakeApiserver, State};

const NODES: &str = "/api/v1/nodes";

/// `get` is given a token and a path, and returns the status and the body. `set` makes the Nodes
/// other than `master` those that it is given.
fn check(
    token: &str,
    get: impl Fn(&str, &str) -> (u16, String),
    set: impl Fn(&[Value]),
    restart: impl Fn(),
) {
    let node = |name: &str, labels: Value| json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "labels": labels } });
    let object = |path: &str| {
        let (code, body) = get(token, path);
        (code, serde_json::from_str::<Value>(&body).unwrap())
    };
    let name = |object: &Value| object["metadata"]["name"].as_str().unwrap().to_owned();
    let version = |object: &Value| {
        object["metadata"]["resourceVersion"]
            .as_str()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let list = |query: &str| {
        let (_, list) = object(&format!("{NODES}?{query}"));
        (
            Vec::from_iter(list["items"].as_array().unwrap().iter().map(name)),
            list,
        )
    };
    let watch = |query: &str| {
        let (code, body) = get(
            token,
            &format!("{NODES}?watch=true&timeoutSeconds=1&{query}"),
        );
        assert_eq!(code, 200, "{body}");
        Vec::from_iter(
            body.lines()
                .map(|line| serde_json::from_str::<Value>(line).unwrap()),
        )
    };
    let summary = |events: &[Value]| {
        Vec::from_iter(events.iter().map(|event| {
            format!(
                "{} {}",
                event["type"].as_str().unwrap(),
                name(&event["object"])
            )
        }))
    };

    assert_eq!(get(token, "/livez"), (200, "ok".to_owned()));
    assert_eq!(get("wrong", NODES).0, 401);
    let (code, missing) = object(&format!("{NODES}/a"));
    assert_eq!((code, &missing["code"]), (404, &json!(404)));

    let empty = version(&list("").1);
    set(&[node("a", json!({})), node("b", json!({}))]);
    assert_eq!(name(&object(&format!("{NODES}/a")).1), "a");
    let (names, first) = list("limit=2");
    assert_eq!(names, ["a", "b"]);
    assert_eq!(first["metadata"]["remainingItemCount"], 1);
    let (names, last) = list(&format!(
        "limit=2&continue={}",
        first["metadata"]["continue"].as_str().unwrap()
    ));
    assert_eq!(
        (names, version(&last)),
        (vec!["master".to_owned()], version(&first))
    );
    assert!(last["metadata"]["continue"].is_null());

    set(&[node("b", json!({ "hidden": "yes" }))]);
    assert_eq!(list("labelSelector=%21hidden").0, ["master"]);
    assert_eq!(list("fieldSelector=metadata.name%3Db").0, ["b"]);

    let history = watch(&format!("resourceVersion={empty}"));
    assert_eq!(
        summary(&history),
        ["ADDED a", "ADDED b", "MODIFIED b", "DELETED a"]
    );
    assert!(history.is_sorted_by(|a, b| version(&a["object"]) < version(&b["object"])));
    // With no version it starts from the present, and tells of no deletion.
    let mut present = summary(&watch("resourceVersion="));
    present.sort();
    assert_eq!(present, ["ADDED b", "ADDED master"]);
    restart();
    let expired = watch(&format!("resourceVersion={empty}"));
    assert_eq!(
        (&expired[0]["type"], &expired[0]["object"]["code"]),
        (&json!("ERROR"), &json!(410))
    );
    // A version from before a restore of etcd is no error, so only a list shows that it is ahead.
    assert_eq!(watch("resourceVersion=1000000"), [Value::Null; 0]);
}

#[test]
fn the_real_apiserver_keeps_it() {
    let lab = Lab::builder().nodes(1).proxy(Proxy::None).start();
    let before = std::cell::RefCell::new(Vec::<Value>::new());
    let set = |nodes: &[Value]| {
        nodes.iter().for_each(|node| lab.apply(node));
        for old in before.replace(nodes.to_vec()) {
            if !nodes
                .iter()
                .any(|node| node["metadata"]["name"] == old["metadata"]["name"])
            {
                lab.delete(&old);
            }
        }
    };
    check(
        "proxy",
        |token, path| lab.control_plane().get(token, path).unwrap(),
        set,
        || {
            lab.apiserver(0).kill();
            lab.apiserver(0).start();
            lab.control_plane().wait_until_ready();
        },
    );
}

#[test]
fn the_fake_apiserver_keeps_it() {
    let lab = Lab::builder()
        .nodes(1)
        .source(Source::Files)
        .proxy(Proxy::None)
        .start();
    let (host, master) = (lab.router(), lab.node(0).manifest().manifests());
    let address = host.port(Family::V4, 6443);
    let api = FakeApiserver::start(host, address, |state| {
        (state.token, state.objects) = ("right".to_owned(), master.clone());
    });
    let get = |token: &str, path: &str| {
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false);
        let request = ureq::Agent::from(config.build()).get(format!("http://{address}{path}"));
        let mut response = host
            .enter(|| {
                request
                    .header("Authorization", format!("Bearer {token}"))
                    .call()
            })
            .unwrap();
        (
            response.status().as_u16(),
            response.body_mut().read_to_string().unwrap(),
        )
    };
    let set = |nodes: &[Value]| api.change(|state| state.objects = [&master, nodes].concat());
    check("right", get, set, || api.change(State::restart));
}
