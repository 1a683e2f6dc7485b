//! A cluster's administrator, with kubectl and helm. The lab has no controllers, so the chart's
//! pods never start.

use std::fs;

use lb_tests::{Lab, SETTLE, eventually, lab_path, output_of, tool, write_file};
use serde_json::Value;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../helm/holdfast");
pub const SERVICES: &str = "/api/v1/namespaces/default/services";

#[derive(Clone, Copy)]
pub struct Admin<'a>(pub &'a Lab);

impl Admin<'_> {
    pub fn run(self, program: &str, args: &[&str], input: &str) -> Result<String, String> {
        let mut command = self.0.router().command(tool(program));
        command.env_clear().env("HOME", lab_path("home"));
        command.env("KUBECONFIG", lab_path("admin.kubeconfig"));
        output_of(command.args(args), input)
    }

    #[track_caller]
    pub fn kubectl(self, args: &str, input: &str) -> String {
        let args = Vec::from_iter(args.split(' '));
        self.run("kubectl", &args, input).unwrap()
    }

    pub fn helm(self, verb: &str, values: &str) {
        let required = "--set=apiServers={https://192.0.2.1:6443}";
        let mut args = vec![verb, "holdfast", CHART, "-n", "kube-system", required];
        args.extend(values.split(' '));
        self.run("helm", &args, "").unwrap();
    }

    pub fn get(self, path: &str) -> Value {
        let (status, body) = self.0.control_plane().get("admin", path).unwrap();
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    /// The `--kubeconfig` flag that gives a program the rights of one of the chart's accounts.
    pub fn flag_of(self, account: &str) -> String {
        let token = self.kubectl(&format!("-n kube-system create token {account}"), "");
        let mut config: Value =
            serde_json::from_slice(&fs::read(lab_path("kubeconfig")).unwrap()).unwrap();
        config["users"][0]["user"]["token"] = token.trim().into();
        let path = write_file(format!("{account}.kubeconfig"), config.to_string());
        format!("--kubeconfig={}", path.display())
    }

    /// Those that `kubectl describe` would show.
    pub fn events(self, service: &str, reason: &str) -> Vec<Value> {
        let uid = &self.get(&format!("{SERVICES}/{service}"))["metadata"]["uid"];
        let events = self.get(&format!(
            "/api/v1/namespaces/default/events?fieldSelector=reason={reason},\
             involvedObject.kind=Service,involvedObject.name={service},involvedObject.uid={}",
            uid.as_str().unwrap()
        ));
        events["items"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn expect_event(self, service: &str, reason: &str) -> Value {
        eventually(&format!("{service} has the Event {reason}"), SETTLE, || {
            self.events(service, reason).pop()
        })
    }
}
