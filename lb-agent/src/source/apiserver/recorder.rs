//! Writing Events, in a task of its own that nothing waits for.
//!
//! All nodes share one Event for each Service and reason. A node reads it first, and writes only if
//! it has later news. So an incident that 5,000 nodes have seen costs etcd a few writes.

use std::time::{Instant, SystemTime};

use hyper::StatusCode;
use k8s_openapi::api::core::v1;
use kube::api::{GetParams, PostParams};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::sleep_until,
};

use super::{Connection, collection, follower::Failure};
use crate::{
    events::{Notice, Queue, Summary},
    health::Clock,
    model::NodeName,
};

const COMPONENT: &str = "holdfast";

#[derive(Clone)]
pub struct Recorder {
    inputs: mpsc::UnboundedSender<Input>,
    connection: watch::Sender<Option<Connection>>,
}

enum Input {
    Notice(Notice),
    NodeCount(usize),
}

impl Recorder {
    pub fn spawn(node: NodeName) -> Self {
        let ((inputs, inbox), (connection, current)) =
            (mpsc::unbounded_channel(), watch::channel(None));
        tokio::spawn(run(node, inbox, current));
        Self { inputs, connection }
    }

    pub fn record(&self, notice: Notice) {
        _ = self.inputs.send(Input::Notice(notice));
    }

    pub fn set_node_count(&self, count: usize) {
        _ = self.inputs.send(Input::NodeCount(count));
    }

    /// Events go to the apiserver that the watches use, and wait while none answers.
    pub fn set_connection(&self, connection: Option<Connection>) {
        self.connection.send_replace(connection);
    }
}

async fn run(
    node: NodeName,
    mut inbox: mpsc::UnboundedReceiver<Input>,
    connection: watch::Receiver<Option<Connection>>,
) -> Option<()> {
    let (clock, mut queue) = (Clock::start(), Queue::new(fastrand::u64(..)));
    let mut writing = JoinSet::<(Summary, Result<(), Failure>)>::new();
    let mut last_result = Ok(());
    loop {
        let due = queue.next_due();
        let wake = due.map_or_else(Instant::now, |due| clock.instant(due));
        tokio::select! {
            input = inbox.recv() => match input? {
                Input::Notice(notice) => queue.push(notice, clock.now()),
                Input::NodeCount(count) => queue.set_node_count(count, clock.now()),
            },
            Some(Ok((summary, result))) = writing.join_next() => {
                if let Some(failure) = result.as_ref().err().filter(|_| result != last_result) {
                    tracing::warn!("Events are kept back, as one cannot be written: {failure}");
                }
                match result {
                    Ok(()) => queue.on_sent(clock.now()),
                    Err(_) => queue.on_failed(summary, clock.now()),
                }
                last_result = result;
            }
            () = sleep_until(wake.into()), if due.is_some() => if let Some(summary) = queue.pop(clock.now()) {
                let at = SystemTime::now() - clock.now().since(summary.last);
                let (connection, node) = (connection.borrow().clone(), node.clone());
                writing.spawn(async move {
                    let result = write(connection, &summary, at, &node).await;
                    (summary, result)
                });
            },
        }
    }
}

async fn write(
    connection: Option<Connection>,
    summary: &Summary,
    at: SystemTime,
    node: &str,
) -> Result<(), Failure> {
    let connection = connection.ok_or(Failure::Unreachable("no apiserver answers".into()))?;
    let (namespace, name) = summary.service.parts();
    // `kubectl describe` finds Events by the object's uid, which a proxy has no other use for.
    let request = collection::<v1::Service>(Some(namespace)).get(name, &GetParams::any());
    let Some(service) = if_found(connection.call(request).await)? else {
        return Ok(());
    };
    let uid = &service["metadata"]["uid"];

    let reason: &str = summary.reason.into();
    let digest = crc32fast::hash(format!("{uid} {reason}").as_bytes());
    let event_name = format!("{name}.holdfast-{digest:08x}");
    let events = collection::<v1::Event>(Some(namespace));
    let stored = if_found(
        connection
            .call(events.get(&event_name, &GetParams::default()))
            .await,
    )?;

    let at = humantime::format_rfc3339_seconds(at).to_string();
    let mut event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": { "namespace": namespace, "name": event_name },
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Service",
            "namespace": namespace,
            "name": name,
            "uid": uid,
        },
        "type": summary.reason.severity(),
        "reason": reason,
        "message": summary.message(),
        "source": { "component": COMPONENT, "host": node },
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    });
    let params = PostParams::default();
    let request = match stored {
        None => events.create(&params, event.to_string().into_bytes()),
        Some(stored) if is_news(&event, &stored) => {
            // The stored version makes the write fail if another node's comes between.
            event["metadata"] = stored["metadata"].clone();
            event["firstTimestamp"] = stored["firstTimestamp"].clone();
            event["count"] = stored["count"]
                .as_u64()
                .unwrap_or(1)
                .saturating_add(1)
                .into();
            events.replace(&event_name, &params, event.to_string().into_bytes())
        }
        Some(_) => return Ok(()),
    };
    match connection.call::<IgnoredAny>(request).await {
        // Another node has just told the same.
        Err(failure) if failure.has_status(StatusCode::CONFLICT) => Ok(()),
        result => result.map(drop),
    }
}

fn if_found(result: Result<Value, Failure>) -> Result<Option<Value>, Failure> {
    match result {
        Err(failure) if failure.has_status(StatusCode::NOT_FOUND) => Ok(None),
        result => result.map(Some),
    }
}

/// Timestamps have whole seconds and are in UTC, so they compare as text.
fn is_news(event: &Value, stored: &Value) -> bool {
    let [new, old] = [event, stored].map(|event| event["lastTimestamp"].as_str());
    new > old || (new == old && event["message"] != stored["message"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_later_or_other_news_is_written() {
        let event = |second, message| json!({ "lastTimestamp": format!("2026-01-01T00:00:{second}Z"), "message": message });
        for (second, message, expected) in [
            (19, "other", false),
            (20, "same", false),
            (20, "other", true),
            (21, "same", true),
        ] {
            let is_news = is_news(&event(second, message), &event(20, "same"));
            assert_eq!(is_news, expected, "{second} {message}");
        }
    }
}
