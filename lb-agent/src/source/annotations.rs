//! A Service's annotations. One that is not valid is reported, and has no effect.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use hyper::http::uri::{Authority, PathAndQuery};
use serde_json::Value;

use crate::model::{Check, CheckKind, Name, Protocol, ServicePort};

pub const PREFIX: &str = "holdfast.lb/";
const PROBE_DETAILS: [&str; 5] = [
    "probe-port",
    "probe-path",
    "probe-host",
    "probe-statuses",
    "probe-service",
];
const MAX_TEXT: usize = 1024;

/// By their names after the prefix. The values are not strings, because YAML reads an unquoted `off`
/// as false and `8080` as a number.
pub type Annotations = BTreeMap<String, Value>;

pub fn is_off(annotations: &Annotations, name: &str, notes: &mut Vec<String>) -> bool {
    switch(annotations, name, notes) == Some(false)
}

/// Whether it is on, if it says.
pub fn switch(annotations: &Annotations, name: &str, notes: &mut Vec<String>) -> Option<bool> {
    let value = annotations.get(name).filter(|value| !value.is_null())?;
    let mut meanings = [("on", true), ("off", false)].into_iter();
    let meaning = meanings.find(|(word, is_on)| value == word || value == is_on);
    if meaning.is_none() {
        notes.push(format!(
            "ignoring the annotation {PREFIX}{name}: {value}; it takes \"on\" or \"off\""
        ));
    }
    meaning.map(|(_, is_on)| is_on)
}

/// The Service's application probe, if it is to have one.
pub fn check(
    service: &Name,
    ports: &[ServicePort],
    annotations: &Annotations,
    notes: &mut Vec<String>,
) -> Option<Arc<Check>> {
    let is_apiserver = service.parts() == ("default", "kubernetes")
        && ports.iter().any(|port| &*port.name == "https");
    let is_asked_for = PROBE_DETAILS
        .iter()
        .chain(&["probe"])
        .any(|name| annotations.contains_key(*name));
    match is_asked_for.then(|| parse(ports, annotations)) {
        Some(Ok(check)) => return check.map(Arc::new),
        Some(Err(error)) => notes.push(format!("keeping the default probes: {error:#}")),
        None => {}
    }
    // An apiserver that refuses anonymous requests says nothing against itself.
    is_apiserver.then(|| {
        Arc::new(Check {
            kind: CheckKind::Https,
            port: None,
            path: "/readyz".into(),
            host: None,
            statuses: [(200, 499)].into(),
        })
    })
}

fn parse(ports: &[ServicePort], annotations: &Annotations) -> Result<Option<Check>> {
    let text = |name: &str| {
        annotations.get(name).map(|value| match value {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        })
    };
    let kind = match text("probe").as_deref() {
        Some("http") => CheckKind::Http,
        Some("https") => CheckKind::Https,
        Some("grpc") => CheckKind::Grpc,
        Some("off" | "false") => return Ok(None),
        _ => bail!("the annotation {PREFIX}probe must be http, https, grpc or off"),
    };
    fn read<T>(
        name: &str,
        text: Option<String>,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let parsed = text.map(|text| {
            let parsed = parse(&text).filter(|_| text.len() <= MAX_TEXT);
            parsed.with_context(|| {
                format!("the annotation {PREFIX}{name} must be {expected}, and is {text:?}")
            })
        });
        parsed.transpose()
    }
    let port = read("probe-port", text("probe-port"), "a port number", |text| {
        text.parse().ok().filter(|port| *port != 0)
    })?;
    ensure!(
        port.is_some() || ports.iter().any(|port| port.protocol == Protocol::Tcp),
        "a Service without a TCP port needs the annotation {PREFIX}probe-port"
    );
    let path = match kind {
        CheckKind::Grpc => read("probe-service", text("probe-service"), "a name", |text| {
            Some(text.into())
        })?
        .unwrap_or_default(),
        _ => {
            let path = |text: &str| {
                (text.starts_with('/') && text.parse::<PathAndQuery>().is_ok()).then(|| text.into())
            };
            read(
                "probe-path",
                text("probe-path"),
                "a path such as /healthz",
                path,
            )?
            .unwrap_or("/".into())
        }
    };
    let host = |text: &str| {
        (text.parse::<Authority>().is_ok() && !text.contains('@')).then(|| text.into())
    };
    let statuses = read(
        "probe-statuses",
        text("probe-statuses"),
        "a list such as 200-299,404",
        statuses,
    )?;
    Ok(Some(Check {
        kind,
        port,
        path,
        host: read("probe-host", text("probe-host"), "a host name", host)?,
        statuses: statuses.unwrap_or([(200, 399)].into()),
    }))
}

fn statuses(text: &str) -> Option<Box<[(u16, u16)]>> {
    let status = |text: &str| {
        text.trim()
            .parse()
            .ok()
            .filter(|status| (200..600).contains(status))
    };
    let range = |text: &str| {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        Some((status(low)?, status(high)?)).filter(|(low, high)| low <= high)
    };
    text.split(',').map(range).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::fixtures::service;

    fn read(annotations: Value) -> (Option<Arc<Check>>, Vec<String>) {
        let (web, mut notes) = (service("web", "10.96.0.1"), Vec::new());
        let annotations = serde_json::from_value(annotations).unwrap();
        (
            check(&web.name, &web.ports, &annotations, &mut notes),
            notes,
        )
    }

    #[test]
    fn every_detail_is_read() {
        let (check, notes) = read(json!({
            "probe": "https", "probe-port": 8443, "probe-path": "/ready?full", "probe-host": "shop.example", "probe-statuses": "200-204, 404",
        }));
        let expected = Check {
            kind: CheckKind::Https,
            port: Some(8443),
            path: "/ready?full".into(),
            host: Some("shop.example".into()),
            statuses: [(200, 204), (404, 404)].into(),
        };
        assert_eq!((check.as_deref(), notes.len()), (Some(&expected), 0));
    }

    #[test]
    fn a_bad_annotation_is_named_and_leaves_no_check() {
        let cases = [
            ("probe", "tcp"),
            ("probe-port", "0"),
            ("probe-port", "http"),
            ("probe-path", "http://192.0.2.1/"),
            ("probe-path", "/ HTTP/1.1\r\nX: y"),
            ("probe-host", "a\r\nX: y"),
            ("probe-host", "user@host"),
            ("probe-statuses", "299-200"),
            ("probe-statuses", ""),
        ];
        for (name, value) in cases {
            let mut annotations = json!({ "probe": "http" });
            annotations[name] = value.into();
            let (check, notes) = read(annotations);
            assert!(
                check.is_none() && notes[0].contains(&format!("{PREFIX}{name} must")),
                "{value}: {notes:?}"
            );
        }
        assert_eq!(read(json!({ "probe-path": "/" })).1.len(), 1);
    }
}
