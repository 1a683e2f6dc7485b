//! `/healthz` and `/livez`, with kube-proxy's bodies. Neither depends on the apiserver.

use std::{future::ready, net::SocketAddr, time::SystemTime};

use serde_json::json;
use tokio::sync::watch;

use super::http::{self, Response};
use crate::problem::NotReady;

#[derive(Clone, Debug, PartialEq)]
pub struct Readiness {
    pub not_ready: Option<NotReady>,
    /// False once the Node is being removed, so that load balancers drain it.
    pub node_eligible: bool,
}

pub fn spawn(address: SocketAddr, readiness: watch::Receiver<Readiness>) {
    tokio::spawn(http::serve(
        "health checks".to_owned(),
        address,
        http::Binding::LikeGo,
        move |path| ready(answer(path, &readiness.borrow())),
    ));
}

fn answer(path: &str, readiness: &Readiness) -> Response {
    // Changes are applied as they come, so a running agent is always up to date.
    let now = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
    let body = |healthy: bool| {
        let family = json!({ "lastUpdated": now, "healthy": healthy });
        json!({ "lastUpdated": now, "currentTime": now, "healthy": healthy, "status": { "IPv4": family, "IPv6": family } })
    };
    let (is_ok, body) = match path {
        "/livez" => (true, body(true)),
        "/healthz" => {
            let mut body = body(readiness.not_ready.is_none());
            body["nodeEligible"] = readiness.node_eligible.into();
            if let Some(reason) = &readiness.not_ready {
                body["reason"] = reason.to_string().into();
            }
            (
                readiness.not_ready.is_none() && readiness.node_eligible,
                body,
            )
        }
        _ => return http::not_found(),
    };
    http::response(http::health_status(is_ok), http::JSON, body.to_string())
}
